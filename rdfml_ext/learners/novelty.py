"""Telling images of none of the known classes."""

import math
import warnings

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext.learners.calibration import folds
from rdfml_ext.learners.heads import class_means

_FOLDS = 10
# The covariance within classes comes from few images, so this much of its mean variance is added.
_SHRINKAGE = 4.0


class _Familiarity:
    """The cosine to the nearest class mean, once directions that vary within classes are damped."""

    def __init__(self, embeddings: Tensor, targets: Tensor, ways: int) -> None:
        means = class_means(embeddings, targets, ways)
        _, spread, self.axes = torch.linalg.svd(embeddings - means[targets], full_matrices=False)
        floor = (_SHRINKAGE * spread.square().sum() / embeddings.shape[1]).clamp_min(1e-30)
        self.damping = 1 - (floor / (floor + spread.square())).sqrt()
        self.means = self._whitened(means)

    def _whitened(self, x: Tensor) -> Tensor:
        return F.normalize(x - (x @ self.axes.T * self.damping) @ self.axes, dim=1)

    def __call__(self, embeddings: Tensor) -> Tensor:
        return (self._whitened(embeddings) @ self.means.T).amax(1)


class NoveltyDetector:
    """Compares an image's familiarity with that of support images which were held out in turn."""

    def __init__(self, embeddings: Tensor, targets: Tensor, ways: int) -> None:
        embeddings, targets = embeddings.cpu().double(), targets.cpu()
        held_out = [
            _Familiarity(embeddings[~mask], targets[~mask], ways)(embeddings[mask])
            for mask in folds(targets, _FOLDS)
        ]
        if not held_out:
            raise InputError("reject needs two or more examples of a class, to learn how they vary")
        self._familiarity = _Familiarity(embeddings, targets, ways)
        self._known = torch.cat(held_out).sort().values

    def threshold(self, share: float) -> float:
        """The familiarity that about `share` of the images of known classes fall below."""
        rank = math.floor(share * (len(self._known) + 1))
        if rank < 1:
            warnings.warn(
                f"{len(self._known)} examples are too few for reject={share:g}: about "
                f"{1 / (len(self._known) + 1):.0%} of known images will be rejected",
                stacklevel=4,
            )
        return float(self._known[max(rank, 1) - 1])

    def __call__(self, embeddings: Tensor) -> Tensor:
        return self._familiarity(embeddings.cpu().double())
