"""The one check that stands between a writer and a file that is already there."""

import json
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import NamedTuple

import safetensors

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.files import PathLike

# Every page that the library writes has this in its head.
PAGE_MARK = b"""content="default-src 'none'; img-src data:; style-src 'unsafe-inline'">"""


class FileKind(NamedTuple):
    description: str
    recognises: Callable[[Path], bool]


def _start(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(1024)


def _is_classifier(path: Path) -> bool:
    try:
        with safetensors.safe_open(path, "pt") as file:
            return json.loads(file.metadata()["rdfml"])["notes"]["kind"] == "classifier"
    except (safetensors.SafetensorError, LookupError, TypeError, ValueError):
        return False


def _is_onnx(path: Path) -> bool:
    """Its first field is a version of one byte, and its second a string or the graph."""
    start = _start(path)
    return start[:1] == b"\x08" and start[2:3] in (b"\x12", b"\x1a", b"\x3a")


def _is_exported_program(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return any(name.endswith("archive_format") for name in archive.namelist())


CLASSIFIER = FileKind("a saved classifier", _is_classifier)
ONNX = FileKind("an ONNX model", _is_onnx)
EXPORTED_PROGRAM = FileKind("a program of torch.export", _is_exported_program)
PAGE = FileKind("a page that rdfml wrote", lambda path: PAGE_MARK in _start(path))


def check_replaceable(path: Path, kind: FileKind, inputs: Iterable[PathLike | None] = ()) -> None:
    """Raise unless `path` is free, is empty, or holds a file of `kind` that is not an input."""
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    if not path.exists():
        return
    sources = (Path(source).expanduser() for source in inputs if source is not None)
    if any(source.exists() and source.samefile(path) for source in sources):
        raise InputError(f"{path} is also an input, so it is not replaced; choose another name")
    if not path.is_file() or (path.stat().st_size > 0 and not kind.recognises(path)):
        raise InputError(
            f"{path} exists and is not {kind.description}, so it is not replaced; "
            "choose another name"
        )
