"""The standard few-shot backbones, and the registry of all. They take normalised images."""

import itertools
from collections.abc import Sequence
from typing import ClassVar

from torch import Tensor, nn

from rdfml_ext._support.errors import check_count
from rdfml_ext._support.registry import Registry, register
from rdfml_ext.fusion import call_fused
from rdfml_ext.nn.block import (
    ConvBlock,
    PooledResidualBlock,
    ResidualBlock,
    SmoothBlock,
    SmoothResidualBlock,
)
from rdfml_ext.nn.preprocess import MAX_IMAGE_SIZE

MAX_WIDTH = 1024
MAX_CLASSES = 100_000


class Backbone(nn.Module):
    """A network that settings and `pool.json` can name, once it is decorated with `register`.

    A subclass is called as `cls(width, input_size=size)`, and maps normalised images to features.
    To serve as a teacher too, it also takes `num_classes`, and then gives that many logits.

    Example:
        >>> @rx.register
        ... class Patches(rx.nn.Backbone):
        ...     name = "patches"
        ...
        ...     def __init__(self, width, *, input_size):
        ...         super().__init__()
        ...         self.conv = nn.Conv2d(3, width, 16, stride=16)
        ...
        ...     def forward(self, x):
        ...         return self.conv(x).flatten(1)
        >>> rx.nn.Encoder(rx.EncoderSpec("patches", width=5)).dim
        20
    """

    name: ClassVar[str]


BACKBONES: Registry[Backbone] = Registry("backbone", Backbone)


def _classifier(features: int, num_classes: int | None) -> nn.Module:
    if num_classes is None:
        return nn.Identity()
    check_count("num_classes", num_classes, 2, MAX_CLASSES)
    return nn.Linear(features, num_classes)


def _four_widths(widths: Sequence[int]) -> tuple[int, ...]:
    check_count("the number of widths", len(widths), 4, 4)
    for channels in widths:
        check_count("width", channels, 1, MAX_WIDTH)
    return tuple(widths)


@register
class Conv4(Backbone):
    """Four blocks of 3x3 convolution, BatchNorm, ReLU and 2x2 max-pooling, flattened.

    Args:
        width: The channels of every block, or of each of the four.
        num_classes: The size of a linear classifier on top; None gives the features.

    Example:
        >>> rx.nn.Conv4(32, num_classes=5)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 5])
    """

    name = "conv4"
    _block_type: ClassVar[type[ConvBlock]] = ConvBlock

    def __init__(
        self,
        width: int | Sequence[int] = 32,
        num_classes: int | None = None,
        *,
        input_size: int = 32,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        self.width = widths = _four_widths(width if isinstance(width, Sequence) else [width] * 4)
        check_count("input_size", input_size, 16, MAX_IMAGE_SIZE)
        check_count("in_channels", in_channels, 1, 3)
        pairs = itertools.pairwise([in_channels, *widths])
        self.features = nn.Sequential(*itertools.starmap(self._block, pairs))
        self.classifier = _classifier(widths[-1] * (input_size // 16) ** 2, num_classes)

    def _block(self, in_channels: int, out_channels: int) -> nn.Module:
        conv = nn.Conv2d(in_channels, out_channels, 3, padding=1)
        return self._block_type(conv, nn.BatchNorm2d(out_channels))

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(call_fused(self.features, x).flatten(1))


@register
class SmoothConv4(Conv4):
    """A Conv4 with SiLU and average pooling, which suit adversarial training.

    A maximum passes on the worst change in its window, where a mean dilutes it. And one step of an
    attack finds more in a function with no kinks.
    """

    name = "smooth-conv4"
    _block_type = SmoothBlock


@register
class PooledResNet12(Conv4):
    """A `SmoothConv4` with a residual pair of convolutions after each pooling: twelve in all.

    A ResNet-12 pools at the end of a block, and so costs over twice as much at the same widths.
    """

    name = "pooled-resnet12"

    def _block(self, in_channels: int, out_channels: int) -> nn.Module:
        return PooledResidualBlock(in_channels, out_channels)


@register
class ResNet12(Backbone):
    """Four residual blocks, averaged over space.

    Args:
        width: The channels of each block, or one number, which they have 1, 2.5, 5 and 10 times.

    Example:
        >>> rx.nn.ResNet12(width=8)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 80])
    """

    name = "resnet12"
    _block: ClassVar[type[ResidualBlock]] = ResidualBlock

    def __init__(
        self,
        width: int | Sequence[int] = 64,
        num_classes: int | None = None,
        *,
        input_size: int = 32,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        if isinstance(width, Sequence):
            width = widths = _four_widths(width)
        else:
            check_count("width", width, 1, MAX_WIDTH // 8)
            widths = width, width * 5 // 2, width * 5, width * 10
        check_count("input_size", input_size, 16, MAX_IMAGE_SIZE)
        check_count("in_channels", in_channels, 1, 3)
        self.width = width
        pairs = itertools.pairwise([in_channels, *widths])
        self.features = nn.Sequential(*itertools.starmap(self._block, pairs))
        self.classifier = _classifier(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(call_fused(self.features, x).mean((2, 3)))


@register
class SmoothResNet12(ResNet12):
    """A ResNet-12 with SiLU and average pooling, for the reasons of `SmoothConv4`."""

    name = "smooth-resnet12"
    _block = SmoothResidualBlock
