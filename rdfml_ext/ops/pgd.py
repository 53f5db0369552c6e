"""One step of projected gradient ascent."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext.ops import _checks, reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import Bounds, Setting
from rdfml_ext.ops._native import dense_empty, kernels, reference_gradients, register_fake


def pgd_step(
    adv: Tensor,
    clean: Tensor,
    grad: Tensor,
    *,
    step_size: Setting,
    eps: Setting,
    norm: str = "linf",
    bounds: Bounds = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    """Ascend along `grad`, project onto the `eps` ball around `clean`, and clip to `bounds`.

    Args:
        adv, clean, grad: `(N, *)`, of one shape. None is copied if all have one dtype and are all
            contiguous or all channels-last.
        step_size, eps: Numbers, or tensors that broadcast to `adv`: (N, 1, 1, 1) by sample, or
            (C, 1, 1) by channel. Under "l2", values by channel scale each channel's unit, so that
            `eps / std` on normalised images is the ball of radius `eps` on their pixels.
        bounds: (low, high), each a number or such a tensor; or None. Clean images that lie
            outside them are refused. On a GPU, only the first batch of each shape is read.
        norm: "linf" steps along the gradient's sign. "l2" steps along its direction and projects
            each sample on its own; a zero gradient gives no step.
        out: Where to write; it may be one of the inputs. Such a call is not differentiable.

    Returns:
        A tensor like `adv`. It lies in the ball, whatever the bounds, and in 16 bits is rounded
        inwards to stay there. Under "linf" a NaN gradient gives no step, and a NaN in `adv` or
        `clean` stays in its element. Under "l2" any NaN, or an infinite gradient, makes its whole
        sample NaN.
    """
    settings = _checks.check_pgd(adv, clean, grad, step_size, eps, norm, bounds, out)
    plain = _checks.are_numbers(settings)
    native = runs_natively(adv) and adv.dtype == clean.dtype == grad.dtype
    if not (native and (plain or _kernels_take(settings, adv, norm))):
        return _reference(norm, settings, out, adv, clean, grad)
    numbers, tensors = (settings, ()) if plain else _numbers_and_tensors(settings)
    _checks.check_setting_values(*numbers)  # The CPU kernel checks those in tensors.
    arguments = numbers[0], numbers[1], norm == "l2", numbers[2], numbers[3], *tensors
    try:
        if out is not None:
            kernels.pgd_step_into.default(out, adv, clean, grad, *arguments)
            if not torch.compiler.is_compiling():  # Stable-ABI ops leave the version counter alone.
                torch.autograd.graph.increment_version(out)
            return out
        if torch.is_grad_enabled() and (
            adv.requires_grad or clean.requires_grad or grad.requires_grad
        ):
            return _Step.apply(adv, clean, grad, norm, settings, arguments)
        return kernels.pgd_step.default(adv, clean, grad, *arguments)
    except ValueError as error:
        raise InputError(str(error)) from None


def _numbers_and_tensors(settings: Sequence[Setting]) -> tuple[Any, Any]:
    """Where there is a tensor, the kernels ignore the number."""
    tensors = [value if isinstance(value, Tensor) else None for value in settings]
    ignored = 0.0, 0.0, -math.inf, math.inf
    choices = zip(settings, tensors, ignored, strict=True)
    return [value if tensor is None else other for value, tensor, other in choices], tensors


def _kernels_take(settings: Sequence[Setting], adv: Tensor, norm: str) -> bool:
    """They take constants by sample and by channel, but only a round ball under "l2"."""
    for index, value in enumerate(settings):
        if isinstance(value, Tensor):
            past_channels = value.shape[max(0, value.dim() - adv.dim() + 2) :]
            if math.prod(past_channels) != 1 or (value.requires_grad and torch.is_grad_enabled()):
                return False
            if norm == "l2" and index < 2 and reference.varies_within_samples(value, adv):
                return False
    return True


def _reference(
    norm: str, settings: Sequence[Setting], out: Tensor | None, *inputs: Tensor
) -> Tensor:
    step_size, eps, low, high = settings
    return reference.pgd_step(
        *inputs, step_size=step_size, eps=eps, norm=norm, bounds=(low, high), out=out
    )


class _Step(torch.autograd.Function):
    """Attacks never differentiate their steps, so the backward pass is the reference's."""

    @staticmethod
    def forward(
        ctx: Any, adv: Tensor, clean: Tensor, grad: Tensor, norm: str, settings: Any, arguments: Any
    ) -> Tensor:
        ctx.save_for_backward(adv, clean, grad)
        ctx.norm, ctx.settings = norm, settings
        return kernels.pgd_step.default(adv, clean, grad, *arguments)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        def function(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
            return _reference(ctx.norm, ctx.settings, None, adv, clean, grad)

        return *reference_gradients(function, tuple(ctx.saved_tensors), incoming), None, None, None


@register_fake("pgd_step")
def _step_shapes(adv: Tensor, *_: Any) -> Tensor:
    return dense_empty(adv)


@register_fake("pgd_step_into")
def _step_into_shapes(out: Tensor, *as_for_pgd_step: Any) -> None:
    return None
