"""Whether a kernel applies to a layer's tensors. What none takes is left to PyTorch."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdfml_ext.fusion.layout import CHANNELS_LAST, CONTIGUOUS, is_images, suggested_layout
from rdfml_ext.fusion.patterns import Convolution
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops.conv import choose_kernel
from rdfml_ext.ops.conv_kernels import Geometry, Kernel, Shape
from rdfml_ext.ops.reference import BatchNorm, Tail


class ConvChoice(NamedTuple):
    kernel: Kernel | None  # None is PyTorch's own convolution, on channels-last images.
    geometry: Geometry
    layout: torch.memory_format  # of the plain model's result


def choose_convolution(
    parts: Convolution, x: Any, weight: Any, bias: Any, plain_layout: torch.memory_format | None
) -> ConvChoice | None:
    """Choose how a convolution runs.

    `plain_layout` is that of `x` in the plain model, if it differs.
    """
    if not (
        is_images(x) and is_images(weight) and isinstance(bias, Tensor | None) and runs_natively(x)
    ):
        return None
    geometry, (height, width) = parts.geometry, weight.shape[2:]
    if parts.keeps_size:
        if not height % 2 == width % 2 == 1:
            return None
        geometry = geometry._replace(padding=(height // 2, width // 2))
    packed = suggested_layout(weight) is CHANNELS_LAST
    layout = CHANNELS_LAST if packed else plain_layout or suggested_layout(x)
    kernel = choose_kernel(x, weight, bias, geometry)
    # Only oneDNN is known to keep that layout for every shape that our kernels take. A map of one
    # pixel lies the same in both, so there a 1x1 weight must have it.
    is_clear = x.shape[2:] != (1, 1) or (packed and height == width == 1)
    foreseen = kernel is not None and torch.backends.mkldnn.enabled and is_clear
    return ConvChoice(kernel, geometry, layout) if layout is CONTIGUOUS or foreseen else None


def takes_chain(norm: BatchNorm, tail: Tail, shape: Shape, like: Tensor, residual: Any) -> bool:
    """Say whether `norm_act` takes a map of this shape, of the type and on the device of `like`."""
    wanted = (shape[1],), acc_dtype(like), like.device
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != wanted:
            return False
    if min(shape[2:]) < tail.window - 2 * tail.padding or (
        norm.training and math.prod(shape) == shape[1]
    ):
        return False
    if residual is not None and not (
        is_images(residual)
        and (residual.shape, residual.dtype, residual.device) == (shape, like.dtype, like.device)
    ):
        return False
    mean, var = norm.running_mean, norm.running_var
    if mean is None or var is None:
        return norm.training and mean is var
    return mean.stride() == var.stride() == (1,) and not (mean.requires_grad or var.requires_grad)
