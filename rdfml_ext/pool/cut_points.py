"""Finding the input sizes and the layers at which a teacher can be cut, and what each costs."""

import functools
import math
from collections import Counter
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from typing import Any, NamedTuple

import torch
from torch import nn

from rdfml_ext._support.devices import device_of
from rdfml_ext._support.errors import InputError
from rdfml_ext.nn.cost import blank_image, counting_macs
from rdfml_ext.pool.cuts import Cut, resized, run_at_any_size
from rdfml_ext.pool.loaded import LoadedTeacher
from rdfml_ext.pool.pool import ModelPool

_SIZES = (16, 24, 32, 48, 64, 96, 128, 160, 224, 320, 448)
# A module with more than this share of a network's cost is also cut between its children.
_LARGEST_PIECE = 1 / 6
SMALL_MACS = 40e6  # A teacher that costs no more is cheap enough to run whole, and often.
_MOST_LAYERS = 8
# Below this side, a map was mostly padding to the layers that made it, and its features are poor.
_SMALLEST_MAP = 4


def patch_size(teacher: LoadedTeacher) -> int:
    """Return the side of the patches that a transformer's first layer cuts; otherwise one."""
    stem = next((m for m in teacher.model.modules() if isinstance(m, nn.Conv2d)), None)
    return stem.stride[0] if stem is not None and stem.stride == stem.kernel_size else 1


def whole_macs(teacher: LoadedTeacher) -> int:
    with counting_macs() as macs:
        run_at_any_size(teacher, blank_image(teacher.preprocess.size, device_of(teacher)))
        return macs()


class WholeMacs:
    """`whole_macs` by a teacher's index in a pool. It is counted once for each architecture."""

    def __init__(self, pool: ModelPool, device: torch.device) -> None:
        self._pool = pool
        self._device = device
        self._counted: dict[tuple[int, int], int] = {}

    def __call__(self, index: int) -> int:
        family = self._pool[index].family
        if family not in self._counted:
            self._counted[family] = whole_macs(self._pool.load(index, self._device))
        return self._counted[family]


def input_sizes(teacher: LoadedTeacher, margin: float = 1.15) -> list[int]:
    """Sizes worth trying, up to its own. For a transformer they are whole numbers of patches.

    Args:
        margin: Sizes within this factor of its own would save too little, and are left out.
    """
    own = teacher.preprocess.size
    patch = patch_size(teacher)
    sizes = {patch * max(1, round(size / patch)) for size in _SIZES}
    return [*sorted(size for size in sizes if margin * size < own), own]


def possible_cuts(teacher: LoadedTeacher, size: int, max_macs: float = math.inf) -> list[Cut]:
    """Return the deepest affordable cuts at one size, cheapest first.

    They end where a layer fails.
    """
    tap = teacher.feature_tap() if teacher.tap[0] is not None else None
    events = _trace(teacher, size, tap)
    features = next((event for event in events if (event.layer, event.side) == tap), None)
    # A user who named a layer wants that one.
    boundaries = [] if teacher.named_features else _boundaries(teacher, events)
    if features is not None:
        boundaries = [event for event in boundaries if event.macs <= features.macs]

    # Of the places that cost the same, the latest is kept: it follows the block's activation.
    maps = {event.macs: event for event in boundaries}
    places = maps if features is None else maps | {features.macs: features}
    affordable = [event for event in places.values() if event.macs <= max_macs]

    def is_sound(event: _Event) -> bool:
        if event is features and (size == teacher.preprocess.size or teacher.named_features):
            return True
        # Pooled features are judged by the map that they were pooled from.
        shape = maps.get(event.macs, event).shape
        if len(shape) != 4:  # A transformer's inner tokens are a poor guess.
            return event is features
        side = sorted(shape[1:])[1]  # The median is a side, wherever the channels stand.
        return side >= _SMALLEST_MAP

    return [
        Cut(size, event.layer, event.side, pooling, event.macs, is_sound(event))
        for event in affordable[-_MOST_LAYERS:]
        for pooling in (("first", "mean") if len(event.shape) == 3 else ("mean",))
    ]


