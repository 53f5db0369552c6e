"""3x3 convolutions of 32 to 128 channels on the CPU, with a quarter of the multiplications."""

import functools
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import reference
from rdfml_ext.ops._native import channels_last_empty, kernels, reference_gradients, register_fake

_PLAIN, _UP, _DOWN = range(3)


def winograd_conv(x: Tensor, weight: Tensor, bias: Tensor | None, upsample: bool) -> Tensor:
    """`reference.conv3x3` by Winograd's F(4x4, 3x3), in float32 arithmetic.

    Its rounding error is about ten times a direct convolution's, and a NaN fills its 4x4 tile.

    Args:
        x: (N, C, H, W) float32 or bfloat16, not empty.
        weight: (D, C, 3, 3), where C and D divide by 32.
    """
    x = x.contiguous(memory_format=torch.channels_last)
    return _Conv.apply(x, weight.float(), None if bias is None else bias.float(), upsample)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, upsample: bool) -> Tensor:
        # The input's gradient needs only its shape.
        ctx.save_for_backward(
            x if ctx.needs_input_grad[1] else x.new_zeros(()).expand_as(x), weight
        )
        ctx.upsample = upsample
        filters = weight.permute(2, 3, 1, 0)
        return kernels.winograd.default(x, filters, bias, _UP if upsample else _PLAIN)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias, _ = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x = grad_weight = None
        if torch.is_grad_enabled():
            function = functools.partial(reference.conv3x3, bias=None, upsample=ctx.upsample)
            with torch.autocast("cpu", enabled=False):
                grad_x, grad_weight = reference_gradients(function, (x, weight.to(x.dtype)), grad)
        else:
            if for_x:
                adjoint = weight.permute(2, 3, 0, 1).contiguous().flip(0, 1)
                grad_x = kernels.winograd.default(
                    grad, adjoint, None, _DOWN if ctx.upsample else _PLAIN
                )
            if for_weight:
                grad_weight = kernels.winograd_weight_grad.default(
                    x, grad, _UP if ctx.upsample else _PLAIN
                )
                grad_weight = grad_weight.permute(3, 2, 0, 1)
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if for_bias else None, None


@register_fake("winograd")
def _shapes(x: Tensor, filters: Tensor, bias: Tensor | None, resample: int) -> Tensor:
    sides = ((side, 2 * side, side // 2)[resample] for side in x.shape[2:])
    return channels_last_empty(x, x.shape[0], filters.shape[3], *sides)


@register_fake("winograd_weight_grad")
def _weight_grad_shapes(x: Tensor, grad_y: Tensor, resample: int) -> Tensor:
    return x.new_empty((3, 3, x.shape[1], grad_y.shape[1]), dtype=torch.float32)
