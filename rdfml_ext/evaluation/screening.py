"""Telling useful teachers from useless ones, by the few-shot accuracy of their own features."""

import functools
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, autocast, resolve_device
from rdfml_ext._support.journal import remembered
from rdfml_ext._support.progress import progress_bar
from rdfml_ext._support.seeds import generator, seeded
from rdfml_ext.data import ImageSet, sample_episodes
from rdfml_ext.data.embedding import embed_images
from rdfml_ext.evaluation.backdoors import natural_images, suspected_trigger, trigger_shifts
from rdfml_ext.evaluation.clean import score_embeddings, task_shape
from rdfml_ext.learners import ProtoNet
from rdfml_ext.nn.encoder import Encoder, EncoderSpec
from rdfml_ext.pool import ModelPool

IMAGES_PER_CLASS, MOST_CLASSES, EPISODES, UNTRAINED_NETWORKS = 60, 32, 300, 8
_LEAST_DEVIATIONS = 3  # By which a trusted model beats the untrained networks.
# Of a typical gain. Below a half, since benign models scatter more than poor ones.
_LEAST_SHARE = 0.4
_LARGEST_PEER = 30  # times a model's own size


class _Standing(NamedTuple):
    index: int  # type: ignore[assignment]
    model: str
    score: float  # few-shot accuracy on the validation classes, in percent
    trusted: bool
    reason: str


class Verdict(_Standing):
    """A tuple of `index`, `model`, `score`, `trusted` and `reason`.

    Attributes:
        trigger: "patch" or "blended" if a trusted model is suspected of a backdoor of that kind.
    """

    trigger: str | None = None

    def _asdict(self) -> dict[str, Any]:
        return super()._asdict() | {"trigger": self.trigger}

    def _replace(self, **changes: Any) -> "Verdict":
        trigger = changes.pop("trigger", self.trigger)
        verdict = super()._replace(**changes)
        verdict.trigger = trigger
        return verdict

    def __repr__(self) -> str:
        return f"Verdict({', '.join(f'{k}={value!r}' for k, value in self._asdict().items())})"


def trust_threshold(scores: Sequence[float], untrained: Sequence[float]) -> float:
    """Two fifths of the way from an untrained network's score to a typical trusted model's.

    Both ends are measured, so the rule assumes no share of poison and no data set. It starts from
    the best tenth of the pool and admits models until the threshold stops moving. It never falls
    within the untrained networks' own scatter, so a pool of nothing but poison gets no trust.
    """
    chance = statistics.mean(untrained)
    floor = chance + _LEAST_DEVIATIONS * statistics.stdev(untrained)
    ranked = sorted(scores, reverse=True)
    admitted = max(1, len(ranked) // 10)
    while True:
        threshold = max(
            floor, chance + _LEAST_SHARE * (statistics.median(ranked[:admitted]) - chance)
        )
        above = sum(score > threshold for score in ranked)
        if above <= admitted:
            return threshold
        admitted = above


def thresholds_by_size(
    scores: Sequence[float], sizes: Sequence[int], untrained: Sequence[float]
) -> list[float]:
    """No model is held to the standard of far larger ones, beside which any small one is poor."""

    def among_peers(size: int) -> float:
        peers = [s for s, n in zip(scores, sizes, strict=True) if n <= _LARGEST_PEER * size]
        return trust_threshold(peers, untrained)

    by_size = {size: among_peers(size) for size in set(sizes)}
    return [by_size[size] for size in sizes]


def audit(
    pool: ModelPool, val: Any, *, seed: int = 0, device: Device | None = None
) -> list[Verdict]:
    """Score every model on validation images, and say whether to trust it. The best come first.

    Only weights and images are read. A model that is suspected of a backdoor stays trusted: the
    sign is too uncertain to drop it for, and `Teacher.guarded` disarms most backdoors anyway.
    """
    data, device = ImageSet.of(val), resolve_device(device)
    data.require(2, 2, "the validation data")
    rng = generator(seed, "audit")
    data = data.subset(
        torch.randperm(len(data.classes), generator=rng)[:MOST_CLASSES].tolist(), IMAGES_PER_CLASS
    )
    tasks = sample_episodes(data.members, EPISODES, **task_shape(data), rng=rng)

    def score(features: Callable[[Tensor], Tensor], size: int) -> float:
        with autocast(device, "auto"):
            embeddings = embed_images(features, data, torch.arange(len(data)), size, device)
        embeddings = F.normalize(embeddings.nan_to_num(0.0, 0.0, 0.0))
        return 100 * float(score_embeddings(embeddings, tasks, ProtoNet()).mean())

    images_seen = data.describe()

    def of_each(label: str, measure: Callable[[int], Any], members: Sequence[int]) -> list[Any]:
        def work(mine: Sequence[int]) -> Iterator[Any]:
            for index in progress_bar(mine, label):
                causes = label, pool[index].identity, images_seen, seed
                yield remembered(functools.partial(measure, index), *causes)

        return ranks.share_out(members, work)

    def score_teacher(index: int) -> float:
        return score(pool.load(index, device).features, pool[index].input_size)

    def probe(index: int) -> str | None:
        images = natural_images(data, pool[index].input_size)
        return suspected_trigger(trigger_shifts(pool.load(index, device).features, images, device))

    untrained = []
    for network in range(UNTRAINED_NETWORKS):
        with seeded(seed, "untrained", network):
            untrained.append(score(Encoder(EncoderSpec()).eval().to(device), 32))
    scores = of_each("screening", score_teacher, range(len(pool)))
    sizes, chance = [teacher.facts.nbytes for teacher in pool], statistics.mean(untrained)
    thresholds = thresholds_by_size(scores, sizes, untrained)

    passed = [index for index, own in enumerate(scores) if own > thresholds[index]]
    triggers = dict(zip(passed, of_each("probing", probe, passed), strict=True))

    def verdict(index: int) -> Verdict:
        threshold = thresholds[index]
        gain, trusted = scores[index] - chance, scores[index] > threshold
        standing = (
            f"{gain:+.1f} points on an untrained network; trust needs {threshold - chance:+.1f}"
        )
        suit = "suit" if trusted else "do not suit"
        reason = f"its features {suit} the validation classes: {standing}"
        if trigger := triggers.get(index):
            reason += f". It reacts to random stamps as a model with a {trigger} trigger does"
        found = Verdict(index, pool[index].name, scores[index], trusted, reason)
        found.trigger = trigger
        return found

    return sorted(map(verdict, range(len(pool))), key=lambda entry: -entry.score)
