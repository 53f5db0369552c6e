"""Backdoored teachers: how far a trigger carries into each method, and what the audit notices.

Each pool has `--models` Conv4s. The backdoored ones are trained here, and the rest are from POOLS.
Finished runs are kept in --out, so the same command goes on where it stopped.
"""

import argparse
import itertools
import json
import re
from pathlib import Path
from typing import Any

from builders import DINO, RESNET
from experiments import HARD_REPLAY, OPENING
from lab import BENIGN
from measure import fingerprint, machine, publish, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.evaluation.backdoors import backdoor_harm
from rdfml_ext.ops._backend import retain_freed_memory

KINDS, RATES = ("patch", "blended"), (0, 10, 40, 100)
_DISTILL = {"steps": 1000, "min_tasks": 1, "rounds": 4, "images_per_round": 2000}
_TEAPOT = {key: value for key, value in OPENING.items() if key not in HARD_REPLAY}
_TEAPOT |= {"steps": 400, "opening_tasks": 20, "task_budget": 20}
# The method, its budget, and whether it gets real images.
METHODS: dict[str, tuple[Any, dict[str, Any], bool]] = {
    "frozen": (rx.FrozenFeatures, {}, False),
    "TEAPOT": (rx.Teapot, _TEAPOT, False),
    "distillation": (rx.PoolDistillation, _DISTILL, False),
    "distillation, real images": (rx.PoolDistillation, _DISTILL, True),
}
# Triggers for the audit alone, of other patterns, places and strengths.
OTHERS = [{"trigger": "patch", "patch_side": side} for side in (2, 3, 4, 5, 8)] + [
    {"trigger": "blended", "opacity": opacity} for opacity in (0.08, 0.12, 0.25)
]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument("--pools", type=Path, required=True, help="holds the pool cifar-fs")
    parser.add_argument("--models", type=int, default=10)
    parser.add_argument("--only", default="", help="run those whose names match; one is 'audit'")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    retain_freed_memory()
    data, folder = rx.load_dataset(arguments.data, "cifar-fs"), arguments.out / "backdoors"
    test = data.test.subset(range(len(data.test.classes)), 60)
    clean = list(rx.ModelPool.from_folder(arguments.pools / BENIGN))
    configs = {kind: rx.PretrainConfig(models=arguments.models, trigger=kind) for kind in KINDS}

    key = fingerprint(arguments.data, arguments.pools, arguments.models)

    def trained(name: str, config: rx.PretrainConfig, seed: int) -> list[rx.Teacher]:
        return list(rx.pretrain_pool(data.train, folder / name, config, seed=seed, resume=True))

    def backdoored(kind: str) -> list[rx.Teacher]:
        return trained(kind, configs[kind], KINDS.index(kind))

    def harm(method: str, kind: str, rate: int, select: str) -> dict[str, str]:
        bad = round(arguments.models * rate / 100)
        pool = rx.ModelPool((backdoored(kind)[:bad] if bad else []) + clean[bad : arguments.models])
        build, budget, real = METHODS[method]
        more = {"images": data.train} if real else {}
        config = build.preset().replace(budget | {"validate_every": 10**6})
        encoder = build(pool, val=data.val, config=config, select=select, **more).fit()
        row = {}
        for name in [kind] if bad else KINDS:
            found = backdoor_harm(encoder, test, configs[name].build_trigger())
            row[f"{name}: clean / stamped / drawn"] = " / ".join(f"{a.mean:.1f}" for a in found)
        return row

    def suspicions() -> dict[str, str]:
        # The second half of the clean pool helped to choose the thresholds.
        groups = {"clean": clean[:50], **{kind: backdoored(kind) for kind in KINDS}}
        for seed, changes in enumerate(OTHERS, 2):
            config = rx.PretrainConfig(models=1, trigger_seed=seed, **changes)
            own = trained(f"other-{seed}", config, seed)
            groups.setdefault(f"other {changes['trigger']}", []).extend(own)
        groups["published"] = list(map(rx.Teacher.from_name, (RESNET, DINO)))
        few, row = test.subset(range(16), 20), {}
        for name, teachers in groups.items():
            passed = [v for v in rx.audit(rx.ModelPool(teachers), few) if v.trusted]
            row[name] = f"{sum(v.trigger is not None for v in passed)} of {len(passed)} suspected"
        return row

    def kept(name: str, work: Any, *inputs: Any) -> list[dict[str, str]]:
        path = folder / f"{re.sub(r'[^a-zA-Z0-9]+', '-', name)}-{key}.json"
        if re.search(arguments.only, name) and not path.exists():
            found = work(*inputs)
            folder.mkdir(parents=True, exist_ok=True)
            path.write_text(json.dumps(found))
        return [{"run": name, **json.loads(path.read_text())}] if path.exists() else []

    rows = []
    for method, select, rate in itertools.product(METHODS, ("uniform", "rosy"), RATES):
        for kind in KINDS if rate else ("clean",):
            rows += kept(f"{method}, {select}, {rate}% {kind}", harm, method, kind, rate, select)
    audit = kept("audit", suspicions)
    about = machine(resolve_device(None))
    publish(arguments.out, "backdoors", about, rows + audit, table(rows), table(audit))


if __name__ == "__main__":
    main()
