"""What the ops share in wrapping their kernels for autograd and `torch.compile`."""

from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor

from rdfml_ext._support import torch_internals
from rdfml_ext.ops._backend import absent_because

F = TypeVar("F", bound=Callable[..., Any])

kernels = torch.ops.rdfml


def register_fake(name: str) -> Callable[[F], F]:
    """Register the decorated function as the kernel's fake: its outputs' metadata, no values."""

    def register(function: F) -> F:
        if absent_because["cpu"] is None:
            torch.library.register_fake(f"rdfml::{name}", function)
        return function

    return register


def needs_grad(*tensors: Tensor | None) -> bool:
    return torch.is_grad_enabled() and any(t is not None and t.requires_grad for t in tensors)


def needs_plain_backward(grad: Tensor) -> bool:
    """Say whether a backward pass is vectorised or watched, which only PyTorch's own ops allow."""
    if torch.compiler.is_compiling() or torch_internals.is_on_custom_device(grad):
        return False
    return torch_internals.is_batched_gradient(grad) or torch_internals.modes_are_active()


def channels_last_empty(like: Tensor, *shape: int, dtype: torch.dtype | None = None) -> Tensor:
    return like.new_empty((shape[0], *shape[2:], shape[1]), dtype=dtype).movedim(-1, 1)


def dense_empty(like: Tensor) -> Tensor:
    """Channels-last if `like` is, and otherwise contiguous, as the kernels' outputs are."""
    if like.dim() > 2 and not like.is_contiguous() and like.movedim(1, -1).is_contiguous():
        return channels_last_empty(like, *like.shape)
    return like.new_empty(like.shape)


def reference_gradients(
    function: Callable[..., Any], inputs: tuple[Tensor, ...], grads: Any
) -> Any:
    """Gradients through a reference function, themselves differentiable.

    A backward pass uses this while grad mode is on: autograd cannot see into a raw kernel, so
    second derivatives through one would be silently wrong.
    """
    return torch.func.vjp(function, *inputs)[1](grads)
