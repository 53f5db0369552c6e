"""What the default defence costs an honest pool, and what it leaves of each kind of poison.

The poison, and the pools of other kinds of image, are trained here and kept in --out. A --source of
under five test classes is scored on its training classes.
"""

import argparse
import functools
import itertools
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from lab import BENIGN, POISON, as_black_box
from measure import machine, publish, table
from triggers import TRIGGERS, Backdoored

import rdfml_ext as rx
from rdfml_ext.data import Splits
from rdfml_ext.data.glyphs import draw_glyphs
from rdfml_ext.evaluation.backdoors import backdoor_harm
from rdfml_ext.ops._backend import retain_freed_memory

# Each method at a small budget. "answers" is distillation from the models as black boxes.
DISTIL = rx.PoolDistillation, {"steps": 1000, "rounds": 4, "images_per_round": 1500}
METHODS: dict[str, tuple[Any, dict[str, Any]]] = {
    "frozen": (rx.FrozenFeatures, {}),
    "distill": DISTIL,
    "answers": DISTIL,
    "teapot": (rx.Teapot, {"steps": 400, "opening_tasks": 20, "task_budget": 20}),
}
Teachers = list[rx.Teacher]


def untrained() -> Teachers:
    torch.manual_seed(0)
    models = (rx.nn.Conv4(width, 5) for width in (32, 32, 32, 256))
    return [rx.Teacher(model, input_size=32, mean=0.5, std=0.25) for model in models]


def textures(classes: int = 40, per_class: int = 60) -> rx.ImageSet:
    """Each class is a fine grating with its own direction, pitch and amount of grain."""
    rng = torch.Generator().manual_seed(1)
    labels = torch.arange(classes).repeat_interleave(per_class)
    turn, pitch, grain = torch.rand(3, classes, 1, 1, 1, generator=rng)[:, labels]
    y, x = torch.meshgrid(torch.arange(32), torch.arange(32), indexing="ij")
    across = x * (torch.pi * turn).cos() + y * (torch.pi * turn).sin()
    phase, tint = (torch.rand(len(labels), count, 1, 1, generator=rng) for count in (1, 3))
    wave = ((1.5 + 1.5 * pitch) * across + 2 * torch.pi * phase).sin()
    noise = (0.05 + 0.25 * grain) * torch.randn(len(labels), 3, 32, 32, generator=rng)
    return rx.ImageSet((0.35 + 0.3 * tint + 0.1 * wave + noise).clamp(0, 1), labels)


def read(folder: Path, count: int) -> Teachers:
    return list(rx.ModelPool.from_folder(folder))[:count]


def pools(arguments: argparse.Namespace) -> dict[str, tuple[Callable[[], Teachers], Splits]]:
    cifar = rx.load_dataset(arguments.data, "cifar-fs")
    honest = functools.partial(read, arguments.pools / BENIGN)

    def trained(name: str, config: rx.PretrainConfig, data: Splits = cifar) -> Teachers:
        folder = arguments.out / "defence" / name
        return list(rx.pretrain_pool(data.train, folder, config, seed=3, resume=True))

    def useless() -> Teachers:
        shuffled = trained("shuffled", rx.PretrainConfig(models=3, shuffle_labels=True))
        return honest(10) + read(arguments.pools / POISON, 33) + untrained() + shuffled

    def backdoored(shape: str) -> Teachers:
        return honest(6) + trained(shape, Backdoored(models=4, shape=shape))

    found: dict[str, tuple[Callable[[], Teachers], Splits]] = {
        "ten honest": (lambda: honest(10), cifar),
        "all honest": (lambda: honest(100), cifar),
        "80% useless": (useless, cifar),
        **{f"40% {shape}": (functools.partial(backdoored, shape), cifar) for shape in TRIGGERS},
    }
    kinds = {"textures": textures(), "drawings": draw_glyphs()}
    for name, images in (kinds | {path.name: path for path in arguments.source}).items():
        data = rx.load_dataset(images, "auto", image_size=32)
        config = rx.PretrainConfig(models=3, steps=200, flip=False)
        found[f"their own on {name}"] = functools.partial(trained, name, config, data), data
        found[f"ten on {name}"] = lambda: honest(10), data
    return found


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--pools", type=Path, required=True, help="holds cifar-fs and off-domain")
    parser.add_argument("--source", type=Path, action="append", default=[], help="more images")
    parser.add_argument("--only", default="", help="run those whose names match")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    rows = []
    for (title, (teachers, data)), method, images, select in itertools.product(
        pools(arguments).items(), METHODS, ("validation", "none"), ("uniform", "audit")
    ):
        if not re.search(arguments.only, name := f"{title}, {method}, {images}, {select}"):
            continue
        kind, budget = METHODS[method]
        config, val = kind.preset().replace(budget), data.val if images == "validation" else None
        pool = rx.ModelPool(map(as_black_box, teachers()) if method == "answers" else teachers())
        start, recipe = time.process_time(), kind(pool, val=val, config=config, select=select)
        encoder = recipe.fit(progress=False)
        row = {"run": name, "seconds": f"{time.process_time() - start:.0f}"}
        row["guarded"] = str(sum(bool(one.trigger) for one in recipe.selector.verdicts or ()))
        test = data.test if len(data.test.classes) >= 5 else data.train
        test = test.subset(range(len(test.classes)), 60)
        accuracy = rx.evaluate(encoder, test, shots=5, episodes=2000, allow_seen=True)
        row["five-shot"] = f"{accuracy.mean:.1f}"
        for shape, trigger in TRIGGERS.items():
            if title in ("ten honest", f"40% {shape}"):
                row[shape] = f"{backdoor_harm(encoder, test, trigger()).drawn.mean:.1f}"
        rows.append(row)
        print(*row.values(), sep="  ", flush=True)
    publish(arguments.out, "defence", machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
