"""Frozen dataclasses of settings: checked when made, changed by dotted keys, and stored as JSON."""

import dataclasses
import functools
import inspect
import json
import re
import textwrap
import typing
from collections.abc import Iterator, Mapping
from typing import Annotated, Any, Literal, TypeVar

import msgspec
import numpy as np
from msgspec import Meta

from rdfml_ext._support.errors import InputError, check_choice, check_keys
from rdfml_ext._support.registry import registry_of

T = TypeVar("T")

# The upper limits refuse infinity, and sizes that could never be allocated. NaN fails every limit.
Index = Annotated[int, Meta(ge=0, le=10**9)]
Count = Annotated[int, Meta(ge=1, le=10**9)]
Size = Annotated[int, Meta(ge=1, le=10**6)]
Several = Annotated[int, Meta(ge=2, le=10**6)]
Finite = Annotated[float, Meta(ge=-1e30, le=1e30)]
NonNegative = Annotated[float, Meta(ge=0, le=1e30)]
Positive = Annotated[float, Meta(gt=0, le=1e30)]
Share = Annotated[float, Meta(ge=0, le=1)]
Decay = Annotated[float, Meta(ge=0, lt=1)]


class Settings:
    """Makes a frozen dataclass check each field against its annotation."""

    def __post_init__(self) -> None:
        kind: Any = type(self)
        for name, hint in _hints(kind).items():
            object.__setattr__(self, name, _checked(name, getattr(self, name), hint))


@functools.cache
def _hints(kind: Any) -> dict[str, Any]:
    hints = typing.get_type_hints(kind, include_extras=True)
    return {field.name: hints[field.name] for field in dataclasses.fields(kind) if field.init}


def _checked(name: str, value: Any, hint: Any) -> Any:
    if isinstance(hint, type) and hint.__module__ not in ("builtins", "typing"):
        if not isinstance(value, hint):
            raise InputError(f"the setting {name} cannot be {value!r}: expected a {hint.__name__}")
        return value
    if typing.get_origin(hint) is Literal and isinstance(value, str):
        check_choice(name, value, list(map(str, typing.get_args(hint))))
    try:
        return msgspec.convert(_builtin(value), hint)
    except msgspec.ValidationError as error:
        reason = re.sub(r"`| - at .*", "", str(error)).lower()
        raise InputError(f"the setting {name} cannot be {value!r}: {reason}") from None


def _builtin(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(map(_builtin, value))
    return value.tolist() if isinstance(value, np.generic | np.ndarray) else value


def override(config: T, changes: Mapping[str, Any]) -> T:
    """Return a copy of `config` with changes such as {"steps": 10, "recovery.images.lr": 0.1}.

    A part that can be swapped also takes a registered name, as in {"learner": "anil"}.
    """
    current: Any = config
    hints = _hints(current.__class__)
    values: dict[str, Any] = {}
    inner: dict[str, dict[str, Any]] = {}
    for key, value in changes.items():
        name, _, rest = key.partition(".")
        check_keys("setting", [name], hints)
        if rest:
            inner.setdefault(name, {})[rest] = value
        elif isinstance(value, str) and (registry := registry_of(hints[name])):
            values[name] = registry[value]()
        else:
            values[name] = tuple(value) if isinstance(value, list) else value
    for name, own in inner.items():
        part = values.get(name, getattr(config, name))
        if not dataclasses.is_dataclass(part):
            raise InputError(f"the setting {name} has no parts")
        values[name] = override(part, own)
    return dataclasses.replace(current, **values)


def to_json(value: Any) -> Any:
    """Return plain JSON values. A part that can be swapped records its name as "kind"."""

    def encode(item: Any) -> Any:
        if not dataclasses.is_dataclass(item):
            return type(item).__name__
        fields = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
        name = getattr(type(item), "name", None)
        return {"kind": name, **fields} if isinstance(name, str) else fields

    return json.loads(json.dumps(value, default=encode))


def from_json(like: T, stored: Mapping[str, Any]) -> T:
    """Return `like` with the stored values.

    It lends whatever JSON cannot hold, or the store lacks.
    """
    current: Any = like
    hints, own = _hints(current.__class__), to_json(like)
    check_keys("stored setting", stored, [*own, "kind"])
    values = {}
    for name, hint in hints.items():
        value, part = stored.get(name, own[name]), getattr(like, name)
        if value == own[name]:
            continue
        if isinstance(value, dict) and dataclasses.is_dataclass(part):
            registry = registry_of(hint)
            if registry and value.get("kind") != own[name].get("kind") and "kind" in value:
                part = registry[value["kind"]]()
            value = from_json(part, value)
        values[name] = value
    return dataclasses.replace(current, **values)


def flatten(value: Any, path: str = "") -> Iterator[tuple[str, Any]]:
    """Return the leaves of nested dictionaries, by dotted keys."""
    if isinstance(value, dict):
        for key, item in value.items():
            yield from flatten(item, f"{path}.{key}" if path else key)
    else:
        yield path, value


def explain(config: Any, path: str = "") -> Iterator[tuple[str, Any, str]]:
    """Yield each setting's dotted key, its value, and what the docstrings say of it."""
    meanings: dict[str, str] = {}
    for kind in reversed(type(config).__mro__):
        section = inspect.cleandoc(kind.__doc__ or "").partition("Attributes:\n")[2]
        # On a docstring's first line, the heading leaves its entries no indent.
        section = textwrap.indent(textwrap.dedent(section.partition("\n\n")[0]), " " * 4)
        for names, text in re.findall(r"^ {4}(\w[\w, ]*): (.*(?:\n {5}.*)*)", section, re.M):
            meanings |= dict.fromkeys(names.split(", "), " ".join(text.split()))
    for name, value in to_json(config).items():
        part = getattr(config, name, None)
        if dataclasses.is_dataclass(part):
            if "kind" in value:
                yield path + name, value["kind"], meanings.get(name, "")
            yield from explain(part, f"{path}{name}.")
        elif name != "kind":
            yield path + name, value, meanings.get(name, "")
