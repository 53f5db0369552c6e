"""What all attacks share: their checks, and leaving the model as they found it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext.attacks.ball import Ball, check_eps
from rdfml_ext.attacks.victim import Model, Victim, by_class
from rdfml_ext.ops._checks import Bounds, Setting


class AttackResult(NamedTuple):
    adversarial: Tensor  # like the images, within eps of them and within the bounds
    success: Tensor  # (N,) bool: the model gets this one wrong or, with a target, says the target


class Goal(NamedTuple):
    """To leave `classes`, or to reach them."""

    classes: Tensor
    targeted: bool

    def met(self, logits: Tensor) -> Tensor:
        return (by_class(logits).argmax(1) == self.classes) == self.targeted

    def of_rows(self, rows: Tensor) -> "Goal":
        return Goal(self.classes[rows], self.targeted)


def as_classes(target: Tensor | int, images: Tensor) -> Tensor:
    if isinstance(target, Tensor) and target.dim() > 0:
        return target.to(images.device, copy=True)
    return torch.full(images.shape[:1], int(target), device=images.device)


@dataclass(frozen=True)
class Attack(ABC):
    """An attack within a ball of radius `eps`, in the images' own units.

    Attributes:
        eps: A number, or a tensor that broadcasts to the images, such as `8 / 255 / std`.
        norm: "linf" or "l2".
        bounds: The (low, high) of the images' values, each a number or such a tensor; or None.
    """

    eps: Setting = 8 / 255
    norm: str = "linf"
    bounds: Bounds = field(default=(0.0, 1.0), kw_only=True)

    def __post_init__(self) -> None:
        check_eps(self.eps, self.norm, self.bounds)

    def __call__(
        self,
        model: Model,
        images: Tensor,
        labels: Tensor,
        *,
        seed: int = 0,
        target: Tensor | int | None = None,
    ) -> AttackResult:
        """Attack `model` in eval mode. An image that needs no change is returned as it is.

        Args:
            model: Any callable that gives logits, or a tuple, dict or object that holds them. A
                single logit stands for two classes.
            images: (N, *) floats within the bounds, on the model's device.
            labels: (N,) int64 columns of the logits.
            target: The class that each image is to be taken for.
        """
        victim = Victim(model, images.dtype)
        with victim.borrowed(keep_mode=False), torch.no_grad():
            ball = Ball.around(images, self.eps, self.norm, self.bounds)
            name, classes = ("labels", labels) if target is None else ("target", target)
            goal = Goal(as_classes(classes, images), target is not None)
            if goal.classes.shape != images.shape[:1] or goal.classes.dtype != torch.int64:
                raise InputError(f"{name} must be an int64 tensor of shape ({len(images)},)")
            adversarial = ball.clean.to(images.dtype, copy=True)
            if len(images) == 0:
                return AttackResult(adversarial, goal.classes.bool())
            logits = by_class(victim(adversarial))
            if goal.classes.min() < 0 or goal.classes.max() >= logits.shape[1]:
                raise InputError(
                    f"{name} must lie in 0..{logits.shape[1] - 1}, the model's classes"
                )
            success = goal.met(logits)
            [rows] = (~success).nonzero(as_tuple=True)
            if len(rows) > 0 and (isinstance(self.eps, Tensor) or self.eps > 0):
                found = self._search(
                    victim, ball[rows], goal.of_rows(rows), rows, logits.shape[1], seed
                )
                adversarial[rows], success[rows] = found
        return AttackResult(adversarial, success)

    @abstractmethod
    def _search(
        self, model: Victim, ball: Ball, goal: Goal, rows: Tensor, classes: int, seed: int
    ) -> AttackResult:
        """Attack the images that do not yet meet the goal: these `rows` of the caller's batch."""
