"""Per-channel moments, and their distance from a BatchNorm layer's running statistics."""

import functools
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import _checks, reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops._native import dense_empty, kernels, reference_gradients, register_fake


def channel_moments(x: Tensor, *, per_sample: bool = False) -> tuple[Tensor, Tensor]:
    """Compute the mean and the biased variance of each channel, from one read of `x`.

    Args:
        x: `(N, C, *)`, not empty. Contiguous and channels-last tensors are not copied.
        per_sample: Take each image's own moments.

    Returns:
        Two (C,) or (N, C) tensors: float64 for float64 input, and otherwise float32. A NaN makes
        both moments of its channel NaN. An infinity makes the mean infinite and the variance NaN.
    """
    _checks.check_moments(x)
    if not runs_natively(x):
        return reference.channel_moments(x, per_sample=per_sample)
    mean, var = stacked_moments(x, per_sample).to(acc_dtype(x))
    return mean, var


def stacked_moments(x: Tensor, per_sample: bool = False) -> Tensor:
    """Give `channel_moments` as one tensor, in float64 so that a large mean keeps its digits."""
    _checks.check_moments(x)
    if not runs_natively(x):
        return reference.stacked_moments(x, per_sample)
    return _Moments.apply(x, True).view(2, *x.shape[:2]) if per_sample else _Moments.apply(x, False)


def bn_stat_loss(
    x: Tensor, running_mean: Tensor, running_var: Tensor, distance: str = "l2"
) -> Tensor:
    """Compute `|mean - running_mean|_2 + |var - running_var|_2`, over the channels of `x`.

    Reads `x` once forward and once backward, and stays accurate when the mean dwarfs the spread.

    Args:
        x: `(N, C, *)`, not empty. Contiguous and channels-last tensors are not copied.
        running_mean, running_var: (C,), of any float dtype.
        distance: "l2", or "squared" for the squares of those norms.

    Returns:
        A scalar: float64 for float64 `x`, and otherwise float32. It is NaN if `x` holds a NaN or
        an infinity. A term whose norm is zero has zero gradient.
    """
    _checks.check_bn_stats(x, running_mean, running_var, distance)
    if not runs_natively(x):
        return reference.bn_stat_loss(x, running_mean, running_var, distance)
    return _StatLoss.apply(x, running_mean, running_var, distance)


def plain_moments_gradient(x: Tensor, grad: Tensor, per_sample: bool) -> Tensor:
    function = functools.partial(reference.channel_moments, per_sample=per_sample)
    grads = grad.to(acc_dtype(x)).view(2, *x.shape[1 - per_sample : 2]).unbind()
    return reference_gradients(function, (x,), grads)[0]


class _Moments(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, per_sample: bool) -> Tensor:
        stats = (kernels.sample_moments if per_sample else kernels.moments).default(x)
        ctx.save_for_backward(x, stats)
        ctx.per_sample = per_sample
        return stats

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        x, stats = ctx.saved_tensors
        if torch.is_grad_enabled():
            return plain_moments_gradient(x, grad, ctx.per_sample), None
        if ctx.per_sample:
            return kernels.sample_moments_backward.default(x, stats, grad), None
        return kernels.moments_backward.default(x, stats, grad, None), None


class _StatLoss(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, running_mean: Tensor, running_var: Tensor, distance: str
    ) -> Tensor:
        ctx.distance, squared = distance, distance == "squared"
        loss, stats, grad_stats = kernels.bn_stat_loss.default(
            x, running_mean, running_var, squared
        )
        ctx.save_for_backward(x, running_mean, running_var, stats, grad_stats)
        return loss

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, running_mean, running_var, stats, grad_stats = ctx.saved_tensors
        if torch.is_grad_enabled():
            function = functools.partial(reference.bn_stat_loss, distance=ctx.distance)
            return *reference_gradients(function, (x, running_mean, running_var), grad), None
        for_x, for_mean, for_var, _ = ctx.needs_input_grad
        return (
            kernels.moments_backward.default(x, stats, grad_stats, grad) if for_x else None,
            (-grad * grad_stats[0]).to(running_mean.dtype) if for_mean else None,
            (-grad * grad_stats[1]).to(running_var.dtype) if for_var else None,
            None,
        )


@register_fake("moments")
def _moments_shapes(x: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[1]), dtype=torch.float64)


@register_fake("sample_moments")
def _sample_moments_shapes(x: Tensor) -> Tensor:
    return x.new_empty((2, x.shape[0] * x.shape[1]), dtype=torch.float64)


@register_fake("sample_moments_backward")
def _sample_backward_shapes(x: Tensor, stats: Tensor, grad_stats: Tensor) -> Tensor:
    return dense_empty(x)


@register_fake("add_sample_moments_gradient")
def _no_shape(*_: Any) -> None:
    return None


@register_fake("bn_stat_loss")
def _loss_shapes(
    x: Tensor, running_mean: Tensor, running_var: Tensor, squared: bool = False
) -> tuple[Tensor, ...]:
    return x.new_empty((), dtype=acc_dtype(x)), _moments_shapes(x), _moments_shapes(x)


@register_fake("moments_backward")
def _backward_shapes(x: Tensor, stats: Tensor, grad_stats: Tensor, factor: Tensor | None) -> Tensor:
    return dense_empty(x)
