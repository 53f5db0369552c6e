"""AutoAttack (Croce and Hein, 2020), through the optional `pyautoattack`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.seeds import derive_seed, seeded
from rdfml_ext.attacks.base import Attack, AttackResult


class _ContiguousGradient(nn.Module):
    """pyautoattack takes flat views of the image gradient, which a model may give channels-last."""

    def forward(self, images: Tensor) -> Tensor:
        images = images.view_as(images)
        if images.requires_grad:
            images.register_hook(Tensor.contiguous)
        return images


@dataclass(frozen=True)
class AutoAttack(Attack):
    """The standard ensemble: APGD on cross-entropy, targeted APGD, targeted FAB and Square."""

    def _search(
        self, model: nn.Module, clean: Tensor, labels: Tensor, classes: int, seed: int
    ) -> AttackResult:
        try:
            import pyautoattack
        except ImportError:
            raise InputError("AutoAttack needs pyautoattack: pip install pyautoattack") from None
        if classes < 4:
            raise InputError(
                f"AutoAttack's DLR loss needs 4 or more classes, not {classes}; use pgd and cw"
            )
        with seeded(seed, device=clean.device), torch.enable_grad():  # It reseeds torch.
            attack = pyautoattack.AutoAttack(
                nn.Sequential(_ContiguousGradient(), model),
                norm=self.norm.capitalize(),
                eps=self.eps,
                seed=derive_seed(seed) % 2**31,
                device=clean.device,
            )
            attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(
                9, classes - 1
            )
            adversarial, _ = attack.run_standard_evaluation(clean.contiguous(), labels)
        adversarial = adversarial.detach()
        return AttackResult(adversarial, model(adversarial).argmax(1) != labels)
