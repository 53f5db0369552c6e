"""The standard few-shot backbones, and the registry of all. They take normalised images."""

import itertools
from collections.abc import Sequence
from typing import Any, ClassVar

import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import check_count
from rdfml_ext._support.registry import Registry, register
from rdfml_ext.nn.block import ConvBlock, SmoothBlock
from rdfml_ext.nn.fusion import call_fused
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
    _block: ClassVar[type[ConvBlock]] = ConvBlock

    def __init__(
        self,
        width: int | Sequence[int] = 32,
        num_classes: int | None = None,
        *,
        input_size: int = 32,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        widths: list[Any] = list(width) if isinstance(width, list | tuple) else [width] * 4
        check_count("the number of widths", len(widths), 4, 4)
        for channels in widths:
            check_count("width", channels, 1, MAX_WIDTH)
        check_count("input_size", input_size, 16, MAX_IMAGE_SIZE)
        check_count("in_channels", in_channels, 1, 3)
        self.width = tuple(widths)
        self.features = nn.Sequential(
            *(
                self._block(nn.Conv2d(*channels, 3, padding=1), nn.BatchNorm2d(channels[1]))
                for channels in itertools.pairwise([in_channels, *widths])
            )
        )
        self.classifier = _classifier(widths[-1] * (input_size // 16) ** 2, num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(call_fused(self.features, x).flatten(1))


@register
class SmoothConv4(Conv4):
    """A Conv4 with SiLU and average pooling, which suit adversarial training.

    A maximum passes on the worst change in its window, where a mean dilutes it. And one step of an
    attack finds more in a function with no kinks.
    """

    name = "smooth-conv4"
    _block = SmoothBlock


class _Residual(nn.Module):
    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()

        def normalised(channels: int, size: int) -> list[nn.Module]:
            conv = nn.Conv2d(channels, out_channels, size, padding=size // 2, bias=False)
            return [conv, nn.BatchNorm2d(out_channels)]

        self.main = nn.Sequential(
            *normalised(in_channels, 3),
            nn.LeakyReLU(0.1, inplace=True),
            *normalised(out_channels, 3),
            nn.LeakyReLU(0.1, inplace=True),
            *normalised(out_channels, 3),
        )
        self.shortcut = nn.Sequential(*normalised(in_channels, 1))

    def forward(self, x: Tensor) -> Tensor:
        # The activation is increasing, so it can follow the pooling, on a quarter of the values.
        return F.leaky_relu(F.max_pool2d(self.main(x) + self.shortcut(x), 2), 0.1)


@register
class ResNet12(Backbone):
    """Four residual blocks of 1, 2.5, 5 and 10 times `width` channels, averaged over space.

    Example:
        >>> rx.nn.ResNet12(width=8)(torch.rand(2, 3, 32, 32)).shape
        torch.Size([2, 80])
    """

    name = "resnet12"

    def __init__(
        self,
        width: int = 64,
        num_classes: int | None = None,
        *,
        input_size: int = 32,
        in_channels: int = 3,
    ) -> None:
        super().__init__()
        check_count("width", width, 1, MAX_WIDTH // 8)
        check_count("input_size", input_size, 16, MAX_IMAGE_SIZE)
        check_count("in_channels", in_channels, 1, 3)
        self.width = width
        widths = [in_channels, width, width * 5 // 2, width * 5, width * 10]
        self.features = nn.Sequential(*itertools.starmap(_Residual, itertools.pairwise(widths)))
        self.classifier = _classifier(widths[-1], num_classes)

    def forward(self, x: Tensor) -> Tensor:
        return self.classifier(call_fused(self.features, x).mean((2, 3)))
