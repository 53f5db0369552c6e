"""The calls that take part in a pattern, under every name that models and traces know them by."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.ops.conv import Geometry
from rdfml_ext.ops.reference import BatchNorm

aten = torch.ops.aten


class Convolve(NamedTuple):
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry


class Normalise(NamedTuple):
    x: Tensor
    norm: BatchNorm


class Add(NamedTuple):
    x: Tensor
    other: Any
    inplace: bool


class Activate(NamedTuple):
    x: Tensor
    slope: float
    cap: float
    inplace: bool
    smooth: bool = False


class Pool(NamedTuple):
    x: Tensor
    window: int
    padding: int
    average: bool = False


Call = Convolve | Normalise | Add | Activate | Pool
# Takes a function's arguments. None means that no kernel covers them.
Reader = Callable[..., Call | None]


def _pair(value: Any) -> Any:
    return (value[0], value[-1]) if isinstance(value, (tuple, list)) else (value, value)


def _conv(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Call | None:
    if padding == "same":
        if _pair(stride) + _pair(dilation) != (1,) * 4 or not all(n % 2 for n in weight.shape[2:]):
            return None
        padding = [n // 2 for n in weight.shape[2:]]
    margins = _pair(0 if padding == "valid" else padding)
    return Convolve(input, weight, bias, Geometry(_pair(stride), margins, _pair(dilation), groups))


def _batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float | None = 0.1,
    eps: float = 1e-5,
) -> Call | None:
    if momentum is None or eps <= 0:
        return None
    return Normalise(
        input, BatchNorm(weight, bias, running_mean, running_var, training, momentum, eps)
    )


def _traced_batch_norm(*args: Any, **kwargs: Any) -> Call | None:
    return None if kwargs else Normalise(args[0], BatchNorm(*args[1:8]))


def _max_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Call | None:
    if ceil_mode or return_indices or (_pair(stride or kernel_size), _pair(dilation)) != _HALVING:
        return None
    window = _WINDOWS.get((_pair(kernel_size), _pair(padding)))
    return None if window is None else Pool(input, *window)


def _average_pool(
    input: Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Call | None:
    same_windows = _max_pool(input, kernel_size, stride, padding, ceil_mode=ceil_mode)
    halves = isinstance(same_windows, Pool) and same_windows.window == 2
    return Pool(input, 2, 0, average=True) if halves and divisor_override is None else None


_HALVING = (2, 2), (1, 1)
_WINDOWS = {(_pair(size), _pair(pad)): (size, pad) for size, pad in ((2, 0), (3, 0), (3, 1))}


def _elementwise(always_inplace: bool) -> dict[str, Reader]:
    def add(input: Tensor, other: Any, **more: Any) -> Call | None:
        return None if more else Add(input, other, always_inplace)

    def relu(input: Tensor, inplace: bool = always_inplace) -> Call:
        return Activate(input, 0.0, math.inf, inplace)

    def relu6(input: Tensor, inplace: bool = always_inplace) -> Call:
        return Activate(input, 0.0, 6.0, inplace)

    def hardtanh(
        input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = always_inplace
    ) -> Call | None:
        return Activate(input, 0.0, max_val, inplace) if min_val == 0 < max_val else None

    def leaky_relu(
        input: Tensor, negative_slope: float = 0.01, inplace: bool = always_inplace
    ) -> Call | None:
        return Activate(input, negative_slope, math.inf, inplace) if negative_slope >= 0 else None

    def silu(input: Tensor, inplace: bool = always_inplace) -> Call:
        return Activate(input, 1.0, math.inf, inplace, smooth=True)

    return {read.__name__: read for read in (add, relu, relu6, hardtanh, leaky_relu, silu)}


READERS: dict[Any, Reader] = {
    F.conv2d: _conv,
    aten.conv2d.default: _conv,
    aten.conv2d.padding: _conv,
    F.batch_norm: _batch_norm,
    aten.batch_norm.default: _traced_batch_norm,
    F.max_pool2d: _max_pool,
    torch.max_pool2d: _max_pool,
    aten.max_pool2d.default: _max_pool,
    F.avg_pool2d: _average_pool,
    aten.avg_pool2d.default: _average_pool,
}
for suffix in "", "_":
    for name, read in _elementwise(always_inplace=bool(suffix)).items():
        functions = [getattr(owner, name + suffix, None) for owner in (F, torch, Tensor)]
        functions.append(
            getattr(getattr(aten, name + suffix), "Tensor" if name == "add" else "default")
        )
        READERS |= {function: read for function in functions if function is not None}

# These read no values, so a result that is still to be computed can answer them.
QUESTIONS = {
    Tensor.dim,
    Tensor.size,
    Tensor.numel,
    torch._assert,
    *(getattr(Tensor, name).__get__ for name in ("shape", "ndim", "dtype")),
}
# What these do depends on how a tensor lies in memory.
BY_STRIDES = {Tensor.view, Tensor.stride, Tensor.as_strided, torch.as_strided}
