"""Holding images to the fine detail that photographs have, which disarms patch triggers.

A small trigger must be told from every natural patch, and does that by colours that change sharply
from pixel to pixel. Photographs hardly ever do, so nearly all of their pixels pass unchanged.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

Limits = tuple[float, float, float]  # for brightness, red against blue, and green against both
# About one in 200 pixels of photographs at 32 pixels lies beyond each.
PHOTO_LIMITS: Limits = 0.28, 0.08, 0.045
_QUANTILE = 0.995
_ROUNDS = 2
_ROOT_2, _ROOT_3, _ROOT_6 = 2**0.5, 3**0.5, 6**0.5


def _opponent_colours(images: Tensor) -> Tensor:
    red, green, blue = images.unbind(1)
    sums = red + blue
    return torch.stack(
        [(sums + green) / _ROOT_3, (red - blue) / _ROOT_2, (sums - 2 * green) / _ROOT_6], 1
    )


def _detail(images: Tensor) -> Tensor:
    """Give each pixel's difference from a 3x3 blur."""
    padded = F.pad(images, [1] * 4, "replicate")
    rows = (padded[..., :-2, :] + padded[..., 2:, :]).add(padded[..., 1:-1, :], alpha=2)
    blurred = (rows[..., :-2] + rows[..., 2:]).add(rows[..., 1:-1], alpha=2)
    return images.sub(blurred, alpha=1 / 16)


def limits_for(images: Tensor | None) -> Limits:
    """Give the limits of photographs, widened as far as these (N, 3, H, W) images need."""
    if images is None:
        return PHOTO_LIMITS
    sizes = _detail(_opponent_colours(images)).abs().transpose(0, 1).flatten(1)
    own = sizes.kthvalue(max(1, int(_QUANTILE * sizes.shape[1]))).values.tolist()
    first, second, third = (round(max(pair), 3) for pair in zip(own, PHOTO_LIMITS, strict=True))
    return first, second, third


def limit_detail(images: Tensor, limits: Tensor) -> Tensor:
    """Take from (N, 3, H, W) images whatever fine detail lies beyond the (3, 1, 1) limits."""
    colours = _opponent_colours(images)
    removed = torch.zeros_like(colours)
    for _ in range(_ROUNDS):
        detail = _detail(colours - removed)
        removed = removed + detail - detail.minimum(limits).maximum(-limits)
    light, warm, green = removed.unbind(1)
    light, warm, green = light / _ROOT_3, warm / _ROOT_2, green / _ROOT_6
    return images - torch.stack([light + green + warm, light - 2 * green, light + green - warm], 1)
