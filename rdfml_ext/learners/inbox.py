"""Guessing labels for unlabelled images, and how much each guess should count.

An inbox may be uneven, or hold images of other classes. Both show in the same way: a region where
there are many unlabelled images and few examples. Guesses there count for little.
"""

import torch
from torch import Tensor

from rdfml_ext.learners.ridge import held_out_scores

# These were chosen on the validation classes of five sets of photographs.
_ROUNDS = 4
_DENSITY_PENALTY = 3.0
_FULLY_FAMILIAR = 0.25  # An image counts fully if it is as like the examples as this share of them.
# How well examples can be told from the inbox, as an area under the ROC curve: trust starts to fall
# at the first, and the inbox is ignored from the second.
_SUSPICIOUS, _FOREIGN = 0.6, 0.75
_SHARE_OF_TYPICAL_CLASS = 0.4
# A guess is noisy even where the examples are not, so it is never fitted more closely than this.
_LEAST_PENALTY = 0.4
# The examples' held-out accuracy, from chance to all, over which guesses come to be worth having.
_HOPELESS, _ABLE = 0.2, 0.45


def skill(gram: Tensor, targets: Tensor, weights: Tensor, penalty: float) -> float:
    """Rate the examples alone, from 0 to 1. With one of each class they are taken on trust."""
    labels, chance = targets.argmax(1), 1 / targets.shape[1]
    testable = labels.bincount()[labels] > 1
    if not testable.any():
        return 1.0
    right = held_out_scores(gram, targets, weights, penalty).argmax(1) == labels
    above_chance = (right[testable].double().mean() - chance) / (1 - chance)
    return float(((above_chance - _HOPELESS) / (_ABLE - _HOPELESS)).clamp(0, 1))


def familiarity(gram: Tensor, examples: int) -> Tensor:
    """Rate from 0 to 1 how densely the examples lie around each unlabelled row."""
    is_example = (torch.arange(len(gram)) < examples).to(gram.dtype)[:, None]
    density = held_out_scores(gram, is_example, gram.new_ones(len(gram)), _DENSITY_PENALTY)[:, 0]
    of_examples, of_inbox = density[:examples], density[examples:]
    usual = of_examples.quantile(_FULLY_FAMILIAR).clamp_min(examples / len(gram) / 4)
    separation = (of_examples[:, None] > of_inbox).to(gram.dtype).mean()
    trust = ((_FOREIGN - separation) / (_FOREIGN - _SUSPICIOUS)).clamp(0, 1)
    return trust * (of_inbox / usual).clamp(0, 1)


def guess_labels(
    gram: Tensor, targets: Tensor, weights: Tensor, penalty: float, sharpness: float
) -> tuple[Tensor, Tensor]:
    """Return the targets and the weights of all rows of `gram`, given those of its first rows.

    Each image is judged by a fit that leaves its own guess out, so no guess confirms itself.
    """
    examples, ways = targets.shape
    unlabelled = len(gram) - examples
    familiar = familiarity(gram, examples)
    familiar *= skill(gram[:examples, :examples], targets, weights, penalty)
    cautious = max(penalty, _LEAST_PENALTY)
    sharpness *= (1 + cautious) / (1 + penalty)  # A larger penalty shrinks the scores.
    all_targets = torch.cat([targets, targets.new_zeros(unlabelled, ways)])
    all_weights = torch.cat([weights, weights.new_zeros(unlabelled)])
    for _ in range(_ROUNDS):
        scores = held_out_scores(gram, all_targets, all_weights, cautious)[examples:]
        guesses = (sharpness * scores).softmax(1)
        # No class gets much more from the inbox than the others do.
        mass = familiar @ guesses
        most = (_SHARE_OF_TYPICAL_CLASS * mass.median()).clamp_min(examples / ways)
        all_targets[examples:] = guesses - 1 / ways
        all_weights[examples:] = familiar * (guesses @ (most / mass.clamp_min(1e-9)).clamp(max=1))
    all_weights[examples:] *= penalty / cautious
    return all_targets, all_weights
