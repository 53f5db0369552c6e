"""Classifiers on fixed embeddings, each fitted for a whole batch of tasks at once."""

import math
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.learners.base import Head, Scorer
from rdfml_ext.ops import proto_logits


@dataclass(frozen=True)
class ProtoNet(Head):
    """The nearest class mean. `scale` multiplies the logits, and so only affects training."""

    name = "protonet"
    metric: str = "sqeuclidean"
    scale: float = 1.0

    def fit(self, support: Tensor, labels: Tensor, ways: int, *, training: bool = False) -> Scorer:
        return lambda query: (
            self.scale * proto_logits(support, labels, query, ways, self.metric, check_labels=False)
        )


@dataclass(frozen=True)
class Anil(Head):
    """A few steps of gradient descent on a linear head that starts from zero."""

    name = "anil"
    inner_lr: float = 0.01
    train_steps: int = 5
    test_steps: int = 10

    def fit(self, support: Tensor, labels: Tensor, ways: int, *, training: bool = False) -> Scorer:
        # The weights stay a combination of the support embeddings, so only its coefficients move.
        targets = F.one_hot(labels, ways).to(support.dtype)
        gram = support @ support.mT + 1  # The one is the bias's constant input.
        coefficients = torch.zeros_like(targets)
        for _ in range(self.train_steps if training else self.test_steps):
            error = (gram @ coefficients).softmax(-1) - targets
            coefficients = coefficients - self.inner_lr / support.shape[1] * error
        weight, bias = support.mT @ coefficients, coefficients.sum(1, keepdim=True)
        return lambda query: query @ weight + bias


@dataclass(frozen=True)
class LogisticRegression(Head):
    """Minimises `c` times the summed cross-entropy plus half the squared weights; a free bias."""

    name = "logistic"
    c: float = 1.0
    iterations: int = 300

    def fit(self, support: Tensor, labels: Tensor, ways: int, *, training: bool = False) -> Scorer:
        with torch.inference_mode(False), torch.enable_grad():
            weight, bias = self._solve(support.detach().double().clone(), labels.clone(), ways)
        weight, bias = weight.to(support.dtype), bias.to(support.dtype)
        return lambda query: query @ weight + bias

    def _solve(self, support: Tensor, labels: Tensor, ways: int) -> tuple[Tensor, Tensor]:
        # The solution lies in the span of the centred support. Its principal axes, scaled by the
        # loss's rough curvature, make the problem small and well conditioned.
        centre = support.mean(1, keepdim=True)
        left, spread, axes = torch.linalg.svd(support - centre, full_matrices=False)
        gain = (1 + 0.1 * self.c * spread.square()).rsqrt()[..., None]
        inputs = left * spread[:, None]
        coordinates = support.new_zeros(*spread.shape, ways, requires_grad=True)
        bias = support.new_zeros(len(support), 1, ways, requires_grad=True)
        optimizer = torch.optim.LBFGS(
            [coordinates, bias],
            max_iter=self.iterations,
            history_size=10,
            line_search_fn="strong_wolfe",
        )

        def objective() -> Tensor:
            optimizer.zero_grad()
            weight = gain * coordinates
            errors = F.cross_entropy((inputs @ weight + bias).mT, labels, reduction="sum")
            loss = self.c * errors + weight.square().sum() / 2
            loss.backward()
            return loss

        optimizer.step(objective)
        weight = axes.mT @ (gain * coordinates.detach())
        return weight, bias.detach() - centre @ weight


@dataclass(frozen=True)
class Ensemble(Head):
    """The mean prediction of two ProtoNets, one on each half of the embedding."""

    name = "ensemble"
    scale: float = 1.0

    def fit(self, support: Tensor, labels: Tensor, ways: int, *, training: bool = False) -> Scorer:
        voters = [
            ProtoNet(scale=self.scale).fit(half, labels, ways) for half in support.chunk(2, -1)
        ]

        def score(query: Tensor) -> Tensor:
            votes = [
                vote(half).log_softmax(-1)
                for vote, half in zip(voters, query.chunk(2, -1), strict=True)
            ]
            return torch.stack(votes).logsumexp(0) - math.log(2)

        return score
