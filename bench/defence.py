"""What the default defence costs an honest pool, and what it leaves of each kind of poison.

The poison, and the pools of other kinds of image, are trained here. They are kept in --out with
each result, so the same command goes on where it stopped. A --source of under five test classes is
scored on its training classes.
"""

import argparse
import functools
import re
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from lab import BENIGN, POISON, as_black_box
from measure import fingerprint, machine, publish, remembered, table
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


class Pool(NamedTuple):
    teachers: Callable[[], Teachers]
    data: Splits
    triggers: tuple[str, ...] = ()  # Those that its encoders are tried against.


class Trial(NamedTuple):
    method: str
    images: str
    defence: str


def untrained() -> Teachers:
    torch.manual_seed(0)
    models = (rx.nn.Conv4(width, 5) for width in (32, 32, 32, 256))
    return [rx.Teacher(model, input_size=32, mean=0.5, std=0.25) for model in models]


def read(folder: Path, count: int) -> Teachers:
    return list(rx.ModelPool.from_folder(folder))[:count]


def pools(arguments: argparse.Namespace, scratch: Path) -> dict[str, Pool]:
    cifar = rx.load_dataset(arguments.data, "cifar-fs")
    honest = functools.partial(read, arguments.pools / BENIGN)

    def trained(name: str, config: rx.PretrainConfig, data: Splits = cifar) -> Teachers:
        return list(rx.pretrain_pool(data.train, scratch / name, config, seed=3, resume=True))

    def useless() -> Teachers:
        shuffled = trained("shuffled", rx.PretrainConfig(models=3, shuffle_labels=True))
        return honest(10) + read(arguments.pools / POISON, 33) + untrained() + shuffled

    def backdoored(shape: str) -> Teachers:
        return honest(6) + trained(shape, Backdoored(models=4, shape=shape))

    found = {
        "honest": Pool(lambda: honest(10), cifar, tuple(TRIGGERS)),
        "useless": Pool(useless, cifar),
        **{one: Pool(functools.partial(backdoored, one), cifar, (one,)) for one in TRIGGERS},
    }
    kinds = {"drawings": draw_glyphs()} | {path.name: path for path in arguments.source}
    for name, images in kinds.items():
        data = rx.load_dataset(images, "auto", image_size=32)
        config = rx.PretrainConfig(models=3, steps=200, flip=False)
        found[name] = Pool(functools.partial(trained, name, config, data), data)
    return found


def trials(pool: Pool) -> Iterator[Trial]:
    """Frozen features show what the defence costs, and every method what a trigger does."""
    for images in "validation", "no images":
        yield from (Trial("frozen", images, defence) for defence in ("off", "default"))
    if pool.triggers:
        yield from (Trial(method, "validation", "default") for method in ("distill", "teapot"))
    if "noise" in pool.triggers:
        yield Trial("answers", "validation", "default")


def run(pool: Pool, trial: Trial, _: Path) -> dict[str, float]:
    (kind, budget), teachers, data = METHODS[trial.method], pool.teachers(), pool.data
    encoder = kind(
        rx.ModelPool(map(as_black_box, teachers) if trial.method == "answers" else teachers),
        val=data.val if trial.images == "validation" else None,
        config=kind.preset().replace(budget),
        select="uniform" if trial.defence == "off" else None,
    ).fit(progress=False)
    test = data.test if len(data.test.classes) >= 5 else data.train
    test = test.subset(range(len(test.classes)), 60)
    accuracy = rx.evaluate(encoder, test, shots=5, episodes=2000, allow_seen=True).mean
    harm = {one: backdoor_harm(encoder, test, TRIGGERS[one]()).drawn.mean for one in pool.triggers}
    return {"five-shot": accuracy} | harm


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--pools", type=Path, required=True, help="holds cifar-fs and off-domain")
    parser.add_argument("--source", type=Path, action="append", default=[], help="more images")
    parser.add_argument("--only", default="", help="run those whose names match")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    scratch, results = arguments.out / fingerprint(arguments.data, arguments.pools), {}
    for title, pool in pools(arguments, scratch / "pools").items():
        for trial in trials(pool):
            if re.search(arguments.only, name := ", ".join([title, *trial])):
                results[name] = remembered(scratch, name, functools.partial(run, pool, trial))
                print(name, results[name], flush=True)
    rows = (
        {"run": name} | {k: f"{x:.1f}" for k, x in own.items()} for name, own in results.items()
    )
    publish(arguments.out, "defence", machine(torch.device("cpu")), results, table(rows))


if __name__ == "__main__":
    main()
