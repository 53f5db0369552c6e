"""The small runs that `rdfml demo` compares."""

from collections.abc import Mapping
from typing import Any

from rdfml_ext.methods.distillation import PoolDistillation
from rdfml_ext.methods.teapot import Teapot
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Method


def demo_methods(
    pool: ModelPool, steps: int, flip: bool, **arguments: Any
) -> Mapping[str, Method[Any]]:
    """By their labels, with the best last. `arguments` go to each constructor."""
    shared = {"steps": steps, "validate_every": max(1, steps // 5), "recovery.flip": flip}
    teapot = Teapot.preset().replace(shared, opening_tasks=len(pool), task_budget=len(pool))
    distillation = PoolDistillation.preset().replace(
        shared, min_tasks=len(pool), rounds=6, images_per_round=min(1024, 4 * steps)
    )
    return {
        "TEAPOT": Teapot(pool, config=teapot, **arguments),
        "pool distillation": PoolDistillation(pool, config=distillation, **arguments),
    }
