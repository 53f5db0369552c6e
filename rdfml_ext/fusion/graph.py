"""A forward pass as a list of tensor calls."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

from rdfml_ext.fusion import operations
from rdfml_ext.fusion.operations import Role


@dataclass(frozen=True, eq=False)
class Value:
    """An input or a result. A call that writes to a tensor gives it a new value."""

    index: int


def replace(item: Any, kind: type, by: Callable[[Any], Any]) -> Any:
    """Return `item`, with each instance of exactly `kind` in its containers replaced."""
    own = type(item)
    if own is kind:
        return by(item)
    if own is tuple or own is list:
        return own([replace(part, kind, by) for part in item])
    if own is dict:
        return {key: replace(part, kind, by) for key, part in item.items()}
    if own is slice:
        return slice(*replace((item.start, item.stop, item.step), kind, by))
    return item


def values_in(item: Any) -> list[Value]:
    found: list[Value] = []
    replace(item, Value, found.append)
    return found


@dataclass(eq=False)
class Call:
    """One call of a function.

    Attributes:
        name: The function's, without the underscore of one that works in place.
        in_place: Whether the result is the first argument, written to.
        operands: The values among the arguments, in their order.
    """

    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Value
    name: str
    role: Role
    in_place: bool
    operands: list[Value]


@dataclass
class Graph:
    """What a forward pass does, from the tensors that it is given or reads to what it returns.

    Attributes:
        inputs: Each input's value, and its place in the list that a plan is called with.
        opening, closing: Inputs that are hooks, to be called before and after all else.
    """

    inputs: dict[Value, int] = field(default_factory=dict)
    calls: list[Call] = field(default_factory=list)
    output: Any = None
    opening: list[Value] = field(default_factory=list)
    closing: list[Value] = field(default_factory=list)

    def __len__(self) -> int:
        return len(self.inputs) + len(self.calls)

    def add_input(self, place: int) -> Value:
        value = Value(len(self))
        self.inputs[value] = place
        return value

    def add_call(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        name = operations.name_of(function)
        in_place = name.endswith("_") or operations.argument(function, args, kwargs, "inplace")
        name = name.removesuffix("_")
        operands = values_in((args, kwargs))
        role = Role.OTHER if "out" in kwargs else operations.role_of(name)
        call = Call(function, args, kwargs, Value(len(self)), name, role, bool(in_place), operands)
        self.calls.append(call)
        return call

    def uses(self) -> Iterator[tuple[Value, Call]]:
        return ((value, call) for call in self.calls for value in call.operands)
