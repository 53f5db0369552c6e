"""The ways in which RESISTANCE's learners become one encoder. See docs/papers.md."""

import copy
import math
from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.borrowing import frozen
from rdfml_ext.learners import Ensemble, Learner, LogisticRegression, ProtoNet
from rdfml_ext.methods.resistance.config import ResistanceConfig
from rdfml_ext.nn import Encoder
from rdfml_ext.training import Method, Updater


class Unifier:
    """Owns the encoder that results, and hands out the learners', which all start alike.

    Attributes:
        sources: The similarity learner's encoder and the concept learner's.
        closing_steps: Steps of its own, which follow the learners' training.
        updates: What it trains in those.
    """

    def __init__(self, method: Method[ResistanceConfig], learners: int) -> None:
        self.config = method.config
        self.encoder = method.new_encoder(self._learner())
        self.sources = [copy.deepcopy(self.encoder) for _ in range(learners)]
        self.closing_steps = 0
        self.updates: dict[str, Updater] = {}

    def _learner(self) -> Learner:
        logistic = self.config.head == "logistic"
        return LogisticRegression() if logistic else ProtoNet(scale=self.config.logit_scale)

    def encoders_in_training(self) -> list[Encoder]:
        """List the encoders that the global perturbations are made against."""
        return self.sources

    def rate_factors(self, divergences: Sequence[float]) -> list[float]:
        """Return a factor on each learner's rate, given its KL divergence under attack."""
        return [1.0] * len(divergences)

    def after_step(self, step: int) -> None:
        """Called once the learners have taken step number `step`."""

    def closing_loss(self, queries: Tensor) -> Tensor:
        raise NotImplementedError


class SingleLearner(Unifier):
    """There is nothing to unify: the one learner's encoder is the result."""

    def __init__(self, method: Method[ResistanceConfig], learners: int) -> None:
        super().__init__(method, learners)
        [self.encoder] = self.sources


def _float_state(module: nn.Module) -> Iterator[Tensor]:
    return (tensor for tensor in module.state_dict().values() if tensor.is_floating_point())


def harmonise(own_kl: float, other_kl: float, tau: float) -> float:
    """Return the factor on a learner's rate. It is below one for the more robust of the two."""
    tiny = 1e-12
    return 1 - math.tanh(tau * max(0.0, math.log(max(other_kl, tiny) / max(own_kl, tiny))))


class CoDistillation(Unifier):
    """The paper's way: a running average of the learners, which they are set back to in turn."""

    def encoders_in_training(self) -> list[Encoder]:
        return [*self.sources, self.encoder]

    def rate_factors(self, divergences: Sequence[float]) -> list[float]:
        tau = self.config.tau if self.config.harmonise else 0.0
        similarity, concept = divergences
        return [harmonise(similarity, concept, tau), harmonise(concept, similarity, tau)]

    def after_step(self, step: int) -> None:
        config = self.config
        # u <- beta u + (1 - beta)(gamma s + (1 - gamma) c), on weights and running statistics.
        u, s, c = (list(_float_state(encoder)) for encoder in (self.encoder, *self.sources))
        beta = config.beta if step >= config.unify_from * config.steps else 0.0
        torch._foreach_lerp_(u, torch._foreach_lerp(c, s, config.gamma), 1 - beta)
        started = config.redistribute and step >= config.redistribute_from * config.steps
        if started and (step + 1) % config.redistribute_every == 0:
            for source in self.sources:
                source.load_state_dict(self.encoder.state_dict())


class FeatureEnsemble(Unifier):
    """Both backbones are kept, and their features are concatenated."""

    def __init__(self, method: Method[ResistanceConfig], learners: int) -> None:
        super().__init__(method, learners)
        self.encoder = method.new_encoder(self._learner(), branches=2)
        for source, branch in zip(self.sources, self.encoder.backbone.children(), strict=True):
            source.backbone = branch


class PredictionEnsemble(FeatureEnsemble):
    """Both backbones are kept, and their predictions are averaged."""

    def _learner(self) -> Learner:
        return Ensemble(scale=self.config.logit_scale)


class FeatureDistillation(Unifier):
    """A third encoder learns the finished learners' features, in a quarter as many steps."""

    def __init__(self, method: Method[ResistanceConfig], learners: int) -> None:
        super().__init__(method, learners)
        self.closing_steps = -(-self.config.steps // 4)
        self.updates["unified"] = Updater(
            self.encoder, self.config.optimisation, self.closing_steps
        )

    def closing_loss(self, queries: Tensor) -> Tensor:
        """Compute the supplement's equation 14, with `gamma` on the similarity learner."""
        features, loss, gamma = self.encoder(queries), queries.new_zeros(()), self.config.gamma
        for source, share in zip(self.sources, (gamma, 1 - gamma), strict=True):
            with frozen(source):
                loss = loss + share * F.mse_loss(features, source(queries))
        return loss


UNIFIERS: dict[str, type[Unifier]] = {
    "co-distillation": CoDistillation,
    "prediction-ensemble": PredictionEnsemble,
    "feature-ensemble": FeatureEnsemble,
    "feature-distillation": FeatureDistillation,
}
