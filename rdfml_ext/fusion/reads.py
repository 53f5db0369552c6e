"""All that a trace read of the model, as steps that can be taken again before each call.

A step leads from one object to the next, starting at the call's arguments. It holds no object of
the model's, so a cached trace keeps no model alive, and takes whichever weights it finds now.
"""

import enum
from collections.abc import Callable
from types import CodeType, ModuleType
from typing import Any, NamedTuple

import torch

from rdfml_ext.fusion import readers
from rdfml_ext.ops._backend import extension

Reader = Callable[[Any, Any], Any]
# From a call's arguments to what each step finds, or to None if anything has changed.
Repeat = Callable[[Any], list[Any] | None]

_SCALARS = {
    *(type(None), type(...), bool, int, float, str),
    *(torch.dtype, torch.device, torch.memory_format),
}


def is_data(value: Any) -> bool:
    """Say whether it is a constant that can neither change nor lead to anything that could."""
    kind = type(value)
    if kind is tuple or kind is torch.Size:
        return all(map(is_data, value))
    return kind in _SCALARS


class _Step(NamedTuple):
    read: Reader
    parent: int
    key: Any
    by_type: bool
    is_data: bool  # Then an equal value will do. Otherwise it must be the very same.
    expected: Any


class Found(NamedTuple):
    place: int
    value: Any


def _itself(_: Any, key: Any) -> Any:
    return key


class Reads:
    """The steps of one trace.

    Args:
        is_fixed: Tells the further objects that must be the very same ones, such as `F.relu`.
    """

    def __init__(self, is_fixed: Callable[[Any], bool]) -> None:
        self._is_fixed = is_fixed
        self._steps: list[_Step] = []
        self._found: dict[tuple[Reader, int, Any], Found] = {}

    def read(self, reader: Reader, parent: Found, key: Any = None) -> Found:
        """Return `reader(parent.value, key)`.

        From now on it must be the same, or of the same type.
        """
        name = reader, parent.place, key
        if name not in self._found:
            value = reader(parent.value, key)
            fixed = isinstance(value, type | ModuleType | CodeType | enum.Enum)
            by_type = not (fixed or is_data(value) or self._is_fixed(value))
            expected = type(value) if by_type else value
            self._steps.append(_Step(reader, parent.place, key, by_type, is_data(value), expected))
            self._found[name] = Found(len(self._steps), value)
        return self._found[name]

    def pin(self, fixed: Any) -> Found:
        """Return one place for a class, so that all of its instances share the steps from there."""
        return self.read(_itself, Found(0, None), fixed)

    def finish(self) -> Repeat:
        """Let go of the model, and give the function that takes the steps again."""
        self._found.clear()
        assert extension is not None
        return extension.Reads(self._steps, readers).repeat
