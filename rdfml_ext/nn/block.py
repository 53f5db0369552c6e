"""The blocks of the Conv4s and the ResNet-12s."""

import torch.nn.functional as F
from torch import Tensor, nn


class ConvBlock(nn.Module):
    """Convolution, BatchNorm, ReLU and 2x2 max-pooling."""

    def __init__(self, conv: nn.Conv2d, bn: nn.BatchNorm2d) -> None:
        super().__init__()
        self.conv, self.bn = conv, bn

    def forward(self, x: Tensor) -> Tensor:
        return F.max_pool2d(F.relu(self.bn(self.conv(x))), 2)


class SmoothBlock(ConvBlock):
    """Convolution, BatchNorm, SiLU and 2x2 average pooling."""

    def forward(self, x: Tensor) -> Tensor:
        return F.avg_pool2d(F.silu(self.bn(self.conv(x))), 2)


class ResidualBlock(nn.Module):
    """Three convolutions beside a shortcut, with BatchNorm, leaky ReLU and 2x2 max-pooling."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()

        def normalised(channels: int, size: int) -> list[nn.Module]:
            conv = nn.Conv2d(channels, out_channels, size, padding=size // 2, bias=False)
            return [conv, nn.BatchNorm2d(out_channels)]

        self.main = nn.Sequential(
            *normalised(in_channels, 3),
            self._activation(),
            *normalised(out_channels, 3),
            self._activation(),
            *normalised(out_channels, 3),
        )
        self.shortcut = nn.Sequential(*normalised(in_channels, 1))

    def _activation(self) -> nn.Module:
        return nn.LeakyReLU(0.1, inplace=True)

    def forward(self, x: Tensor) -> Tensor:
        # The activation is increasing, so it can follow the pooling, on a quarter of the values.
        return F.leaky_relu(F.max_pool2d(self.main(x) + self.shortcut(x), 2), 0.1)


class SmoothResidualBlock(ResidualBlock):
    """The same with SiLU and average pooling, which keeps the last row of an odd map."""

    def _activation(self) -> nn.Module:
        return nn.SiLU()

    def forward(self, x: Tensor) -> Tensor:
        activated = F.silu(self.main(x) + self.shortcut(x))
        return F.avg_pool2d(activated, 2, ceil_mode=True, count_include_pad=False)


class PooledResidualBlock(nn.Module):
    """A `SmoothBlock`, and then two convolutions beside a shortcut, on a quarter of the pixels."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()

        def normalised(channels: int) -> tuple[nn.Conv2d, nn.BatchNorm2d]:
            conv = nn.Conv2d(channels, out_channels, 3, padding=1, bias=False)
            return conv, nn.BatchNorm2d(out_channels)

        self.pooled = SmoothBlock(*normalised(in_channels))
        self.residual = nn.Sequential(
            *normalised(out_channels), nn.SiLU(), *normalised(out_channels), nn.SiLU()
        )

    def forward(self, x: Tensor) -> Tensor:
        x = self.pooled(x)
        return x + self.residual(x)
