"""Stand-ins for all that is not a tensor. Each hands what is asked of it to its sandbox."""

import abc
import enum
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.fusion.readers import ABSENT
from rdfml_ext.fusion.symbols import (
    Fact,
    Size,
    StandIn,
    Symbol,
    refuse,
    state_of,
)


def _changes_container(*_: Any, **__: Any) -> Any:
    refuse("changes a list or a dictionary that it did not make")


class ReadOnlyList(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _changes_container
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _changes_container


class ReadOnlyDict(dict[Any, Any]):
    pop = popitem = clear = update = setdefault = _changes_container
    __setitem__ = __delitem__ = __ior__ = _changes_container


class Globals(dict[str, Any]):
    def __init__(self, look_up: Callable[[str], Any]) -> None:
        super().__init__(__builtins__={})
        self._look_up = look_up

    def __missing__(self, name: str) -> Any:
        return self._look_up(name)


class Object(StandIn):
    """Any object but a tensor, a container or a constant. It can be read and called."""

    def __getattribute__(self, name: str) -> Any:
        sandbox, found = state_of(self)
        return sandbox.attribute(found, name)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, found = state_of(self)
        return sandbox.call(found, args, kwargs)

    def __bool__(self) -> bool:
        sandbox, found = state_of(self)
        for name in "__bool__", "__len__":
            if (method := sandbox.special_method(found, name)) is not None:
                return bool(method())
        return True

    def __eq__(self, other: Any) -> Any:
        """Only the members of an enumeration can be compared."""
        sides = [
            state_of(side)[1].value if type(side) is Object else side for side in (self, other)
        ]
        if not isinstance(sides[0], enum.Enum) or issubclass(type(sides[1]), StandIn):
            refuse("compares objects")
        return sides[0] == sides[1]

    def __ne__(self, other: Any) -> Any:
        return not self == other

    __hash__ = StandIn.__hash__


def _delegating(name: str) -> Callable[..., Any]:
    def method(self: Object, *args: Any) -> Any:
        sandbox, found = state_of(self)
        own = sandbox.special_method(found, name)
        return (
            refuse(f"needs {name} of a {type(found.value).__name__}") if own is None else own(*args)
        )

    return method


for _name in "__iter__", "__len__", "__getitem__", "__contains__":
    setattr(Object, _name, _delegating(_name))


class Super(StandIn):
    def __getattribute__(self, name: str) -> Any:
        sandbox, found, after = state_of(self)
        member = sandbox.inherited(found, name, after)
        return (
            refuse(f"needs super().{name}")
            if member.value is ABSENT
            else sandbox.bind(member, found)
        )


class Method(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, function, owner = state_of(self)
        return sandbox.call(function, (owner, *args), kwargs)


def is_instance(item: Any, wanted: Any) -> bool:
    if type(wanted) is tuple:
        return any(is_instance(item, one) for one in wanted)
    wanted = state_of(wanted)[1].value
    if type(wanted) not in (type, abc.ABCMeta, type(Tensor)) or wanted is torch.Size:
        refuse(f"asks whether something is a {wanted.__name__}")
    kind = type(item)
    if kind is Symbol:
        kind = state_of(item)[1].kind
    elif kind is Object:
        kind = type(state_of(item)[1].value)
    elif kind is Size:
        kind = int
    elif kind in (Fact, Method, Super) or (kind is ReadOnlyDict and wanted is OrderedDict):
        refuse("asks for a type that is not known in advance")
    return issubclass(kind, wanted)
