"""AutoAttack (Croce and Hein, 2020), through the optional `pyautoattack`."""

from dataclasses import dataclass

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import widest_float
from rdfml_ext._support.errors import InputError, optional_import
from rdfml_ext._support.seeds import derive_seed, seeded
from rdfml_ext.attacks.ball import Ball
from rdfml_ext.attacks.base import Attack, AttackResult, Goal
from rdfml_ext.attacks.victim import Victim


class _OnUnitRange(nn.Module):
    """The model as pyautoattack needs it: on [0, 1], and with a contiguous image gradient."""

    def __init__(self, model: Victim, low: Tensor, span: Tensor) -> None:
        super().__init__()
        self.model, self.low, self.span = model, low, span

    def forward(self, images: Tensor) -> Tensor:
        images = images.view_as(images)
        if images.requires_grad:
            images.register_hook(Tensor.contiguous)
        return self.model(self.low + self.span * images)


@dataclass(frozen=True)
class AutoAttack(Attack):
    """The standard ensemble: APGD on cross-entropy, targeted APGD, targeted FAB and Square.

    It is untargeted, and needs finite bounds, of whose range `eps` is one share throughout.

    Example:
        >>> model, images = nn.Flatten(), torch.tensor([[0.52, 0.5, 0.0, 0.0]]).view(1, 1, 2, 2)
        >>> rx.attacks.AutoAttack(eps=8 / 255)(model, images, torch.tensor([0])).success
        tensor([True])
    """

    def _search(
        self, model: Victim, ball: Ball, goal: Goal, rows: Tensor, classes: int, seed: int
    ) -> AttackResult:
        pyautoattack = optional_import("pyautoattack", "autoattack")
        if classes < 4:
            raise InputError(
                f"AutoAttack's DLR loss needs 4 or more classes, not {classes}; use AutoMargin"
            )
        if model.needs_whole_batch:
            raise InputError(
                "AutoAttack needs a model whose answer for an image is the same in any batch, "
                "unlike this one; use AutoMargin"
            )
        if goal.targeted:
            raise InputError("AutoAttack takes no target; use AutoMargin")
        clean = ball.clean
        low, high, eps = (
            torch.as_tensor(v, dtype=widest_float(clean.device), device=clean.device)
            for v in (ball.low, ball.high, ball.eps)
        )
        shares, low, span = eps / (high - low), low.to(clean.dtype), (high - low).to(clean.dtype)
        by_sample = any(bound.dim() == clean.dim() and len(bound) > 1 for bound in (low, span))
        if by_sample or not span.isfinite().all() or shares.max() > 1.001 * shares.min():
            raise InputError(
                "AutoAttack needs finite bounds that all images share, and an eps that is the same "
                "share of their range throughout"
            )
        with seeded(seed, device=clean.device), torch.enable_grad():  # It reseeds torch.
            attack = pyautoattack.AutoAttack(
                _OnUnitRange(model, low, span),
                norm=self.norm.capitalize(),
                eps=float(shares.min()),
                seed=derive_seed(seed) % 2**31,
                device=clean.device,
            )
            attack.apgd_targeted.n_target_classes = attack.fab.n_target_classes = min(
                9, classes - 1
            )
            unit = ((clean - low) / span).clamp(0, 1).contiguous()
            found, _ = attack.run_standard_evaluation(unit, goal.classes)
        adversarial = ball.rounded(
            ball.step(low + span * found.detach(), torch.zeros_like(clean), 0.0)
        )
        return AttackResult(adversarial, goal.met(model(adversarial)))
