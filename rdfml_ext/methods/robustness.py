"""Watching an adversarially trained encoder as it trains."""

import warnings

from torch import nn

from rdfml_ext.attacks import PGD
from rdfml_ext.data import ImageSet
from rdfml_ext.evaluation import evaluate_robustness
from rdfml_ext.evaluation.clean import task_shape

_EPISODES = 4
# Healthy models do a few points better against one step than against ten; overfitted ones, tens.
_OVERFIT_GAP = 20.0


class _UncheckedPGD(PGD):
    """A run goes on through a spell of poor gradients, as in its first steps."""

    refuses_masking = False


def robust_accuracy(encoder: nn.Module, data: ImageSet, eps: float, single_step: bool) -> float:
    """Measure accuracy under PGD-10, and warn if single-step training has collapsed."""
    attacks = {"pgd": _UncheckedPGD(eps, steps=10)}
    if single_step:
        attacks["fgsm"] = _UncheckedPGD(eps, steps=1, step_size=eps, random_start=False)
    scores = evaluate_robustness(
        encoder, data, attacks=attacks, episodes=_EPISODES, allow_seen=True, **task_shape(data)
    ).attacked
    if single_step and scores["fgsm"].mean - scores["pgd"].mean > _OVERFIT_GAP:
        warnings.warn(
            f"catastrophic overfitting: {scores['fgsm'].mean:.0f}% of images withstand one attack "
            f"step, but only {scores['pgd'].mean:.0f}% withstand ten. Use the best checkpoint, or "
            "a multi-step attack",
            stacklevel=2,
        )
    return scores["pgd"].mean
