"""Passing many images through a network, a batch at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from rdfml_ext._support.devices import memory_of
from rdfml_ext._support.progress import progress_bar
from rdfml_ext.data.image_set import ImageSet

_CACHED_PIXELS = 128 * 32 * 32  # A small network's activations then stay in cache.
_MOST_PIXELS = 1024 * 1024  # Large images come 16 at a time, or fewer to stay within this.
# What a large network holds for one pixel of its input, at the peak of a pass without gradients.
_BYTES_PER_PIXEL = 2048
_MOST_IMAGES = 4096


def batch_size(side: int, device: torch.device) -> int:
    """Choose a batch that suits a CPU's cache, or takes up to a quarter of a GPU's memory."""
    if device.type == "cpu":
        return max(1, min(16, _MOST_PIXELS // side**2), _CACHED_PIXELS // side**2)
    return max(1, min(_MOST_IMAGES, memory_of(device) // 4 // (_BYTES_PER_PIXEL * side**2)))


@torch.no_grad()
def embed_images(
    features: Callable[[Tensor], Tensor],
    data: ImageSet,
    indices: Tensor,
    size: int | None,
    device: torch.device,
) -> Tensor:
    """Return (N, D) float32 embeddings of the images at `indices`, loaded at `size` pixels."""
    parts = progress_bar(indices.split(batch_size(size or data.image_size, device)), "embedding")
    return torch.cat([features(data.load(p, size).to(device)).flatten(1).float() for p in parts])
