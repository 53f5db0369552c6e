"""Running a model's Python code where it can reach nothing but constants and stand-ins.

Its `self`, arguments, globals, defaults and closures are all replaced. So it cannot change the
model or anything else, it cannot draw a random number or read a clock, and all that it does read is
noted. Any attempt at more ends the trace, before it has had an effect.
"""

import builtins
import functools
import operator
import sys
from collections import OrderedDict
from collections.abc import Callable
from types import (
    CellType,
    FunctionType,
    MethodType,
    ModuleType,
)
from typing import Any

from torch import Tensor, nn

from rdfml_ext._support import torch_internals
from rdfml_ext.fusion import readers
from rdfml_ext.fusion.objects import (
    Globals,
    Method,
    Object,
    ReadOnlyDict,
    ReadOnlyList,
    Super,
    is_instance,
)
from rdfml_ext.fusion.readers import ABSENT
from rdfml_ext.fusion.reads import Found, Reads, is_data
from rdfml_ext.fusion.symbols import (
    Recorder,
    is_known,
    refuse,
    state_of,
)
from rdfml_ext.fusion.vetting import (
    NAMESPACE_LOOKUP,
    PURE,
    QUERIES,
    TRANSPARENT,
    fault_in,
    is_fixed,
)

_LARGEST_CONTAINER = 1024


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
            items = self._items(found, range(self._read(readers.length, found).value))
            return tuple(items) if kind is tuple else ReadOnlyList(items)
        if kind in (dict, OrderedDict) and is_data(keys := self._read(readers.keys, found).value):
            return ReadOnlyDict(zip(keys, self._items(found, keys), strict=True))
        return Object(self, found)

    def _items(self, container: Found, keys: Any) -> list[Any]:
        if len(keys) > _LARGEST_CONTAINER:
            refuse("reads a long list or dictionary")
        return [self.stand_in(self._read(operator.getitem, container, key)) for key in keys]

    # Attributes, found as Python finds them

    def inherited(self, owner: Found, name: str, after: type | None = None) -> Found:
        return self._read(readers.inherited, self._reads.pin(type(owner.value)), (name, after))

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
        if (own := self._own(owner, name)).value is not ABSENT:
            return self.stand_in(own)
        if member.value is not ABSENT:
            return self.bind(member, owner)
        return self._missing_attribute(owner, name)

    def _own(self, owner: Found, name: str) -> Found:
        return self._read(readers.entry, self._read(readers.own_table, owner), name)

    def _present(self, found: Found, name: str) -> Any:
        return refuse(f"needs {name}") if found.value is ABSENT else self.stand_in(found)

    def _class_attribute(self, kind: Found, name: str) -> Any:
        member = self._read(readers.inherited, kind, (name, None))
        if type(member.value) in (staticmethod, classmethod):
            return self._bind_to_class(member, kind)
        return self._present(member, name)

    def _missing_attribute(self, owner: Found, name: str) -> Any:
        fallback = self.inherited(owner, "__getattr__")
        if fallback.value is nn.Module.__getattr__:
            for table in torch_internals.MEMBER_TABLES:
                found = self._read(readers.entry, self._own(owner, table), name)
                if found.value is not ABSENT:
                    return self.stand_in(found)
        elif fallback.value is not ABSENT:
            refuse(f"reads .{name} through {type(owner.value).__name__}.__getattr__")
        raise AttributeError(name)

    def bind(self, member: Found, owner: Found) -> Any:
        kind = type(member.value)
        if member.value is object.__getattribute__ or member.value is NAMESPACE_LOOKUP:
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
        return Method(self, function, self.stand_in(owner))

    def special_method(self, owner: Found, name: str) -> Any:
        member = self.inherited(owner, name)
        return None if member.value is ABSENT else self.bind(member, owner)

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
        if id(function) in TRANSPARENT:
            return args[0](*args[1:], **kwargs)
        if function in PURE:
            return function(*args, **kwargs)
        if function in QUERIES and not args and not kwargs:
            return self._read(readers.answer, Found(0, None), function).value
        if function is isinstance:
            return is_instance(*args)
        if function is super:
            return self._super(*args)
        if function is torch_internals.log_api_usage:
            return None
        if function is torch_internals.traceable_assert and args[0]:
            return None
        refuse(f"calls {function.__name__}")

    def _super(self, kind: Any = None, owner: Any = None) -> Super:
        if kind is None:  # Like Python's own, it then looks into the calling function.
            frame = sys._getframe()
            while type(frame.f_globals) is not Globals:
                frame = frame.f_back  # type: ignore[assignment]
            kind = frame.f_locals["__class__"]
            owner = frame.f_locals[frame.f_code.co_varnames[0]]
        return Super(self, state_of(owner)[1], state_of(kind)[1].value)

    def _confined(self, function: Found) -> FunctionType:
        """Return the same code, with stand-ins for all that it refers to."""

        def part(name: str) -> Found:
            return self._read(getattr, function, name)

        code = part("__code__").value
        if fault := fault_in(code, code.co_freevars):
            refuse(f"{fault}, in {code.co_qualname}")

        def look_up(name: str) -> Any:
            found = self._read(readers.entry, part("__globals__"), name)
            if found.value is ABSENT:
                found = self._own(self._reads.pin(builtins), name)
            return self._present(found, name)

        variables = (
            self._read(readers.free_variable, function, i) for i in range(len(code.co_freevars))
        )
        closure = tuple(CellType(self.stand_in(found)) for found in variables)
        defaults = self.stand_in(part("__defaults__"))
        confined = FunctionType(code, Globals(look_up), code.co_name, defaults, closure)
        if code.co_kwonlyargcount:
            confined.__kwdefaults__ = dict(self.stand_in(part("__kwdefaults__")) or {})
        return confined
