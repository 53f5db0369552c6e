"""Ways to parameterise the images that are being recovered."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Protocol, runtime_checkable

import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.registry import Registry
from rdfml_ext._support.settings import Count, Decay, Finite, NonNegative, Settings
from rdfml_ext.nn.generator import ConditionalGenerator


@runtime_checkable
class ImageModel(Protocol):
    """What `Recovery` needs of a parameterisation: Adam's settings, and a module to optimise.

    Example:
        >>> isinstance(rx.inversion.PyramidImages(), rx.inversion.ImageModel)
        True
    """

    @property
    def steps(self) -> int: ...
    @property
    def lr(self) -> float: ...
    @property
    def betas(self) -> tuple[float, float]: ...

    def build(self, labels: Tensor, size: int) -> nn.Module:
        """A module whose `forward()` gives one (3, size, size) image in [0, 1] for each label.

        It may draw from the global generator, which the caller seeds and restores.
        """


@dataclass(frozen=True)
class PyramidImages(Settings):
    """Each image is the sigmoid of a sum of grids, from 2 pixels a side up to its own size.

    Coarse grids move whole regions at once, so shapes and colours settle in a few dozen steps.

    Attributes:
        steps, lr, betas: Adam's settings.
        noise, weights: Each grid's initial deviation and its weight in the sum, coarse to fine.

    Example:
        >>> painter = rx.inversion.PyramidImages().build(torch.tensor([0, 1]), size=32)
        >>> painter().shape
        torch.Size([2, 3, 32, 32])
    """

    name = "pyramid"
    steps: Count = 40
    lr: NonNegative = 0.15
    betas: tuple[Decay, Decay] = (0.9, 0.999)
    noise: tuple[NonNegative, ...] = (0.5, 0.4, 0.25, 0.1, 0.0)
    weights: Annotated[tuple[Finite, ...], Meta(min_length=1, max_length=11)] = (
        1.0,
        1.0,
        1.0,
        0.7,
        0.35,
    )

    def __post_init__(self) -> None:
        super().__post_init__()
        if len(self.noise) != len(self.weights):
            raise InputError(
                f"noise has {len(self.noise)} values and weights has {len(self.weights)}, "
                "but each needs one for every grid"
            )

    def build(self, labels: Tensor, size: int) -> nn.Module:
        return _Pyramid(len(labels), size, self.noise, self.weights)


# For the `fast` presets: half the steps, which a higher rate and less momentum make up for.
QUICK_PYRAMID = PyramidImages(steps=20, lr=0.25, betas=(0.5, 0.99))


class _Pyramid(nn.Module):
    """Bilinear upsampling is separable: two matrix products, far faster than `interpolate`."""

    def __init__(
        self, count: int, size: int, noise: tuple[float, ...], weights: tuple[float, ...]
    ) -> None:
        super().__init__()
        sides = [-(-size // 2**level) for level in reversed(range(len(weights)))]
        self.weights = weights
        # Grids are (side, images * 3, side): both products are then single matrix multiplications.
        self.grids = nn.ParameterList(
            torch.randn(side, count * 3, side) * deviation
            for side, deviation in zip(sides, noise, strict=True)
        )
        for level in range(1, len(sides)):
            stretch = F.interpolate(torch.eye(sides[level - 1])[None], sides[level], mode="linear")
            self.register_buffer(f"stretch{level}", stretch[0])

    def forward(self) -> Tensor:
        with torch.autocast(self.grids[0].device.type, enabled=False):
            total = self.weights[0] * self.grids[0]
            for level in range(1, len(self.grids)):
                grid, stretch = self.grids[level], self.get_buffer(f"stretch{level}")
                wide = (total @ stretch).flatten(1)
                total = torch.addmm(
                    grid.flatten(1), stretch.T, wide, beta=self.weights[level]
                ).view_as(grid)
            return total.sigmoid().transpose(0, 1).unflatten(0, (-1, 3))


@dataclass(frozen=True)
class GeneratorImages(Settings):
    """The TEAPOT paper's conditional generator, new for each task, on noise drawn once.

    Attributes:
        steps, lr, betas: Adam's settings.
        width, noise_dim: The channels of its last layer, and the size of its noise.

    Example:
        >>> painter = rx.inversion.GeneratorImages(width=8).build(torch.tensor([0, 1]), size=32)
        >>> painter().shape
        torch.Size([2, 3, 32, 32])
    """

    name = "generator"
    steps: Count = 200
    lr: NonNegative = 1e-3
    betas: tuple[Decay, Decay] = (0.5, 0.999)
    width: Annotated[int, Meta(ge=1, le=1024)] = 64
    noise_dim: Annotated[int, Meta(ge=1, le=65536)] = 256

    def build(self, labels: Tensor, size: int) -> nn.Module:
        if size % 4:
            raise InputError(f"the generator needs an image size that divides by 4, not {size}")
        generator = ConditionalGenerator(int(labels.max()) + 1, size, self.width, self.noise_dim)
        return _Generated(generator, torch.randn(len(labels), self.noise_dim), labels)


IMAGE_MODELS: Registry[ImageModel] = Registry("image model", ImageModel)
IMAGE_MODELS.add(PyramidImages)
IMAGE_MODELS.add(GeneratorImages)


class _Concatenated(nn.ModuleList):
    def forward(self) -> Tensor:
        return torch.cat([module() for module in self])


def side_by_side(modules: Sequence[nn.Module]) -> nn.Module:
    """Return one module that gives all of their images. It takes them over."""
    first = modules[0]
    if len(modules) > 1 and isinstance(first, _Pyramid):  # Its launches then serve them all.
        levels = zip(*(module.parameters() for module in modules), strict=True)
        first.grids = nn.ParameterList(torch.cat(grids, 1).detach() for grids in levels)
        return first
    return first if len(modules) == 1 else _Concatenated(modules)


class _Generated(nn.Module):
    def __init__(self, generator: nn.Module, noise: Tensor, labels: Tensor) -> None:
        super().__init__()
        self.generator = generator
        self.register_buffer("noise", noise)
        self.register_buffer("labels", labels)

    def forward(self) -> Tensor:
        return self.generator(self.noise, self.labels)
