"""Turning a learner's logits into probabilities that are right as often as they claim.

Logits are multiplied by one factor. What suits them is well predicted by the *margin*: how far, on
the support images themselves, the right logit stands above the mean of the others. The best factor
stretches that margin to about the same length whatever the encoder's scale and the task's shape.
A run measures that length on its validation classes, and held-out support images then correct it.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

# On CIFAR-FS's validation classes the best length lay between 4 and 6 for every encoder tried.
_DEFAULT_LENGTH = 5.0
# How far the logarithm of the best length is expected to lie from a measured one, or the usual one.
_MEASURED_SPREAD, _DEFAULT_SPREAD = 0.25, 0.5


def margin(logits: Tensor, labels: Tensor) -> Tensor:
    """Measure the (*,) margin of the (*, S, ways) logits of support images."""
    ways = logits.shape[-1]
    right = logits.gather(-1, labels[..., None])[..., 0]
    found = (right - logits.mean(-1)).mean(-1) * ways / (ways - 1)
    # Logits that tell the classes no way apart, or are infinite, are left at their own scale.
    return found.where((found > 1e-20) & found.isfinite(), _DEFAULT_LENGTH)


def best_length(logits: Tensor, labels: Tensor, centre: float, spread: float) -> float:
    """Return the likeliest factor on (N, ways) logits of margin one, under a log-normal prior."""

    def cost(offset: float) -> float:
        errors = F.cross_entropy(centre * math.exp(offset) * logits, labels, reduction="sum")
        return float(errors) + (offset / spread) ** 2 / 2

    offset = 0.0
    for step in 1.0, 0.25, 0.05:
        offset = min((offset + step * i for i in range(-4, 5)), key=cost)
    return centre * math.exp(offset)


def measured_length(logits: Tensor, labels: Tensor) -> float:
    return best_length(logits, labels, _DEFAULT_LENGTH, _DEFAULT_SPREAD)


def fitted_length(
    measured: Sequence[tuple[int, float]], shots: float, held_out: Sequence[tuple[Tensor, Tensor]]
) -> float:
    """Fit the factor on the logits, to a run's calibration and to held-out images."""
    centre, spread = _DEFAULT_LENGTH, _DEFAULT_SPREAD
    if measured:
        counts, lengths = np.log(np.array(sorted(measured))).T
        centre, spread = math.exp(np.interp(math.log(shots), counts, lengths)), _MEASURED_SPREAD
    if not held_out:
        return centre
    logits, labels = (torch.cat(column) for column in zip(*held_out, strict=True))
    return best_length(logits.cpu().double(), labels.cpu(), centre, spread)


def folds(
    targets: Tensor, count: int, groups: Tensor, rng: torch.Generator | None = None
) -> list[Tensor]:
    """Masks of the images to hold out in turn. No class is ever left without an image.

    Args:
        groups: For each image, the position of the first of its copies. Those stay together.
        rng: Shuffles the images within each class.
    """
    firsts = (groups == torch.arange(len(groups))).nonzero()[:, 0]
    firsts = firsts if rng is None else firsts[torch.randperm(len(firsts), generator=rng)]
    firsts = firsts[targets[firsts].argsort(stable=True)]
    sizes = targets[firsts].bincount()
    place_in_class = torch.zeros_like(targets)
    place_in_class[firsts] = torch.arange(len(firsts)) - (sizes.cumsum(0) - sizes)[targets[firsts]]
    fold = (place_in_class[groups] % count).masked_fill(sizes[targets] < 2, -1)
    return [fold == index for index in range(count) if (fold == index).any()]
