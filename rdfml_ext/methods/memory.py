"""The bank of recovered tasks."""

import dataclasses
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdfml_ext._support.devices import Device
from rdfml_ext.data.episodes import distinct_below
from rdfml_ext.data.images import to_floats
from rdfml_ext.inversion import RecoveredTask

_SHOWN_TASKS, _SHOWN_IMAGES = 3, 20


class Replay(NamedTuple):
    images: Tensor  # (tasks, ways, per_class, 3, H, W)
    classes: Tensor  # (tasks, ways, 2): each one's teacher, and its output there

    @property
    def teachers(self) -> list[int]:
        return self.classes[..., 0].unique().tolist()


class MemoryBank:
    """The latest recovered tasks, as bytes. It is the bank B of the TEAPOT paper.

    A class is a (teacher, output) pair, since real pools have no common class ids.

    Args:
        capacity: Tasks kept; the oldest leave first.
        batches_per_class: Recoveries of one class that are drawn from.
        device: Where the images are kept.
        support: If above zero, a class's first images are a support set, of this size. A replayed
            class then starts with as many of those, and goes on with the others.

    Attributes:
        tasks, added: Each `RecoveredTask` that it holds, and how many it has ever been given.

    Example:
        >>> bank, images = rx.MemoryBank(capacity=20), torch.zeros(5, 4, 3, 8, 8, dtype=torch.uint8)
        >>> bank.add([rx.inversion.RecoveredTask(0, torch.arange(5), images)])
        >>> bank.interpolated(2, ways=3, per_class=4, rng=torch.Generator()).images.shape
        torch.Size([2, 3, 4, 3, 8, 8])
    """

    def __init__(
        self, capacity: int, batches_per_class: int = 20, device: Device = "cpu", support: int = 0
    ) -> None:
        self.capacity = capacity
        self.batches_per_class = batches_per_class
        self.device = device
        self.support = support
        self.tasks: list[RecoveredTask] = []
        self.added = 0
        self._classes: list[list[Tensor]] = []
        self._keys = torch.zeros(0, 2, dtype=torch.long)  # of each class, ascending

    def add(self, tasks: Sequence[RecoveredTask]) -> None:
        moved = [dataclasses.replace(task, images=task.images.to(self.device)) for task in tasks]
        self.tasks = [*self.tasks, *moved][-self.capacity :]
        self.added += len(tasks)
        classes: dict[tuple[int, int], list[Tensor]] = {}
        for task in self.tasks:
            for output, images in zip(task.outputs.tolist(), task.images, strict=True):
                classes.setdefault((task.teacher, output), []).append(images)
        keys = sorted(classes)
        self._classes = [classes[key][-self.batches_per_class :] for key in keys]
        self._keys = torch.tensor(keys)

    def interpolated(
        self, count: int, ways: int, per_class: int, rng: torch.Generator, together: int = 1
    ) -> Replay:
        """Draw tasks whose classes come from any stored ones: the paper's interpolated replay.

        Classes come in groups of up to `together` from one teacher. Tasks have fewer ways while
        the bank has fewer classes.
        """
        size = len(self._classes[0][0])
        classes = self._shuffled_in_groups(count, together, rng)[:, :ways]
        recoveries = torch.tensor([len(batches) for batches in self._classes])[classes]
        parts = []  # Of numbers that count through a class's recoveries, one after another.
        for start, length, wanted in self._parts(size, per_class):
            within = distinct_below(recoveries * length, wanted, rng)
            parts.append(within // length * size + start + within % length)
        drawn = torch.cat(parts, -1)
        picks = zip(classes.flatten().tolist(), drawn.flatten(0, 1).tolist(), strict=True)
        images = [self._classes[c][i // size][i % size] for c, indices in picks for i in indices]
        return Replay(to_floats(torch.stack(images)).unflatten(0, drawn.shape), self._keys[classes])

    def _parts(self, size: int, per_class: int) -> list[tuple[int, int, int]]:
        """Give the start and length of each part of a recovery, and how many to draw from it."""
        queries = self.support, size - self.support, per_class - self.support
        return [(0, self.support, self.support), queries] if self.support else [queries]

    def _shuffled_in_groups(self, count: int, together: int, rng: torch.Generator) -> Tensor:
        """Draw `count` orders of all classes.

        Each teacher's are cut into groups, which stay whole.
        """
        teachers = self._keys[:, 0].contiguous()
        within, between = torch.rand(2, count, len(teachers), generator=rng, dtype=torch.float64)
        first, place = torch.searchsorted(teachers, teachers), torch.arange(len(teachers))
        leader = place - (place - first) % together
        return (teachers + within).argsort().gather(1, between[:, leader].argsort(stable=True))

    def whole(self, count: int, per_class: int, rng: torch.Generator) -> Replay:
        """Stored tasks as they are."""
        tasks = [self.tasks[i] for i in torch.randint(len(self.tasks), (count,), generator=rng)]
        ways = min(len(task.images) for task in tasks)
        parts = self._parts(tasks[0].images.shape[1], per_class)
        order = torch.cat(
            [start + torch.randperm(length, generator=rng)[:n] for start, length, n in parts]
        )
        images = torch.stack([task.images[:ways, order] for task in tasks])
        keys = [[(task.teacher, own) for own in task.outputs[:ways].tolist()] for task in tasks]
        return Replay(to_floats(images), torch.tensor(keys))

    def images(self, count: int, rng: torch.Generator) -> Tensor:
        """Draw (count, 3, H, W) images from random classes."""
        picks = torch.randint(2**31, (count, 3), generator=rng).tolist()
        size, images = len(self._classes[0][0]), []
        for label, batch, image in picks:
            batches = self._classes[label % len(self._classes)]
            images.append(batches[batch % len(batches)][image % size])
        return to_floats(torch.stack(images))

    def sample(self) -> Tensor | None:
        if not self.tasks:
            return None
        return torch.cat(
            [task.images[:5, :_SHOWN_IMAGES] for task in self.tasks[-_SHOWN_TASKS:]]
        ).cpu()

    def state_dict(self) -> dict[str, Any]:
        return {"tasks": [vars(task).copy() for task in self.tasks], "added": self.added}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.tasks = []
        self.add([RecoveredTask(**task) for task in state["tasks"]])
        self.added = state["added"]
