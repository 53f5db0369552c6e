"""BatchNorm, ReLU and 2x2 max-pooling in one pass each way. Used by `nn.ConvBlock`."""

from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops._native import channels_last_empty, kernels, reference_gradients, register_fake


def bn_relu_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor] | None,
    eps: float,
    with_stats: bool = False,
) -> tuple[Tensor, Tensor]:
    """`max_pool2d(relu(batch_norm(x)), 2)`, and the moments of `x`.

    The gradient through the moments is added as the gradient of `x` is written, so it is never a
    tensor of its own.

    Args:
        x: (N, C, H, W) with H, W >= 2; copied unless channels-last.
        weight, bias: (C,).
        running: The constant mean and variance to normalise with, or None for the batch's own.
        with_stats: Whether the moments are wanted although `running` is given.

    Returns:
        The (N, C, H // 2, W // 2) result, and the (2, C) mean and biased variance, or a (2, 0)
        tensor if they were not computed. A NaN makes its window NaN.
    """
    if not runs_natively(x):
        return reference.bn_relu_pool(x, weight, bias, running, eps, with_stats)
    x = x.contiguous(memory_format=torch.channels_last)
    mean, var = running or (None, None)
    y, stats = _Block.apply(x, weight, bias, mean, var, eps, with_stats)
    return y, stats.to(acc_dtype(x))


class _Block(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor,
        running_mean: Tensor | None,
        running_var: Tensor | None,
        eps: float,
        with_stats: bool,
    ) -> tuple[Tensor, Tensor]:
        if running_mean is None or running_var is None:
            batch_stats = kernels.moments.default(x)
            mean, var = batch_stats.to(acc_dtype(x))
        else:  # A copy, since a later training pass may update the running statistics in place.
            batch_stats = None
            mean, var = torch.stack([running_mean, running_var]).to(acc_dtype(x))
        inverse_std = (var + eps).rsqrt()
        scale = weight.to(mean.dtype) * inverse_std
        affine = torch.stack([scale, torch.addcmul(bias.to(mean.dtype), mean, scale, value=-1)])
        y, winner, stats = kernels.block.default(x, affine, with_stats and batch_stats is None)
        stats = stats if batch_stats is None else batch_stats
        ctx.save_for_backward(x, weight, bias, winner, affine, mean, var, inverse_std, stats)
        ctx.eps, ctx.with_stats, ctx.own_stats = eps, with_stats, batch_stats is not None
        return y, stats

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor, grad_stats: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, winner, affine, mean, var, inverse_std, stats = ctx.saved_tensors
        if torch.is_grad_enabled():
            running = None if ctx.own_stats else (mean, var)

            def function(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
                return reference.bn_relu_pool(x, weight, bias, running, ctx.eps, ctx.with_stats)

            grads = grad_y, grad_stats.to(mean.dtype)
            return *reference_gradients(function, (x, weight, bias), grads), *[None] * 4

        grad_y = grad_y.contiguous(memory_format=torch.channels_last)
        grad_x = grad_weight = grad_bias = None
        if ctx.own_stats or ctx.needs_input_grad[1] or ctx.needs_input_grad[2]:
            by_scale, by_shift = kernels.block_reduce.default(grad_y, winner, x, mean)
            by_weight = by_scale * inverse_std
            grad_weight, grad_bias = by_weight.to(weight.dtype), by_shift.to(bias.dtype)
            if ctx.own_stats:
                by_moments = torch.stack([by_shift, 0.5 * by_weight * inverse_std])
                grad_stats = grad_stats - affine[0] * by_moments
        if ctx.needs_input_grad[0]:
            moments = (stats, grad_stats) if ctx.own_stats or ctx.with_stats else (None, None)
            grad_x = kernels.block_backward.default(grad_y, winner, affine, x, *moments)
        return grad_x, grad_weight, grad_bias, None, None, None, None


@register_fake("block")
def _forward_shapes(x: Tensor, affine: Tensor, with_stats: bool) -> tuple[Tensor, ...]:
    n, c, h, w = x.shape
    return (
        channels_last_empty(x, n, c, h // 2, w // 2),
        channels_last_empty(x, n, c, h // 2, w // 2, dtype=torch.uint8),
        x.new_empty((2, c if with_stats else 0), dtype=torch.float64),
    )


@register_fake("block_reduce")
def _reduce_shapes(grad_y: Tensor, winner: Tensor, x: Tensor, centre: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=torch.float64)


@register_fake("block_backward")
def _backward_shapes(grad_y: Tensor, winner: Tensor, affine: Tensor, x: Tensor, *_: Any) -> Tensor:
    return channels_last_empty(x, *x.shape)
