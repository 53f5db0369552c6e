"""How good a classifier is, and what is wrong with its examples."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.progress import progress_bar
from rdfml_ext._support.seeds import generator
from rdfml_ext.learners.calibration import folds
from rdfml_ext.learners.classifier.examples import Examples
from rdfml_ext.learners.classifier.fit import Fit
from rdfml_ext.learners.copies import copy_groups

_Z = 1.959964  # for a 95% interval
# Held-out answers share their fits, and each fit lacks some examples. With these allowances the
# interval held the truth 95% of the time, on the validation classes of five sets of photographs.
_INDEPENDENT_SHARE, _MISTAKES_FROM_HOLDING_OUT = 0.75, 0.15
REJECT = 0.05
_FOLDS, _TUNING_FOLDS = 10, 3
_SHUFFLES, _MOST_TO_SHUFFLE = 3, 500  # Few examples are dealt into folds several times over.


class Confusion(NamedTuple):
    label: Any
    answer: Any
    images: int


class Rejection(NamedTuple):
    """The shares of images that `reject=0.05` answers with None."""

    known: float
    unseen: float | None  # None where there is no other class to try


@dataclass(frozen=True)
class Review:
    """What `FewShotClassifier.review` found. Print it for a summary.

    Positions count the images that were reviewed: the examples in the order in which they were
    given, or else the other labelled images.

    Attributes:
        accuracy, interval: The share of right answers, and its 95% (low, high). Copies count once.
        recall: For each class that was tested, the share of its images that were recognised.
        confusions: Each label that got another answer, that answer and how often; commonest first.
        suspects: Positions, with the most doubtful label first.
        copies: The positions of each picture that is there more than once.
        rejection: How well "none of these" works. None if there are too few examples for it.
        labels, answers: Each image's. An answer is None where the image could not be tested.
        confidence: The probability that each image got for its own label, or None likewise.
        files: Each image's file, where that is known and has not changed.

    Example:
        >>> images = torch.rand(2, 3, 8, 8).repeat(4, 1, 1, 1) / 2 + torch.rand(8, 3, 8, 8) / 4
        >>> classifier = rx.FewShotClassifier(nn.Flatten(), "auto").fit(images, ["a", "b"] * 4)
        >>> classifier.review().recall
        {'a': 1.0, 'b': 1.0}
    """

    accuracy: float
    interval: tuple[float, float]
    recall: dict[Any, float]
    confusions: list[Confusion]
    suspects: list[int]
    copies: list[tuple[int, ...]]
    rejection: Rejection | None
    labels: list[Any]
    answers: list[Any]
    confidence: list[float | None]
    files: list[Path | None]

    def doubtful(self) -> list[int]:
        """The suspects whose answer differs from their label."""
        return [i for i in self.suspects if self.answers[i] not in (None, self.labels[i])]

    def __str__(self) -> str:
        tested = sum(answer is not None for answer in self.answers)
        low, high = self.interval
        return (
            f"Accuracy {self.accuracy:.0%} (95% interval {low:.0%} to {high:.0%}) on {tested} "
            f"images, with {len(self.doubtful())} doubtful labels and {len(self.copies)} copied"
        )


def wilson_interval(share: float, count: float) -> tuple[float, float]:
    shrink = 1 + _Z**2 / count
    middle = (share + _Z**2 / (2 * count)) / shrink
    half = _Z * math.sqrt(share * (1 - share) / count + _Z**2 / (4 * count**2)) / shrink
    return max(0.0, min(share, middle - half)), min(1.0, max(share, middle + half))


def held_out_interval(share: float, count: float) -> tuple[float, float]:
    """For examples that were held out in turn, where Wilson's interval alone is too narrow."""
    count *= _INDEPENDENT_SHARE
    with_all_examples = share + _MISTAKES_FROM_HOLDING_OUT * (1 - share)
    return wilson_interval(share, count)[0], wilson_interval(with_all_examples, count)[1]


def example_folds(fit: Fit, shuffle: int = 0) -> list[Tensor]:
    count = _FOLDS if fit.images is None else _TUNING_FOLDS
    rng = generator("review", shuffle) if shuffle else None
    masks = folds(fit.targets.cpu(), count, fit.groups.cpu(), rng)
    if not masks:
        raise InputError(
            "a review needs two or more different examples of a class, or other labelled images"
        )
    return masks


