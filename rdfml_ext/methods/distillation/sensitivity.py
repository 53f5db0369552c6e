"""What robust distillation penalises: how far a one-step attack moves the student's outputs."""

from collections.abc import Callable

import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.attacks.steps import Objective

# Attacks the batch so as to raise an objective of its outputs, and gives the outputs under attack.
Attacked = Callable[[Objective], Tensor]


def in_any_direction(attacked: Attacked, outputs: Tensor, targets: Tensor) -> Tensor:
    return F.mse_loss(attacked(lambda moved: F.mse_loss(moved, outputs.detach())), outputs)


def towards_others(attacked: Attacked, outputs: Tensor, targets: Tensor) -> Tensor:
    """Only a move towards another image's target counts, since only such a move misleads."""
    direction = F.normalize(targets.roll(1, 0) - targets)
    moves = attacked(lambda moved: (moved * direction).sum()) - outputs
    return (moves * direction).sum(1).square().mean() / targets.shape[1]


SENSITIVITIES = {"any": in_any_direction, "towards-others": towards_others}
