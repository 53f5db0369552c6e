"""The bank of recovered tasks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from rdfml_ext.data import sample_episodes
from rdfml_ext.data.images import to_floats
from rdfml_ext.inversion import RecoveredTask

_SHOWN_TASKS, _SHOWN_IMAGES = 3, 20


class MemoryBank:
    """The latest recovered tasks, as bytes on the CPU.

    A class is a (teacher, output) pair, since real pools have no common class ids.

    Args:
        capacity: Tasks kept; the oldest leave first.
        batches_a_class: Recoveries of one class that are drawn from.
    """

    def __init__(self, capacity: int, batches_a_class: int = 20) -> None:
        self.capacity, self.batches_a_class = capacity, batches_a_class
        self.tasks: list[RecoveredTask] = []
        self.added = 0
        self._classes: list[list[Tensor]] = []

    def add(self, tasks: Sequence[RecoveredTask]) -> None:
        self.tasks = [*self.tasks, *tasks][-self.capacity :]
        self.added += len(tasks)
        classes: dict[tuple[int, int], list[Tensor]] = {}
        for task in self.tasks:
            for output, images in zip(task.outputs.tolist(), task.images, strict=True):
                classes.setdefault((task.teacher, output), []).append(images)
        self._classes = [batches[-self.batches_a_class :] for batches in classes.values()]

    def interpolated(self, count: int, ways: int, per_class: int, rng: torch.Generator) -> Tensor:
        """(count, ways, per_class, 3, H, W): tasks whose classes come from any stored tasks.

        They have fewer ways while the bank has fewer classes.
        """
        size = len(self._classes[0][0])
        members = [torch.arange(size * len(batches)) for batches in self._classes]
        ways = min(ways, len(members))
        drawn = sample_episodes(members, count, ways, per_class, 0, rng)
        picks = zip(
            drawn.classes.flatten().tolist(),
            drawn.support.view(-1, per_class).tolist(),
            strict=True,
        )
        images = [self._classes[c][i // size][i % size] for c, indices in picks for i in indices]
        return to_floats(torch.stack(images)).unflatten(0, (count, ways, per_class))

    def whole(self, count: int, per_class: int, rng: torch.Generator) -> Tensor:
        """The same shape, but each task is one stored task."""
        tasks = [
            self.tasks[i].images for i in torch.randint(len(self.tasks), (count,), generator=rng)
        ]
        ways = min(map(len, tasks))
        order = torch.randperm(tasks[0].shape[1], generator=rng)[:per_class]
        return to_floats(torch.stack([images[:ways, order] for images in tasks]))

    def images(self, count: int, rng: torch.Generator) -> Tensor:
        """(count, 3, H, W), from random classes."""
        picks = torch.randint(2**31, (count, 3), generator=rng).tolist()
        size, images = len(self._classes[0][0]), []
        for label, batch, image in picks:
            batches = self._classes[label % len(self._classes)]
            images.append(batches[batch % len(batches)][image % size])
        return to_floats(torch.stack(images))

    def sample(self) -> Tensor | None:
        if not self.tasks:
            return None
        return torch.cat([task.images[:5, :_SHOWN_IMAGES] for task in self.tasks[-_SHOWN_TASKS:]])

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": [vars(task).copy() for task in self.tasks], "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tasks = []
        self.add([RecoveredTask(**task) for task in state["tasks"]])
        self.added = state["added"]
