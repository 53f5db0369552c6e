"""The head that chooses for itself, by holding the examples out."""

from dataclasses import dataclass
from typing import Annotated, NamedTuple

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.settings import Count, Settings
from rdfml_ext.learners.base import Head, Scorer, balancing_weights
from rdfml_ext.learners.copies import copy_groups
from rdfml_ext.learners.inbox import guess_labels
from rdfml_ext.learners.ridge import centred_targets, held_out_scores, solve_ridge

# The shares of the last four layers, from the earliest. These and the constants below were chosen
# on the validation classes of five sets of photographs.
_MIXTURES = [
    *((0, 0, 0, 1), (0, 0, 1, 2), (0, 0, 1, 1), (0, 1, 1, 1), (1, 1, 1, 1)),
    *((0, 0, 1, 0), (0, 2, 4, 1), (1, 1, 1, 0), (1, 1, 0, 0)),
]
MOST_LAYERS = 4
# From nearly a linear discriminant to nearly the nearest class mean.
_PENALTIES = (0.1, 0.3, 1.0, 3.0)
_SHARPNESSES = torch.logspace(0, 2.2, 23, dtype=torch.float64)
# Candidates are averaged by their held-out likelihood to this power, since few examples cannot
# single out the best.
_CONFIDENCE = 0.5
_VARIANCE_FLOOR = 0.5  # of a layer's mean variance
# Choosing takes cubic time, so it looks at no more examples than this.
_MOST_CLASSES, _MOST_EXAMPLES = 60, 360
_MOST_WITH_GUESSES = 2500


class Choice(NamedTuple):
    mixture: Tensor  # each layer's share
    penalty: float
    sharpness: float  # turns scores into logits


class _AutoScorer(nn.Module):
    """Standardises each layer's features, scales them to length one, and applies a linear map."""

    centre: Tensor
    scale: Tensor
    weight: Tensor
    bias: Tensor
    mixture: Tensor

    def __init__(self, blocks: list[int], **tensors: Tensor) -> None:
        super().__init__()
        self.blocks = blocks
        for name, tensor in tensors.items():
            self.register_buffer(name, tensor)

    def forward(self, query: Tensor) -> Tensor:
        centre, scale, weight, bias = (
            tensor.to(query.dtype) for tensor in (self.centre, self.scale, self.weight, self.bias)
        )
        return _unit((_unit(query, self.blocks) - centre) * scale, self.blocks) @ weight + bias


def _unit(rows: Tensor, blocks: list[int]) -> Tensor:
    return torch.cat([F.normalize(block, dim=-1) for block in rows.split(blocks, -1)], -1)


