"""One pool of several data sets and architectures: one encoder for all, and what the audit keeps.

Each --source gives a data set and a pool of Conv4s of its training classes, as `bench/accuracy.py`
leaves in its --out. A few models of two other architectures are trained here, and kept in --out.
"""

import argparse
from collections import Counter
from pathlib import Path

import torch
from measure import fingerprint, machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.cli.options import assignments
from rdfml_ext.data import Splits
from rdfml_ext.ops._backend import retain_freed_memory

CONV4S = 21  # of each data set
OTHERS = (
    rx.PretrainConfig(models=2, arch="smooth-conv4"),
    rx.PretrainConfig(models=2, arch="resnet12", width=8),
)
_VAL_CLASSES, _VAL_IMAGES = 8, 20  # of each data set


def teachers_of(data: Splits, pool: Path, out: Path) -> list[rx.Teacher]:
    teachers = list(rx.ModelPool.from_folder(pool))[:CONV4S]
    for seed, config in enumerate(OTHERS, 1):
        teachers += rx.pretrain_pool(data.train, out / config.arch, config, seed=seed, resume=True)
    return teachers


def joined_validation(sets: dict[str, Splits]) -> rx.ImageSet:
    images, labels = [], []
    for name, data in sets.items():
        few = data.val.subset(range(_VAL_CLASSES), _VAL_IMAGES)
        images.append(few.load(torch.arange(len(few)), 32))
        labels += [f"{name} {target}" for target in few.targets.tolist()]
    return rx.ImageSet(torch.cat(images), labels)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--source",
        nargs=2,
        type=Path,
        action="append",
        required=True,
        metavar=("DATA", "POOL"),
        help="a folder that is split already, or CIFAR-100 as an .npz",
    )
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="of distillation")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    folder = arguments.out / "mixed-pool"
    sets, origins, teachers = {}, [], []
    for path, pool in arguments.source:
        sets[path.stem] = rx.load_dataset(path, "cifar-fs" if path.is_file() else None)
        own = teachers_of(sets[path.stem], pool, folder / path.stem)
        teachers += own
        origins += [path.stem] * len(own)

    pool = rx.ModelPool(teachers)
    config = rx.PoolDistillation.preset().replace(assignments(arguments.set))
    run = folder / f"run-{fingerprint(arguments.source, arguments.set)}"
    method = rx.PoolDistillation(pool, val=joined_validation(sets), config=config)
    encoder = method.fit(run, resume=True, progress=False)

    rows = []
    for name, data in sets.items():
        scores = {
            f"{k}-shot": f"{rx.evaluate(encoder, data.test, shots=k).mean:.1f}" for k in (1, 5)
        }
        kept = Counter(origins[v.index] for v in rx.audit(pool, data.val) if v.trusted)
        rows.append({"set": name} | scores | {f"trusted, of {own}": kept[own] for own in sets})
    publish(arguments.out, "mixed-pool", machine(resolve_device(None)), rows, table(rows))


if __name__ == "__main__":
    main()
