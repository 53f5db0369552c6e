"""The steps by which a trace reads objects. None runs any code of the model's.

The three commonest are also in csrc/reads.h.
"""

import enum
from collections.abc import Callable
from types import FunctionType
from typing import Any

ABSENT = enum.Enum("_Absent", "ABSENT").ABSENT  # type: ignore[attr-defined]


def entry(table: dict[Any, Any], key: Any) -> Any:
    return dict.get(table, key, ABSENT)


def inherited(kind: type, key: tuple[str, type | None]) -> Any:
    """A class's attribute as it is stored. With a class in `key`, as `super` there finds it."""
    name, after = key
    order = kind.__mro__ if after is None else kind.__mro__[kind.__mro__.index(after) + 1 :]
    for ancestor in order:
        if name in (members := vars(ancestor)):
            return members[name]
    return ABSENT


def own_table(owner: Any, _: None) -> Any:
    return object.__getattribute__(owner, "__dict__")


def any_filled(table: dict[Any, Any], names: tuple[str, ...]) -> bool:
    return any(dict.get(table, name) for name in names)


def length(container: Any, _: None) -> int:
    return len(container)


def keys(table: dict[Any, Any], _: None) -> tuple[Any, ...]:
    return tuple(table)


def free_variable(function: FunctionType, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents  # type: ignore[index]
    except ValueError:
        return ABSENT


def answer(_: Any, query: Callable[[], Any]) -> Any:
    return query()
