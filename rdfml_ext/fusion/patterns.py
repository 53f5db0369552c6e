"""Reading the calls that our kernels cover, and finding the chains among them."""

import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from rdfml_ext.fusion.graph import Call, Value, values_in
from rdfml_ext.ops.conv_kernels import Geometry
from rdfml_ext.ops.reference import HARD_SWISH, SILU, BatchNorm, Tail

# The side and the padding of the windows that the kernel takes. They lie two pixels apart.
_WINDOWS = {((size, size), (pad, pad)): (size, pad) for size, pad in ((2, 0), (3, 0), (3, 1))}


def _read(reader: Callable[..., Any], call: Call) -> Any:
    """Read a call's arguments.

    A form that the reader does not take gives None, for PyTorch to judge.
    """
    try:
        return reader(*call.args, **call.kwargs)
    except (TypeError, ValueError):
        return None


def _pair(value: Any) -> tuple[int, int]:
    sides = tuple(value) if isinstance(value, tuple | list) else (value,)
    if len(sides) not in (1, 2) or any(type(side) is not int for side in sides):
        raise ValueError
    return sides[0], sides[-1]


def _number(value: Any) -> float:
    if type(value) not in (int, float):
        raise ValueError
    return float(value)


class Convolution(NamedTuple):
    x: Value
    weight: Value
    bias: Value | None
    geometry: Geometry
    keeps_size: bool  # The padding is "same", and so follows from the weight's shape.


def _convolution(
    input: Value,
    weight: Value,
    bias: Value | None = None,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
) -> Convolution | None:
    keeps_size = padding == "same"
    margins = _pair(0 if padding in ("same", "valid") else padding)
    geometry = Geometry(_pair(stride), margins, _pair(dilation), _pair(groups)[0])
    if keeps_size and (geometry.stride, geometry.dilation) != ((1, 1), (1, 1)):
        return None
    return Convolution(input, weight, bias, geometry, keeps_size)


def read_convolution(call: Call) -> Convolution | None:
    return _read(_convolution, call) if _starts_with_value(call) else None


def _starts_with_value(call: Call) -> bool:
    return bool(call.args) and type(call.args[0]) is Value


def _adaptive_average(input: Value, output_size: Any) -> bool:
    return _pair(output_size) == (1, 1)


def _mean(input: Value, dim: Any, keepdim: bool = False) -> bool:
    return {axis % 4 for axis in _pair(dim)} == {2, 3}


_AVERAGES: dict[str, Callable[..., bool]] = {
    "adaptive_avg_pool2d": _adaptive_average,
    "mean": _mean,
}


def averages_maps(call: Call) -> bool:
    """Say whether it gives the mean of each map, if its first argument is images."""
    reader = _AVERAGES.get(call.name)
    return reader is not None and _starts_with_value(call) and bool(_read(reader, call))


