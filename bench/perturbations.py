"""The RESISTANCE supplement's figure 6: three perturbations of an image, and the confidence left.

It trains briefly with PGD, since only that keeps a global perturbation for each class.
"""

import argparse
from pathlib import Path

import torch
from experiments import BRIEF
from matplotlib.figure import Figure
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext.cli.options import assignments

WAYS, SHOTS, QUERIES, SHOWN = 5, 5, 15, 3


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True)
    parser.add_argument("--split", default="cifar-fs")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    train = rx.load_dataset(arguments.data, arguments.split).train
    two_steps = {"attack": "pgd", "attack_steps": 2, "step_size": 5 / 255}
    config = rx.Resistance.preset().replace(BRIEF | two_steps | assignments(arguments.set))
    confidences: dict[str, list[float]] = {}
    for seed in range(3):
        method = rx.Resistance(train, config=config, seed=seed, device=arguments.device)
        encoder, device, eps = method.fit(progress=False), method.device, config.eps
        classes = torch.randperm(len(train.classes), generator=torch.manual_seed(seed))[:WAYS]
        rows = torch.stack([train.members[c][: SHOTS + QUERIES] for c in classes])
        images, labels = train.load(rows, encoder.input_size).to(device), torch.arange(WAYS)
        classifier = rx.FewShotClassifier(encoder, "logistic")
        classifier.fit(images[:, :SHOTS].flatten(0, 1), labels.repeat_interleave(SHOTS))
        clean, labels = (
            images[:, SHOTS:].flatten(0, 1),
            labels.repeat_interleave(QUERIES).to(device),
        )
        versions = {
            "clean": clean,
            "global": (clean + method.perturbations.deltas[classes.to(device)[labels]]).clamp(0, 1),
            "single-step": rx.attacks.PGD(eps, steps=1, step_size=1.25 * eps).perturb(
                classifier, clean, labels, seed=seed
            ),
            "multi-step": rx.attacks.PGD(eps).perturb(classifier, clean, labels, seed=seed),
        }
        right = {
            k: classifier.predict_proba(x).gather(1, labels[:, None])[:, 0]
            for k, x in versions.items()
        }
        for name, values in right.items():
            confidences.setdefault(name, []).append(100 * float(values.mean()))

    figure = Figure(figsize=(9, 4.4), layout="constrained")
    for index, axes in zip(range(0, len(clean), QUERIES), figure.subplots(SHOWN, 7), strict=False):
        panels = [("clean", clean[index], f"{right['clean'][index]:.0%}")]
        for name in list(versions)[1:]:
            change = (versions[name][index] - clean[index]) / (2 * eps) + 0.5
            panels += [
                (name, change, "perturbation"),
                (name, versions[name][index], f"{right[name][index]:.0%}"),
            ]
        for one, (name, image, caption) in zip(axes, panels, strict=True):
            one.imshow(image.clamp(0, 1).permute(1, 2, 0).cpu())
            one.set_title(f"{name}\n{caption}", fontsize=8)
            one.axis("off")
    rows = [
        {
            "images": name,
            "confidence in the true class, by seed": ", ".join(f"{v:.1f}" for v in values),
        }
        for name, values in confidences.items()
    ]
    publish(arguments.out, "perturbations", machine(device), confidences, table(rows))
    figure.savefig(arguments.out / "perturbations.png", dpi=120)


if __name__ == "__main__":
    main()
