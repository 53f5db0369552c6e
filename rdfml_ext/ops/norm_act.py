"""BatchNorm, a residual addition, an activation and pooling, in one pass each way."""

from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops._native import (
    channels_last_empty,
    kernels,
    needs_grad,
    reference_gradients,
    register_fake,
)
from rdfml_ext.ops.reference import BatchNorm, Tail

_WINNER_BITS, _BELOW_ZERO, _ABOVE_CAP = 15, 16, 32  # as in csrc/common/norm_act.h
_PLAIN = Tail()


def norm_act(
    x: Tensor,
    norm: BatchNorm,
    residual: Tensor | None = None,
    tail: Tail = _PLAIN,
    with_stats: bool = False,
) -> tuple[Tensor, Tensor]:
    """`tail(batch_norm(x) + residual)`, and the moments of `x`.

    The gradient through the moments is added as the gradient of `x` is written, so it is never a
    tensor of its own. For the backward pass a frozen layer keeps one byte an output, or `x` if
    `tail.needs_input`.

    Args:
        x, residual: (N, C, H, W), not empty; copied unless channels-last.
        norm: Its tensors are float32, or float64 for float64 `x`.

    Returns:
        The result, and the (2, C) float64 mean and biased variance. Those are (2, 0) unless
        `with_stats` or `norm.training`. A NaN makes its window NaN.
    """
    if not runs_natively(x):
        return reference.norm_act(x, norm, residual, tail, with_stats)
    if needs_grad(x, residual, norm.weight, norm.bias):
        x = x.contiguous(memory_format=torch.channels_last)
        return _NormAct.apply(x, residual, norm.weight, norm.bias, norm, tail, with_stats)
    y, _, _, stats = kernels.norm_act.default(x, residual, *norm, *tail, False, with_stats)
    return y, stats


class _NormAct(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        residual: Tensor | None,
        weight: Tensor | None,
        bias: Tensor | None,
        norm: BatchNorm,
        tail: Tail,
        with_stats: bool,
    ) -> tuple[Tensor, Tensor]:
        with_stats = with_stats or norm.training
        keep_x = with_stats or tail.needs_input or any(ctx.needs_input_grad[2:4])
        with_codes = tail.window > 1 or (tail.activates and (residual is not None or not keep_x))
        with_codes &= not tail.needs_input
        y, codes, table, stats = kernels.norm_act.default(
            x, residual, *norm, *tail, with_codes, with_stats
        )
        ctx.save_for_backward(
            x if keep_x else None,
            codes if with_codes else None,
            table,
            stats if with_stats else None,
            weight,
            bias,
        )
        ctx.shape, ctx.training, ctx.eps, ctx.tail = x.shape, norm.training, norm.eps, tail
        ctx.set_materialize_grads(False)
        return y, stats

    @staticmethod
    def backward(ctx: Any, grad_y: Tensor | None, grad_stats: Tensor | None) -> tuple[Any, ...]:
        x, codes, table, stats, *_ = ctx.saved_tensors
        wanted, tail = ctx.needs_input_grad[:4], ctx.tail
        if stats is None:
            grad_stats = None
        if grad_y is None and grad_stats is None:
            return (None,) * 7
        if grad_y is None:
            grad_y = x.new_zeros(tail.shape(x.shape))
        if torch.is_grad_enabled():
            grads = _differentiable_backward(ctx, grad_y, grad_stats)
        else:
            changed = wanted[1] and tail != _PLAIN
            grad_x, grad_residual, grad_affine = kernels.norm_act_backward.default(
                grad_y, codes, table, x, stats, grad_stats, *ctx.shape[2:], ctx.training, *tail,
                wanted[0], changed, any(wanted[2:]),
            )  # fmt: skip
            affine = grad_affine.unbind() if any(wanted[2:]) else (None, None)
            grads = grad_x, grad_residual if changed else grad_y, *affine
        return *[g if wanted[i] else None for i, g in enumerate(grads)], None, None, None


def _differentiable_backward(ctx: Any, grad_y: Tensor, grad_stats: Tensor | None) -> Any:
    x, codes, table, _, weight, bias = ctx.saved_tensors
    mean, scale, shift, inverse_std = table
    recomputed = ctx.tail if ctx.tail.needs_input else _PLAIN
    if codes is None and ctx.tail != recomputed:
        same = BatchNorm(scale, shift, mean, torch.ones_like(mean), eps=0.0)
        codes = kernels.norm_act.default(x.detach(), None, *same, *ctx.tail, True, False)[1]
    grad = grad_y if codes is None else _through_tail(grad_y, codes, ctx.tail, ctx.shape)
    if x is None:
        return (grad * scale[:, None, None]).to(grad.dtype), grad, None, None

    def normalise(x: Tensor, weight: Tensor, bias: Tensor) -> tuple[Tensor, Tensor]:
        norm = BatchNorm(weight, bias, training=True, eps=ctx.eps)
        if not ctx.training:
            norm = BatchNorm(weight, bias, mean, inverse_std**-2, eps=0.0)
        return reference.norm_act(x, norm, tail=recomputed, with_stats=True)

    inputs = x, torch.ones_like(mean) if weight is None else weight, shift if bias is None else bias
    grad_stats = table[:2].double() * 0 if grad_stats is None else grad_stats
    grad_x, *affine = reference_gradients(normalise, inputs, (grad, grad_stats))
    return grad_x, grad, *affine


def _through_tail(grad: Tensor, codes: Tensor, tail: Tail, shape: torch.Size) -> Tensor:
    grad = torch.where(codes >= _BELOW_ZERO, grad * tail.slope, grad) * (codes < _ABOVE_CAP)
    if tail.window == 1:
        return grad
    winners = codes.long() & _WINNER_BITS
    rows, columns = (2 * torch.arange(n, device=grad.device) - tail.padding for n in grad.shape[2:])
    at = (rows[:, None] + winners // tail.window) * shape[3] + columns + winners % tail.window
    return (
        grad.new_zeros(shape).flatten(2).scatter_add(2, at.flatten(2), grad.flatten(2)).view(shape)
    )


@register_fake("norm_act")
def _forward_shapes(x: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    training, (*tail, with_codes, with_stats) = settings[5], settings[8:]
    shape = Tail(*tail).shape(x.shape)
    return (
        channels_last_empty(x, *shape),
        channels_last_empty(x, *(shape if with_codes else [0] * 4), dtype=torch.uint8),
        x.new_empty((4, shape[1]), dtype=acc_dtype(x)),
        x.new_empty((2, shape[1] if training or with_stats else 0), dtype=torch.float64),
    )


@register_fake("norm_act_backward")
def _backward_shapes(grad_y: Tensor, *settings: Any) -> tuple[Tensor, ...]:
    (height, width, training), (*images, for_affine) = settings[5:8], settings[-3:]
    shape = *grad_y.shape[:2], height, width
    return (
        *(channels_last_empty(grad_y, *(shape if wanted else [0] * 4)) for wanted in images),
        grad_y.new_empty((2, shape[1] if training or for_affine else 0), dtype=acc_dtype(grad_y)),
    )
