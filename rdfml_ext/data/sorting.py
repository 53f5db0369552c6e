"""Putting copies of photos into a folder for each label. No photo is moved or replaced."""

import filecmp
import itertools
import os
import re
import shutil
import tempfile
from pathlib import Path

from rdfml_ext._support.seeds import derive_seed

_UNFIT = re.compile(r'[\x00-\x1f/\\:*?"<>|]|^[.\s]|[.\s]$')
_LONGEST_NAME = 60  # characters, of up to four bytes each


def folder_name(label: object) -> str:
    """The label itself, if that names one visible folder on any system."""
    text = str(label)
    safe = _UNFIT.sub("_", text)[:_LONGEST_NAME]
    return text if safe == text != "" else f"{safe}_{derive_seed(text) % 16**4:04x}"


def file_under(photo: Path, folder: Path, link: bool) -> None:
    """Put a copy of the photo in `folder`, or a link to it, unless one is there already."""
    folder.mkdir(parents=True, exist_ok=True)
    for number in itertools.count(1):
        target = folder / (f"{photo.stem} ({number}){photo.suffix}" if number > 1 else photo.name)
        if target.is_file() and filecmp.cmp(photo, target, shallow=False):
            return
        try:
            if link:
                target.symlink_to(photo.resolve())
            else:
                _copy_to_new(photo, target)
        except FileExistsError:
            continue
        return


def _copy_to_new(photo: Path, target: Path) -> None:
    """The name is claimed before the copy takes it, so nothing is replaced or left half written."""
    if os.path.lexists(target):
        raise FileExistsError(target)
    with tempfile.TemporaryDirectory(prefix=".", dir=target.parent) as scratch:
        whole = shutil.copy2(photo, Path(scratch, "photo"))
        target.touch(exist_ok=False)
        Path(whole).replace(target)
