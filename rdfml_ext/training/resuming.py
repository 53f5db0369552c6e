"""Whether a stored run is the one that a caller means to go on with."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.settings import flatten


def _change(key: str, stored: Any, given: Any) -> str:
    return f"{key} was {stored!r:.60}, and is now {given!r:.60}"


def differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    """List where two descriptions differ.

    A key that only `given` has is newer than the run. A checksum counts if both have it.
    """
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored:
            if key in given or not key.startswith("checksum"):
                yield from differences(
                    stored[key], given.get(key), f"{path}.{key}" if path else key
                )
    elif isinstance(stored, list) and isinstance(given, list) and dict in map(type, stored[:1]):
        yield from differences(len(stored), len(given), f"the number of {path}")
        for pair in zip(stored, given, strict=False):
            yield from differences(*pair, path)
    elif stored != given:
        yield _change(path, stored, given)


def conflicts(stored: Mapping[str, Any], chosen: Mapping[str, Any], path: str) -> Iterator[str]:
    """List the values that a caller chose, by dotted keys, and that are stored differently."""
    values = dict(flatten(stored))
    for key, value in chosen.items():
        if values.get(key, value) != value:
            yield _change(f"{path}.{key}", values[key], value)


def refuse_changes(folder: Path, changes: Iterable[str], advice: str = "") -> None:
    if found := list(changes):
        listed = "; ".join(found[:4])
        raise InputError(f"cannot resume {folder} with other settings: {listed}{advice}")
