"""From images in whatever form a user has them to batches, and to a classifier's examples."""

import itertools
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import device_of, eval_mode
from rdfml_ext._support.errors import InputError
from rdfml_ext.data.embedding import batch_size
from rdfml_ext.data.image_set import ImageSet, label_values
from rdfml_ext.data.readers import read_class_folders, read_unlabelled
from rdfml_ext.learners.base import embed
from rdfml_ext.nn.encoder import input_size
from rdfml_ext.nn.preprocess import check_images, resize


def batches(
    images: Any, size: int | None, model: nn.Module, dtype: torch.dtype | None
) -> Iterator[Tensor]:
    """On the model's device. Tensors keep their size, and anything else is read at `size`."""
    device = device_of(model, images.device if isinstance(images, Tensor) else "cpu")
    if isinstance(images, list | tuple) and not images and size:
        images = torch.empty(0, 3, size, size)
    if torch.compiler.is_compiling() or torch.jit.is_tracing():
        yield images.to(device, dtype)
    elif isinstance(images, Tensor):
        for part in images.split(batch_size(max(size or 1, *images.shape[-2:]), device)):
            yield part.to(device, dtype)
    else:
        found = read_unlabelled(images)
        count = batch_size(size or found.image_size, device)
        for rows in torch.arange(len(found)).split(count):
            yield found.load(rows, size).to(device, dtype)


def dtype_of(encoder: nn.Module) -> torch.dtype | None:
    tensors = itertools.chain(encoder.parameters(), encoder.buffers())
    return next((tensor.dtype for tensor in tensors if tensor.is_floating_point()), None)


class Examples(NamedTuple):
    labels: list[Any]
    embeddings: Tensor
    images: Tensor | None  # only for a learner that tunes the encoder
    shape: tuple[int, ...]  # of one image, as the encoder got it

    @classmethod
    def read(
        cls, images: Any, labels: Any, encoder: nn.Module, size: int | None, keep_images: bool
    ) -> "Examples":
        """An `ImageSet` or a folder of class folders needs no `labels`."""
        if labels is None:
            is_folder = isinstance(images, str | os.PathLike)
            images = (
                read_class_folders(Path(images).expanduser()) if is_folder else ImageSet.of(images)
            )
            labels = [images.classes[target] for target in images.targets.tolist()]
        if isinstance(images, Tensor):
            check_images(images)
        else:
            images = read_unlabelled(images)
        values, embeddings, kept = label_values(labels), [], []
        if len(values) != len(images) or not values:
            raise InputError(f"there are {len(images)} images, but {len(values)} labels")
        # Tensors made in inference mode could not be differentiated through later.
        with torch.inference_mode(False), torch.no_grad(), eval_mode(encoder):
            for batch in batches(images, size, encoder, dtype_of(encoder)):
                if side := input_size(encoder):
                    batch = resize(batch, side).expand(-1, 3, -1, -1).to(batch.dtype)
                embeddings.append(embed(encoder, batch))
                kept += [batch] * keep_images
            joined = torch.cat(embeddings)
            if not joined.isfinite().all():
                raise InputError("the encoder gives NaN or infinite embeddings")
            return cls(values, joined, torch.cat(kept) if kept else None, tuple(batch.shape[1:]))

    def followed_by(self, new: "Examples") -> "Examples":
        images = None
        if self.images is not None and new.images is not None:
            if new.shape != self.shape:
                raise InputError(f"the images are {new.shape}, but the others are {self.shape}")
            images = torch.cat([self.images, new.images.to(self.images)])
        embeddings = torch.cat([self.embeddings, new.embeddings.to(self.embeddings.device)])
        return Examples(self.labels + new.labels, embeddings, images, self.shape)

    def without(self, labels: list[Any]) -> "Examples":
        for label in labels:
            if label not in self.labels:
                raise InputError(f"there is no class {label!r} to remove")
        rows = [row for row, label in enumerate(self.labels) if label not in labels]
        images = None if self.images is None else self.images[rows]
        return Examples(
            [self.labels[row] for row in rows], self.embeddings[rows], images, self.shape
        )
