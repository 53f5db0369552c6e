"""The backbone of a frozen encoder: pre-trained networks side by side."""

from collections.abc import Iterable
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import check_count
from rdfml_ext.nn.preprocess import MAX_IMAGE_SIZE, resize
from rdfml_ext.nn.program import Program


class Member(nn.Module):
    """One network's features at `size` pixels, centred and scaled to the length `weight`."""

    centre: Tensor
    weight: Tensor

    def __init__(self, network: Program, size: int, dim: int) -> None:
        super().__init__()
        check_count("size", size, 1, MAX_IMAGE_SIZE)
        self.network, self.size = network, size
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("weight", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        return self.finish(self.network(resize(images, self.size, "bicubic").to(self.centre.dtype)))

    def finish(self, features: Tensor) -> Tensor:
        return self.weight * F.normalize(features - self.centre, dim=1)


class FrozenBackbone(nn.Module):
    """Maps images in [0, 1] to its members' features, concatenated."""

    def __init__(self, members: Iterable[Member]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], 1)

    def layout(self) -> list[dict[str, Any]]:
        """All but the weights, as JSON."""
        return [
            {"network": member.network.layout, "size": member.size, "dim": len(member.centre)}
            for member in self.members
        ]

    @classmethod
    def from_layout(cls, layout: list[dict[str, Any]]) -> "FrozenBackbone":
        return cls(Member(Program(own["network"]), own["size"], own["dim"]) for own in layout)
