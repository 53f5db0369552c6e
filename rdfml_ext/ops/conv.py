"""The 3x3 convolution of the fused layers, on whichever kernel is fastest. GPUs keep cuDNN."""

import torch
from torch import Tensor

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import instruction_set, runs_natively
from rdfml_ext.ops.thin_conv import THIN, thin_conv
from rdfml_ext.ops.winograd import winograd_conv

_HAS_AMX = torch.cpu._is_amx_tile_supported()  # Its bfloat16 tiles outrun any vector kernel.


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None, upsample: bool = False) -> Tensor:
    """`reference.conv3x3` for (N, C, H, W) input, with autocast."""
    if not (x.is_cpu and x.numel() > 0 and runs_natively(x)):
        return reference.conv3x3(x, weight, bias, upsample)
    autocast = torch.is_autocast_enabled("cpu") and x.dtype != torch.float64
    dtype = torch.get_autocast_dtype("cpu") if autocast else x.dtype
    out_channels, in_channels = weight.shape[:2]
    if (autocast or weight.dtype == dtype) and x.shape[
        1
    ] == in_channels:  # Or torch names the mistake.
        if not upsample and (out_channels <= THIN or (in_channels <= THIN and x.requires_grad)):
            return thin_conv(
                x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype)
            )
        if _winograd_pays(in_channels, out_channels, min(x.shape[2:]), dtype):
            return winograd_conv(x.to(dtype), weight, bias, upsample)
    return reference.conv3x3(x, weight, bias, upsample)


def _winograd_pays(in_channels: int, out_channels: int, side: int, dtype: torch.dtype) -> bool:
    """The batch size has no say, so that an image's result does not depend on its batch."""
    if in_channels % 32 or out_channels % 32 or max(in_channels, out_channels) > 128 or side < 4:
        return False
    if instruction_set() == "baseline":
        return False
    return dtype == torch.float32 or (dtype == torch.bfloat16 and not _HAS_AMX)
