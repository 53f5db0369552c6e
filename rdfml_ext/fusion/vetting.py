"""Which functions and which instructions may run in the sandbox."""

import dis
import functools
import itertools
import math
import operator
from collections.abc import Callable
from types import (
    CodeType,
    SimpleNamespace,
)
from typing import Any

import torch
from torch import nn

from rdfml_ext._support import torch_internals
from rdfml_ext.fusion.symbols import (
    is_known,
)

# These reach an object only through its special methods, which the stand-ins define.
PURE = (
    *(abs, all, any, bool, dict, divmod, enumerate, filter, float, getattr, hasattr, int, iter),
    *(len, list, map, max, min, next, range, reversed, round, slice, sorted, str, sum, tuple, zip),
    *(set, math.ceil, math.floor, math.log, math.prod, math.sqrt, operator.index, itertools.islice),
)
QUERIES = (torch.is_grad_enabled, torch.is_autocast_enabled, *torch_internals.STATE_QUERIES)
NAMESPACE_LOOKUP = SimpleNamespace.__getattribute__
_FIXED = {
    id(function)
    for function in (
        *PURE,
        *QUERIES,
        isinstance,
        torch_internals.log_api_usage,
        torch_internals.traceable_assert,
        nn.Module.__call__,
        nn.Module.__getattr__,
        object.__getattribute__,
        NAMESPACE_LOOKUP,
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
TRANSPARENT: set[int] = set()


def transparent(function: Callable[..., Any]) -> Callable[..., Any]:
    """Mark `function(callee, *args, **kwargs)` as having the effect of calling `callee`."""
    _FIXED.add(id(function))
    TRANSPARENT.add(id(function))
    return function


def is_fixed(value: Any) -> bool:
    """Say whether the sandbox knows this very object."""
    return id(value) in _FIXED or is_known(value)


@functools.lru_cache(4096)
def fault_in(code: CodeType, outer: tuple[str, ...]) -> str | None:
    """Return what the code does that no stand-in would notice.

    `outer` names its closure's variables.
    """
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
    inner = (fault_in(item, outer) for item in code.co_consts if isinstance(item, CodeType))
    return next(filter(None, inner), None)