def _boundaries(teacher: LoadedTeacher, events: list["_Event"]) -> list["_Event"]:
    """List the outputs of the network's main pieces: its children, and its large parts'."""
    total = max((event.macs for event in events), default=0)
    calls = Counter((event.layer, event.side) for event in events)
    large = {"", *(event.layer for event in events if event.own_macs > _LARGEST_PIECE * total)}

    def finished(layer: str) -> bool:
        return (layer, "output") in calls

    def is_boundary(event: _Event) -> bool:
        # A ModuleList is never called, so its members count as its owner's children.
        parent = event.layer.rpartition(".")[0]
        while parent and not finished(parent) and not _runs(teacher, parent):
            parent = parent.rpartition(".")[0]
        # A parent that never finished has no output to cut at, so its children stand in for it.
        exposed = parent in large or not finished(parent)
        # A layer that runs twice, such as a shared ReLU, names no single place.
        runs_once = calls[event.layer, event.side] == 1
        return exposed and runs_once and len(event.shape) in (3, 4)

    return [event for event in events if event.macs and is_boundary(event)]


def _runs(teacher: LoadedTeacher, layer: str) -> bool:
    return not isinstance(teacher.model.get_submodule(layer), nn.ModuleList | nn.ModuleDict)


class _Event(NamedTuple):
    """A tensor that one image gave, on its way into a layer or out of it."""

    layer: str
    side: str
    shape: tuple[int, ...]
    macs: int  # of the whole pass so far
    own_macs: int  # of this layer alone


def _trace(teacher: LoadedTeacher, size: int, final: tuple[str, str] | None) -> list[_Event]:
    events: list[_Event] = []
    entered: dict[str, int] = {}

    def enter(name: str, _: nn.Module, inputs: Any) -> None:
        entered[name] = macs()
        if final == (name, "input"):
            events.append(_Event(name, "input", inputs[0].shape, macs(), 0))

    def leave(name: str, _: nn.Module, inputs: Any, output: Any) -> None:
        with suppress(InputError):  # It gives no tensor.
            shape = teacher.tensor_of(name, output).shape
            if shape[:1] == (1,):
                events.append(_Event(name, "output", shape, macs(), macs() - entered[name]))

    try:
        with ExitStack() as hooks:
            teacher = resized(teacher, size)
            for name, layer in teacher.model.named_modules():
                hooks.enter_context(layer.register_forward_pre_hook(functools.partial(enter, name)))
                hooks.enter_context(layer.register_forward_hook(functools.partial(leave, name)))
            with counting_macs() as macs:
                run_at_any_size(teacher, blank_image(size, device_of(teacher)))
    except Exception:  # A model may refuse another size in any way, often only at its head.
        if size == teacher.preprocess.size:
            raise
    return events


def default_cut(teacher: LoadedTeacher, max_size: int, max_macs: float) -> Cut | None:
    """The choice without validation images: the largest size whose deepest sound cut is affordable.

    Failing that, it is the deepest affordable cut at the smallest size that has one.
    """
    sizes = input_sizes(teacher)
    if sizes[-1] > max_size:  # Then even a size just under its own is needed.
        sizes = input_sizes(teacher, margin=1)
    for size in reversed([size for size in sizes if size <= max_size]):
        deepest = _deepest(cut for cut in possible_cuts(teacher, size) if cut.sound)
        if deepest is not None and deepest.macs <= max_macs:
            return enlarged(teacher, deepest, max_size, max_macs)
    affordable = (_deepest(possible_cuts(teacher, size, max_macs)) for size in sizes)
    return next(filter(None, affordable), None)


def enlarged(teacher: LoadedTeacher, cut: Cut, max_size: int, max_macs: float) -> Cut:
    """Take the same layer at the largest affordable size, which may lie between the usual ones."""
    largest = min(max_size, teacher.preprocess.size)
    if (estimate := cut.size * math.sqrt(max_macs / max(1, cut.macs))) >= largest:
        return cut  # The budget is not what holds it back.
    step = patch if (patch := patch_size(teacher)) > 4 else 8
    for size in range(int(estimate) // step * step, cut.size, -step):
        for other in possible_cuts(teacher, size, max_macs):
            if (other.layer, other.side, other.pooling) == (cut.layer, cut.side, cut.pooling):
                return other
    return cut


def _deepest(cuts: Iterable[Cut]) -> Cut | None:
    return max(cuts, key=lambda cut: cut.macs, default=None)
