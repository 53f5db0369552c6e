"""Running a model's Python code where it can reach nothing but constants and stand-ins.

Its `self`, arguments, globals, defaults and closures are all replaced. So it cannot change the
model or anything else, it cannot draw a random number or read a clock, and all that it does read is
noted. Any attempt at more ends the trace, before it has had an effect.
"""

import abc
import builtins
import dis
import enum
import functools
import itertools
import math
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import (
    CellType,
    CodeType,
    FunctionType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import Tensor, nn

from rdfml_ext._support import torch_internals
from rdfml_ext.nn.fusion.reads import Found, Reads, is_data
from rdfml_ext.nn.fusion.symbols import (
    Fact,
    Recorder,
    Size,
    StandIn,
    Symbol,
    is_known,
    refuse,
    state_of,
)

_ABSENT = enum.Enum("_Absent", "ABSENT").ABSENT  # type: ignore[attr-defined]
# These reach an object only through its special methods, which the stand-ins define.
_PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int, iter),
    *(len, list, map, max, min, next, range, reversed, round, slice, sorted, str, sum, tuple, zip),
    *(set, math.ceil, math.floor, math.log, math.prod, math.sqrt, operator.index, itertools.islice),
)
_QUERIES = (torch.is_grad_enabled, torch.is_autocast_enabled, *torch_internals.STATE_QUERIES)
_NAMESPACE_LOOKUP = SimpleNamespace.__getattribute__
_FIXED = {
    id(function)
    for function in (
        *_PURE,
        *_QUERIES,
        isinstance,
        torch_internals.log_api_usage,
        torch_internals.traceable_assert,
        nn.Module.__call__,
        nn.Module.__getattr__,
        object.__getattribute__,
        _NAMESPACE_LOOKUP,
    )
}
# A handler could swallow a refusal. Patterns and imports look past the stand-ins.
_REFUSED_INSTRUCTIONS = {
    "PUSH_EXC_INFO": "has a `with` or `try` block",
    "STORE_GLOBAL": "changes a global",
    "DELETE_GLOBAL": "changes a global",
    "IMPORT_NAME": "imports a module",
    "MATCH_CLASS": "has a `match` statement",
    "MATCH_MAPPING": "has a `match` statement",
    "MATCH_SEQUENCE": "has a `match` statement",
}
_LARGEST_CONTAINER = 1024
_transparent: set[int] = set()


