"""The backbone of a frozen encoder: pre-trained networks side by side."""

import warnings
from collections.abc import Iterable, Mapping
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, check_count
from rdfml_ext.nn.preprocess import MAX_IMAGE_SIZE, resize
from rdfml_ext.program import Program, UnsafeProgramError

MAX_MEMBERS = 256
# A member may enlarge its images a great deal, so on a CPU it takes this many pixels at a time.
_PIXELS_AT_ONCE = 1 << 20
_HOW_TO_TRUST = "only with trusted=True"


class Member(nn.Module):
    """One network's features at `size` pixels, centred and scaled to the length `weight`."""

    centre: Tensor
    weight: Tensor

    def __init__(self, network: Program, size: int, dim: int) -> None:
        super().__init__()
        check_count("size", size, 1, MAX_IMAGE_SIZE)
        self.network = network
        self.size = size
        self.register_buffer("centre", torch.zeros(dim))
        self.register_buffer("weight", torch.ones(()))

    def forward(self, images: Tensor) -> Tensor:
        count = _PIXELS_AT_ONCE // self.size**2
        traced = torch.compiler.is_compiling() or torch.jit.is_tracing()
        if not traced and images.is_cpu and len(images) > count:
            return torch.cat([self(part) for part in images.split(count)])
        features = self.network(resize(images, self.size, "bicubic").to(self.centre.dtype))
        if not traced and features.shape[1:] != self.centre.shape:
            raise InputError(f"the stored network does not give {len(self.centre)} features")
        return self.finish(features)

    def finish(self, features: Tensor) -> Tensor:
        return self.weight * F.normalize(features - self.centre, dim=1)

    def check_safe(self) -> None:
        if self.network.output_shape(1, 3, self.size, self.size) != (1, len(self.centre)):
            raise InputError(f"its network does not give {len(self.centre)} features")


class FrozenBackbone(nn.Module):
    """Maps images in [0, 1] to its members' features, concatenated."""

    def __init__(self, members: Iterable[Member]) -> None:
        super().__init__()
        self.members: Any = nn.ModuleList(members)

    def forward(self, images: Tensor) -> Tensor:
        return torch.cat([member(images) for member in self.members], 1)

    def layout(self) -> list[dict[str, Any]]:
        """Describe all but the weights, as JSON."""
        return [
            {"network": member.network.layout, "size": member.size, "dim": len(member.centre)}
            for member in self.members
        ]

    def warn_if_unsafe(self) -> None:
        try:
            for member in self.members:
                member.check_safe()
        except InputError as error:
            warnings.warn(f"this file will open {_HOW_TO_TRUST}, since {error}", stacklevel=3)

    @classmethod
    def from_layout(
        cls, layout: list[dict[str, Any]], state: Mapping[str, Tensor], trusted: bool
    ) -> "FrozenBackbone":
        """Sizes come from the tensors in `state`, so the layout alone can allocate nothing."""
        check_count("the number of members", len(layout), 1, MAX_MEMBERS)
        members = []
        for index, own in enumerate(layout):
            prefix, count = f"members.{index}.", len(own["network"]["weights"])
            weights = [state[f"{prefix}network.weight{i}"] for i in range(count)]
            network = Program(own["network"], weights, trusted)
            members.append(Member(network, own["size"], len(state[f"{prefix}centre"])))
        try:
            for member in () if trusted else members:
                member.check_safe()
        except UnsafeProgramError as error:
            raise UnsafeProgramError(f"its network opens {_HOW_TO_TRUST}, since {error}") from None
        return cls(members)
