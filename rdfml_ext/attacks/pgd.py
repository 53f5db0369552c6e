"""Projected gradient descent, on cross-entropy or on the margin."""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import check_count
from rdfml_ext._support.seeds import generator
from rdfml_ext.attacks.base import Attack, AttackResult
from rdfml_ext.attacks.steps import gradient_of, random_offset
from rdfml_ext.ops import pgd_step


@dataclass(frozen=True)
class PGD(Attack):
    """PGD on cross-entropy. An image counts as broken if any iterate of any restart breaks it.

    Attributes:
        step_size: By default eps / 4, or more if the steps could not otherwise cross the ball.
    """

    steps: int = 20
    step_size: float | None = None
    restarts: int = 1
    random_start: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_count("steps", self.steps)
        check_count("restarts", self.restarts)

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        """What is ascended, for each image.

        These log-odds against the label rise with cross-entropy and have its gradient's direction,
        but do not saturate when the model is sure, as distance logits make it.
        """
        true, others = _split_logits(logits, labels)
        return others.logsumexp(1) - true

    def _search(
        self, model: nn.Module, clean: Tensor, labels: Tensor, classes: int, seed: int
    ) -> AttackResult:
        result = AttackResult(clean.clone(), torch.zeros_like(labels, dtype=torch.bool))
        for restart in range(self.restarts):
            start = clean
            if self.random_start:
                offset = random_offset(
                    clean, self.eps, self.norm, generator(seed, "start", restart)
                )
                start = (clean + offset).clamp_(0, 1)
            self._climb(model, start, clean, labels, result)
        return result

    def _climb(
        self, model: nn.Module, adv: Tensor, clean: Tensor, labels: Tensor, result: AttackResult
    ) -> None:
        size = self.eps * max(0.25, 2.5 / self.steps) if self.step_size is None else self.step_size
        rows = torch.arange(len(clean), device=clean.device)
        found, broken = result
        for step in range(self.steps + 1):
            if clean.is_cpu and broken[rows].any():  # On a GPU this would wait for the device.
                keep = ~broken[rows]
                rows, adv, clean, labels = rows[keep], adv[keep], clean[keep], labels[keep]
                if len(rows) == 0:
                    return
            with torch.set_grad_enabled(step < self.steps):
                adv = adv.detach().requires_grad_()
                logits = model(adv)
                loss = self.loss(logits, labels).sum()
            settled = broken[rows].view(-1, *[1] * (adv.dim() - 1))
            found[rows] = torch.where(settled, found[rows], adv)
            broken[rows] |= logits.argmax(1) != labels
            if step < self.steps:
                grad = gradient_of(loss, adv)
                adv = pgd_step(adv, clean, grad, step_size=size, eps=self.eps, norm=self.norm)


@dataclass(frozen=True)
class CW(PGD):
    """PGD on the Carlini-Wagner margin: the best wrong logit less the right one."""

    def loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        true, others = _split_logits(logits, labels)
        return others.amax(1) - true


def _split_logits(logits: Tensor, labels: Tensor) -> tuple[Tensor, Tensor]:
    """The label's logit, and all logits with that one set to minus infinity."""
    own = F.one_hot(labels, logits.shape[1]).bool()
    return logits.where(own, 0.0).sum(1), logits.masked_fill(own, -torch.inf)