def review_examples(fit: Fit, encoder: nn.Module) -> Review:
    """Each example is answered by a classifier that was fitted, choices and all, without it."""
    few = fit.images is None and len(fit.targets) <= _MOST_TO_SHUFFLE
    shuffles = _SHUFFLES if few else 1
    masks = [mask for shuffle in range(shuffles) for mask in example_folds(fit, shuffle)]
    probabilities = torch.zeros(len(fit.targets), len(fit.classes))
    for mask in progress_bar(masks, "reviewing"):
        probabilities[mask] += fit.held_out_probabilities(encoder, mask).cpu() / shuffles
    rejection = None
    if (novelty := fit.novelty()).can_reject(REJECT):
        threshold = novelty.threshold(REJECT)
        unseen = novelty.of_unseen_classes()
        caught = None if unseen is None else _share(unseen < threshold)
        rejection = Rejection(_share(novelty.known < threshold), caught)
    tested = probabilities.sum(1) > 0
    return _review(fit.classes, fit.examples(), probabilities, tested, rejection, held_out_interval)


def review_others(fit: Fit, others: Examples, probabilities: Tensor) -> Review:
    """Images of classes that the classifier lacks show how well it rejects."""
    known = torch.tensor([label in set(fit.classes) for label in others.labels])
    if not known.any():
        raise InputError("none of these images has a label that is one of the classifier's classes")
    rejection = None
    if fit.has_repeats() and (novelty := fit.novelty()).can_reject(REJECT):
        rejected = novelty(others.embeddings) < novelty.threshold(REJECT)
        rejection = Rejection(
            _share(rejected[known]), None if known.all() else _share(rejected[~known])
        )
    return _review(fit.classes, others, probabilities.cpu(), known, rejection, wilson_interval)


def _share(mask: Tensor) -> float:
    return float(mask.double().mean())


def _review(
    classes: Sequence[Any],
    images: Examples,
    probabilities: Tensor,
    tested: Tensor,
    rejection: Rejection | None,
    interval: Callable[[float, float], tuple[float, float]],
) -> Review:
    position = {
        label: index for index, label in enumerate(dict.fromkeys([*classes, *images.labels]))
    }
    targets = torch.tensor([position[label] for label in images.labels])
    columns = targets.clamp(max=len(classes) - 1)[:, None]  # An untested image's does not matter.
    own = probabilities.gather(1, columns)[:, 0]
    rival = probabilities.scatter(1, columns, 0.0).amax(1)
    doubt = (rival.clamp_min(1e-30).log() - own.clamp_min(1e-30).log()).masked_fill(
        ~tested, -math.inf
    )
    predicted = probabilities.argmax(1)
    right = (predicted == targets).double()

    groups = copy_groups(images.embeddings, targets, across_classes=True)
    weights = tested / groups.bincount()[groups].double()

    def accuracy_of(rows: Tensor) -> float:
        return float((weights * right)[rows].sum() / weights[rows].sum())

    accuracy = accuracy_of(tested)
    answers = [classes[i] if ok else None for i, ok in zip(predicted.tolist(), tested, strict=True)]
    pairs = zip(images.labels, answers, strict=True)
    mistakes = Counter((label, answer) for label, answer in pairs if answer not in (None, label))
    repeated = (groups.bincount() > 1).nonzero()[:, 0]
    return Review(
        accuracy=accuracy,
        interval=interval(accuracy, float(weights.sum())),
        recall={classes[i]: accuracy_of(targets == i) for i in targets[tested].unique().tolist()},
        confusions=[Confusion(*pair, count) for pair, count in mistakes.most_common()],
        suspects=doubt.argsort(descending=True, stable=True).tolist(),
        copies=[tuple((groups == first).nonzero()[:, 0].tolist()) for first in repeated],
        rejection=rejection,
        labels=images.labels,
        answers=answers,
        confidence=[p if ok else None for p, ok in zip(own.tolist(), tested, strict=True)],
        files=images.files(),
    )
