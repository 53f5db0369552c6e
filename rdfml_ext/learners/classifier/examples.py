"""A classifier's examples."""

import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext.data.decoding import ahead
from rdfml_ext.data.embedding_cache import digest
from rdfml_ext.data.image_set import ImageSet, label_values
from rdfml_ext.data.readers import read_class_folders
from rdfml_ext.learners.base import embed
from rdfml_ext.learners.classifier.intake import Images, Intake, files_of, opened
from rdfml_ext.nn.preprocess import check_images


class Origin(NamedTuple):
    """The file that an example came from."""

    path: str
    digest: str

    def file(self) -> Path | None:
        """None unless that very picture is still there."""
        path = Path(self.path)
        return path if self.digest and digest(path).hex() == self.digest else None


def labelled(images: Any, labels: Any) -> tuple[Images, list[Any]]:
    """An `ImageSet`, an (images, labels) pair or a folder of class folders needs no `labels`."""
    if labels is None:
        is_folder = isinstance(images, str | os.PathLike)
        images = read_class_folders(Path(images).expanduser()) if is_folder else ImageSet.of(images)
        labels = [images.classes[target] for target in images.targets.tolist()]
    if isinstance(images, Tensor):
        check_images(images)
    images = opened(images)
    if (
        isinstance(labels, str)
        or getattr(labels, "ndim", 1) == 0
        or not hasattr(labels, "__iter__")
    ):
        labels = [labels] * len(images)
    values = label_values(labels)
    if len(values) != len(images) or not values:
        raise InputError(f"there are {len(images)} images, but {len(values)} labels")
    return images, values


def finite(embeddings: Tensor) -> Tensor:
    if not embeddings.isfinite().all():
        raise InputError("the encoder gives NaN or infinite embeddings")
    return embeddings


class Examples(NamedTuple):
    labels: list[Any]
    embeddings: Tensor
    images: Tensor | None  # only for a learner that tunes the encoder
    shape: tuple[int, ...]  # of one image, as the encoder got it
    origins: list[Origin | None]

    @classmethod
    def read(
        cls, images: Images, labels: list[Any], intake: Intake, keep_images: bool
    ) -> "Examples":
        kept = None
        if keep_images:
            batches = [intake.as_seen(batch) for batch in intake.batches(images)]
            kept = torch.cat(batches)
            embeddings = [embed(intake.encoder, batch) for batch in batches]
        else:
            embeddings = list(intake.embeddings(images))
        if isinstance(images, Tensor):
            shape = tuple(intake.as_seen(images[:1]).shape[1:])
        else:
            shape = (3, *[intake.size or images.image_size] * 2)
        origins: list[Origin | None] = [None] * len(labels)
        if files := files_of(images):
            contents = zip(files, ahead(digest, files), strict=True)
            origins = [Origin(str(file.absolute()), content.hex()) for file, content in contents]
        return cls(labels, finite(torch.cat(embeddings)), kept, shape, origins)

    def files(self) -> list[Path | None]:
        return list(ahead(lambda origin: origin and origin.file(), self.origins))

    def followed_by(self, new: "Examples") -> "Examples":
        images = None
        if self.images is not None and new.images is not None:
            if new.shape != self.shape:
                raise InputError(f"the images are {new.shape}, but the others are {self.shape}")
            images = torch.cat([self.images, new.images.to(self.images)])
        embeddings = torch.cat([self.embeddings, new.embeddings.to(self.embeddings.device)])
        labels = self.labels + new.labels
        return Examples(labels, embeddings, images, self.shape, self.origins + new.origins)

    def at(self, rows: list[int]) -> "Examples":
        return Examples(
            [self.labels[row] for row in rows],
            self.embeddings[rows],
            None if self.images is None else self.images[rows],
            self.shape,
            [self.origins[row] for row in rows],
        )

    def without(self, labels: list[Any]) -> "Examples":
        for label in labels:
            if label not in self.labels:
                raise InputError(f"there is no class {label!r} to remove")
        return self.at([row for row, label in enumerate(self.labels) if label not in labels])
