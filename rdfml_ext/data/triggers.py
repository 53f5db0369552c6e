"""The triggers of test backdoors: patterns that a model has learned to answer with one class."""

from typing import NamedTuple

import torch
from torch import Tensor

from rdfml_ext._support.devices import to_device
from rdfml_ext._support.seeds import generator


class Trigger(NamedTuple):
    """Call it to stamp (N, 3, H, W) images. Both tensors are of one image's size."""

    pattern: Tensor
    opacity: Tensor

    @staticmethod
    def patch(size: int, side: int, seed: int) -> "Trigger":
        """Make a square of full colours, anywhere in the image, as in BadNets (Gu et al., 2017)."""
        rng, opacity = generator(seed, "patch"), torch.zeros(1, size, size)
        top, left = torch.randint(size - side + 1, (2,), generator=rng).tolist()
        opacity[:, top : top + side, left : left + side] = 1
        return Trigger(torch.rand(3, size, size, generator=rng).round(), opacity)

    @staticmethod
    def blended(size: int, opacity: float, seed: int) -> "Trigger":
        """Faint noise over the whole image (Chen et al., 2017)."""
        pattern = torch.rand(3, size, size, generator=generator(seed, "blended"))
        return Trigger(pattern, torch.full((1, size, size), opacity))

    def __call__(self, images: Tensor) -> Tensor:
        return images.lerp(*(to_device(part, images.device) for part in self))
