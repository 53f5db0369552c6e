"""Keeping the kernels' channels-last layout out of sight."""

import functools
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rdfml_ext._support.torch_internals import is_batched_gradient
from rdfml_ext.fusion.graph import Value, replace

CONTIGUOUS, CHANNELS_LAST = torch.contiguous_format, torch.channels_last
_FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float64}


def is_images(x: Any) -> bool:
    """Say whether it is four-dimensional floats, and neither sparse nor empty."""
    if not isinstance(x, Tensor) or x.layout is not torch.strided or x.is_nested:
        return False
    return x.dtype in _FLOATS and x.dim() == 4 and x.numel() > 0


def is_ambiguous(shape: Sequence[int]) -> bool:
    """Say whether the two layouts are the same in memory. Operators differ in which they name."""
    return 1 in (shape[1], shape[2] * shape[3])


@functools.lru_cache(4096)
def _strides(shape: torch.Size, layout: torch.memory_format) -> tuple[int, ...]:
    axes = (1, 3, 2, 0) if layout is CHANNELS_LAST else reversed(range(len(shape)))
    strides, step = [0] * len(shape), 1
    for axis in axes:
        strides[axis] = step
        step *= max(1, shape[axis])
    return tuple(strides)


def has_layout(x: Tensor, layout: torch.memory_format) -> bool:
    """Stricter than `is_contiguous`: even the strides of sizes of one steer later layers."""
    return x.stride() == _strides(x.shape, layout)


def laid_out(x: Tensor, layout: torch.memory_format) -> Tensor:
    return x if has_layout(x, layout) else x.clone(memory_format=layout)


@functools.lru_cache(4096)
def _suggests_channels_last(shape: torch.Size, strides: tuple[int, ...]) -> bool:
    least = strides[1]
    if least == 0:
        return False
    for axis in 1, 3, 2, 0:
        if strides[axis] < least or (axis == 0 and least == strides[1]):
            return False
        least = strides[axis] * shape[axis]
    return True


def suggested_layout(x: Tensor) -> torch.memory_format:
    """Return the layout that PyTorch gives to a layer's result on this input."""
    return CHANNELS_LAST if _suggests_channels_last(x.shape, x.stride()) else CONTIGUOUS


def gradient_in(layout: torch.memory_format, grad: Tensor) -> Tensor:
    return grad if is_batched_gradient(grad) else laid_out(grad, layout)


class _Entrance(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, layout: torch.memory_format, packed: bool) -> Tensor:
        ctx.layout = layout
        return x.clone(memory_format=CHANNELS_LAST) if packed else x.detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None]:
        return gradient_in(ctx.layout, grad), None, None


def with_gradient_in(layout: torch.memory_format, x: Tensor, packed: bool = False) -> Tensor:
    """Return `x`, whose gradient from here has `layout`.

    If `packed`, it is a channels-last copy.
    """
    return _Entrance.apply(x, layout, packed)


def entering(x: Tensor, layout: torch.memory_format, watched: bool) -> Tensor:
    """Return `x` as channels-last.

    If other code may see its gradient, that comes back in `layout`.
    """
    if watched and x.requires_grad and layout is CONTIGUOUS:
        return with_gradient_in(layout, x, packed=True)
    return x if has_layout(x, CHANNELS_LAST) else x.clone(memory_format=CHANNELS_LAST)


class Frame:
    """The values of one run of a plan.

    Attributes:
        disguised: The values that the plain model would hold as contiguous, and this run does not.
            Every other value has exactly the plain model's strides.
        notes: If it is a list, each step adds what it did.
    """

    def __init__(self, values: list[Any], notes: list[Any] | None) -> None:
        self.values = values
        self.disguised: set[int] = set()
        self.notes = notes

    def held(self, value: Value) -> Any:
        return self.values[value.index]

    def plain(self, value: Value) -> Any:
        """Return the value with the plain model's strides, which it keeps from now on."""
        if value.index in self.disguised:
            self.disguised.remove(value.index)
            self.values[value.index] = laid_out(self.values[value.index], CONTIGUOUS)
        return self.values[value.index]

    def plainly(self, arguments: Any) -> Any:
        return replace(arguments, Value, self.plain)

    def is_contiguous(self, value: Value) -> bool:
        """Say whether the value is channels-last in the plain model."""
        item = self.values[value.index]
        if value.index in self.disguised or not isinstance(item, Tensor):
            return True
        return item.layout is torch.strided and not item.is_nested and has_layout(item, CONTIGUOUS)

    def put(self, value: Value, result: Tensor, layout: torch.memory_format) -> None:
        """Keep a new tensor, which would have had `layout` in the plain model."""
        if has_layout(result, layout):
            pass
        elif layout is CONTIGUOUS and result.dim() == 4 and not result.is_contiguous():
            self.disguised.add(value.index)
        else:
            result = result.clone(memory_format=layout)
        self.values[value.index] = result
