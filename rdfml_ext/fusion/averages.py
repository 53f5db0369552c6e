"""The mean of a whole map, as in squeeze-and-excitation, with a gradient that takes no memory."""

import dataclasses
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.fusion.graph import Call
from rdfml_ext.fusion.layout import is_images
from rdfml_ext.ops._native import needs_grad


class _Average(torch.autograd.Function):
    """PyTorch expands the gradient and then divides it, which writes a whole map."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, average: Callable[[Tensor], Tensor]) -> Tensor:
        ctx.shape = x.shape
        return average(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        batch, channels, height, width = ctx.shape
        return (grad / (height * width)).reshape(batch, channels, 1, 1).expand(ctx.shape), None


def with_expanded_gradient(call: Call) -> Call:
    """Replace a call that averages its first argument over the last two of four axes."""

    def function(x: Any, *args: Any, **kwargs: Any) -> Any:
        if is_images(x) and needs_grad(x):
            return _Average.apply(x, lambda x: call.function(x, *args, **kwargs))
        return call.function(x, *args, **kwargs)

    return dataclasses.replace(call, function=function)
