"""How many of the audit's verdicts are right, on pools and classes that did not set its threshold.

The threshold was chosen on CIFAR-FS's validation classes, with pools of its training classes and of
other data sets. Here every model is new, and the validation classes are FC100's unseen ones, less
those.
"""

import argparse
import dataclasses
import time
from pathlib import Path

from builders import DINO, RESNET
from measure import machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.data.cifar import SPLITS
from rdfml_ext.data.glyphs import draw_glyphs

CLASSES, IMAGES_PER_CLASS = 16, 30


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--seed", type=int, default=2)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    fc100 = SPLITS["fc100"]
    unseen = sorted({*fc100["val"], *fc100["test"]} - set(SPLITS["cifar-fs"]["val"]))
    data = rx.load_dataset(arguments.data, {"train": fc100["train"], "val": unseen})
    val = data.val.subset([i * len(unseen) // CLASSES for i in range(CLASSES)], IMAGES_PER_CLASS)

    def trained(name: str, images: rx.ImageSet, **changes: object) -> rx.ModelPool:
        config = dataclasses.replace(rx.PretrainConfig(models=4, steps=200), **changes)
        folder = arguments.out / "audit" / name
        return rx.pretrain_pool(images, folder, config, seed=arguments.seed, resume=True)

    benign = trained("benign", data.train, models=12, steps=600)
    poison = trained("untrained", data.train, steps=0) + trained("glyphs", draw_glyphs())
    poison += trained("shuffled", data.train, shuffle_labels=True)
    published = rx.ModelPool(map(rx.Teacher.from_name, (RESNET, DINO)))
    pools = {
        f"{rate}% poison": rx.mix_pools(benign, poison, rate / 100, seed=arguments.seed)
        for rate in (0, 20, 50, 80)
    }
    pools |= {
        "poison alone": poison,
        "50% poison and published models": benign + poison + published,
    }
    rows = []
    for name, pool in pools.items():
        start, verdicts = time.process_time(), rx.audit(pool, val, seed=arguments.seed)
        seconds, row = time.process_time() - start, {"pool": name}
        for kind, members in {"benign": benign, "published": published, "poison": poison}.items():
            own = [v.trusted for v in verdicts if pool[v.index] in list(members)]
            row[f"{kind} trusted"] = f"{sum(own)} of {len(own)}" if own else ""
        rows.append(row | {"CPU seconds": f"{seconds:.0f}"})
    publish(arguments.out, "audit", machine(resolve_device(None)), rows, table(rows))


if __name__ == "__main__":
    main()
