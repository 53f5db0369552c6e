"""Training images that stay on the device."""

import torch
from torch import Tensor

from rdfml_ext._support.devices import memory_of, to_device
from rdfml_ext.data.image_set import ImageSet

_IMAGES_PER_COPY = 1024


class ResidentImages:
    """An `ImageSet` at one size. It is copied to a GPU whole, if it fits a quarter of that."""

    def __init__(self, data: ImageSet, size: int, device: torch.device) -> None:
        self._data, self._size, self._device = data, size, device
        self._pixels: Tensor | None = None
        if device.type != "cpu" and len(data) * 3 * size**2 * 4 <= memory_of(device) / 4:
            self._pixels = torch.empty(len(data), 3, size, size, device=device)
            for rows in torch.arange(len(data)).split(_IMAGES_PER_COPY):
                self._pixels[int(rows[0]) : int(rows[-1]) + 1] = data.load(rows, size).to(device)

    def __getitem__(self, indices: Tensor) -> Tensor:
        """Return (*indices.shape, 3, size, size) on the device, from indices on the CPU."""
        if self._pixels is None:
            return to_device(self._data.load(indices, self._size), self._device)
        return self._pixels[to_device(indices, self._device)]
