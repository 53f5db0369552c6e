"""Labelled photos in a folder: one subfolder for each class, or a table beside the photos."""

import csv
import io
import json
import warnings
from pathlib import Path

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext._support.files import canonical, read_text, visible_entries
from rdfml_ext.data.image_set import ImageSet
from rdfml_ext.data.images import SUFFIXES
from rdfml_ext.data.readers import image_files
from rdfml_ext.data.split_lists import part_named

_TABLES = "metadata.csv", "metadata.jsonl"  # as Hugging Face's `imagefolder` has them


def subfolders(root: Path) -> dict[str, Path]:
    return {canonical(entry.name): entry for entry in visible_entries(root) if entry.is_dir()}


def label_table(root: Path) -> Path | None:
    return next((root / name for name in _TABLES if (root / name).is_file()), None)


def is_part(folder: Path) -> bool:
    """Tell a part of a split from a class of its name: CIFAR-100 has a class "train"."""
    return bool(part_named(folder.name) and (subfolders(folder) or label_table(folder)))


def _read_table(table: Path) -> list[tuple[Path, object]]:
    """Give each listed file with its label, or nothing if the table has no labels."""
    text = read_text(table)
    try:
        if table.suffix == ".csv":
            rows = list(csv.DictReader(io.StringIO(text, newline="")))
        else:
            rows = [json.loads(line) for line in text.split("\n") if line.strip()]
    except (ValueError, RecursionError, csv.Error) as error:
        raise InputError(f"{table}: {first_line(error)}") from None
    if not rows or not all(isinstance(row, dict) for row in rows):
        raise InputError(f"{table} lists no photos; each needs a row with file_name and label")
    if "label" not in rows[0]:
        if subfolders(table.parent):
            return []
        raise InputError(f"{table} has no column 'label', only {', '.join(map(repr, rows[0]))}")
    photos = {
        canonical(path.relative_to(table.parent).as_posix()): path
        for path in image_files(table.parent)
    }
    listed: dict[Path, object] = {}
    for row in rows:
        name, label = str(row.get("file_name")), row.get("label")
        path = photos.get(canonical(name.replace("\\", "/").removeprefix("./")))
        if path is None:
            raise InputError(f"{table} lists the file_name {name!r}, which is not in its folder")
        if not isinstance(label, str | int) or label == "":
            raise InputError(f"{table} gives {name!r} the label {label!r}, which names no class")
        label = canonical(label) if isinstance(label, str) else label
        if listed.setdefault(path, label) != label:
            raise InputError(f"{table} lists {name!r} as both {listed[path]!r} and {label!r}")
    return list(listed.items())


def _read_subfolders(root: Path) -> list[tuple[Path, object]]:
    entries = visible_entries(root)
    folders = [entry for entry in entries if entry.is_dir()]
    parts = [folder for folder in folders if part_named(folder.name)]
    if len(parts) > 1 or any(map(is_part, parts)):
        raise InputError(
            f"{root} holds the parts of a split, which are not classes; name one, such as "
            f"{parts[0]}"
        )
    files = {folder: image_files(folder) for folder in folders}
    if not any(files.values()):
        raise InputError(f"{root} holds no images in class folders (expected CLASS/IMAGE.png)")
    for folder, found in files.items():
        if not found:
            raise InputError(f"class {canonical(folder.name)!r} of {root} has 0 images")
    if loose := [
        entry for entry in entries if entry.suffix.lower() in SUFFIXES and entry.is_file()
    ]:
        warnings.warn(
            f"left out {len(loose)} photos that lie in no class folder, such as {loose[0]}",
            stacklevel=2,
        )
    parents = {folder: {path.parent for path in found} for folder, found in files.items()}
    if all(len(own) > 1 and folder not in own for folder, own in parents.items()):
        warnings.warn(
            f"the images of {root} are nested in subfolders, and each of its {len(files)} top "
            "folders is read as one class; if the subfolders are the classes, move them up a level",
            stacklevel=2,
        )
    return [(path, canonical(folder.name)) for folder, found in files.items() for path in found]


def labelled_files(root: Path) -> list[tuple[Path, object]]:
    """List a folder's photos with their labels, from its table or else from its subfolders."""
    if not root.is_dir():
        raise InputError(f"{root}: no such folder")
    table = label_table(root)
    return (_read_table(table) if table else []) or _read_subfolders(root)


def read_class_folders(root: Path, image_size: int | None = None) -> ImageSet:
    files, labels = zip(*labelled_files(root), strict=True)
    return ImageSet(files, labels, image_size=image_size)
