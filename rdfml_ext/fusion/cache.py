"""The plans that have been made for each module, each with the reads that it rests on."""

import weakref
from typing import Any, NamedTuple

import torch
from torch import nn

from rdfml_ext._support.errors import first_line
from rdfml_ext.fusion.plan import Plan
from rdfml_ext.fusion.reads import Repeat
from rdfml_ext.fusion.tracing import Invocation, trace

_PLANS_PER_MODULE = 12
# After so many misses in a row, a module is traced only at one call in `_RETRY_EVERY`.
_PATIENCE, _RETRY_EVERY = 8, 64
_UNSTABLE = "the Python values or sizes that it reads change from call to call"


class _Entry(NamedTuple):
    repeat: Repeat
    with_gradients: bool
    outcome: Plan | str


class _History:
    def __init__(self) -> None:
        self.entries: tuple[_Entry, ...] = ()  # Replaced whole, so threads need no lock.
        self.misses = 0


# By `id`, since a module need not be hashable.
_histories: dict[int, _History] = {}


def _history(module: nn.Module) -> _History:
    if (history := _histories.get(id(module))) is None:
        history = _histories[id(module)] = _History()
        weakref.finalize(module, _histories.pop, id(module), None)
    return history


def lacks_convolutions(owner: nn.Module) -> bool:
    """Say whether its latest plan had none, without checking that it is unchanged since."""
    history = _histories.get(id(owner))
    latest = history.entries[0].outcome if history and history.entries else _UNSTABLE
    return not isinstance(latest, str) and not latest.convolves


def plan_for(owner: nn.Module, invocation: Invocation) -> tuple[Plan | str, list[Any]]:
    """Return a plan and its inputs, or the reason why there is none. It never raises."""
    try:
        return _look_up(_history(owner), invocation)
    except Exception as error:  # A fault of ours must not stop the user's model.
        return f"preparing it raised {type(error).__name__}: {first_line(error)}", []


def _look_up(history: _History, invocation: Invocation) -> tuple[Plan | str, list[Any]]:
    with_gradients, entries = torch.is_grad_enabled(), history.entries
    for entry in entries:
        if entry.with_gradients == with_gradients and (found := entry.repeat(invocation)):
            history.misses = 0
            if entry is not entries[0]:
                history.entries = entry, *(other for other in entries if other is not entry)
            return entry.outcome, found
    history.misses += 1
    if history.misses > _PATIENCE and history.misses % _RETRY_EVERY:
        return _UNSTABLE, []
    repeat, graph = trace(invocation)
    outcome = graph if isinstance(graph, str) else Plan(graph, with_gradients)
    history.entries = _Entry(repeat, with_gradients, outcome), *entries[: _PLANS_PER_MODULE - 1]
    found = repeat(invocation)  # Another thread may have changed the model meanwhile.
    return (outcome, found) if found else (_UNSTABLE, [])
