"""Reading users' text files, and writing files that are whole or absent."""

import errno
import json
import os
import re
import secrets
import unicodedata
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from rdfml_ext._support.errors import InputError

PathLike = str | os.PathLike[str]

MAX_TEXT_BYTES = 64 << 20
_NO_LOCKS = errno.ENOLCK, errno.ENOSYS, errno.EOPNOTSUPP
_CLUTTER = {
    *("__macosx", "thumbs.db", "desktop.ini", "__pycache__"),
    # The thumbnails and the bins of Synology's and QNAP's drives, and of Windows.
    *("@eadir", "#recycle", "#snapshot", "@__thumb", "@recycle", "@recently-snapshot"),
    *("$recycle.bin", "system volume information"),
}


def visible_entries(folder: Path) -> list[Path]:
    """List a folder in a portable order, less what operating systems and editors leave."""
    entries = (p for p in folder.iterdir() if p.name[0] != "." and p.name.lower() not in _CLUTTER)
    return sorted(entries, key=lambda path: canonical(path.name))


def canonical(name: str) -> str:
    """Return one spelling for accents, which macOS stores decomposed."""
    return unicodedata.normalize("NFC", name)


def without_folders(name: str) -> str:
    """Shorten a model's path, or a name such as "hf:/home/me/tuned", so that it may be shared."""
    library, path = re.fullmatch(r"((?:[a-z-]{2,}:)*)(.*)", name, re.S).groups()  # type: ignore[union-attr]
    is_local = not library or "local-dir" in library or re.match(r"[./~\\]|\w:|.*/.*/", path)
    return library + re.split(r"[/\\]", path.rstrip("/\\"))[-1] if is_local else name


def is_utf8(path: Path) -> bool:
    """Python carries any other byte of a name as a surrogate, which other libraries refuse."""
    return not any(unicodedata.category(character) == "Cs" for character in str(path))


def _read_bytes(path: Path) -> bytes:
    if not path.is_file():
        raise InputError(f"{path}: no such file")
    if path.stat().st_size > MAX_TEXT_BYTES:
        raise InputError(f"{path}: larger than the limit of {MAX_TEXT_BYTES >> 20} MB")
    return path.read_bytes()


def read_text(path: Path) -> str:
    """UTF-8 or UTF-16 text, with or without a byte-order mark."""
    data = _read_bytes(path)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: not UTF-8 (byte {error.start}); save it as UTF-8") from None


def _number(text: str) -> int | float:
    """JSON has one kind of number, and some tools write every one with a point."""
    value = float(text)
    return int(value) if value.is_integer() and abs(value) < 2**53 else value


def read_json_object(path: Path) -> dict[str, Any]:
    text = read_text(path)
    try:
        value = json.loads(text, parse_float=_number)
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path}: not valid JSON: {error}") from None
    if not isinstance(value, dict):
        raise InputError(f"{path}: expected a JSON object at the top")
    return value


@contextmanager
def replacing(path: Path) -> Iterator[Path]:
    """Gives a file to write, which then takes the place of `path`, and its mode, in one move.

    After a crash or a full disk, `path` holds either its old content or all of the new. Each writer
    has a file of its own, so of two at once the later one wins whole.
    """
    if path.is_dir():
        raise InputError(f"{path} is a folder; name a file")
    partial = path.with_name(f".{path.name[:48]}.{secrets.token_hex(4)}.partial")
    try:
        partial.touch(path.stat().st_mode & 0o777 | 0o600 if path.exists() else 0o666)
        mode = (path if path.exists() else partial).stat().st_mode
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        partial.chmod(mode)  # A writer may have put a private temporary file in its place.
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from error
    finally:
        partial.unlink(missing_ok=True)


def remove_partial_files(folder: Path) -> None:
    """Delete what killed writers left behind. Call it only while holding the folder's lock."""
    for partial in folder.glob(".*.partial"):
        partial.unlink(missing_ok=True)


@contextmanager
def sole_writer(folder: Path, wait: bool = False) -> Iterator[None]:
    """Hold a folder's lock. The operating system drops it when its holder dies."""
    folder.mkdir(parents=True, exist_ok=True)
    lock = filelock.FileLock(folder / ".lock")
    try:
        lock.acquire(timeout=-1 if wait else 0)
    except filelock.Timeout:
        raise InputError(f"another process is writing {folder}") from None
    except (NotImplementedError, OSError) as error:
        if getattr(error, "errno", errno.ENOSYS) not in _NO_LOCKS:
            raise
        raise InputError(
            f"{folder} lies on a file system without locks, which keep two writers apart; "
            "choose a folder on another"
        ) from None
    try:
        remove_partial_files(folder)
        yield
    finally:
        lock.release()


def write_atomically(path: Path, data: bytes) -> None:
    with replacing(path) as partial:
        partial.write_bytes(data)


def write_json(path: Path, value: object) -> None:
    write_atomically(path, (json.dumps(value, indent=1) + "\n").encode())
