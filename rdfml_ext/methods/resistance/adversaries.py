"""The attacks that RESISTANCE trains against."""

from collections.abc import Callable

import torch
from torch import Tensor

from rdfml_ext.attacks.steps import Objective, ascend, n_fgsm, random_offset, random_start_fgsm
from rdfml_ext.methods.resistance.config import ResistanceConfig

# (objective, clean images, where to start or None, generator) to adversarial images.
Adversary = Callable[[Objective, Tensor, Tensor | None, torch.Generator], Tensor]

SINGLE_STEP = {"rs-fgsm": random_start_fgsm, "n-fgsm": n_fgsm}


def make_adversary(config: ResistanceConfig) -> Adversary | None:
    """None for natural training."""

    def pgd(
        objective: Objective, clean: Tensor, start: Tensor | None, rng: torch.Generator
    ) -> Tensor:
        if start is None:
            start = clean + random_offset(clean, config.eps, "linf", rng)
        steps, size = config.attack_steps, config.step_size
        return ascend(objective, start, clean, steps=steps, step_size=size, eps=config.eps)

    if attack := SINGLE_STEP.get(config.attack):
        return lambda objective, clean, _, rng: attack(objective, clean, config.eps, rng)
    return pgd if config.attack == "pgd" else None
