"""AutoMargin beside AutoAttack: the images that each leaves unbroken, and the time that it takes.

Both attack the same fused model. A run is attacked as a five-way five-shot classifier of CIFAR-FS's
test classes. The other models are trained here on CIFAR-100, and kept in --out.
"""

import argparse
import functools
import re
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import timm
import torch
import torch.nn.functional as F
from measure import fingerprint, machine, publish, remembered, table
from torch import Tensor, nn

import rdfml_ext as rx
from rdfml_ext.nn.augment import shift_and_flip
from rdfml_ext.ops._backend import retain_freed_memory

IMAGES, EPS = 500, 8 / 255


class Case(NamedTuple):
    name: str
    build: Callable[[], tuple[nn.Module, Tensor, Tensor]]  # a model, images and labels
    eps: float
    norm: str = "linf"


class Rounded(nn.Module):
    """Rounds its input to whole bytes, which leaves no gradient."""

    def forward(self, images: Tensor) -> Tensor:
        return (255 * images).round() / 255


def few_shot(run: Path, test: rx.ImageSet) -> tuple[nn.Module, Tensor, Tensor]:
    task = test.subset(range(5), 5 + IMAGES // 5)
    rows = torch.stack(task.members)
    support, query = rows[:, :5].flatten(), rows[:, 5:].flatten()
    classifier = rx.FewShotClassifier(rx.load_encoder(run), "nearest-mean")
    classifier.fit(task.load(support), task.targets[support])
    return classifier.eval(), task.load(query), task.targets[query]


def trained(
    model: nn.Module, data: rx.ImageSet, steps: int, eps: float, file: Path
) -> tuple[nn.Module, Tensor, Tensor]:
    """Train on all but `IMAGES` of the images, against one step of PGD unless `eps` is zero."""
    rng = torch.Generator().manual_seed(0)
    rows, fused = torch.randperm(len(data), generator=rng), rx.nn.fuse(model)
    held, rest = rows[:IMAGES], rows[IMAGES:]
    if not file.exists():
        update = rx.Updater(model, rx.Optimisation(lr=0.005), steps)
        for step in range(steps):
            batch = rest[torch.randint(len(rest), (64,), generator=rng)]
            x, y = shift_and_flip(data.load(batch), rng, True), data.targets[batch]
            if eps:
                start = (x + eps * (2 * torch.rand(x.shape, generator=rng) - 1)).clamp(0, 1)
                loss = F.cross_entropy(fused(start.requires_grad_()), y)
                grad = torch.autograd.grad(loss, start)[0]
                x = rx.ops.pgd_step(start.detach(), x, grad, step_size=1.25 * eps, eps=eps)
            update(F.cross_entropy(fused(x), y), step)
        file.parent.mkdir(parents=True, exist_ok=True)
        torch.save(model.state_dict(), file)
    model.load_state_dict(torch.load(file))
    return fused.eval(), data.load(held), data.targets[held]


def cases(source: Path, runs: list[Path], out: Path) -> Iterator[Case]:
    test = rx.load_dataset(source, "cifar-fs").test
    hundred = rx.load_dataset(source).train
    ten = hundred.subset(range(10))

    def natural() -> tuple[nn.Module, Tensor, Tensor]:
        return trained(rx.nn.Conv4(24, 10), ten, 600, 0.0, out / "natural.pt")

    def rounded() -> tuple[nn.Module, Tensor, Tensor]:
        model, images, labels = natural()
        return nn.Sequential(Rounded(), model).eval(), images, labels

    def robust() -> tuple[nn.Module, Tensor, Tensor]:
        return trained(rx.nn.Conv4(32, 100), hundred, 1200, EPS, out / "hundred.pt")

    def vit() -> tuple[nn.Module, Tensor, Tensor]:
        sizes = {"img_size": 32, "patch_size": 8, "embed_dim": 48, "depth": 3, "num_heads": 3}
        model = timm.create_model("vit_tiny_patch16_224", num_classes=10, **sizes)
        return trained(model, ten, 600, EPS, out / "vit.pt")

    for run in runs:
        yield Case(f"{run.name}, L-inf", lambda run=run: few_shot(run, test), EPS)
        yield Case(f"{run.name}, L2", lambda run=run: few_shot(run, test), 1.0, "l2")
    yield Case("100 classes, L-inf", robust, EPS)
    yield Case("ViT, L-inf", vit, EPS)
    yield Case("natural, L2", natural, 0.2, "l2")
    yield Case("natural, rounded input, L-inf", rounded, 4 / 255)


def compare(case: Case, _: Path) -> dict[str, float]:
    torch.manual_seed(0)
    model, images, labels = case.build()
    found = {"right": int((model.requires_grad_(False)(images).argmax(1) == labels).sum())}
    for kind in rx.attacks.AutoMargin, rx.attacks.AutoAttack:
        start, result = time.process_time(), kind(case.eps, case.norm)(model, images, labels)
        found[f"{kind.__name__}: left"] = int((~result.success).sum())
        found[f"{kind.__name__}: seconds"] = round(time.process_time() - start, 2)
    print(case.name, found, flush=True)
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("runs", nargs="*", type=Path)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--only", default="", help="attack the models whose names match")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    scratch = arguments.out / fingerprint(arguments.data, arguments.runs)
    results = {
        case.name: remembered(scratch, case.name, functools.partial(compare, case))
        for case in cases(arguments.data, arguments.runs, scratch)
        if re.search(arguments.only, case.name)
    }
    rows = table({"model": name} | own for name, own in results.items())
    publish(arguments.out, "auto-margin", machine(torch.device("cpu")), results, rows)


if __name__ == "__main__":
    main()
