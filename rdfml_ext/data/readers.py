"""The forms in which people hold labelled images, each read into an `ImageSet`."""

import math
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.files import canonical, visible_entries
from rdfml_ext.data.image_set import ImageSet
from rdfml_ext.data.images import SUFFIXES

MAX_NPZ_BYTES = 8 << 30
DOWNLOADABLE = {
    "cifar100": "CIFAR100",
    "cifar10": "CIFAR10",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
}


def image_files(folder: Path) -> Iterator[Path]:
    for entry in visible_entries(folder):
        if entry.suffix.lower() in SUFFIXES and not entry.is_dir():
            yield entry
        elif entry.is_dir() and not folder.resolve().is_relative_to(entry.resolve()):
            yield from image_files(entry)


def class_folders(root: Path) -> dict[str, Path]:
    return {canonical(entry.name): entry for entry in visible_entries(root) if entry.is_dir()}


def read_class_folders(root: Path, image_size: int | None = None) -> ImageSet:
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    files = {name: list(image_files(folder)) for name, folder in class_folders(root).items()}
    if not any(files.values()):
        raise InputError(f"{root} holds no images in class folders (expected CLASS/IMAGE.png)")
    for name, found in files.items():
        if not found:
            raise InputError(f"class {name!r} of {root} has 0 images")
    labels = [name for name, found in files.items() for _ in found]
    return ImageSet(
        [path for found in files.values() for path in found], labels, image_size=image_size
    )


def read_listed_files(
    root: Path, entries: Sequence[tuple[str, str]], image_size: int | None
) -> ImageSet:
    """(file name, class) pairs, as miniImageNet's lists have them, found anywhere under `root`."""
    by_name: dict[str, list[Path]] = {}
    for path in image_files(root):
        by_name.setdefault(canonical(path.name), []).append(path)
    paths = []
    for name, label in entries:
        found = by_name.get(name, [])
        if len(found) > 1:
            found = [path for path in found if canonical(path.parent.name) == label]
        if len(found) != 1:
            raise InputError(f"the split lists {name} of class {label!r}, which is not in {root}")
        paths.append(found[0])
    return ImageSet(paths, [label for _, label in entries], image_size=image_size)


def read_flowers(root: Path, image_size: int | None) -> ImageSet:
    """Oxford Flowers as distributed: `jpg/` and `imagelabels.mat`."""
    try:
        from scipy.io import loadmat
    except ImportError:
        raise InputError("reading imagelabels.mat needs SciPy: pip install scipy") from None
    labels = loadmat(root / "imagelabels.mat")["labels"].ravel()
    return ImageSet(list(image_files(root / "jpg")), labels, image_size=image_size)


def _declared_bytes(archive: zipfile.ZipFile, name: str) -> int:
    with archive.open(name) as file:
        old = np.lib.format.read_magic(file) == (1, 0)
        read = np.lib.format.read_array_header_1_0 if old else np.lib.format.read_array_header_2_0
        shape, _, dtype = read(file)
    return math.prod(shape) * dtype.itemsize


def read_npz(path: Path, image_size: int | None) -> ImageSet:
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
            wanted = [key for key in ("images", "labels", "classes") if f"{key}.npy" in names]
            size = sum(_declared_bytes(archive, f"{key}.npy") for key in wanted)
        if size > MAX_NPZ_BYTES:
            raise InputError(
                f"{size / 2**30:.1f} GB, over the limit of {MAX_NPZ_BYTES >> 30} GB; "
                "use class folders"
            )
        if wanted[:2] != ["images", "labels"]:
            held = ", ".join(name.removesuffix(".npy") for name in names)
            raise InputError(f"needs the arrays images and labels, but holds {held}")
        with np.load(path, allow_pickle=False) as arrays:
            images, labels = arrays["images"], arrays["labels"]
            labels = labels[:, 0] if labels.shape[1:] == (1,) else labels
            labels = _name_labels(labels, arrays["classes"]) if "classes" in wanted else labels
        if labels.dtype.kind in "SU":
            labels = [canonical(label) for label in labels.astype(str)]
        return ImageSet(images, labels, image_size=image_size)
    except (ValueError, TypeError, OSError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise InputError(f"{path}: {first_line(error)}") from None


def _name_labels(labels: Any, classes: Any) -> Any:
    if labels.dtype.kind not in "iu":
        return labels
    if labels.min() < 0 or labels.max() >= len(classes):
        raise InputError(
            f"labels run from {labels.min()} to {labels.max()}, "
            f"but classes has {len(classes)} names"
        )
    return classes[labels]


def download(name: str, image_size: int | None) -> ImageSet:
    """Both halves of a torchvision data set, kept under torch's cache folder."""
    import torch.hub

    try:
        from torchvision import datasets
    except ImportError:
        raise InputError(f"downloading {name} needs torchvision: pip install torchvision") from None
    root = Path(torch.hub.get_dir()).parent / "datasets"
    try:
        halves = [
            getattr(datasets, DOWNLOADABLE[name])(root, half, download=True)
            for half in (True, False)
        ]
    except (OSError, RuntimeError) as error:
        raise InputError(f"could not download {name}: {first_line(error)}") from None
    labels = [half.classes[int(target)] for half in halves for target in half.targets]
    return ImageSet(
        np.concatenate([np.asarray(half.data) for half in halves]), labels, image_size=image_size
    )
