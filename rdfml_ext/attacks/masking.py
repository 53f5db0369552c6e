"""Finding out whether a model's gradients show the way to its mistakes."""

import torch
from torch import Tensor

from rdfml_ext._support.seeds import generator
from rdfml_ext.attacks.ball import Ball
from rdfml_ext.attacks.base import Goal
from rdfml_ext.attacks.victim import Victim

_TRIED = 16  # images
_MOST_MISLED = 0.25  # as a share of those whose logits move at all
_ROUNDING = 1e-5  # of a margin


def gradient_or_zero(loss: Tensor, images: Tensor) -> Tensor:
    grad = torch.autograd.grad(loss, images, allow_unused=True)[0] if loss.requires_grad else None
    return torch.zeros_like(images) if grad is None else grad.nan_to_num(0.0)


def gradients_mislead(model: Victim, ball: Ball, goal: Goal, seed: int) -> bool:
    """Say whether, on too many images, a step along the gradient is no better than one against it.

    Both a whole step and a short one are tried. An image whose logits nothing moves does not count.
    """
    if not model.needs_whole_batch:
        rows = torch.arange(len(ball.clean), device=ball.clean.device)[:_TRIED]
        ball, goal = ball[rows], goal.of_rows(rows)
    clean = ball.clean

    def margins(direction: Tensor, share: float) -> Tensor:
        return goal.margin(model(ball.rounded(ball.step(clean, direction, share * ball.eps))))

    with torch.enable_grad():
        start = goal.margin(model(seen := ball.rounded(clean).detach().requires_grad_()))
        grad = rescaled(gradient_or_zero(start.sum(), seen))
    helps = margins(grad, 1) > margins(-grad, 1)
    if helps.all():
        return False
    helps |= margins(grad, 1 / 8) > margins(-grad, 1 / 8)
    noise = torch.randn(clean.shape, generator=generator(seed, "masking")).to(clean)
    moves = (margins(noise, 1) - start).abs() > _ROUNDING * start.abs()
    return bool((moves & ~helps).sum() > _MOST_MISLED * (moves | helps).sum())


def rescaled(grad: Tensor) -> Tensor:
    """Scale each image's gradient to a largest value of one, so that its length stays finite."""
    largest = grad.flatten(1).abs().amax(1).clamp_min(torch.finfo(grad.dtype).tiny)
    return grad / largest.view(-1, *[1] * (grad.dim() - 1))
