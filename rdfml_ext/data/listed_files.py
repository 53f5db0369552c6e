"""Finding the images that a split's list names."""

import itertools
import operator
import unicodedata
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path, PurePosixPath

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.files import canonical
from rdfml_ext.data.image_set import ImageSet
from rdfml_ext.data.readers import image_files


def _warn_of_misspellings(labels: Iterable[str]) -> None:
    spellings: dict[str, str] = {}
    for label in sorted(labels):
        plain = unicodedata.normalize("NFKC", label).casefold().strip(". \0")
        if len(plain) > 1 and spellings.setdefault(plain, label) != label:
            warnings.warn(
                f"{spellings[plain]!r} and {label!r} are read as two classes", stacklevel=2
            )


def _shared_ending(first: Sequence[str], second: Sequence[str]) -> int:
    return sum(itertools.takewhile(bool, map(operator.eq, reversed(first), reversed(second))))


def read_listed_files(
    root: Path, entries: Sequence[tuple[str, str]], image_size: int | None
) -> ImageSet:
    """(file, class) pairs, as miniImageNet's lists have them, found anywhere under `root`.

    A file of the same name never stands in for a missing one from another folder or class.
    """
    by_name: dict[str, list[tuple[Path, list[str]]]] = {}
    folders: set[tuple[str, ...]] = set()
    for path in image_files(root):
        *parts, name = map(canonical, path.relative_to(root).parts)
        by_name.setdefault(name, []).append((path, parts))
        folders.add(tuple(parts))
    folder_names = {part for parts in folders for part in parts}
    classes = {label for _, label in entries}
    _warn_of_misspellings(classes)

    def find(listed: str, label: str) -> Path:
        *wanted, name = PurePosixPath(listed).parts
        found = by_name.get(name, [])
        if len(folders) > 1 and wanted and wanted[-1] in folder_names:
            shared = [_shared_ending(wanted, own) for _, own in found]
            found = [one for one, n in zip(found, shared, strict=True) if n == max(*shared, 1)]
        elif len(folders) > 1 and (wanted or label in folder_names):
            found = [(path, own) for path, own in found if label in own]
        else:
            found = [(path, own) for path, own in found if label in own or classes.isdisjoint(own)]
        if len(found) != 1:
            fault = f"fits {len(found)} files in" if found else "is not in"
            raise InputError(f"the split lists {listed} of class {label!r}, which {fault} {root}")
        return found[0][0]

    labels: dict[Path, str] = {}
    paths = [find(*entry) for entry in entries]
    for path, (_, label) in zip(paths, entries, strict=True):
        if labels.setdefault(path, label) != label:
            raise InputError(f"the split lists {path} as both {labels[path]!r} and {label!r}")
    return ImageSet(paths, [label for _, label in entries], image_size=image_size)
