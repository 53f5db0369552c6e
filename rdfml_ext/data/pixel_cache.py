"""Decoded images, kept for the next time that they are drawn."""

import math
import threading
from collections.abc import Hashable
from typing import NamedTuple

import torch
from torch import Tensor

CACHE_BYTES = 512 << 20
_BLOCK_BYTES = 32 << 20
_ALIGNMENT = 16  # A multiple of every type's size, so that any may be viewed there.

_lock = threading.Lock()


class _Place(NamedTuple):
    block: int
    start: int
    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # The image's own, so that a batch's layout is the same every time.


class PixelCache:
    """Keeps the first `CACHE_BYTES` of images, side by side in a few large blocks.

    An allocation for each would land in the gaps that a training step's activations leave. The next
    step would then find none large enough, and the heap would grow by many times the cache's size.
    """

    def __init__(self) -> None:
        self._blocks: list[Tensor] = []
        self._used = 0  # of the last block
        self._places: dict[Hashable, _Place] = {}

    def __reduce__(self) -> tuple[type, tuple[()]]:
        return PixelCache, ()  # A copy starts empty.

    def get(self, key: Hashable) -> Tensor | None:
        place = self._places.get(key)
        return None if place is None else self._view(place)

    def offer(self, key: Hashable, image: Tensor) -> None:
        """Keep a copy, if there is room."""
        with _lock:
            if not self._blocks or self._used + image.nbytes > len(self._blocks[-1]):
                size = max(_BLOCK_BYTES, image.nbytes)
                if sum(map(len, self._blocks)) + size > CACHE_BYTES:
                    return
                with torch.inference_mode(False):
                    self._blocks.append(torch.empty(size, dtype=torch.uint8, device="cpu"))
                self._used = 0
            strides = torch.empty_like(image, device="meta").stride()
            place = _Place(
                len(self._blocks) - 1, self._used, image.dtype, tuple(image.shape), strides
            )
            self._view(place).copy_(image)
            self._used += math.ceil(image.nbytes / _ALIGNMENT) * _ALIGNMENT
            self._places[key] = place

    def _view(self, place: _Place) -> Tensor:
        values = self._blocks[place.block][place.start :].view(place.dtype)
        return values.as_strided(place.shape, place.strides)
