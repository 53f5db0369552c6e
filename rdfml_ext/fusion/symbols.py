"""Stand-ins for tensors and their sizes, which record what is done to them."""

import functools
import math
import operator
from collections.abc import Callable
from typing import Any, NoReturn

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.fusion import operations
from rdfml_ext.fusion.graph import Call, Graph, Value, replace, values_in
from rdfml_ext.fusion.reads import Found, Reads, is_data


class UntraceableError(Exception):
    """The code does something that a graph cannot stand for. The message completes "It ..."."""


def refuse(what: str) -> NoReturn:
    raise UntraceableError(what)


class StandIn:
    """Refuses whatever Python would otherwise answer for it. Its own state is out of sight."""

    def __init__(self, *state: Any) -> None:
        object.__setattr__(self, "state", state)

    def __getattribute__(self, name: str) -> Any:
        refuse(f"reads .{name} of a value that is not known in advance")

    def __setattr__(self, name: str, value: Any = None) -> None:
        refuse(f"changes the attribute .{name}")

    __delattr__ = __setattr__

    def __repr__(self, *_: Any) -> Any:
        refuse("prints, compares or branches on a value that is not known in advance")

    __bool__ = __eq__ = __ne__ = __hash__ = __format__ = __repr__


def state_of(stand_in: StandIn) -> tuple[Any, ...]:
    return object.__getattribute__(stand_in, "state")


class _Slot:
    """One tensor, whose value changes when it is written to."""

    def __init__(self, value: Value, kind: type = Tensor) -> None:
        self.value = value
        self.kind = kind


class Fact(StandIn):
    """A tensor's type or device, which may only be handed on to a tensor function."""


class Size(StandIn):
    """One of a tensor's sizes. Handing it on leaves the trace good for any size."""

    def __index__(self) -> int:
        recorder, value, axis = state_of(self)
        return recorder.size(value, axis)


