"""Reading which classes, or which files, belong to training, validation and testing."""

import csv
import io
from collections.abc import Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from rdfml_ext._support.errors import InputError, check_keys
from rdfml_ext._support.files import canonical, read_json_object, read_text, visible_entries

PARTS = ("train", "val", "test")
_ALIASES = {
    **dict.fromkeys(
        ("train", "meta_train", "meta-train", "training", "base", "trainclasses"), "train"
    ),
    **dict.fromkeys(("val", "meta_val", "meta-val", "valid", "validation", "valclasses"), "val"),
    **dict.fromkeys(("test", "meta_test", "meta-test", "testing", "novel", "testclasses"), "test"),
}

# An entry is a class name, or a (file, class name) pair.
Entries = list[str] | list[tuple[str, str]]


def part_named(name: str) -> str | None:
    return _ALIASES.get(name.lower())


def by_part(named: Iterable[tuple[str, Any]], where: Path) -> dict[str, Any]:
    """Return the values whose names mean train, val or test."""
    found: dict[str, tuple[str, Any]] = {}
    for name, value in named:
        part = part_named(name)
        if part in found:
            raise InputError(f"{where} has two {part} parts: {found[part][1]} and {value}")
        if part is not None:
            found[part] = name, value
    return {part: value for part, (_, value) in found.items()}


def list_files(folder: Path) -> dict[str, Path]:
    files = [p for p in visible_entries(folder) if p.suffix.lower() in (".csv", ".txt", ".json")]
    return by_part(((path.stem, path) for path in files), folder)


def read_split(path: Path) -> dict[str, Entries]:
    """Read a JSON file of class lists, or a folder with one list file for each part."""
    if path.is_dir():
        files = list_files(path)
        if not files:
            raise InputError(f"{path} holds no train, val or test list (.txt, .csv or .json)")
        return {part: _read_list(file) for part, file in files.items()}
    lists = read_json_object(path)
    check_keys(path, (key.lower() for key in lists), _ALIASES)
    return {part: _names(names, path) for part, names in by_part(lists.items(), path).items()}


def _names(values: Any, path: Path) -> list[str]:
    if not isinstance(values, list) or not all(isinstance(value, str | int) for value in values):
        raise InputError(f"{path}: expected a list of class names")
    return [canonical(str(value).strip()) for value in values]


def _read_list(path: Path) -> Entries:
    if path.suffix.lower() == ".json":  # A file list; each file's folder is its class.
        names = _names(read_json_object(path).get("image_names"), path)
        files = [_portable(name, str(path)) for name in names]
        return [(file, PurePosixPath(file).parent.name) for file in files]
    text = read_text(path)
    if path.suffix.lower() == ".txt":
        return [canonical(line.strip()) for line in text.splitlines() if line.strip()]
    return _read_table(text, path)


def _read_table(text: str, path: Path) -> list[tuple[str, str]]:
    """Read the `filename` and `label` columns, whatever the header's place and separator."""
    for delimiter in ",;\t|":
        reader = csv.reader(
            io.StringIO(text, newline=""), delimiter=delimiter, skipinitialspace=True
        )
        try:
            rows = [(reader.line_num, [canonical(cell.strip()) for cell in row]) for row in reader]
        except csv.Error as error:
            raise InputError(f"{path}: {error}") from None
        for position, (_, row) in enumerate(rows):
            header = [cell.lower() for cell in row]
            if "filename" in header and "label" in header:
                columns = header.index("filename"), header.index("label")
                body = [(line, cells) for line, cells in rows[position + 1 :] if any(cells)]
                if not body:
                    raise InputError(f"{path} has a header, but no row that lists a file")
                return [
                    _file_and_label(cells, columns, f"{path}, line {line}") for line, cells in body
                ]
    raise InputError(f"{path}: expected a header with the columns filename and label")


def _file_and_label(cells: list[str], columns: tuple[int, int], where: str) -> tuple[str, str]:
    name, label = (cells[column] if column < len(cells) else "" for column in columns)
    if not name or not label:
        raise InputError(f"{where}: needs both a filename and a label")
    return _portable(name, where), label


def _portable(name: str, where: str) -> str:
    path = PurePosixPath(name.replace("\\", "/"))
    if not path.name:
        raise InputError(f"{where}: {name!r} is not a file name")
    return str(path)
