"""Labelled images."""

import copy
import functools
import zlib
from collections.abc import Hashable, Iterable, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import Dataset

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.items import label_of
from rdfml_ext._support.progress import progress_bar
from rdfml_ext._support.storage import checksum
from rdfml_ext.data import sources
from rdfml_ext.data.decoding import check_readable
from rdfml_ext.data.images import CENTRE, Reading


def label_values(labels: Any) -> list[Any]:
    """Labels as plain Python values, from a list, an array or a tensor."""
    values = labels.tolist() if hasattr(labels, "tolist") else labels
    values = [value.tolist() if hasattr(value, "tolist") else value for value in values]
    values = [v[0] if isinstance(v, list) and len(v) == 1 else v for v in values]
    if not all(isinstance(value, Hashable) and value == value for value in values):
        raise InputError("labels must hold one string or number for each image")
    return values


def distinct(labels: Iterable[Any]) -> list[Any]:
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def checksum_of_names(classes: Iterable[Any]) -> int:
    return zlib.crc32(ascii(list(map(str, classes))).encode())


def _labels_of(data: Any) -> list[Any]:
    """Read each item's label, since a `targets` list may have gone stale."""
    plain_folder = type(data).__getitem__.__qualname__ == "DatasetFolder.__getitem__"
    if plain_folder and data.target_transform is None:  # torchvision's, which need not be decoded
        return [label for _, label in data.samples]
    return [label_of(data[i]) for i in progress_bar(range(len(data)), "reading labels")]


class ImageSet(Dataset[tuple[Tensor, Any]]):
    """Images and their labels. Item `i` is a (3, size, size) image in [0, 1] and its label.

    Args:
        images: An array or tensor (uint8, or floats in [0, 1]), or a list of image files, open
            files, bytes or PIL images.
        labels: One string or number an image.

    Attributes:
        classes: The distinct labels, sorted.
        targets: (N,) int64, each image's position in `classes`.
        part: "train", "val" or "test", if it is that part of a split.

    Example:
        >>> rx.ImageSet(torch.rand(4, 3, 8, 8), ["cat", "dog"] * 2)
        ImageSet(4 images, 2 classes)
    """

    def __init__(self, images: Any, labels: Any, *, image_size: int | None = None) -> None:
        values = label_values(labels)
        if len(images) != len(values):
            raise InputError(f"there are {len(images)} images, but {len(values)} labels")
        if not values:
            raise InputError("there are no images")
        self._source = sources.source_of(images)
        self.classes = distinct(values)
        position = {label: index for index, label in enumerate(self.classes)}
        self.targets = torch.tensor([position[label] for label in values])
        self.part: str | None = None
        self._rows, self._image_size = torch.arange(len(values)), image_size

    @staticmethod
    def of(data: Any, image_size: int | None = None) -> "ImageSet":
        """Make one from an (images, labels) pair, or a `Dataset` of pairs or dictionaries."""
        if isinstance(data, ImageSet):
            if image_size is not None:
                data = copy.copy(data)
                data._image_size = image_size
            return data
        if isinstance(data, tuple) and len(data) == 2:
            return ImageSet(*data, image_size=image_size)
        if sources.is_data_set(data):
            return ImageSet(data, _labels_of(data), image_size=image_size)
        raise InputError(
            "expected labelled images (such as load_dataset(...).test, an indexable Dataset or an "
            f"(images, labels) pair), not {type(data).__name__}"
        )

    def __len__(self) -> int:
        return len(self.targets)

    def __getitem__(self, index: int) -> tuple[Tensor, Any]:
        label = self.classes[int(self.targets[index])]
        return self.load(torch.tensor([index]))[0], label

    def __repr__(self) -> str:
        return f"ImageSet({len(self)} images, {len(self.classes)} classes)"

    @property
    def image_size(self) -> int:
        return self._image_size or self._source.size

    @property
    def files(self) -> list[Path] | None:
        """Each image's path, if they are all files."""
        if not isinstance(self._source, sources.Files):
            return None
        return [self._source.paths[row] for row in self._rows.tolist()]

    def check_readable(self) -> None:
        """Raise for the first file that cannot be decoded."""
        check_readable(self.files or [])

    def digests(self) -> list[int]:
        """Hash each image's content."""
        return list(map(self._source.digest, self._rows.tolist()))

    def at(self, indices: Tensor) -> "ImageSet":
        """Return these images, under the same classes."""
        result = copy.copy(self)
        vars(result).pop("members", None)
        result.targets = self.targets[indices]
        result._rows = self._rows[indices]
        return result

    def load(self, indices: Tensor, size: int | None = None, reading: Reading = CENTRE) -> Tensor:
        """Give `(*indices.shape, 3, size, size)` floats in [0, 1]; by default at `image_size`."""
        images = self._source.read(self._rows[indices.flatten()], size or self.image_size, reading)
        return images.unflatten(0, indices.shape)

    @functools.cached_property
    def members(self) -> tuple[Tensor, ...]:
        """The indices of each class's images."""
        counts = self.targets.bincount(minlength=len(self.classes))
        return self.targets.argsort(stable=True).split(counts.tolist())

    def subset(self, classes: Sequence[int], per_class: int | None = None) -> "ImageSet":
        """Take the classes at these positions, with at most `per_class` images of each."""
        positions = sorted(classes)
        kept = [self.members[position] for position in positions]
        if per_class is not None:
            kept = [
                m[torch.arange(per_class) * len(m) // per_class] if len(m) > per_class else m
                for m in kept
            ]
        result = self.at(torch.cat(kept))
        result.classes = [self.classes[position] for position in positions]
        result.targets = torch.repeat_interleave(torch.tensor([len(m) for m in kept]))
        return result

    def require(self, ways: int, per_class: int, what: str = "the data") -> None:
        """Raise unless episodes of this shape can be drawn."""
        if len(self.classes) < ways:
            raise InputError(
                f"{what} has {len(self.classes)} classes, but {ways}-way tasks need {ways}"
            )
        for label, members in zip(self.classes, self.members, strict=True):
            if len(members) < per_class:
                raise InputError(
                    f"class {label!r} of {what} has {len(members)} images, "
                    f"but a task needs {per_class}"
                )

    def describe(self) -> dict[str, Any]:
        """Give enough to tell whether a resumed run was given the same data.

        `checksum` covers one image of each class, however the images are held. The other covers
        them all, and its name says how they are held.
        """
        sample = self.load(torch.stack([members[0] for members in self.members[:64]]))
        kind, pixels = self._source.fingerprint(self._rows)
        return {
            "images": len(self),
            "classes": len(self.classes),
            "checksum_of_classes": checksum_of_names(self.classes),
            "checksum": zlib.crc32((sample * 255).round().byte().numpy().tobytes()),
            f"checksum_of_{kind}": checksum(self.targets, pixels),
        }


def check_disjoint(parts: dict[str, Iterable[Any]]) -> None:
    seen: dict[Any, str] = {}
    for part, classes in parts.items():
        for label in classes:
            if seen.setdefault(label, part) != part:
                raise InputError(
                    f"class {label!r} is in both {seen[label]} and {part}, "
                    "which would inflate the score; the parts of few-shot data share no class"
                )


def largest_side(images: ImageSet) -> int:
    """Return the resolution that a set has to offer, going by a few of its images."""
    rows = images._rows[:: -(-len(images) // 16)].tolist()
    return images._image_size or max(map(images._source.side, rows))