def _sample_to_choose_by(x: Tensor, labels: Tensor) -> Tensor:
    """Rows without copies, from the largest classes."""
    distinct = copy_groups(x, labels) == torch.arange(len(x))
    sizes = labels[distinct].bincount()
    classes = sizes.argsort(descending=True, stable=True)[:_MOST_CLASSES]
    per_class = _MOST_EXAMPLES // len(classes)
    members = ((distinct & (labels == label)).nonzero()[:, 0] for label in classes)
    return torch.cat([own[:: -(-len(own) // per_class) or 1] for own in members])


def _choose(layers: list[Tensor], labels: Tensor) -> Choice:
    """Each mixture of layers and each penalty is judged by the log-loss of its held-out answers."""
    mixtures = torch.tensor(_MIXTURES, dtype=torch.float64)[:, -len(layers) :]
    mixtures = F.normalize(mixtures[mixtures.sum(1) > 0], p=1).unique(dim=0)
    classes, labels = labels.unique(return_inverse=True)
    testable = labels.bincount()[labels] > 1
    if not testable.any():  # With one example a class, the last layer is the safe choice.
        return Choice(F.one_hot(torch.tensor(len(layers) - 1)).double(), 0.3, 10.0)
    grams = torch.stack([layer @ layer.T for layer in layers])
    targets = centred_targets(labels, len(classes), grams)
    weights = balancing_weights(labels, len(classes)).double()
    truth = labels[testable].expand(len(_SHARPNESSES), -1)
    losses, settings = [], []
    for mixture in mixtures:
        gram = torch.tensordot(mixture, grams, 1) + 1  # The one is the bias's constant input.
        for penalty in _PENALTIES:
            scores = held_out_scores(gram, targets, weights, penalty)[testable]
            logits = _SHARPNESSES[:, None, None] * scores
            loss, best = F.cross_entropy(logits.mT, truth, reduction="none").sum(1).min(0)
            losses.append(loss)
            logarithms = torch.tensor([penalty, _SHARPNESSES[best]]).log()
            settings.append(torch.cat([mixture, logarithms]))
    mean = (-_CONFIDENCE * torch.stack(losses)).softmax(0) @ torch.stack(settings)
    return Choice(mean[:-2], *mean[-2:].exp().tolist())


@dataclass(frozen=True)
class Auto(Head, Settings):
    """Ridge regression on standardised features, whose layers and penalty the examples choose.

    It is the one head that can also learn from unlabelled images.

    Attributes:
        blocks: If an embedding is several layers' features side by side, each one's size, with the
            earliest layer first. `FewShotClassifier.from_name` sets this.

    Example:
        >>> images, labels = torch.rand(6, 3, 8, 8), ["a", "b"] * 3
        >>> classifier = rx.FewShotClassifier(nn.Flatten(), "auto").fit(images, labels)
        >>> classifier.predict(images[:2])
        ['a', 'b']
    """

    name = "auto"
    blocks: Annotated[tuple[Count, ...], Meta(max_length=MOST_LAYERS)] = ()

    def fit(
        self,
        support: Tensor,
        labels: Tensor,
        ways: int,
        *,
        training: bool = False,
        unlabelled: Tensor | None = None,
    ) -> Scorer:
        """`unlabelled` is (U, D) further embeddings, which all tasks share."""
        blocks = list(self.blocks or support.shape[-1:])
        if sum(blocks) != support.shape[-1]:
            raise InputError(f"blocks add up to {sum(blocks)}, not to {support.shape[-1]} features")
        inbox = support.new_empty(0, sum(blocks)) if unlabelled is None else unlabelled
        with torch.autocast("cpu", enabled=False):
            tasks = [
                _fit_task(x.detach().cpu().float(), own.cpu(), ways, inbox.cpu().float(), blocks)
                for x, own in zip(support, labels, strict=True)
            ]
        joined = {name: torch.stack([task[name] for task in tasks]) for name in tasks[0]}
        return _AutoScorer(blocks, **{name: t.to(support) for name, t in joined.items()})


def _fit_task(
    support: Tensor, labels: Tensor, ways: int, inbox: Tensor, blocks: list[int]
) -> dict[str, Tensor]:
    examples = len(support)
    inbox = inbox[: max(0, _MOST_WITH_GUESSES - examples)]
    x = _unit(torch.cat([support, inbox]), blocks)
    weights = balancing_weights(labels, ways)
    centre = weights @ x[:examples] / examples
    variances = (weights @ (x[:examples] - centre).square() / examples).split(blocks)
    scale = torch.cat([v + _VARIANCE_FLOOR * v.mean() for v in variances]).clamp_min(1e-20).rsqrt()
    x = _unit((x - centre) * scale, blocks)

    rows = _sample_to_choose_by(support, labels)
    choice = _choose(list(x[rows].double().split(blocks, 1)), labels[rows])
    stretch = choice.mixture.sqrt().float().repeat_interleave(torch.tensor(blocks))
    x = F.pad(x * stretch, (0, 1), value=1.0)
    targets = centred_targets(labels, ways, x)
    if len(inbox):
        known = (x @ x.T).double(), targets.double(), weights.double()
        targets, weights = (t.float() for t in guess_labels(*known, *choice[1:]))
    solution = choice.sharpness * solve_ridge(x, targets, weights, choice.penalty)
    return {
        "centre": centre[None],
        "scale": scale[None],
        "weight": stretch[:, None] * solution[:-1],
        "bias": solution[-1:],
        "mixture": choice.mixture.float(),
    }
