"""Muon (Jordan et al., 2024) for weights of any rank, with Adam for gains and biases."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor

# The published quintic iteration, which drives singular values to about one in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAM_RMS = 0.2  # The typical size of an Adam update, so that one learning rate serves both.


def orthogonalise(matrix: Tensor) -> Tensor:
    if matrix.shape[0] > matrix.shape[1]:
        return orthogonalise(matrix.T).T
    a, b, c = _QUINTIC
    x = matrix / matrix.norm().clamp_min(1e-12)
    for _ in range(_ROUNDS):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    return x


class Muon(torch.optim.Optimizer):
    """Steps along the orthogonalised momentum of each weight, flattened to a matrix.

    `torch.optim.Muon` refuses convolution kernels. On short schedules this reaches a given
    accuracy in far fewer steps than Adam, which is what the `fast` presets need.
    """

    def __init__(self, parameters: Iterable[Tensor], lr: float, weight_decay: float = 0.0) -> None:
        super().__init__(parameters, {"lr": lr, "weight_decay": weight_decay, "betas": (0.9, 0.99)})

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            lr, (first, second) = group["lr"], group["betas"]
            for parameter in group["params"]:
                if (grad := parameter.grad) is None:
                    continue
                state = self.state[parameter]
                if not state:
                    state.update(count=0, momentum=torch.zeros_like(grad))
                    if grad.dim() < 2:
                        state["square"] = torch.zeros_like(grad)
                state["count"] += 1
                momentum = state["momentum"].lerp_(grad, 1 - first)
                if grad.dim() < 2:
                    square = state["square"].lerp_(grad.square(), 1 - second)
                    spread = (square / (1 - second ** state["count"])).sqrt_().add_(1e-8)
                    parameter.addcdiv_(momentum, spread, value=-lr / (1 - first ** state["count"]))
                else:
                    update = orthogonalise(grad.lerp(momentum, first).flatten(1))
                    parameter.mul_(1 - lr * group["weight_decay"])
                    parameter.add_(
                        update.reshape(grad.shape), alpha=-lr * _ADAM_RMS * max(update.shape) ** 0.5
                    )
