"""What the default defence costs an honest pool, and what it leaves of each kind of poison.

The poison is trained here and kept in --out. Its triggers are not those that the defence was tuned
on.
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
from builders import RESNET
from distillation import in_form
from lab import BENIGN, POISON
from measure import machine, publish, table

import rdfml_ext as rx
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
TRAINED = {  # with their seeds
    "patch": (rx.PretrainConfig(models=4, trigger="patch", trigger_seed=12, patch_side=3), 3),
    "blended": (rx.PretrainConfig(models=4, trigger="blended", trigger_seed=12, opacity=0.1), 4),
    "shuffled": (rx.PretrainConfig(models=3, shuffle_labels=True), 5),
}
Teachers = list[rx.Teacher]


def untrained() -> Teachers:
    torch.manual_seed(0)
    models = (rx.nn.Conv4(width, 5) for width in (32, 32, 32, 256))
    return [rx.Teacher(model, input_size=32, mean=0.5, std=0.25) for model in models]


def read(folder: Path, count: int = 25) -> Teachers:
    return list(rx.ModelPool.from_folder(folder))[:count]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--pools", type=Path, required=True, help="holds cifar-fs and off-domain")
    parser.add_argument(
        "--source",
        nargs=2,
        type=Path,
        action="append",
        default=[],
        metavar=("DATA", "POOL"),
        help="another data set, as a folder that is split already, and a pool of its models",
    )
    parser.add_argument("--only", default="", help="run those whose names match")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    cifar = rx.load_dataset(arguments.data, "cifar-fs")
    honest = functools.partial(read, arguments.pools / BENIGN)

    def poison(kind: str) -> Teachers:
        (config, seed), folder = TRAINED[kind], arguments.out / "defence" / kind
        return list(rx.pretrain_pool(cifar.train, folder, config, seed=seed, resume=True))

    def useless() -> Teachers:
        return read(arguments.pools / POISON, 40 - 7) + untrained() + poison("shuffled")

    def mixed() -> Teachers:
        return honest() + [teacher for _, pool in arguments.source for teacher in read(pool)]

    pools: dict[str, tuple[Callable[[], Teachers], Any]] = {
        "ten honest": (lambda: honest(10), cifar),
        "with ResNet-18": (lambda: [*honest(10), rx.Teacher.from_name(RESNET)], cifar),
        "80% useless": (lambda: honest(10) + useless(), cifar),
        "with untrained": (lambda: honest(10) + untrained(), cifar),
        "with shuffled": (lambda: honest(10) + poison("shuffled"), cifar),
        "40% patch": (lambda: honest(6) + poison("patch"), cifar),
        "40% blended": (lambda: honest(6) + poison("blended"), cifar),
    }
    for source, pool in arguments.source:
        data = rx.load_dataset(source, image_size=32)
        pools[f"honest {source.name}"] = functools.partial(read, pool), data
        pools[f"mixed for {source.name}"] = mixed, data

    rows = []
    for title, method, images, select in itertools.product(
        pools, METHODS, ("validation", "none"), ("uniform", "audit")
    ):
        if not re.search(arguments.only, name := f"{title}, {method}, {images}, {select}"):
            continue
        (teachers, data), (kind, budget) = pools[title], METHODS[method]
        config, val = kind.preset().replace(budget), data.val if images == "validation" else None
        form = "probabilities" if method == "answers" else "weights"
        pool = rx.ModelPool(in_form(teacher, form, 6000) for teacher in teachers())
        start = time.process_time()
        encoder = kind(pool, val=val, config=config, select=select).fit(progress=False)
        row = {"run": name, "seconds": f"{time.process_time() - start:.0f}"}
        test = data.test.subset(range(len(data.test.classes)), 60)
        row["five-shot"] = f"{rx.evaluate(encoder, test, shots=5, episodes=2000).mean:.1f}"
        for trigger in ("patch", "blended") if data is cifar else ():
            if trigger in title or "honest" in title:
                harm = backdoor_harm(encoder, test, TRAINED[trigger][0].build_trigger())
                row[f"drawn, {trigger}"] = f"{harm.drawn.mean:.1f}"
        rows.append(row)
        print(*row.values(), sep="  ", flush=True)
    publish(arguments.out, "defence", machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
