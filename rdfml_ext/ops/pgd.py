"""One step of projected gradient ascent."""

from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import _checks, reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._native import dense_empty, kernels, reference_gradients, register_fake


def pgd_step(
    adv: Tensor,
    clean: Tensor,
    grad: Tensor,
    *,
    step_size: float,
    eps: float,
    norm: str = "linf",
    bounds: tuple[float, float] = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    """Ascend along `grad`, project onto the `eps` ball around `clean`, and clip to `bounds`.

    Args:
        adv, clean, grad: (N, *), of one shape. None is copied if all have one dtype and are all
            contiguous or all channels-last.
        norm: "linf" steps along the gradient's sign. "l2" steps along its direction and projects
            each sample on its own; a zero gradient gives no step.
        out: Where to write; it may be one of the inputs. Such a call is not differentiable.

    Returns:
        A tensor like `adv`. It is rounded once, so a 16-bit result may lie half an ulp outside
        the ball. Under "linf" a NaN gradient gives no step, and a NaN in `adv` or `clean` stays in
        its element. Under "l2" any NaN, or an infinite gradient, makes its whole sample NaN.
    """
    _checks.check_pgd(adv, clean, grad, step_size, eps, norm, bounds, out)
    if not (runs_natively(adv) and adv.dtype == clean.dtype == grad.dtype):
        return reference.pgd_step(
            adv, clean, grad, step_size=step_size, eps=eps, norm=norm, bounds=bounds, out=out
        )
    settings = step_size, eps, norm == "l2", bounds[0], bounds[1]
    if out is not None:
        kernels.pgd_step_into.default(out, adv, clean, grad, *settings)
        if not torch.compiler.is_compiling():  # Stable-ABI ops leave the version counter alone.
            torch.autograd.graph.increment_version(out)
        return out
    if torch.is_grad_enabled() and (adv.requires_grad or clean.requires_grad or grad.requires_grad):
        return _Step.apply(adv, clean, grad, *settings)
    return kernels.pgd_step.default(adv, clean, grad, *settings)


class _Step(torch.autograd.Function):
    """Attacks never differentiate their steps, so the backward pass is the reference's."""

    @staticmethod
    def forward(ctx: Any, adv: Tensor, clean: Tensor, grad: Tensor, *settings: Any) -> Tensor:
        ctx.save_for_backward(adv, clean, grad)
        ctx.settings = settings
        return kernels.pgd_step.default(adv, clean, grad, *settings)

    @staticmethod
    def backward(ctx: Any, incoming: Tensor) -> tuple[Tensor | None, ...]:
        step_size, eps, l2, low, high = ctx.settings

        def function(adv: Tensor, clean: Tensor, grad: Tensor) -> Tensor:
            norm = "l2" if l2 else "linf"
            return reference.pgd_step(
                adv, clean, grad, step_size=step_size, eps=eps, norm=norm, bounds=(low, high)
            )

        return *reference_gradients(function, tuple(ctx.saved_tensors), incoming), *[None] * 5


@register_fake("pgd_step")
def _step_shapes(adv: Tensor, *_: Any) -> Tensor:
    return dense_empty(adv)


@register_fake("pgd_step_into")
def _step_into_shapes(*_: Any) -> None:
    return None
