"""Nested frozen dataclasses as JSON, changed by dotted keys, and compared."""

import dataclasses
import json
import types
import typing
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Literal, TypeVar

from rdfml_ext._support.errors import InputError, check_choice, check_keys

T = TypeVar("T")


def to_json(value: Any) -> Any:
    """Plain JSON values. A nested dataclass also records its class, since parts can be swapped."""

    def encode(item: Any) -> Any:
        if not dataclasses.is_dataclass(item):
            return type(item).__name__
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        return {"kind": type(item).__name__, **fields}

    return json.loads(json.dumps(value, default=encode))


def _fits(value: Any, hint: Any) -> bool:
    origin, arguments = typing.get_origin(hint), typing.get_args(hint)
    if origin in (types.UnionType, typing.Union):
        return any(_fits(value, option) for option in arguments)
    if origin is Literal:
        return value in arguments
    if origin is tuple:
        return isinstance(value, tuple) and all(_fits(item, arguments[0]) for item in value)
    if hint in (int, float):
        return isinstance(value, int | hint) and not isinstance(value, bool)
    if hint in (str, bool, types.NoneType):
        return isinstance(value, hint)
    return not isinstance(value, str | int | float | tuple | dict | None)  # a part


def override(config: T, changes: Mapping[str, Any]) -> T:
    """A copy of `config` with changes such as {"steps": 10, "recovery.images.lr": 0.1}."""
    current: Any = config
    hints = typing.get_type_hints(type(config))
    names = [field.name for field in dataclasses.fields(current)]
    check_keys("setting", (key.partition(".")[0] for key in changes), names)
    values = {}
    for name in names:
        if name in changes:
            value = tuple(changes[name]) if isinstance(changes[name], list) else changes[name]
            if typing.get_origin(hints[name]) is Literal:
                check_choice(name, value, typing.get_args(hints[name]))
            if not _fits(value, hints[name]):
                raise InputError(f"the setting {name} cannot be {value!r}")
            values[name] = value
        inner = {
            key.partition(".")[2]: v for key, v in changes.items() if key.startswith(f"{name}.")
        }
        if inner:
            part = values.get(name, getattr(config, name))
            if not dataclasses.is_dataclass(part):
                raise InputError(f"the setting {name} has no parts")
            values[name] = override(part, inner)
    return dataclasses.replace(current, **values)


def _differences(stored: Any, given: Any, path: str = "") -> Iterator[str]:
    """Where two JSON values differ. A key that only `given` has is a setting newer than the run."""
    if isinstance(stored, dict) and isinstance(given, dict):
        for key in stored:
            yield from _differences(stored[key], given.get(key), f"{path}.{key}" if path else key)
    elif stored != given:
        yield f"{path} was {stored!r:.60}, and is now {given!r:.60}"


def check_resumable(folder: Path, stored: Any, given: Any) -> None:
    if changed := list(_differences(stored, given)):
        raise InputError(f"cannot resume {folder} with other settings: {'; '.join(changed[:4])}")
