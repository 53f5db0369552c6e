"""The tensor functions that a graph may hold, and what each is known to do.

None of them runs Python code of the user's, and the shape of each one's result follows from the
shapes of its arguments.
"""

import enum
import inspect
import operator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


class Role(enum.Enum):
    CONVOLUTION = enum.auto()
    BATCH_NORM = enum.auto()
    # Its values do not depend on the layout. From contiguous tensors it makes a new contiguous one.
    INDIFFERENT = enum.auto()
    # It reads a size, a type or a device, and no values.
    QUESTION = enum.auto()
    # It may make a view, or draw random numbers in memory order, so it needs the true layout.
    OTHER = enum.auto()


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_UNARY = _names("""
    abs celu elu exp gelu hardsigmoid hardswish hardtanh leaky_relu log mish neg relu relu6 rsqrt
    selu sigmoid silu softplus sqrt square tanh
""")
_BROADCASTING = _names("add clamp clamp_max clamp_min clip div mul pow sub truediv")
_SPATIAL = _names("adaptive_avg_pool2d adaptive_max_pool2d avg_pool2d interpolate max_pool2d pad")
_JOINS = _names("cat concat")
_REDUCTIONS = _names("amax amin mean sum")
DROPOUTS = _names("alpha_dropout dropout dropout2d")
_OTHERS_OF_THE_SAME_SHAPE = _names("""
    bernoulli bfloat16 clone contiguous detach double float group_norm half layer_norm log_softmax
    normalize prelu softmax to type_as zero
""")
_OTHERS = _names("""
    channel_shuffle conv1d expand expand_as flatten flip getitem linear matmul narrow new_empty
    new_ones new_zeros ones_like permute pixel_shuffle repeat reshape reshape_as roll squeeze stack
    transpose unflatten unfold unsqueeze view view_as zeros_like
""")
SPLITS = _names("chunk split unbind")

KEEP_SHAPE = _UNARY | DROPOUTS | _OTHERS_OF_THE_SAME_SHAPE | {"batch_norm"}
KEEP_RANK = KEEP_SHAPE | _SPATIAL | _JOINS | {"conv2d"}
BROADCAST = _BROADCASTING

_ROLES = {
    "conv2d": Role.CONVOLUTION,
    "batch_norm": Role.BATCH_NORM,
    **dict.fromkeys(_UNARY | _BROADCASTING | _SPATIAL | _JOINS | _REDUCTIONS, Role.INDIFFERENT),
    **dict.fromkeys(("size", "sym_size", "getattr"), Role.QUESTION),
}

# Each function under its name, which ends in an underscore if it writes to its first argument.
KNOWN: dict[Any, str] = {
    getattr(owner, name): name
    for stem in KEEP_RANK | _BROADCASTING | _REDUCTIONS | _OTHERS | SPLITS
    for name in (stem, f"{stem}_")
    for owner in (F, torch, Tensor, operator)
    if inspect.isroutine(getattr(owner, name, None))
}
del KNOWN[operator.concat]


def name_of(function: Any) -> str:
    """Return one name for all spellings of a call, such as `F.relu` and `Tensor.relu`."""
    return KNOWN.get(function) or function.__name__.partition(".")[0]


def role_of(name: str) -> Role:
    return _ROLES.get(name, Role.OTHER)


def argument(function: Any, args: tuple[Any, ...], kwargs: dict[str, Any], name: str) -> Any:
    """Return what a function that is written in Python gets under `name`.

    None if it has no such name.
    """
    if name in kwargs or not inspect.isfunction(function):
        return kwargs.get(name)
    code = function.__code__
    names = code.co_varnames[: code.co_argcount]
    if name not in names:
        return None
    place = names.index(name)
    return args[place] if place < len(args) else function.__defaults__[place - len(names)]  # type: ignore[index]
