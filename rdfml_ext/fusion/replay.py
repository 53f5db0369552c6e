"""Making again the calls that a plan made, on other tensors like its own.

Which kernel a step picks, and how each map lies, follow from sizes, strides and types alone. Where
no gradient is needed, a plan's run is thus a fixed list of calls. On one small image, deciding
those afresh would take as long as making them.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from rdfml_ext._support import torch_internals
from rdfml_ext.fusion.graph import Value, replace, values_in
from rdfml_ext.ops._backend import instruction_set

_KEPT = 4  # cases for each plan
_PLAIN = {Tensor, nn.Parameter}


class _Call(NamedTuple):
    """A recorded call.

    Attributes:
        places: Where each `Value` is in `args`, and its index. None if some lie elsewhere.
        results: The index of its result, or of each if it gives several.
        frees: The indices that nothing needs after it.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    places: list[tuple[int, int]] | None
    results: int | slice
    frees: list[int]


class _Recording(TorchFunctionMode):
    """The calls that make or change a tensor. The rest only ask for sizes and the like."""

    def __init__(self, inputs: Sequence[Tensor]) -> None:
        super().__init__()
        # It keeps no tensor alive. One that takes over an `id` is entered as it is made.
        self._known = {id(tensor): Value(index) for index, tensor in enumerate(inputs)}
        self._count = len(inputs)
        self._calls: list[_Call] = []
        self._output: Any = None

    def _encode(self, item: Any) -> Any:
        for kind in _PLAIN:
            item = replace(item, kind, lambda tensor: self._known[id(tensor)])
        return item

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        made = result if isinstance(result, tuple | list) else (result,)
        if result is None or any(isinstance(item, Tensor) for item in made):
            args, kwargs = self._encode((tuple(args), kwargs or {}))
            places = [(place, arg.index) for place, arg in enumerate(args) if type(arg) is Value]
            is_flat = len(places) == len(values_in((args, kwargs)))
            first, self._count = self._count, self._count + len(made)
            self._known |= {id(item): Value(first + i) for i, item in enumerate(made)}
            results = slice(first, self._count) if made is result else first
            self._calls.append(_Call(func, args, kwargs, places if is_flat else None, results, []))
        return result

    def finish(self, output: Any) -> None:
        self._output, indices = self._encode(output), range(self._count)
        last_use: dict[int, _Call] = {}
        for call in self._calls:
            made = indices[call.results] if isinstance(call.results, slice) else [call.results]
            used = [value.index for value in values_in((call.args, call.kwargs))]
            last_use |= dict.fromkeys((*made, *used), call)
        for index in last_use.keys() - {value.index for value in values_in(self._output)}:
            last_use[index].frees.append(index)

    def replay(self, inputs: Sequence[Tensor]) -> Any:
        values: list[Any] = [*inputs, *[None] * (self._count - len(inputs))]

        def held(value: Value) -> Tensor:
            return values[value.index]

        for function, args, kwargs, places, results, frees in self._calls:
            if places is None:
                given, kwargs = replace((args, kwargs), Value, held)
            else:
                given = list(args)
                for place, index in places:
                    given[place] = values[index]
            values[results] = function(*given, **kwargs)
            for index in frees:
                values[index] = None
        return replace(self._output, Value, held)


def _settings() -> tuple[Any, ...]:
    """Give what, besides its tensors, a plan's choices rest on."""
    libraries = torch.backends.mkldnn.enabled, torch.backends.cudnn.enabled
    return libraries, instruction_set(), torch.get_default_dtype()


@dataclass
class _Case:
    settings: tuple[Any, ...]
    fits: Callable[..., bool]
    recording: _Recording | None = None


class Replays:
    """One plan's recordings. Tensors are recorded when their like comes for the second time."""

    def __init__(self) -> None:
        self._cases: tuple[_Case, ...] = ()  # Replaced whole, so threads need no lock.

    def run(self, work: Callable[[], Any], inputs: Sequence[Tensor]) -> Any:
        """Give `work()`, which reads no tensor but `inputs`, and records no gradient."""
        if torch_internals.any_autocast_is_on() or torch_internals.modes_are_active():
            return work()
        settings = _settings()
        case = next((c for c in self._cases if c.settings == settings and c.fits(*inputs)), None)
        if case is None:
            if all(
                type(x) in _PLAIN and x.layout is torch.strided and not x.is_nested for x in inputs
            ):
                case = _Case(settings, torch_internals.likeness_check(inputs))
                self._cases = case, *self._cases[: _KEPT - 1]
            return work()
        if case.recording is not None:
            return case.recording.replay(inputs)
        with _Recording(inputs) as recording:
            output = work()
        recording.finish(output)
        case.recording = recording
        return output
