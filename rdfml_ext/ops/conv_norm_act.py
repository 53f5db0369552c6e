"""A convolution that applies BatchNorm, a residual and an activation before it stores a sum.

It is for inference on the CPU, and gives the very bits of `convolve` followed by `norm_act`.
"""

from typing import NamedTuple

from torch import Tensor

from rdfml_ext.ops._native import channels_last_empty, kernels, register_fake
from rdfml_ext.ops.conv_kernels import DEPTHWISE, DIRECT, Geometry, Kernel, Shape
from rdfml_ext.ops.reference import BatchNorm, Tail

_ALGORITHMS: dict[Kernel, int] = {kernel: kernel.algorithm for kernel in (DIRECT, DEPTHWISE)}


class PendingConv(NamedTuple):
    """The arguments of `convolve`, with `x` channels-last."""

    kernel: Kernel
    x: Tensor
    weight: Tensor
    bias: Tensor | None
    geometry: Geometry

    @property
    def shape(self) -> Shape:
        """That of the result."""
        image, weight = self.x.shape, self.weight.shape
        return image[0], weight[0], *self.geometry.sides(image, weight)

    def takes_epilogue(self, tail: Tail) -> bool:
        return self.kernel in _ALGORITHMS and tail.window == 1


def conv_norm_act(
    conv: PendingConv, norm: BatchNorm, residual: Tensor | None, tail: Tail
) -> Tensor:
    """`norm` uses its running statistics. The result has no gradient."""
    kernel, x, weight, bias, geometry = conv
    return kernels.conv_norm_act.default(
        x, weight, bias, geometry.stride[0], *geometry.padding, *conv.shape[2:],
        _ALGORITHMS[kernel], residual, *norm[:4], norm.eps, tail.slope, tail.cap, tail.smooth,
    )  # fmt: skip


@register_fake("conv_norm_act")
def _shape(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    stride: int,
    top: int,
    left: int,
    height: int,
    width: int,
    algorithm: int,
    residual: Tensor | None,
    gain: Tensor | None,
    shift: Tensor | None,
    mean: Tensor,
    var: Tensor,
    eps: float,
    slope: float,
    cap: float,
    smooth: bool,
) -> Tensor:
    return channels_last_empty(x, x.shape[0], weight.shape[0], height, width)
