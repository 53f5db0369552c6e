"""Which members to put side by side, and with what weights.

Only two things are chosen: how many of the best members to take, and how much more the better ones
weigh. So few choices cannot overfit the validation classes.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch

from rdfml_ext._support.devices import Device
from rdfml_ext.evaluation.search import Accuracies, Search, centred
from rdfml_ext.methods.frozen.kinship import Family, families
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.cut_points import default_cut
from rdfml_ext.pool.cuts import Cut

_COUNTS = (1, 2, 3, 4, 6, 8, 12, 16, 24, 32, 48, 64)
# A member this many points behind the best weighs 1/e as much.
_FALLS = (3.0, 8.0, math.inf)
# Without validation data, members under this share of the largest one's size are left out.
_LEAST_SIZE = 0.1


class Part(NamedTuple):
    member: int
    cut: Cut
    share: float  # of the embedding's squared length
    family: Family | None = None  # the fine-tunes that it stands for


class Combination(NamedTuple):
    parts: list[Part]
    accuracies: Accuracies | None = None

    @property
    def macs(self) -> int:
        return sum(part.cut.macs for part in self.parts)


def combinations(search: Search, max_macs: float) -> Iterator[Combination]:
    """Yield the best weighting for each count of the best members that the budget allows."""
    members, spent = [], 0
    for candidate in search.ranked():
        if candidate.member in search.features and spent + candidate.cut.macs <= max_macs:
            members.append(candidate)
            spent += candidate.cut.macs
    units = [centred(search.features[candidate.member]) for candidate in members]
    grams = torch.stack([unit @ unit.T for unit in units])
    scores = torch.tensor([candidate.accuracies.mean for candidate in members])
    for count in sorted({min(count, len(members)) for count in _COUNTS} | {len(members)}):
        weightings = [(scores[:count] / fall).softmax(0) for fall in _FALLS]
        scored = [(search.score(torch.tensordot(w, grams[:count], 1)), w) for w in weightings]
        accuracies, shares = max(scored, key=lambda pair: pair[0].mean)
        parts = zip(members, shares.tolist(), strict=False)
        yield Combination([Part(c.member, c.cut, share) for c, share in parts], accuracies)


def default_combination(
    pool: ModelPool, members: Sequence[int], max_macs: float, most: int, device: Device
) -> Combination:
    """With no images to choose by, take the largest models equally, while the budget lasts.

    Fine-tunes of one backbone count as one model.
    """
    ranked = sorted(members, key=lambda member: -pool[member].facts.nbytes)
    parts: list[Part] = []
    for family in families(pool, ranked, torch.device(device)):
        size = pool[family.leader].facts.nbytes
        if len(parts) == most or (
            parts and size < _LEAST_SIZE * pool[parts[0].member].facts.nbytes
        ):
            break
        cut = default_cut(pool.load(family.leader, torch.device(device)), 224, max_macs)
        if cut is not None and Combination(parts).macs + cut.macs <= max_macs:
            parts.append(Part(family.leader, cut, 1.0, family if len(family.members) > 1 else None))
    return Combination([part._replace(share=1 / len(parts)) for part in parts])
