"""What all attacks share: their checks, and leaving the model as they found it."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import frozen
from rdfml_ext._support.errors import InputError, check_choice, check_range
from rdfml_ext.nn.preprocess import check_pixel_range


class AttackResult(NamedTuple):
    adversarial: Tensor  # like the images, within eps of them and within [0, 1]
    success: Tensor  # (N,) bool: the model gets this one wrong


def check_eps(eps: float, norm: str = "linf") -> None:
    check_choice("norm", norm, ("linf", "l2"))
    check_range("eps", eps, 0, 1e6)
    if norm == "linf" and eps > 1:
        raise InputError(f"eps is {eps:g}, but pixels lie in [0, 1]: did you mean {eps:g}/255?")


@dataclass(frozen=True)
class Attack(ABC):
    """An untargeted attack within a ball of radius `eps`, in units of the [0, 1] pixel range."""

    eps: float = 8 / 255
    norm: str = "linf"

    def __post_init__(self) -> None:
        check_eps(self.eps, self.norm)

    def __call__(
        self, model: nn.Module, images: Tensor, labels: Tensor, *, seed: int = 0
    ) -> AttackResult:
        """Attack `model` in eval mode. An image that it already gets wrong is returned as it is.

        Args:
            images: (N, *) floats in [0, 1], on the model's device.
            labels: (N,) int64 columns of the logits.
        """
        check_pixel_range(images)
        if labels.shape != images.shape[:1] or labels.dtype != torch.int64:
            raise InputError(f"labels must be an int64 tensor of shape ({len(images)},)")
        with torch.inference_mode(False), torch.no_grad(), frozen(model):
            clean, labels = images.detach().clamp(0, 1), labels.to(images.device, copy=True)
            if len(clean) == 0:
                return AttackResult(clean, labels.bool())
            logits = model(clean)
            if labels.min() < 0 or labels.max() >= logits.shape[1]:
                raise InputError(
                    f"labels must lie in 0..{logits.shape[1] - 1}, the model's classes"
                )
            success, adversarial = logits.argmax(1) != labels, clean.clone()
            standing = ~success
            if self.eps > 0 and standing.any():
                found = self._search(
                    model, clean[standing], labels[standing], logits.shape[1], seed
                )
                adversarial[standing], success[standing] = found
        return AttackResult(adversarial, success)

    @abstractmethod
    def _search(
        self, model: nn.Module, clean: Tensor, labels: Tensor, classes: int, seed: int
    ) -> AttackResult:
        """Attack images that the model gets right."""
