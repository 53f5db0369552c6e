"""A method from its name and whatever the command line was given."""

import inspect
import warnings
from collections.abc import Callable, Collection, Mapping
from typing import Any

from rdfml_ext._support.errors import InputError
from rdfml_ext.training.method import Method

_FLAGS = {
    "train": "--data",
    "val": "--data",
    "screening": "--no-screening",
    "published": "--student",
}


def _flag(name: str) -> str:
    return _FLAGS.get(name, f"--{name.replace('_', '-')}")


def _parameters(kind: type) -> dict[str, inspect.Parameter]:
    """A constructor's parameters, with those that its `**kwargs` hands on to its parents."""
    found: dict[str, inspect.Parameter] = {}
    for parent in kind.__mro__[:-1]:
        if "__init__" in vars(parent):
            _, *own = inspect.signature(vars(parent)["__init__"]).parameters.values()
            found = {
                p.name: p for p in own if p.kind < p.VAR_KEYWORD and p.kind != p.VAR_POSITIONAL
            } | found
            if all(p.kind != p.VAR_KEYWORD for p in own):
                break
    return found


def _usable(kind: type[Method[Any]], given: Mapping[str, Any], names: Any) -> dict[str, Any]:
    for name in given.keys() - set(names):
        warnings.warn(f"{kind.name} does not use {_flag(name)}", stacklevel=3)
    return {name: value for name, value in given.items() if name in names}


def options_of(kind: type[Method[Any]]) -> Collection[str]:
    """The options that its presets take."""
    return inspect.signature(kind.variant).parameters


def make_config(
    kind: type[Method[Any]], preset: str, options: Mapping[str, Any], settings: Mapping[str, Any]
) -> Any:
    return kind.preset(preset, **_usable(kind, options, options_of(kind))).replace(settings)


def make_method(kind: type[Method[Any]], arguments: Mapping[str, Any]) -> Method[Any]:
    """An argument that the method does not take is named in a warning, and left out."""
    parameters = _parameters(kind)
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in arguments:
            raise InputError(f"{kind.name} needs {_flag(name)}")
    build: Callable[..., Method[Any]] = kind
    return build(**_usable(kind, arguments, parameters))
