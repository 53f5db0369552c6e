"""The TEAPOT paper's experiments: its full length, the way from it to `fast`, and poison."""

import itertools
from collections.abc import Callable
from typing import Any

from lab import Experiment, Lab, on_pool

import rdfml_ext as rx
from rdfml_ext._support.settings import to_json
from rdfml_ext.defence.selection import RosyRules

FAST = rx.Teapot.preset()
# What a CPU forces on the `paper` preset. Ten steps with no gain still bring new tasks.
PAPER = rx.Teapot.preset("paper").replace(
    recover_once=True, replay_tasks=2, check_every=10, patience=1, validate_every=1000
)
# The paper's V has no memory and no teachers' predictions: each step learns a new task's labels.
VANILLA = PAPER.replace(
    opening_tasks=PAPER.task_budget,
    opening_every=1,
    teachers_per_step=1,
    memory_tasks=1,
    teacher_guided=False,
)
LONG = {
    name: Experiment(on_pool(rx.Teapot, config), transductive=True)
    for name, config in {"TEAPOT": PAPER, "V": VANILLA}.items()
}


def _as_in_fast(*keys: str) -> dict[str, Any]:
    return {key: getattr(FAST, key) for key in keys}


_SHORT = {"steps": 800, "validate_every": 400}
_CHANGES = {
    "paper": _SHORT,
    "every task early, and all kept": _as_in_fast(
        "opening_tasks",
        "check_every",
        "patience",
        "plateau_restarts",
        "task_budget",
        "memory_tasks",
    ),
    "Muon, on a falling rate": _as_in_fast("optimisation"),
    "centred unit embeddings": _as_in_fast("encoder", "learner"),
    "replay shifted, and not new tasks": _as_in_fast("crop_new", "shift_replayed"),
    "pyramid images, 12 a class": _as_in_fast("recovery", "support_apart", "precision")
    | {"queries": 7},
    "15 ways of 4 images": _as_in_fast("ways", "shots", "queries"),
    "classes in fives from one teacher": _as_in_fast("together"),
    "images blended, and not features": _as_in_fast("blend", "mix"),
    "colours faded": _as_in_fast("fade"),
    "replay guided by the teachers": _as_in_fast("guidance"),
}
_START, *_RUNGS = itertools.accumulate(_CHANGES.values(), type(PAPER).replace, initial=PAPER)
_NOT_OF_TRAINING = _as_in_fast("recover_once", "defend", "rosy")
assert to_json(_RUNGS[-1].replace(_NOT_OF_TRAINING)) == to_json(FAST.replace(_SHORT))
PAPER_TO_FAST = {
    name: Experiment(on_pool(rx.Teapot, config), seeds=3)
    for name, config in zip(_CHANGES, _RUNGS, strict=True)
}

# Small steps, so that 10,000 rewards take minutes. As in the paper, new tasks never stop coming and
# the memory holds 20, so the policy decides what is learned.
_STREAM = FAST.replace(
    {"recovery.per_class": 8, "recovery.images.steps": 20},
    steps=10_000,
    validate_every=1000,
    recover_once=True,
    teachers_per_step=2,
    opening_every=10,
    opening_tasks=10_000,
    task_budget=10_000,
    memory_tasks=20,
    replay_tasks=1,
    ways=10,
)


def _poisoned(config: rx.TeapotConfig, **defence: Any) -> Callable[[Lab, int], Any]:
    return lambda lab, seed: lab.method(
        rx.Teapot, lab.poisoned(0.8, seed), config=config, seed=seed, **defence
    )


_UNAUDITED: dict[str, Any] = {"select": "rosy", "screening": False}
POISON = {
    name: Experiment(build, seeds=3)
    for name, build in {
        "no defence": _poisoned(_STREAM, select="uniform"),
        "ROSY as published": _poisoned(_STREAM.replace(rosy=RosyRules()), **_UNAUDITED),
        "ROSY under our rules": _poisoned(_STREAM, **_UNAUDITED),
    }.items()
}
