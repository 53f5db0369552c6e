"""Image files in and out."""

import importlib.util
import io
import math
import warnings
from contextlib import suppress
from pathlib import Path
from typing import IO

import numpy as np
import torch
import torch.nn.functional as F
from PIL import ExifTags, Image, ImageOps, JpegImagePlugin
from torch import Tensor

from rdfml_ext._support.errors import InputError, first_line

ImageFile = Path | bytes

# Pillow's names. It tries no other decoder, so a document under a photo's name starts no program.
FORMATS = ["JPEG", "PNG", "BMP", "GIF", "WEBP", "TIFF", "PPM", "AVIF"]
if importlib.util.find_spec("pillow_heif") is not None:
    importlib.import_module("pillow_heif").register_heif_opener()
    FORMATS.append("HEIF")
SUFFIXES = {
    *(".png", ".jpg", ".jpeg", ".jpe", ".jfif", ".bmp", ".gif", ".webp", ".tif", ".tiff", ".avif"),
    *(".ppm", ".pgm", ".pbm", ".pnm"),
}
MAX_PIXELS = 80_000_000
MAX_JPEG_PIXELS = 256_000_000  # Such a file is decoded at a fraction of its size.
# A decoder's own shrinking is coarser than ours, so it stops at this many times the wanted side.
_DRAFT_MARGIN = 2
_ENOUGH_LEVELS = 32
# A damaged file can make a decoder raise any of these.
_DAMAGE = (OSError, ValueError, SyntaxError, EOFError, RuntimeError, Image.DecompressionBombError)
_UPRIGHT = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}


def _upright(image: Image.Image) -> Image.Image:
    """Pillow's `exif_transpose` also writes the other tags back, and fails on an odd one."""
    image.load()  # A TIFF turns itself as it loads.
    with suppress(Exception):  # EXIF that cannot be parsed says nothing of the orientation.
        return image.transpose(_UPRIGHT[image.getexif()[ExifTags.Base.Orientation]])
    return image


def _from_integers(values: np.ndarray) -> np.ndarray:
    """Grey levels of 16 or 32 bits as 8, on the first scale that keeps the picture."""
    low, high = int(values.min()), int(values.max())
    enough = min(_ENOUGH_LEVELS, len(np.unique(values)) // 2 + 1)
    # The type's whole range, and then that of a sensor with as few bits as hold the values.
    for bits in (16, max(8, high.bit_length())) if low >= 0 else ():
        levels = (values * (255 / (2**bits - 1))).round()
        if levels.max() <= 255 and len(np.unique(levels)) >= enough:
            return levels
    warnings.warn(
        "an image's values fill a narrow range of its type, so its contrast is stretched",
        stacklevel=2,
    )
    return ((values.astype(np.float64) - low) * (255 / max(1, high - low))).round()


def as_displayed(image: Image.Image) -> Image.Image:
    """Upright, in 8-bit RGB, and on white where it is transparent."""
    image = _upright(image)
    if image.mode.startswith("I"):  # which `convert` would clip, not scale
        image = Image.fromarray(_from_integers(np.asarray(image)).astype(np.uint8))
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


def _stream(file: ImageFile) -> IO[bytes]:
    if isinstance(file, bytes):
        return io.BytesIO(file)
    if file.exists() and not file.is_file():  # Opening a pipe would wait for ever.
        raise ValueError("it is not a regular file")
    return file.open("rb")


def _open(stream: IO[bytes]) -> Image.Image:
    """`Image.open` refuses a phone's largest JPEGs before they can be asked for a smaller size."""
    with suppress(SyntaxError):
        return JpegImagePlugin.JpegImageFile(stream)
    try:
        return Image.open(stream, formats=FORMATS)
    except Image.UnidentifiedImageError:
        extra = "" if "HEIF" in FORMATS else "; HEIC needs the package's [heic] extra"
        raise ValueError(f"its format is none of {', '.join(FORMATS)}{extra}") from None


def has_known_format(path: Path) -> bool:
    """Going by its content, whatever its name."""
    with suppress(*_DAMAGE), _stream(path) as stream, _open(stream):
        return True
    return False


def read_image(file: ImageFile, size: int | None, quickly: bool = False) -> Tensor:
    """As `from_pillow`.

    Args:
        quickly: Let the decoder do most of the shrinking, which moves pixels by about a grey level.
    """
    try:
        with _stream(file) as stream, _open(stream) as image:
            pixels = image.width * image.height
            limit = MAX_JPEG_PIXELS if image.format == "JPEG" else MAX_PIXELS
            if pixels > limit:
                raise ValueError(
                    f"{image.width} x {image.height} pixels, over the limit of {limit:,}"
                )
            if quickly or pixels > MAX_PIXELS:
                side = min(image.size) // 2 if size is None else _DRAFT_MARGIN * size
                image.draft(None, (side, side))
            return from_pillow(image, size)
    except _DAMAGE as error:
        name = file if isinstance(file, Path) else f"a file of {len(file)} bytes"
        raise InputError(f"{name}: cannot be read as an image: {first_line(error)}") from None


def to_bytes(images: Tensor) -> Tensor:
    return (images.detach().float() * 255).round().clamp(0, 255).to(torch.uint8)


def to_floats(images: Tensor) -> Tensor:
    return images.float().div_(255) if images.dtype == torch.uint8 else images.float()


def encoded(image: Tensor, kind: str) -> bytes:
    """One (3, H, W) image as a file of a format such as "PNG"."""
    file = io.BytesIO()
    pixels = to_bytes(to_floats(image.cpu())).permute(1, 2, 0).contiguous()
    Image.fromarray(pixels.numpy()).save(file, kind)
    return file.getvalue()


def sheet_png(images: Tensor, columns: int) -> bytes:
    """(N, 3, H, W) images in a grid with white gaps, as a PNG file."""
    tiles = F.pad(to_bytes(to_floats(images.cpu())), (1, 1, 1, 1), value=255)
    rows = math.ceil(len(tiles) / columns)
    tiles = F.pad(tiles, (0, 0, 0, 0, 0, 0, 0, rows * columns - len(tiles)), value=255)
    grid = tiles.unflatten(0, (rows, columns)).permute(2, 0, 3, 1, 4).flatten(3).flatten(1, 2)
    return encoded(grid, "PNG")
