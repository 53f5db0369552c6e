"""Ridge regression onto one-hot labels: a head, and the closed form of its held-out answers."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support.settings import Positive, Settings
from rdfml_ext.learners.base import Head, Scorer, balancing_weights
from rdfml_ext.learners.heads import LinearScorer


def centred_targets(labels: Tensor, ways: int, like: Tensor) -> Tensor:
    return F.one_hot(labels, ways).to(like.dtype) - 1 / ways


def solve_ridge(x: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """Solve for the (*, D, ways) map from (*, S, D) rows, by the smaller of two systems."""
    root = weights.sqrt()[..., None]
    x, targets = root * x, root * targets
    by_example = x.shape[-2] <= x.shape[-1]
    gram = x @ x.mT if by_example else x.mT @ x
    gram = gram + penalty * torch.eye(gram.shape[-1], dtype=x.dtype, device=x.device)
    # The `_ex` form does not wait for a GPU to say that all went well.
    solution = torch.linalg.solve_ex(gram, targets if by_example else x.mT @ targets).result
    return x.mT @ solution if by_example else solution


def held_out_scores(gram: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> Tensor:
    """What each row would be scored by a fit to all the others, from one (S, S) inverse."""
    inverse = torch.linalg.inv(gram + torch.diag(penalty / weights.clamp_min(1e-6)))
    return targets - inverse @ targets / inverse.diagonal()[:, None]


@dataclass(frozen=True)
class Ridge(Head, Settings):
    """Least squares onto one-hot labels, with a free bias. Every class weighs the same.

    It has a closed form, so it is batched over tasks and can be differentiated in training.

    Attributes:
        penalty: On the squared weights, in units of the examples' mean squared distance from their
            centre. A large one gives the nearest class mean's directions.
        scale: Multiplies the logits, and so only affects training.

    Example:
        >>> support, labels = torch.eye(3)[None], torch.arange(3)[None]
        >>> score = rx.learners.Ridge().fit(support, labels, ways=3)
        >>> score(support).argmax(-1)
        tensor([[0, 1, 2]])
    """

    name = "ridge"
    penalty: Positive = 0.5
    scale: Positive = 10.0

    def fit(self, support: Tensor, labels: Tensor, ways: int, *, training: bool = False) -> Scorer:
        weights = balancing_weights(labels, ways).to(support.dtype)
        centre = (weights[..., None] * support).mean(-2, keepdim=True)
        centred = support - centre
        length = (
            centred.square().sum(-1, keepdim=True).mean(-2, keepdim=True).clamp_min(1e-20).sqrt()
        )
        targets = centred_targets(labels, ways, support)
        weight = self.scale * solve_ridge(centred / length, targets, weights, self.penalty) / length
        return LinearScorer(weight, -centre @ weight)