def transparent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function(callee, *args, **kwargs)` as having the effect of calling `callee`."""
    _FIXED.add(id(function))
    _transparent.add(id(function))
    return function


def is_fixed(value: Any) -> bool:
    """Whether the sandbox knows this very object."""
    return id(value) in _FIXED or is_known(value)


@functools.lru_cache(4096)
def _fault(code: CodeType, outer: tuple[str, ...]) -> str | None:
    """What the code does that no stand-in would notice. `outer` names its closure's variables."""
    previous = ""
    for instruction in dis.get_instructions(code):
        name = instruction.opname
        if name in _REFUSED_INSTRUCTIONS:
            return _REFUSED_INSTRUCTIONS[name]
        if name in ("STORE_DEREF", "DELETE_DEREF") and instruction.argval in outer:
            return "changes a nonlocal variable"
        if name == "IS_OP" and (previous != "LOAD_CONST" or instruction.is_jump_target):
            return "compares objects by identity"
        previous = name
    inner = (_fault(item, outer) for item in code.co_consts if isinstance(item, CodeType))
    return next(filter(None, inner), None)


# Readers. None runs any code of the model's.


def _entry(table: dict[Any, Any], key: Any) -> Any:
    return dict.get(table, key, _ABSENT)


def _inherited(kind: type, key: tuple[str, type | None]) -> Any:
    """A class's attribute as it is stored. With a class in `key`, as `super` there finds it."""
    name, after = key
    order = kind.__mro__ if after is None else kind.__mro__[kind.__mro__.index(after) + 1 :]
    for ancestor in order:
        if name in (members := vars(ancestor)):
            return members[name]
    return _ABSENT


def _own_table(owner: Any, _: None) -> Any:
    return object.__getattribute__(owner, "__dict__")


def _length(container: Any, _: None) -> int:
    return len(container)


def _keys(table: dict[Any, Any], _: None) -> tuple[Any, ...]:
    return tuple(table)


def _free_variable(function: FunctionType, index: int) -> Any:
    try:
        return function.__closure__[index].cell_contents  # type: ignore[index]
    except ValueError:
        return _ABSENT


def _answer(_: Any, query: Callable[[], Any]) -> Any:
    return query()


def _changes_container(*_: Any, **__: Any) -> Any:
    refuse("changes a list or a dictionary that it did not make")


class _List(list[Any]):
    append = extend = insert = pop = remove = clear = sort = reverse = _changes_container
    __setitem__ = __delitem__ = __iadd__ = __imul__ = _changes_container


class _Dict(dict[Any, Any]):
    pop = popitem = clear = update = setdefault = _changes_container
    __setitem__ = __delitem__ = __ior__ = _changes_container


class _Globals(dict[str, Any]):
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


class _Super(StandIn):
    def __getattribute__(self, name: str) -> Any:
        sandbox, found, after = state_of(self)
        member = sandbox.inherited(found, name, after)
        return (
            refuse(f"needs super().{name}")
            if member.value is _ABSENT
            else sandbox.bind(member, found)
        )


class Sandbox:
    """Makes the stand-ins of one trace, and answers for them.

    Args:
        call_layer: Traces what `nn.Module.__call__` does, given the module, arguments and keywords.
    """

    def __init__(self, reads: Reads, recorder: Recorder, call_layer: Callable[..., Any]) -> None:
        self._reads = reads
        self._read = reads.read
        self._recorder = recorder
        self._call_layer = call_layer
        self._stand_ins: dict[int, Any] = {}

    def stand_in(self, found: Found) -> Any:
        if found.place not in self._stand_ins:
            self._stand_ins[found.place] = self._new_stand_in(found)
        return self._stand_ins[found.place]

    def _new_stand_in(self, found: Found) -> Any:
        value, kind = found.value, type(found.value)
        if is_data(value):
            return value
        if kind is Tensor or kind is nn.Parameter:
            return self._recorder.tensor(found)
        if isinstance(value, Tensor) and torch_internals.is_on_custom_device(value):
            return self._recorder.tensor(found)
        if kind in (tuple, list):
            items = self._items(found, range(self._read(_length, found).value))
            return tuple(items) if kind is tuple else _List(items)
        if kind in (dict, OrderedDict) and is_data(keys := self._read(_keys, found).value):
            return _Dict(zip(keys, self._items(found, keys), strict=True))
        return Object(self, found)

    def _items(self, container: Found, keys: Any) -> list[Any]:
        if len(keys) > _LARGEST_CONTAINER:
            refuse("reads a long list or dictionary")
        return [self.stand_in(self._read(operator.getitem, container, key)) for key in keys]

    # Attributes, found as Python finds them

    def inherited(self, owner: Found, name: str, after: type | None = None) -> Found:
        return self._read(_inherited, self._reads.pin(type(owner.value)), (name, after))

    def attribute(self, owner: Found, name: str) -> Any:
        value = owner.value
        if name == "__class__":
            return self.stand_in(self._reads.pin(type(value)))
        if isinstance(value, ModuleType):
            return self._present(self._own(self._reads.pin(value), name), name)
        if isinstance(value, type):
            return self._class_attribute(self._reads.pin(value), name)
        if isinstance(value, FunctionType) and name in ("__name__", "__module__"):
            return self.stand_in(self._read(getattr, owner, name))
        return self.bind(self.inherited(owner, "__getattribute__"), owner)(name)

    def _instance_attribute(self, owner: Found, name: str) -> Any:
        member = self.inherited(owner, name)
        if hasattr(type(member.value), "__set__"):
            return self.bind(member, owner)
        if (own := self._own(owner, name)).value is not _ABSENT:
            return self.stand_in(own)
        if member.value is not _ABSENT:
            return self.bind(member, owner)
        return self._missing_attribute(owner, name)

    def _own(self, owner: Found, name: str) -> Found:
        return self._read(_entry, self._read(_own_table, owner), name)

    def _present(self, found: Found, name: str) -> Any:
        return refuse(f"needs {name}") if found.value is _ABSENT else self.stand_in(found)

    def _class_attribute(self, kind: Found, name: str) -> Any:
        member = self._read(_inherited, kind, (name, None))
        if type(member.value) in (staticmethod, classmethod):
            return self._bind_to_class(member, kind)
        return self._present(member, name)

    def _missing_attribute(self, owner: Found, name: str) -> Any:
        fallback = self.inherited(owner, "__getattr__")
        if fallback.value is nn.Module.__getattr__:
            for table in torch_internals.MEMBER_TABLES:
                found = self._read(_entry, self._own(owner, table), name)
                if found.value is not _ABSENT:
                    return self.stand_in(found)
        elif fallback.value is not _ABSENT:
            refuse(f"reads .{name} through {type(owner.value).__name__}.__getattr__")
        raise AttributeError(name)

    def bind(self, member: Found, owner: Found) -> Any:
        kind = type(member.value)
        if member.value is object.__getattribute__ or member.value is _NAMESPACE_LOOKUP:
            return functools.partial(self._instance_attribute, owner)
        if kind is FunctionType:
            return self._bound(member, owner)
        if kind is property:
            return self._bound(self._read(getattr, member, "fget"), owner)()
        if kind in (staticmethod, classmethod):
            return self._bind_to_class(member, self._reads.pin(type(owner.value)))
        if hasattr(kind, "__get__"):
            refuse(f"uses a {kind.__name__} of {type(owner.value).__name__}")
        return self.stand_in(member)

    def _bind_to_class(self, member: Found, kind: Found) -> Any:
        function = self._read(getattr, member, "__func__")
        is_static = type(member.value) is staticmethod
        return self.stand_in(function) if is_static else self._bound(function, kind)

    def _bound(self, function: Found, owner: Found) -> Any:
        return _Method(self, function, self.stand_in(owner))

    def special_method(self, owner: Found, name: str) -> Any:
        member = self.inherited(owner, name)
        return None if member.value is _ABSENT else self.bind(member, owner)

    # Calls

    def call(self, callee: Found, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function, kind = callee.value, type(callee.value)
        if is_fixed(function) or function is super:
            return self._call_fixed(callee, args, kwargs)
        if kind is FunctionType:
            return self._confined(callee)(*args, **kwargs)
        if kind is MethodType:
            inner, owner = (self._read(getattr, callee, name) for name in ("__func__", "__self__"))
            return self._bound(inner, owner)(*args, **kwargs)
        if kind is functools.partial:
            inner, first, keywords = (
                self.stand_in(self._read(getattr, callee, name))
                for name in ("func", "args", "keywords")
            )
            return inner(*first, *args, **{**keywords, **kwargs})
        if type(self.inherited(callee, "__call__").value) is not FunctionType:
            refuse(f"calls {getattr(function, '__name__', kind.__name__)}")
        return self.special_method(callee, "__call__")(*args, **kwargs)

    def _call_fixed(self, callee: Found, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        function = callee.value
        if function is nn.Module.__call__:
            return self._call_layer(state_of(args[0])[1], args[1:], kwargs)
        if is_known(function):
            return self._recorder.call(function, *args, **kwargs)
        if id(function) in _transparent:
            return args[0](*args[1:], **kwargs)
        if function in _PURE:
            return function(*args, **kwargs)
        if function in _QUERIES and not args and not kwargs:
            return self._read(_answer, Found(0, None), function).value
        if function is isinstance:
            return _is_instance(*args)
        if function is super:
            return self._super(*args)
        if function is torch_internals.log_api_usage:
            return None
        if function is torch_internals.traceable_assert and args[0]:
            return None
        refuse(f"calls {function.__name__}")

    def _super(self, kind: Any = None, owner: Any = None) -> _Super:
        if kind is None:  # Like Python's own, it then looks into the calling function.
            frame = sys._getframe()
            while type(frame.f_globals) is not _Globals:
                frame = frame.f_back  # type: ignore[assignment]
            kind = frame.f_locals["__class__"]
            owner = frame.f_locals[frame.f_code.co_varnames[0]]
        return _Super(self, state_of(owner)[1], state_of(kind)[1].value)

    def _confined(self, function: Found) -> FunctionType:
        """The same code, with stand-ins for all that it refers to."""

        def part(name: str) -> Found:
            return self._read(getattr, function, name)

        code = part("__code__").value
        if fault := _fault(code, code.co_freevars):
            refuse(f"{fault}, in {code.co_qualname}")

        def look_up(name: str) -> Any:
            found = self._read(_entry, part("__globals__"), name)
            if found.value is _ABSENT:
                found = self._own(self._reads.pin(builtins), name)
            return self._present(found, name)

        variables = (self._read(_free_variable, function, i) for i in range(len(code.co_freevars)))
        closure = tuple(CellType(self.stand_in(found)) for found in variables)
        defaults = self.stand_in(part("__defaults__"))
        confined = FunctionType(code, _Globals(look_up), code.co_name, defaults, closure)
        if code.co_kwonlyargcount:
            confined.__kwdefaults__ = dict(self.stand_in(part("__kwdefaults__")) or {})
        return confined


class _Method(StandIn):
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        sandbox, function, owner = state_of(self)
        return sandbox.call(function, (owner, *args), kwargs)


def _is_instance(item: Any, wanted: Any) -> bool:
    if type(wanted) is tuple:
        return any(_is_instance(item, one) for one in wanted)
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
    elif kind in (Fact, _Method, _Super) or (kind is _Dict and wanted is OrderedDict):
        refuse("asks for a type that is not known in advance")
    return issubclass(kind, wanted)
