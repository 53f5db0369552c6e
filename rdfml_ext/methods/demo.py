"""The small pool and the short runs that `rdfml demo` compares."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from rdfml_ext._support.settings import override
from rdfml_ext.data import ImageSet
from rdfml_ext.methods.distillation import PoolDistillation
from rdfml_ext.methods.resistance import Resistance
from rdfml_ext.methods.teapot import Teapot
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Method, PretrainConfig, pretrain_pool

_POISON: dict[str, dict[str, Any]] = {
    "untrained": {"steps": 0},
    "wrong labels": {"shuffle_labels": True},
    "backdoored": {"trigger": "patch"},
}


def demo_pools(
    train: ImageSet, folder: Path, config: PretrainConfig, seed: int, device: Any
) -> dict[str, ModelPool]:
    """Train honest classifiers, and a fifth as many of each kind of poison."""
    pools = {"honest": pretrain_pool(train, folder / "pool", config, seed=seed, device=device)}
    for offset, (kind, changes) in enumerate(_POISON.items(), 1):
        own = override(config, {"models": -(-config.models // 5), **changes})
        out = folder / kind.replace(" ", "-")
        pools[kind] = pretrain_pool(train, out, own, seed=seed + offset, device=device)
    return pools


def demo_methods(
    pool: ModelPool, train: ImageSet, steps: int, flip: bool, **arguments: Any
) -> Mapping[str, Method[Any]]:
    """Make the methods, by their labels. `arguments` go to each constructor."""
    shared = {"steps": steps, "validate_every": steps}
    of_pool = shared | {"recovery.flip": flip}
    teapot = Teapot.preset().replace(of_pool, opening_tasks=len(pool), task_budget=len(pool))
    teapot = teapot.replace({"rosy.every": 4})
    distillation = PoolDistillation.preset().replace(
        of_pool, min_tasks=len(pool), rounds=6, images_per_round=min(1024, 4 * steps)
    )
    resistance = Resistance.preset().replace(
        shared | {"encoder.width": (16, 32, 32, 32)}, flip=flip
    )
    return {
        "TEAPOT, audit and ROSY": Teapot(pool, config=teapot, select="rosy", **arguments),
        "pool distillation": PoolDistillation(pool, config=distillation, **arguments),
        "RESISTANCE": Resistance(train, config=resistance, **arguments),
    }
