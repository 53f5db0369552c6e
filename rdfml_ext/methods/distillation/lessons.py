"""The student's training set."""

from typing import Any

import torch
from torch import Tensor

from rdfml_ext.data.images import to_floats


class Lessons:
    """Images as bytes, the points that the student should give for them, and the last labellers."""

    def __init__(self) -> None:
        self.images, self.targets = torch.empty(0, dtype=torch.uint8), torch.empty(0)
        self.labellers: list[int] = []

    def add(self, images: Tensor, targets: Tensor) -> None:
        self.images = torch.cat([self.images, images])
        self.targets = torch.cat([self.targets, targets])

    def draw(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self.images), (count,), generator=rng)
        return to_floats(self.images[rows]), self.targets[rows]

    def state_dict(self) -> dict[str, Any]:
        return vars(self).copy()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.images, self.targets = state["images"], state["targets"]
        self.labellers = state["labellers"]
