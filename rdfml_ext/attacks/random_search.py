"""Attacking without gradients, by keeping each random change that helps.

Changes are squares of one colour that shrink as the search goes on, as in the Square attack
(Andriushchenko et al., 2020), since convolutional networks answer most to those.
"""

import math

import torch
from torch import Tensor

from rdfml_ext.attacks.ball import Ball
from rdfml_ext.attacks.base import AttackResult, Goal
from rdfml_ext.attacks.victim import Victim

_FIRST_AREA, _LAST_AREA = 0.5, 0.003  # of a square, as shares of the image
_L2_STRIDE = 0.25  # the length of a change, as a share of the radius


def _squares(like: Tensor, area: float, rng: torch.Generator) -> Tensor:
    """Draw for each image a square of +1 or -1 in each channel, on zeros."""
    count, channels, height, width = (
        like.shape if like.dim() == 4 else (len(like), 1, 1, like[0].numel())
    )
    side = (
        max(1, round(math.sqrt(area * height * width))) if height > 1 else math.ceil(area * width)
    )

    def span(length: int) -> Tensor:
        start = torch.randint(max(1, length - side + 1), (count, 1), generator=rng)
        return (torch.arange(length) >= start) & (torch.arange(length) < start + side)

    signs = 2.0 * torch.randint(2, (count, channels, 1, 1), generator=rng) - 1
    return (
        (signs * (span(height)[:, None, :, None] & span(width)[:, None, None]))
        .view(like.shape)
        .to(like)
    )


def random_search(
    model: Victim, ball: Ball, goal: Goal, queries: int, rng: torch.Generator
) -> AttackResult:
    """Try `queries` points for each image, or until it meets the goal."""
    found = ball.clean.to(ball.dtype, copy=True)
    broken = torch.zeros_like(goal.classes, dtype=torch.bool)
    rows = torch.arange(len(found), device=found.device)
    stripes = torch.randn(
        (*found.shape[:-2], 1, found.shape[-1]) if found.dim() == 4 else found.shape, generator=rng
    )
    is_linf = ball.norm == "linf"
    point = ball.step(
        ball.clean, stripes.to(found.device).expand_as(found).contiguous(), ball.eps * is_linf
    )
    best, trial = torch.full(rows.shape, -math.inf, device=rows.device), point
    change, failed = torch.zeros_like(point), torch.zeros_like(broken)
    for query in range(queries):
        seen = ball.rounded(trial)
        logits = model(seen)
        margin, met = goal.margin(logits).to(best), goal.met(logits) & ~broken[rows]
        found[rows[met]], broken[rows[met]] = seen[met], True
        better = (margin >= best).view(-1, *[1] * (point.dim() - 1))
        point, best = torch.where(better, trial, point), best.maximum(margin)
        # A change that made things worse is tried once more, the other way round.
        failed = ~better & ~failed.view_as(better)
        area = _FIRST_AREA * (_LAST_AREA / _FIRST_AREA) ** (query / queries) ** 0.3
        change = torch.where(failed, -change, _squares(point, area, rng))
        if broken.all():
            break
        if met.any() and not model.needs_whole_batch:
            ball, goal = ball[~met], goal.of_rows(~met)
            rows, point, best, change, failed = (
                t[~met] for t in (rows, point, best, change, failed)
            )
        stride = 2 if is_linf else _L2_STRIDE * (1.05 - query / queries) ** 2
        trial = ball.step(point, change, stride * ball.eps)
    return AttackResult(found, broken)
