"""The one way in for a classifier's images, whether they are examples or questions."""

import functools
import hashlib
import itertools
import json
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import device_of
from rdfml_ext._support.errors import InputError
from rdfml_ext._support.progress import progress_bar
from rdfml_ext._support.storage import checksum
from rdfml_ext.data.decoding import ahead, unreadable
from rdfml_ext.data.embedding import batch_size
from rdfml_ext.data.embedding_cache import EmbeddingCache, current_cache, digest
from rdfml_ext.data.image_set import ImageSet
from rdfml_ext.data.images import read_image, to_floats
from rdfml_ext.data.readers import read_unlabelled
from rdfml_ext.learners.base import embed
from rdfml_ext.nn.encoder import Encoder, describe_encoder, input_size
from rdfml_ext.nn.preprocess import resize, watch_pixels

T = TypeVar("T")
Images = Tensor | ImageSet

_FILES_PER_LOOKUP = 256


def opened(images: Any) -> Images:
    """Whatever form a user has them in. A tensor stays one, so that it keeps its gradient."""
    if isinstance(images, list | tuple) and not images:
        return torch.empty(0, 3, 1, 1)
    return images if isinstance(images, Tensor) else read_unlabelled(images)


def files_of(images: Images) -> list[Path] | None:
    return images.files if isinstance(images, ImageSet) else None


def without_broken_files(images: Any, use: Callable[[Images], T]) -> T:
    """For an inbox, where a file that cannot be read is worth only a warning."""
    images = opened(images)
    try:
        return use(images)
    except InputError:
        files = files_of(images) or []
        broken = dict(unreadable(files))
        if not 0 < len(broken) < len(files):
            raise
    for error in broken.values():
        warnings.warn(f"left out {error}", stacklevel=3)
    return use(opened([file for file in files if file not in broken]))


def dtype_of(encoder: nn.Module) -> torch.dtype | None:
    tensors = itertools.chain(encoder.parameters(), encoder.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


class Intake:
    """Turns images into an encoder's batches, or its embeddings. The encoder must be in eval mode.

    Args:
        size: The side at which files are read; by default that of the first.
        quickly: Whether a large JPEG may be decoded at a fraction of its size.
        device: Where the batches go if the encoder has no weights to say.
    """

    def __init__(
        self, encoder: nn.Module, size: int | None, quickly: bool, device: torch.device | None
    ) -> None:
        self.encoder = encoder
        self.size = size
        self._quickly = quickly
        self._device = device

    def batches(self, images: Images) -> Iterator[Tensor]:
        own = images.device if isinstance(images, Tensor) else "cpu"
        device, dtype = device_of(self.encoder, self._device or own), dtype_of(self.encoder)
        if isinstance(images, ImageSet):
            return (batch.to(device, dtype) for batch in self._decoded(images, device))
        if torch.compiler.is_compiling() or torch.jit.is_tracing():
            return iter([images.to(device, dtype)])
        watch_pixels(images)
        if len(images) == 0 and images.shape[-1] == 1 and self.size:
            images = images.expand(0, 3, self.size, self.size)
        parts = images.split(batch_size(max(self.size or 1, *images.shape[-2:]), device))
        return (part.to(device, dtype) for part in parts)

    def _decoded(self, images: ImageSet, device: torch.device) -> Iterator[Tensor]:
        """Files are decoded while the network runs, and are not kept."""
        size = self.size or images.image_size
        count = batch_size(size, device)
        if (files := images.files) is None:
            yield from (images.load(rows, size) for rows in torch.arange(len(images)).split(count))
            return
        read = functools.partial(read_image, size=size, quickly=self._quickly)
        pixels = iter(progress_bar(ahead(read, files, 2 * count), "reading", total=len(files)))
        while batch := list(itertools.islice(pixels, count)):
            yield to_floats(torch.stack(batch))

    def as_seen(self, batch: Tensor) -> Tensor:
        """At the encoder's own size and in colour, if it has a size."""
        side = input_size(self.encoder)
        return resize(batch, side).expand(-1, 3, -1, -1).to(batch.dtype) if side else batch

    def embeddings(self, images: Images) -> Iterator[Tensor]:
        cache, files = current_cache.get(), files_of(images)
        if cache is None or files is None or type(self.encoder) is not Encoder:
            return (embed(self.encoder, batch) for batch in self.batches(images))
        return self._through_cache(cache, self.encoder, files)

    def _through_cache(
        self, cache: EmbeddingCache, encoder: Encoder, files: Sequence[Path]
    ) -> Iterator[Tensor]:
        description = describe_encoder(encoder)
        weights = [checksum(tensor.cpu()) for tensor in encoder.state_dict().values()]
        facts = description["encoder"], description.get("members"), weights, self._quickly
        model = hashlib.sha256(json.dumps(facts).encode()).digest()[:16]
        for start in range(0, len(files), _FILES_PER_LOOKUP):
            part = files[start : start + _FILES_PER_LOOKUP]
            keys = [model + content for content in ahead(digest, part)]
            found = cache.get(keys)
            if missing := {
                key: file for key, file in zip(keys, part, strict=True) if key not in found
            }:
                batches = self.batches(opened(list(missing.values())))
                vectors = torch.cat([embed(encoder, batch) for batch in batches]).cpu()
                found |= dict(zip(missing, vectors, strict=True))
                # A file that changed while it was read must not be filed under its old content.
                same = [key for key, file in missing.items() if model + digest(file) == key]
                cache.put({key: found[key] for key in same})
            yield torch.stack([found[key] for key in keys]).to(device_of(encoder))
