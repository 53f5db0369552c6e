"""Drawing few-shot tasks."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass(frozen=True)
class Episodes:
    """A batch of tasks, as indices into a set of images. Within a task, labels are 0..ways-1."""

    classes: Tensor  # (E, ways)
    support: Tensor  # (E, ways * shots)
    query: Tensor  # (E, ways * queries)

    def __len__(self) -> int:
        return len(self.classes)

    def __getitem__(self, which: slice | Tensor) -> "Episodes":
        return Episodes(self.classes[which], self.support[which], self.query[which])

    @property
    def ways(self) -> int:
        return self.classes.shape[1]

    @property
    def support_labels(self) -> Tensor:
        return self._labels(self.support)

    @property
    def query_labels(self) -> Tensor:
        return self._labels(self.query)

    def _labels(self, indices: Tensor) -> Tensor:
        return (
            torch.arange(self.ways)
            .repeat_interleave(indices.shape[1] // self.ways)
            .expand_as(indices)
        )


def distinct_below(limits: Tensor, count: int, rng: torch.Generator) -> Tensor:
    """Draw `count` distinct numbers below each limit, in random order (Floyd's algorithm)."""
    ceilings = limits[..., None] - count + torch.arange(count)
    chosen = (
        torch.rand(ceilings.shape, generator=rng, dtype=torch.float64) * (ceilings + 1)
    ).long()
    for i in range(1, count):
        taken = (chosen[..., :i] == chosen[..., i, None]).any(-1)
        chosen[..., i] = torch.where(taken, ceilings[..., i], chosen[..., i])
    return chosen.gather(-1, torch.rand(chosen.shape, generator=rng).argsort(-1))


def sample_episodes(
    members: Sequence[Tensor], count: int, ways: int, shots: int, queries: int, rng: torch.Generator
) -> Episodes:
    """Draw `count` tasks from classes whose images have the indices in `members`."""
    sizes = torch.tensor([len(indices) for indices in members])
    classes = distinct_below(torch.full((count,), len(members)), ways, rng)
    starts = (sizes.cumsum(0) - sizes)[classes]
    picks = torch.cat(list(members))[
        starts[..., None] + distinct_below(sizes[classes], shots + queries, rng)
    ]
    return Episodes(classes, picks[..., :shots].flatten(1), picks[..., shots:].flatten(1))
