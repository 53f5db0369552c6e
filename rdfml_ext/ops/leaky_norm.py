"""The generator's BatchNorm and LeakyReLU in one kernel each way, on the CPU. GPUs keep cuDNN."""

import functools
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops._native import channels_last_empty, kernels, reference_gradients, register_fake


def leaky_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, leak: float) -> Tensor:
    """`leaky_relu(batch_norm(x), leak)` of (N, C, H, W) input, on the batch's own statistics."""
    if not (x.is_cpu and x.numel() > 0 and runs_natively(x)):
        return reference.leaky_norm(x, weight, bias, eps, leak)
    x = x.contiguous(memory_format=torch.channels_last)
    return _LeakyNorm.apply(x, weight, bias, eps, leak)


class _LeakyNorm(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor, eps: float, leak: float
    ) -> Tensor:
        mean, var = kernels.moments.default(x)
        table = torch.stack([mean, (var + eps).rsqrt(), weight.double(), bias.double()])
        table = table.to(acc_dtype(x))
        ctx.save_for_backward(x, weight, bias, table)
        ctx.eps, ctx.leak = eps, leak
        return kernels.leaky_norm.default(x, table, leak)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight, bias, table = ctx.saved_tensors
        if torch.is_grad_enabled():
            function = functools.partial(reference.leaky_norm, eps=ctx.eps, leak=ctx.leak)
            return *reference_gradients(function, (x, weight, bias), grad), None, None
        grad_x, sums = kernels.leaky_norm_backward.default(grad, x, table, ctx.leak)
        return grad_x, sums[0].to(weight.dtype), sums[1].to(bias.dtype), None, None


@register_fake("leaky_norm")
def _shapes(x: Tensor, table: Tensor, leak: float) -> Tensor:
    return channels_last_empty(x, *x.shape)


@register_fake("leaky_norm_backward")
def _backward_shapes(grad: Tensor, x: Tensor, table: Tensor, leak: float) -> tuple[Tensor, Tensor]:
    return channels_last_empty(x, *x.shape), x.new_empty((2, x.shape[1]), dtype=torch.float64)
