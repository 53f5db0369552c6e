"""The attacks that RESISTANCE trains against."""

from collections.abc import Callable

import torch
from torch import Tensor

from rdfml_ext.attacks.steps import Objective, ascend, n_fgsm, random_offset, random_start_fgsm
from rdfml_ext.methods.resistance.config import ResistanceConfig

# (objective, clean images, where to start or None, generator) to adversarial images.
Adversary = Callable[[Objective, Tensor, Tensor | None, torch.Generator], Tensor]

SINGLE_STEP = {"rs-fgsm": random_start_fgsm, "n-fgsm": n_fgsm}


def make_adversary(config: ResistanceConfig, strength: float = 1.0) -> Adversary | None:
    """Make an adversary with a share `strength` of the radius, or None for natural training."""
    if config.attack == "none" or strength == 0:
        return None
    eps, step_size = strength * config.eps, strength * config.step_size

    def pgd(
        objective: Objective, clean: Tensor, start: Tensor | None, rng: torch.Generator
    ) -> Tensor:
        if start is None:
            start = clean + random_offset(clean, eps, "linf", rng)
        steps = config.attack_steps
        return ascend(objective, start, clean, steps=steps, step_size=step_size, eps=eps)

    if attack := SINGLE_STEP.get(config.attack):
        return lambda objective, clean, _, rng: attack(objective, clean, eps, rng)
    return pgd
