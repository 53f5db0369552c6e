"""Where an `ImageSet`'s pixels come from: memory, files, or a torch `Dataset`."""

import io
import os
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Protocol

import numpy as np
import torch
from PIL import Image
from torch import Tensor
from torch.utils.data import Dataset

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.storage import checksum
from rdfml_ext.data.images import from_pillow, read_image, to_bytes, to_floats
from rdfml_ext.data.pixel_cache import PixelCache
from rdfml_ext.nn.preprocess import MAX_IMAGE_SIZE, check_images, resize

_DEFAULT_SIZE_CAP = 224
# A fingerprint must not take as long as an epoch: it reads this much of each file, and decodes
# this many items of a `Dataset`.
_FINGERPRINT_BYTES, _FINGERPRINT_ITEMS = 64 << 10, 2048


class Source(Protocol):
    @property
    def size(self) -> int:
        """The side to use when the consumer names none."""

    def read(self, indices: Tensor, size: int) -> Tensor:
        """(N, 3, size, size) floats in [0, 1]."""

    def side(self, index: int) -> int:
        """The shorter side of one image, as it is stored."""

    def fingerprint(self, indices: Tensor) -> tuple[str, int]:
        """What was read of these images, and its checksum."""


def as_nchw(images: Any) -> Tensor:
    """A uint8 or [0, 1] float array, channels first, last or absent, as (N, 1 or 3, H, W)."""
    tensor = torch.as_tensor(images).detach().cpu()
    if tensor.dim() == 3 and tensor.shape[2] == 3 != tensor.shape[1]:
        raise InputError(f"{tuple(tensor.shape)} looks like one image; put it in a list")
    if tensor.dim() == 3:
        tensor = tensor[:, None]
    elif tensor.dim() == 4 and tensor.shape[1] not in (1, 3) and tensor.shape[3] in (1, 3):
        tensor = tensor.permute(0, 3, 1, 2)
    if not tensor.is_floating_point() and tensor.dtype != torch.uint8:
        raise InputError(f"images must be uint8, or floats in [0, 1], not {tensor.dtype}")
    if tensor.dim() != 4 or tensor.shape[1] not in (1, 3) or tensor.numel() == 0:
        raise InputError(
            f"images must be (N, H, W, 3), (N, 3, H, W) or (N, H, W), not {tuple(tensor.shape)}"
        )
    if tensor.is_floating_point():
        check_images(tensor)
    return tensor


class InMemory:
    def __init__(self, images: Any) -> None:
        self.images = as_nchw(images)
        self.size = min(*self.images.shape[2:], MAX_IMAGE_SIZE)

    def read(self, indices: Tensor, size: int) -> Tensor:
        return resize(to_floats(self.images[indices]), size).clamp_(0, 1).expand(-1, 3, -1, -1)

    def side(self, index: int) -> int:
        return self.size

    def fingerprint(self, indices: Tensor) -> tuple[str, int]:
        value = 0
        for part in indices.split(1024):
            images = self.images[part]
            value = checksum(to_bytes(images) if images.is_floating_point() else images, value)
        return "pixels", value


class OnDemand:
    """Decodes an image when it is first asked for, and keeps as many as its cache holds."""

    def __init__(self, items: Any) -> None:
        self._items = items
        self._cache = PixelCache()
        self._size: int | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self._size = min(self.side(0), _DEFAULT_SIZE_CAP)
        return self._size

    def _decode(self, index: int, size: int | None) -> Tensor:
        item = self._items[index]
        is_pair = isinstance(self._items, Dataset) and isinstance(item, tuple | list)
        return _decode(item[0] if is_pair else item, size)

    def side(self, index: int) -> int:
        return min(self._decode(index, None).shape[1:])

    def fingerprint(self, indices: Tensor) -> tuple[str, int]:
        value = 0
        for index in indices[:: -(-len(indices) // _FINGERPRINT_ITEMS)].tolist():
            value = checksum(to_bytes(to_floats(self._decode(index, 32))), value)
        return "items", value

    def read(self, indices: Tensor, size: int) -> Tensor:
        return torch.stack([to_floats(self._one(index, size)) for index in indices.tolist()])

    def _one(self, index: int, size: int) -> Tensor:
        image = self._cache.get((index, size))
        if image is None:
            image = self._decode(index, size)
            self._cache.offer((index, size), image)
        return image


class Files(OnDemand):
    def __init__(self, paths: Sequence[Path]) -> None:
        super().__init__(paths)
        self.paths = paths

    def fingerprint(self, indices: Tensor) -> tuple[str, int]:
        value = 0
        for path in (self.paths[index] for index in indices.tolist()):
            with path.open("rb") as file:
                value = zlib.crc32(
                    b"%d" % path.stat().st_size + file.read(_FINGERPRINT_BYTES), value
                )
        return "files", value


def _decode(image: Any, size: int | None) -> Tensor:
    if isinstance(image, str | os.PathLike):
        return read_image(Path(image), size)
    if isinstance(image, bytes):
        return read_image(image, size)
    if isinstance(image, Image.Image):
        return from_pillow(image, size)
    one = InMemory(image[None] if isinstance(image, Tensor) else np.asarray(image)[None])
    return one.read(torch.tensor([0]), size or one.size)[0]


def _contents(image: Any) -> Any:
    """An open file is read now, from its start, since its owner may close it."""
    if isinstance(image, bytearray | memoryview):
        return bytes(image)
    if not hasattr(image, "read"):
        return image
    if getattr(image, "seekable", bool)():
        image.seek(0)
    if isinstance(image, io.TextIOBase):
        raise InputError("an image file must be opened in binary mode")
    return image.read()


def source_of(images: Any) -> Source:
    """For an array or tensor, a `Dataset`, or a list of files, PIL images or arrays."""
    if isinstance(images, Dataset):
        return OnDemand(images)
    if isinstance(images[0], str | os.PathLike) and all(
        isinstance(image, str | os.PathLike) for image in images
    ):
        return Files([Path(path) for path in images])
    if isinstance(images, list | tuple) and not isinstance(images[0], list):
        if all(isinstance(one, np.ndarray) and one.shape == images[0].shape for one in images):
            return InMemory(np.stack(images))
        return OnDemand(list(map(_contents, images)))
    return InMemory(images)