def _computing(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(*args: Any) -> Any:
        numbers = [operator.index(arg) if type(arg) is Size else arg for arg in args]
        return function(*reversed(numbers)) if reflected else function(*numbers)

    return method


for _name in "add", "sub", "mul", "truediv", "floordiv", "mod", "pow":
    setattr(Size, f"__{_name}__", _computing(getattr(operator, _name)))
    setattr(Size, f"__r{_name}__", _computing(getattr(operator, _name), reflected=True))
for _name in "eq", "ne", "lt", "le", "gt", "ge", "neg":
    setattr(Size, f"__{_name}__", _computing(getattr(operator, _name)))
for _function in bool, int, float, format, repr, math.ceil, math.floor:
    setattr(Size, f"__{_function.__name__}__", _computing(_function))


class Symbol(StandIn):
    """A tensor."""

    def __getattribute__(self, name: str) -> Any:
        recorder, slot = state_of(self)
        if name in ("dtype", "device"):
            return Fact(slot.value, name)
        if name in ("ndim", "dim"):
            rank = recorder.rank(slot.value)
            return rank if name == "ndim" else lambda: rank
        if name in ("shape", "size"):
            shape = tuple(Size(recorder, slot.value, i) for i in range(recorder.rank(slot.value)))
            return shape if name == "shape" else lambda dim=slice(None): shape[dim]
        if name == "__class__":  # `isinstance` asks, even of our own code.
            return Symbol
        method = getattr(Tensor, name, None)
        if not is_known(method):
            refuse(f"uses Tensor.{name}")
        return lambda *args, **kwargs: recorder.call(method, self, *args, **kwargs)

    def __len__(self) -> int:
        return operator.index(self.shape[0])

    def __iter__(self) -> Any:
        refuse("loops over a tensor")

    def __setitem__(self, *_: Any) -> None:
        refuse("assigns to part of a tensor")


def _recording(function: Callable[..., Any], reflected: bool = False) -> Callable[..., Any]:
    def method(self: Symbol, *others: Any) -> Any:
        args = (*others, self) if reflected else (self, *others)
        return state_of(self)[0].call(function, *args)

    return method


for _name in "add", "sub", "mul", "truediv", "pow", "matmul":
    setattr(Symbol, f"__{_name}__", _recording(getattr(operator, _name)))
    setattr(Symbol, f"__r{_name}__", _recording(getattr(operator, _name), reflected=True))
    _in_place = getattr(Tensor, f"{_name.removeprefix('true')}_", operator.matmul)
    setattr(Symbol, f"__i{_name}__", _recording(_in_place))
for _name in "neg", "getitem":
    setattr(Symbol, f"__{_name}__", _recording(getattr(operator, _name)))


def is_known(function: Any) -> bool:
    return type(function) in _ROUTINES and function in operations.KNOWN


_ROUTINES = set(map(type, operations.KNOWN))


def _size(tensor: Tensor, axis: int) -> int:
    return tensor.size(axis)


def _shape(tensor: Tensor, _: None) -> torch.Size:
    return tensor.shape


def _rank(tensor: Tensor, _: None) -> int:
    return tensor.dim()


def _blank(shape: Any) -> Tensor:
    return torch.zeros((), dtype=torch.float32).expand(shape)


class Recorder:
    """Builds a graph from the calls that are made on its symbols."""

    def __init__(self, reads: Reads) -> None:
        self.graph = Graph()
        self._reads = reads
        self._sources: dict[Value, Found] = {}
        self._makers: dict[Value, Call] = {}
        self._ranks: dict[Value, int] = {}  # Those that are known without an example.
        self._examples: dict[Value, Any] = {}

    def input(self, found: Found) -> Value:
        value = self.graph.add_input(found.place)
        self._sources[value] = found
        return value

    def tensor(self, found: Found) -> Symbol:
        return Symbol(self, _Slot(self.input(found), type(found.value)))

    def call(self, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Record a known function, and return what stands for its result."""
        name = operations.name_of(function)
        if not args or "out" in kwargs or _gives_indices(name, args, kwargs):
            refuse(f"calls {name} in a form that is not known")
        if name in operations.DROPOUTS and self._drops_nothing(function, args, kwargs):
            return args[0]
        encoded, keywords = self.encode(args), self.encode(kwargs)
        if not values_in(encoded):
            refuse(f"calls {name} without a tensor")
        if name == "getitem" and _holds_tensor(args[1]):
            refuse("indexes by a tensor")
        call = self.add(function, encoded, keywords)
        if call.in_place:
            state_of(args[0])[1].value = call.result
            return args[0]
        if name not in operations.SPLITS:
            return Symbol(self, _Slot(call.result))
        places = range(len(self._example(call.result)))
        parts = (self.add(operator.getitem, (call.result, i), {}) for i in places)
        return tuple(Symbol(self, _Slot(part.result)) for part in parts)

    def encode(self, item: Any) -> Any:
        """Arguments in terms of the graph's values."""
        kind = type(item)
        if kind is Symbol:
            return state_of(item)[1].value
        if kind is Size:
            return self.add(Tensor.size, state_of(item)[1:], {}).result
        if kind is Fact:
            return self.add(getattr, state_of(item), {}).result
        if is_data(item):
            return item
        if kind is slice:
            return slice(*self.encode((item.start, item.stop, item.step)))
        if kind is dict:
            return {key: self.encode(part) for key, part in item.items()}
        if kind is tuple or issubclass(kind, list):
            return (tuple if kind is tuple else list)(map(self.encode, item))
        refuse("hands a tensor function something that is neither a tensor nor a constant")

    def rank(self, value: Value) -> int:
        if value in self._sources:
            return self._reads.read(_rank, self._sources[value]).value
        return self._ranks[value] if value in self._ranks else self._example(value).dim()

    def size(self, value: Value, axis: int) -> int:
        """The trace is from now on good only for the sizes that this one follows from."""
        if value in self._sources:
            return self._reads.read(_size, self._sources[value], axis).value
        return self._example(value).size(axis)

    def add(self, function: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Call:
        call = self.graph.add_call(function, args, kwargs)
        self._makers[call.result] = call
        deciding = call.operands if call.name in operations.BROADCAST else call.operands[:1]
        if call.name in operations.KEEP_RANK | operations.BROADCAST and all(
            value in self._sources or value in self._ranks for value in deciding
        ):
            self._ranks[call.result] = max(map(self.rank, deciding))
        return call

    def _drops_nothing(self, function: Any, args: Any, kwargs: dict[str, Any]) -> bool:
        """Outside training, dropout returns the very tensor that it was given."""
        setting = functools.partial(operations.argument, function, args, kwargs)
        if setting("training") is not False or not 0 <= setting("p") <= 1:
            return False
        return function is not F.dropout2d or self.rank(self.encode(args[0])) == 4

    def _example(self, value: Value) -> Any:
        """Zeros of the value's shape. Nothing is written, drawn or multiplied to find it."""
        for earlier in (*self._sources, *self._makers):
            if earlier not in self._examples:
                self._examples[earlier] = self._make_example(earlier)
        return self._examples[value]

    def _make_example(self, value: Value) -> Any:
        if value in self._sources:
            source = self._sources[value]
            is_tensor = isinstance(source.value, Tensor)
            return _blank(self._reads.read(_shape, source).value) if is_tensor else None
        call = self._makers[value]
        args, kwargs = replace((call.args, call.kwargs), Value, self._examples.__getitem__)
        if call.in_place or call.name in operations.KEEP_SHAPE or call.name == "measure":
            return args[0]
        if call.name == "conv2d" and args[0].dim() == 4:
            empty = call.function(args[0][:0], *args[1:], **kwargs)
            return _blank((len(args[0]), *empty.shape[1:]))
        result = call.function(*args, **kwargs)
        return _blank(result.shape) if isinstance(result, Tensor) else result


def _gives_indices(name: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    place = {"max_pool2d": 6, "adaptive_max_pool2d": 2}.get(name, len(args))
    return any(args[place:]) or bool(kwargs.get("return_indices"))


def _holds_tensor(index: Any) -> bool:
    found: list[Symbol] = []
    replace(index, Symbol, found.append)
    return bool(found)
