"""Our attacks beside Foolbox's, on one few-shot classifier: how much each breaks, and how fast."""

import argparse
import time
from pathlib import Path

import foolbox
import torch
from measure import machine, publish, table

import rdfml_ext as rx


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("run", type=Path, help="a run's folder")
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    torch.manual_seed(0)
    task = rx.load_dataset(arguments.data, "cifar-fs").test.subset(range(5), 105)
    rows = torch.stack(task.members)
    support, query = rows[:, :5].flatten(), rows[:, 5:].flatten()
    encoder = rx.load_encoder(arguments.run).requires_grad_(False)
    model = rx.FewShotClassifier(encoder).fit(task.load(support), task.targets[support]).eval()
    right = query[model(task.load(query)).argmax(1) == task.targets[query]]
    images, labels = task.load(right), task.targets[right]
    wrapped, results = foolbox.PyTorchModel(model, (0, 1), device="cpu"), []
    for norm, eps, target in (
        ("linf", 1 / 255, None),
        ("linf", 2 / 255, (labels + 1) % 5),
        ("l2", 0.15, None),
    ):
        kind = foolbox.attacks.LinfPGD if norm == "linf" else foolbox.attacks.L2PGD
        goal = labels if target is None else foolbox.criteria.TargetedMisclassification(target)
        ours, theirs = rx.attacks.PGD(eps, norm), kind(rel_stepsize=0.25, steps=20)
        contenders = {
            "ours": (ours, (model, images, labels), {"target": target}),
            "Foolbox": (theirs, (wrapped, images, goal), {"epsilons": eps}),
        }
        row = {"attack": f"PGD-20, {norm} {eps:.3g}{'' if target is None else ', targeted'}"}
        for name, (attack, inputs, options) in contenders.items():
            seconds = []
            for _ in range(3):
                start, success = time.perf_counter(), attack(*inputs, **options)[-1]
                seconds.append(time.perf_counter() - start)
            row[f"{name}: % broken"] = f"{100 * success.float().mean():.1f}"
            row[f"{name}: seconds"] = f"{min(seconds):.2f}"
        results.append(row)
    about = machine(torch.device("cpu")) | {"foolbox": foolbox.__version__, "images": len(images)}
    publish(arguments.out, "attacks", about, results, table(results))


if __name__ == "__main__":
    main()
