"""3x3 convolutions with at most three channels on one side, as at either end of an image model.

On the CPU, torch's convolution is several times slower than it could be when its result has so few
channels. That is so for the image gradient of a first layer, which every inversion and attack
needs, and for a generator's last layer.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_weight

from rdfml_ext.ops._native import channels_last_empty, kernels, register_fake

THIN = 3


def thin_conv(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.conv2d(x, weight, bias, padding=1)` on the CPU, for input that is not empty."""
    return _Conv.apply(x.contiguous(memory_format=torch.channels_last), weight, bias)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(x, weight)
        if len(weight) > THIN:
            return F.conv2d(x, weight, bias, padding=1)
        y = kernels.thin_conv.default(x, weight)
        return y if bias is None else y.add_(bias[:, None, None])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        x, weight = ctx.saved_tensors
        for_x, for_weight, for_bias = ctx.needs_input_grad
        grad = grad.contiguous(memory_format=torch.channels_last)
        grad_x = grad_weight = grad_bias = None
        if for_x:  # Itself such a convolution, and so differentiable again.
            grad_x = thin_conv(grad, weight.transpose(0, 1).flip(2, 3), None)
        if for_weight and len(weight) <= THIN:  # Faster with the wide side as the output.
            swapped = (weight.shape[1], len(weight), 3, 3)
            grad_weight = conv2d_weight(grad, swapped, x, padding=1)
            grad_weight = grad_weight.transpose(0, 1).flip(2, 3)
        elif for_weight:
            grad_weight = conv2d_weight(x, weight.shape, grad, padding=1)
        if for_bias:
            grad_bias = grad.sum((0, 2, 3))
        return grad_x, grad_weight, grad_bias


@register_fake("thin_conv")
def _shapes(x: Tensor, weight: Tensor) -> Tensor:
    return channels_last_empty(x, x.shape[0], weight.shape[0], *x.shape[2:])