def _functional_norm(
    input: Value,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> BatchNorm | None:
    tensors = weight, bias, running_mean, running_var
    if type(training) is not bool or _number(eps) <= 0:
        return None
    if not all(tensor is None or type(tensor) is Value for tensor in tensors):
        return None
    return BatchNorm(*tensors, training, _number(momentum), eps)


def _operator_norm(
    input: Value,
    weight: Any,
    bias: Any,
    running_mean: Any,
    running_var: Any,
    training: bool,
    momentum: float,
    eps: float,
    cudnn_enabled: bool,
) -> BatchNorm | None:
    return _functional_norm(input, running_mean, running_var, weight, bias, training, momentum, eps)


def _relu(input: Value, inplace: bool = False) -> Tail:
    return Tail(slope=0.0)


def _relu6(input: Value, inplace: bool = False) -> Tail:
    return Tail(slope=0.0, cap=6.0)


def _hardtanh(
    input: Value, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tail | None:
    return Tail(slope=0.0, cap=float(max_val)) if _number(min_val) == 0 < max_val else None


def _leaky_relu(input: Value, negative_slope: float = 0.01, inplace: bool = False) -> Tail | None:
    return Tail(slope=float(negative_slope)) if 0 <= _number(negative_slope) < math.inf else None


def _silu(input: Value, inplace: bool = False) -> Tail:
    return Tail(swish=SILU)


def _hardswish(input: Value, inplace: bool = False) -> Tail:
    return Tail(swish=HARD_SWISH)


def _max_pool(
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Tail | None:
    window = _WINDOWS.get((_pair(kernel_size), _pair(padding)))
    halves = _pair(stride or kernel_size) == (2, 2) and _pair(dilation) == (1, 1)
    if window is None or not halves or ceil_mode or return_indices:
        return None
    return Tail(window=window[0], padding=window[1])


def _average_pool(
    input: Value,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tail | None:
    windows = _max_pool(input, kernel_size, stride, padding, ceil_mode=ceil_mode)
    if windows != Tail(window=2) or divisor_override is not None:
        return None
    return Tail(window=2, average=True)


_ACTIVATIONS: dict[str, Callable[..., Tail | None]] = {
    "relu": _relu,
    "relu6": _relu6,
    "hardtanh": _hardtanh,
    "leaky_relu": _leaky_relu,
    "silu": _silu,
    "hardswish": _hardswish,
}
_POOLS: dict[str, Callable[..., Tail | None]] = {
    "max_pool2d": _max_pool,
    "avg_pool2d": _average_pool,
}


class Chain(NamedTuple):
    """A BatchNorm and the calls straight after it that one kernel does too.

    Attributes:
        norm: Its tensors are values of the graph.
    """

    calls: tuple[Call, ...]
    norm: BatchNorm
    residual: Value | None = None
    tail: Tail = Tail()

    def describe(self) -> str:
        tail = self.tail
        linear = "LeakyReLU" if tail.slope else "ReLU" if tail.cap == math.inf else "capped ReLU"
        parts = {
            "BatchNorm": True,
            "residual": self.residual is not None,
            {SILU: "SiLU", HARD_SWISH: "hard swish"}.get(tail.swish, linear): tail.activates,
            "average pool" if tail.average else "max-pool": tail.window > 1,
        }
        return " + ".join(part for part, present in parts.items() if present)

    def extended(self, call: Call, may_add: Callable[[Call, Value], bool]) -> "Chain | None":
        """Extend the chain by a call that takes its result, if the kernel can do that too."""
        if call.name == "add":
            longer = self._with_residual(call, may_add)
        elif call.operands != [self.calls[-1].result] or not _starts_with_value(call):
            longer = None
        elif call.name in _ACTIVATIONS:
            longer = self._with_activation(_read(_ACTIVATIONS[call.name], call))
        elif call.name in _POOLS:
            longer = self._with_pooling(_read(_POOLS[call.name], call))
        else:
            longer = None
        return longer and longer._replace(calls=(*self.calls, call))

    def _with_residual(self, call: Call, may_add: Callable[[Call, Value], bool]) -> "Chain | None":
        if len(self.calls) > 1 or call.kwargs or list(call.args) != call.operands:
            return None
        others = [value for value in values_in(call.args) if value is not self.calls[-1].result]
        fits = len(call.args) == 2 and len(others) == 1 and may_add(call, others[0])
        return self._replace(residual=others[0]) if fits else None

    def _with_activation(self, new: Tail | None) -> "Chain | None":
        tail = self.tail
        # The kernel activates before it pools, which is the same only if both keep the order.
        if new is None or tail.activates or tail.average:
            return None
        if new.swish and (tail.window > 1 or self.residual is not None):
            return None
        return self._replace(tail=new._replace(window=tail.window, padding=tail.padding))

    def _with_pooling(self, new: Tail | None) -> "Chain | None":
        tail = self.tail
        if new is None or tail.window > 1:
            return None
        if self.residual is not None if new.average else tail.swish:
            return None
        return self._replace(tail=new._replace(slope=tail.slope, cap=tail.cap, swish=tail.swish))


def read_chain(
    calls: Sequence[Call],
    is_internal: Callable[[Value], bool],
    may_add: Callable[[Call, Value], bool],
) -> Chain | None:
    """Return the longest chain from the first of `calls`, which is a BatchNorm.

    Args:
        is_internal: Whether a value has one use, so that it need never exist.
        may_add: Whether an addition may take this value as its residual inside the kernel.
    """
    first = calls[0]
    in_operator_order = len(first.args) + len(first.kwargs) == len(BatchNorm._fields) + 2
    norm = _read(_operator_norm if in_operator_order else _functional_norm, first)
    if norm is None or not _starts_with_value(first):
        return None
    chain = Chain((first,), norm)
    for call in calls[1:]:
        result = chain.calls[-1].result
        if result not in call.operands or not is_internal(result):
            break
        if (longer := chain.extended(call, may_add)) is None:
            break
        chain = longer
    return chain
