"""Convolutions of channels-last images, on whichever kernel is fastest. GPUs keep cuDNN.

The batch size never has a say in the choice, so an image's result does not depend on its batch.
"""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.nn.grad import conv2d_input, conv2d_weight

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import instruction_set, runs_natively
from rdfml_ext.ops._native import channels_last_empty, kernels, needs_grad, register_fake
from rdfml_ext.ops.thin_conv import THIN, thin_conv
from rdfml_ext.ops.winograd import winograd_conv

Pair = tuple[int, int]
DIRECT, DEPTHWISE, STEM_GRADIENT, WIDE_WINOGRAD = range(4)  # as in csrc/binding/conv.cpp
_HAS_AMX = torch.cpu._is_amx_tile_supported()  # Its bfloat16 tiles outrun any vector kernel.
_FEW_CHANNELS = 4
_ALGORITHMS = {
    "direct": DIRECT,
    "depthwise": DEPTHWISE,
    "stem": STEM_GRADIENT,
    "wide Winograd": WIDE_WINOGRAD,
}


class Geometry(NamedTuple):
    stride: Pair = (1, 1)
    padding: Pair = (0, 0)
    dilation: Pair = (1, 1)
    groups: int = 1

    def sides(self, shape: Sequence[int], kernel: Sequence[int]) -> Pair:
        """The result's height and width, from the input's and the weight's shapes. No dilation."""
        (down, across), (top, left) = self.stride, self.padding
        height, width = shape[2] + 2 * top - kernel[2], shape[3] + 2 * left - kernel[3]
        return height // down + 1, width // across + 1


SAME = Geometry(padding=(1, 1))


def conv2d(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> Tensor:
    """`F.conv2d` for (N, C, H, W) input, with autocast."""
    route = choose_route(x, weight, bias, geometry)
    if route == "torch":
        return F.conv2d(x, weight, bias, *geometry)
    if route in _ALGORITHMS:
        return general_conv(x, weight, bias, geometry, _ALGORITHMS[route])
    dtype = _compute_dtype(x)
    if route == "Winograd":
        return winograd_conv(x.to(dtype), weight, bias, False)
    return thin_conv(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


def upsample_conv(x: Tensor, weight: Tensor) -> Tensor:
    """Nearest upsampling by two, and then a 3x3 convolution with padding 1."""
    if choose_route(x, weight, None, SAME).endswith("Winograd") and _is_narrow(weight.shape, 128):
        return winograd_conv(x.to(_compute_dtype(x)), weight, None, True)
    return reference.conv3x3(x, weight, None, upsample=True)


def choose_route(x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry) -> str:
    """The name of the kernel that `conv2d` uses. Mistakes go to torch, which names them."""
    if not (x.is_cpu and weight.is_cpu and runs_natively(x)):
        return "torch"
    if bias is not None and (bias.shape != weight.shape[:1] or bias.dtype != weight.dtype):
        return "torch"
    dtype, shape = _compute_dtype(x), x.shape
    if shape[0] == 0 or (weight.dtype != x.dtype and not torch.is_autocast_enabled("cpu")):
        return "torch"
    vectorised = instruction_set() != "baseline"
    return _route(shape[1:], weight.shape, geometry, dtype, x.requires_grad, vectorised)


@functools.lru_cache(4096)
def _route(
    image: torch.Size,
    kernel: torch.Size,
    geometry: Geometry,
    dtype: torch.dtype,
    for_gradient: bool,
    vectorised: bool,
) -> str:
    (outputs, inputs, *taps), (stride, padding, dilation, groups) = kernel, geometry
    if dilation != (1, 1) or stride[0] != stride[1] or min(*image, *kernel, *stride) < 1:
        return "torch"
    if (
        min(padding) < 0
        or image[0] != inputs * groups
        or min(geometry.sides((1, *image), kernel)) < 1
    ):
        return "torch"
    same = geometry == SAME and taps == [3, 3]
    if same and (outputs <= THIN or (inputs <= THIN and for_gradient)):
        return "thin"
    tiles = same and vectorised and min(image[1:]) >= 4
    if tiles and dtype == torch.bfloat16 and not _HAS_AMX and _is_narrow(kernel, 128):
        return "Winograd"
    if dtype != torch.float32 or not vectorised:
        return "torch"
    if groups > 1:
        return "depthwise" if groups == outputs and inputs == 1 else "torch"
    if inputs <= _FEW_CHANNELS:
        return "stem" if for_gradient else "torch"
    if tiles and inputs % 16 == outputs % 16 == 0 and min(inputs, outputs) >= 32:
        return "Winograd" if _is_narrow(kernel, 64) else "wide Winograd"
    return "direct"


def _is_narrow(kernel: torch.Size, most_channels: int) -> bool:
    """Whether it suits the Winograd kernel that transforms all of its filters at once."""
    return all(channels % 32 == 0 and channels <= most_channels for channels in kernel[:2])


def _compute_dtype(x: Tensor) -> torch.dtype:
    autocast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    return torch.get_autocast_dtype("cpu") if autocast else x.dtype


def general_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, algorithm: int
) -> Tensor:
    """`F.conv2d` in float32 on the CPU. With frozen weights, it keeps nothing of `x`."""
    if needs_grad(x, weight, bias):
        return _Conv.apply(x, weight, bias, geometry, algorithm)
    return _forward(x, weight, bias, geometry, algorithm)


def _forward(
    x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, algorithm: int
) -> Tensor:
    if algorithm == STEM_GRADIENT:
        return F.conv2d(x, weight, bias, *geometry)
    sizes = geometry.stride[0], *geometry.padding, *geometry.sides(x.shape, weight.shape)
    return kernels.conv.default(x, weight, bias, *sizes, False, algorithm)


class _Conv(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, geometry: Geometry, algorithm: int
    ) -> Tensor:
        ctx.save_for_backward(x if ctx.needs_input_grad[1] else None, weight)
        ctx.shape, ctx.geometry, ctx.algorithm = x.shape, geometry, algorithm
        return _forward(x, weight, bias, geometry, algorithm)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        (x, weight), geometry = ctx.saved_tensors, ctx.geometry
        for_x, for_weight, for_bias = ctx.needs_input_grad[:3]
        grad, raw = grad.contiguous(memory_format=torch.channels_last), not torch.is_grad_enabled()
        grad_x = grad_weight = None
        if for_x and raw:
            sizes = geometry.stride[0], *geometry.padding, *ctx.shape[2:]
            grad_x = kernels.conv.default(grad, weight, None, *sizes, True, ctx.algorithm)
        elif for_x:
            grad_x = conv2d_input(ctx.shape, weight, grad, *geometry)
        if for_weight and raw and ctx.algorithm == WIDE_WINOGRAD:
            grad_weight = kernels.wide_winograd_weight_grad.default(x, grad)
        elif for_weight:
            grad_weight = conv2d_weight(x, weight.shape, grad, *geometry)
        return grad_x, grad_weight, grad.sum((0, 2, 3)) if for_bias else None, None, None


@register_fake("conv")
def _shapes(x: Tensor, weight: Tensor, *settings: Any) -> Tensor:
    height, width, transposed, algorithm = settings[-4:]
    channels = x.shape[1] if algorithm == DEPTHWISE else weight.shape[int(transposed)]
    return channels_last_empty(x, x.shape[0], channels, height, width)


@register_fake("wide_winograd_weight_grad")
def _weight_grad_shapes(x: Tensor, grad_y: Tensor) -> Tensor:
    return channels_last_empty(x, grad_y.shape[1], x.shape[1], 3, 3)
