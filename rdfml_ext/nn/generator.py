"""TEAPOT's conditional generator."""

import torch
from torch import Tensor, nn

from rdfml_ext.ops.conv import conv2d, upsample_conv
from rdfml_ext.ops.conv_kernels import SAME
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm, Tail


class UpsampleConv(nn.Module):
    """Nearest upsampling by two, then a 3x3 convolution without bias."""

    def __init__(self, in_channels: int, out_channels: int) -> None:
        super().__init__()
        self.weight = nn.Parameter(torch.empty(out_channels, in_channels, 3, 3).normal_(0, 0.02))

    def forward(self, x: Tensor) -> Tensor:
        return upsample_conv(x, self.weight)


class LeakyNorm(nn.Module):
    """BatchNorm on the batch's own statistics, then LeakyReLU. A `leak` of one leaves that out."""

    def __init__(self, channels: int, leak: float) -> None:
        super().__init__()
        self.leak = leak
        self.weight = nn.Parameter(torch.ones(channels))
        self.bias = nn.Parameter(torch.zeros(channels))

    def forward(self, x: Tensor) -> Tensor:
        norm = BatchNorm(self.weight, self.bias, training=True)
        return norm_act(x, norm, tail=Tail(self.leak))[0]


class ConditionalGenerator(nn.Module):
    """(N, noise_dim) noise and (N,) labels to (N, 3, size, size) images; `size` divides by four.

    This is table 5 of the TEAPOT paper, less the biases that a BatchNorm would cancel.
    """

    def __init__(self, classes: int, size: int = 32, width: int = 64, noise_dim: int = 256) -> None:
        super().__init__()
        self.classes, self.side = classes, size // 4
        self.from_noise = nn.Linear(noise_dim, width * self.side**2)
        self.from_label = nn.Linear(classes, width * self.side**2)
        self.body = nn.Sequential(
            LeakyNorm(2 * width, leak=1.0),
            UpsampleConv(2 * width, 2 * width),
            LeakyNorm(2 * width, leak=0.2),
            UpsampleConv(2 * width, width),
            LeakyNorm(width, leak=0.2),
        )
        self.to_image = nn.Conv2d(width, 3, 3, padding=1)
        for layer in (self.from_noise, self.from_label, self.to_image):
            nn.init.normal_(layer.weight, 0, 0.02)

    def forward(self, noise: Tensor, labels: Tensor) -> Tensor:
        one_hot = labels[:, None] == torch.arange(self.classes, device=labels.device)
        maps = self.from_noise(noise), self.from_label(one_hot.to(noise.dtype))
        x = torch.cat([m.view(len(m), self.side, self.side, -1) for m in maps], 3)
        x = self.body(x.permute(0, 3, 1, 2))
        return conv2d(x, self.to_image.weight, self.to_image.bias, SAME).sigmoid()
