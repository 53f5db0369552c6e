"""Image files in and out."""

import io
import math
from pathlib import Path

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageOps
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line

SUFFIXES = {
    ".png",
    ".jpg",
    ".jpeg",
    ".jfif",
    ".bmp",
    ".gif",
    ".webp",
    ".tif",
    ".tiff",
    ".ppm",
    ".pgm",
    ".pbm",
    ".pnm",
    ".jpe",
    ".avif",
}
MAX_PIXELS = 80_000_000


def as_displayed(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    image = ImageOps.exif_transpose(image)
    if image.mode.startswith("I"):  # 16-bit grey, which `convert` would clip, not scale
        image = Image.fromarray((np.asarray(image) / 257).round().clip(0, 255).astype(np.uint8))
    if image.mode == "F":
        values = np.asarray(image)
        if not 0 <= values.min() <= values.max() <= 255:
            raise InputError("its float pixels lie neither in [0, 1] nor in [0, 255]")
        scale = 255 if values.max() <= 1 else 1
        image = Image.fromarray((scale * values).round().astype(np.uint8))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def from_pillow(image: Image.Image, size: int | None) -> Tensor:
    """(3, size, size) uint8: the central square. With no `size`, the whole image."""
    image = as_displayed(image)
    if size is not None and image.size != (size, size):
        image = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return torch.from_numpy(np.array(image)).permute(2, 0, 1)


def read_image(path: Path, size: int | None) -> Tensor:
    try:
        with Image.open(path) as image:
            if image.width * image.height > MAX_PIXELS:
                raise ValueError(
                    f"{image.width} x {image.height} pixels, over the limit of {MAX_PIXELS:,}"
                )
            return from_pillow(image, size)
    except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
        raise InputError(f"{path}: cannot be read as an image: {first_line(error)}") from None


def to_bytes(images: Tensor) -> Tensor:
    return (images.detach().float() * 255).round().clamp(0, 255).to(torch.uint8)


def to_floats(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def sheet_png(images: Tensor, columns: int) -> bytes:
    """(N, 3, H, W) images in a grid with white gaps, as a PNG file."""
    tiles = F.pad(to_bytes(to_floats(images.cpu())), (1, 1, 1, 1), value=255)
    rows = math.ceil(len(tiles) / columns)
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, rows * columns - len(tiles)), value=255)
    grid = tiles.unflatten(0, (rows, columns)).permute(0, 3, 1, 4, 2).flatten(2, 3).flatten(0, 1)
    file = io.BytesIO()
    Image.fromarray(grid.contiguous().numpy()).save(file, "PNG")
    return file.getvalue()
