"""From images in [0, 1] to what a model was trained on."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, check_count
from rdfml_ext._support.ranges import RangeWatch

MAX_IMAGE_SIZE = 1024
_LUMA = (0.299, 0.587, 0.114)
# Resizing and 8-bit arithmetic can overshoot a bound by rounding, but never by a grey level.
_RANGE_SLACK = 1e-3
# CUDA's antialiasing holds its filter in shared memory, which runs out at a factor of about 94.
_MOST_SHRINKING = 32

# For inner loops, where a refusal would cost a pass over the batch.
watch_pixels = RangeWatch(
    0.4,  # Attacks and mild noise stay within this, and normalised images do not.
    "the images lie far outside [0, 1]: divide by 255, and leave normalising to the model",
)


def check_images(images: Tensor, name: str = "images") -> None:
    if not isinstance(images, Tensor) or images.dim() != 4 or images.shape[1] not in (1, 3):
        found = tuple(images.shape) if isinstance(images, Tensor) else type(images).__name__
        raise InputError(f"{name} must be an (N, 3, H, W) or (N, 1, H, W) tensor, not {found}")
    check_pixel_range(images, name)


def check_pixel_range(images: Tensor, name: str = "images") -> None:
    if not images.is_floating_point():
        raise InputError(f"{name} must be floats in [0, 1], not {images.dtype}: divide by 255")
    if images.numel() == 0:
        return
    low, high = (float(bound) for bound in images.detach().aminmax())
    if not (low >= -_RANGE_SLACK and high <= 1 + _RANGE_SLACK):
        hint = "divide by 255" if low >= 0 else "leave normalising to the model"
        raise InputError(f"{name} must lie in [0, 1], but span [{low:.3g}, {high:.3g}]: {hint}")


def resize(images: Tensor, size: int, enlarge: str = "bilinear") -> Tensor:
    """The central square of each image, at `size` pixels a side.

    Args:
        enlarge: The interpolation for images that are smaller. Others are averaged bilinearly.
    """
    height, width = images.shape[-2:]
    side = min(height, width)
    if height != width:
        top, left = (height - side) // 2, (width - side) // 2
        images = images[..., top : top + side, left : left + side]
    if side == size:
        return images
    wide = images.to(torch.promote_types(images.dtype, torch.float32))
    if side < size:
        return F.interpolate(wide, (size, size), mode=enlarge)
    if side <= _MOST_SHRINKING * size:
        return F.interpolate(wide, (size, size), mode="bilinear", antialias=True)
    old, new = (torch.arange(n, dtype=wide.dtype, device=wide.device) + 0.5 for n in (side, size))
    weights = F.normalize((1 - (old * size / side - new[:, None]).abs()).relu(), p=1)
    with torch.autocast(wide.device.type, enabled=False):
        return weights @ wide @ weights.T


def _channel_values(name: str, values: float | Sequence[float] | Tensor) -> Tensor:
    try:
        tensor = torch.as_tensor(values, dtype=torch.float32, device="cpu").flatten()
    except (TypeError, ValueError, RuntimeError):
        tensor = torch.empty(0, device="cpu")
    if len(tensor) not in (1, 3) or not all(map(math.isfinite, tensor.tolist())):
        raise InputError(f"{name} must be one or three finite numbers, not {values!r}")
    return tensor.view(-1, 1, 1).clone()


class Preprocess(nn.Module):
    """Resizes, converts between grey and colour, and normalises. `bgr` reverses the colours."""

    mean: Tensor
    std: Tensor

    def __init__(
        self,
        size: int,
        mean: float | Sequence[float] | Tensor,
        std: float | Sequence[float] | Tensor,
        channels: int = 3,
        bgr: bool = False,
    ) -> None:
        super().__init__()
        check_count("input_size", size, 1, MAX_IMAGE_SIZE)
        self.size, self.channels, self.bgr = size, channels, bgr
        self.register_buffer("mean", _channel_values("mean", mean), persistent=False)
        self.register_buffer("std", _channel_values("std", std), persistent=False)
        if (self.std <= 0).any():
            raise InputError(f"std must be positive, not {std!r}")

    def forward(self, images: Tensor) -> Tensor:
        watch_pixels(images)
        return self.normalise(resize(images, self.size))

    def normalise(self, images: Tensor) -> Tensor:
        """All but the resizing."""
        if self.channels == 1 and images.shape[1] == 3:
            red, green, blue = images.split(1, 1)
            images = _LUMA[0] * red + _LUMA[1] * green + _LUMA[2] * blue
        elif self.channels == 3:
            images = images.expand(-1, 3, -1, -1)
        return ((images.flip(1) if self.bgr else images) - self.mean) / self.std
