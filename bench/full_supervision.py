"""What full supervision withstands: a ceiling for the robustness that five examples can give.

The test classes are dealt into five-way tasks. For each, RESISTANCE's default network is widened,
trained under its attack on all but a sixth of the task's images, and scored on the rest.
Nothing may be chosen by these figures, since they come from the test classes.
"""

import argparse
import statistics
from pathlib import Path

import torch
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext.ops._backend import retain_freed_memory

WAYS = 5


def score(task: rx.ImageSet, steps: int) -> dict[str, float]:
    rows = torch.stack(task.members)
    held_out = rows.shape[1] // 6
    train, test = rows[:, :-held_out].flatten(), rows[:, -held_out:].flatten()
    config = rx.Resistance.preset().replace(
        {"encoder.width": (32, 64, 96, 128), "optimisation.weight_decay": 2.0},
        attack_from=0.1,
        eps_ramp=0.15,
        steps=steps,
        learners="concept",
        shots=1,
        queries=10,
    )
    method = rx.Resistance(rx.ImageSet(task.load(train), task.targets[train]), config=config)
    method.fit(progress=False)
    learner = method.learners["concept"]
    learner.trained.eval().requires_grad_(False)

    def classify(images: torch.Tensor) -> torch.Tensor:
        return learner.head(learner.embed(images))

    images, labels = task.load(test).to(method.device), task.targets[test].to(method.device)
    right = {"clean": classify(images).argmax(1) == labels}
    attacks = {"AutoMargin": rx.attacks.AutoMargin, "PGD-20": rx.attacks.PGD}
    for name, attack in attacks.items():
        right[name] = ~attack(config.eps)(classify, images, labels).success
    return {name: 100 * float(own.double().mean()) for name, own in right.items()}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--steps", type=int, default=1000, help="of 50 images, for each task")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    test, results = rx.load_dataset(arguments.data, "cifar-fs").test, {}
    dealt = torch.randperm(len(test.classes), generator=torch.manual_seed(0)).view(-1, WAYS)
    for classes in dealt.tolist():
        task = test.subset(classes)
        results[name := ", ".join(task.classes)] = score(task, arguments.steps)
        print(name, results[name], flush=True)
    tasks = list(results.values())
    mean = {key: statistics.fmean(own[key] for own in tasks) for key in tasks[0]}
    rows = [
        {"classes": name} | {key: f"{value:.1f}" for key, value in own.items()}
        for name, own in (results | {"mean": mean}).items()
    ]
    publish(arguments.out, "full-supervision", machine(torch.device("cpu")), results, table(rows))


if __name__ == "__main__":
    main()
