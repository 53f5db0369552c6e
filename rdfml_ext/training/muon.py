"""Muon (Jordan et al., 2024) for weights of any rank, with Adam for gains and biases."""

from collections.abc import Iterable, Sequence
from typing import Any

import torch
from torch import Tensor

# The published quintic iteration, which drives singular values to about one in five rounds.
_QUINTIC, _ROUNDS = (3.4445, -4.7750, 2.0315), 5
_ADAM_RMS = 0.2  # The typical size of an Adam update, so that one learning rate serves both.
# A GPU pays by the launch, so there all matrices up to this size are padded into one batch.
_SMALL = 1 << 18


def orthogonalise(matrices: Sequence[Tensor]) -> list[Tensor]:
    """Orthogonalise the matrices in one batch. Padding with zeros changes no singular vector."""
    wide = [m.T if m.shape[0] > m.shape[1] else m for m in matrices]
    x = wide[0][None]
    if len(wide) > 1:
        x = x.new_zeros(len(wide), *(max(m.shape[axis] for m in wide) for axis in (0, 1)))
        torch._foreach_copy_(_corners(x, wide), wide)
    a, b, c = _QUINTIC
    x = x / torch.linalg.matrix_norm(x, keepdim=True).clamp_min(1e-12)
    for _ in range(_ROUNDS):
        gram = x @ x.mT
        x = torch.baddbmm(x, torch.baddbmm(gram, gram, gram, beta=b, alpha=c), x, beta=a)
    pairs = zip(_corners(x, wide), matrices, strict=True)
    return [own.T if m.shape[0] > m.shape[1] else own for own, m in pairs]


def _corners(batch: Tensor, like: Sequence[Tensor]) -> list[Tensor]:
    return [own[: m.shape[0], : m.shape[1]] for own, m in zip(batch, like, strict=True)]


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
            parameters = [p for p in group["params"] if p.grad is not None]
            for parameter in parameters:
                state = self.state[parameter]
                if not state:
                    state.update(count=0, momentum=torch.zeros_like(parameter))
                    if parameter.dim() < 2:
                        state["square"] = torch.zeros_like(parameter)
                state["count"] += 1
            if vectors := [p for p in parameters if p.dim() < 2]:
                self._adam(vectors, group)
            if weights := [p for p in parameters if p.dim() >= 2]:
                self._muon(weights, group)

    def _momenta(self, parameters: list[Any], decay: float) -> tuple[list[Tensor], list[Tensor]]:
        grads, momenta = (
            [p.grad for p in parameters],
            [self.state[p]["momentum"] for p in parameters],
        )
        torch._foreach_lerp_(momenta, grads, 1 - decay)
        return grads, momenta

    def _adam(self, vectors: list[Tensor], group: dict[str, Any]) -> None:
        first, second = group["betas"]
        grads, momenta = self._momenta(vectors, first)
        squares, counts = ([self.state[p][key] for p in vectors] for key in ("square", "count"))
        torch._foreach_lerp_(squares, torch._foreach_mul(grads, grads), 1 - second)
        spreads = torch._foreach_div(squares, [1 - second**count for count in counts])
        torch._foreach_sqrt_(spreads)
        torch._foreach_add_(spreads, 1e-8)
        rates = [-group["lr"] / (1 - first**count) for count in counts]
        torch._foreach_addcdiv_(vectors, momenta, spreads, rates)

    def _muon(self, weights: list[Tensor], group: dict[str, Any]) -> None:
        lr, decay = group["lr"], group["betas"][0]
        ahead = torch._foreach_lerp(*self._momenta(weights, decay), decay)
        torch._foreach_mul_(weights, 1 - lr * group["weight_decay"])
        batches: dict[Any, list[int]] = {}
        for i, weight in enumerate(weights):
            padded = not weight.is_cpu and weight.numel() <= _SMALL
            batches.setdefault(None if padded else weight.shape, []).append(i)
        for batch in batches.values():
            for i, update in zip(
                batch, orthogonalise([ahead[i].flatten(1) for i in batch]), strict=True
            ):
                size = lr * _ADAM_RMS * max(update.shape) ** 0.5
                weights[i].add_(update.unflatten(1, weights[i].shape[1:]), alpha=-size)
