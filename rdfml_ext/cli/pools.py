"""The flags that name a pool, which several commands share."""

import dataclasses
import functools
import importlib
import inspect
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Option

from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.cli.options import assignments, number
from rdfml_ext.pool import ModelPool, Teacher

_PREPROCESSING = "input_size", "mean", "std"
_models = functools.partial(Option, rich_help_panel="Models")
_files = functools.partial(Option, rich_help_panel="Checkpoints, in place of pool.json")


@dataclasses.dataclass(frozen=True)
class PoolFlags:
    pool: Annotated[
        list[Path] | None, _models("--pool", help="A folder of checkpoints. May be repeated.")
    ] = None
    model: Annotated[
        list[str] | None,
        _models(
            "--model",
            help="torchvision:NAME, timm:NAME, hf:OWNER/NAME or hf:./FOLDER. May be repeated.",
        ),
    ] = None
    skip_unreadable: Annotated[
        bool, _models("--skip-unreadable", help="Warn about files that do not load, and go on.")
    ] = False
    arch: Annotated[
        str | None,
        _files(help="Their architecture: conv4, resnet12, torchvision:NAME or timm:NAME."),
    ] = None
    model_class: Annotated[
        str | None, _files(metavar="MODULE:CLASS", help="Import their class instead.")
    ] = None
    arch_arg: Annotated[
        list[str] | None, _files(metavar="KEY=VALUE", help="An argument of the architecture.")
    ] = None
    input_size: Annotated[int | None, _files(help="The side of their input images.")] = None
    mean: Annotated[str | None, _files(metavar="R,G,B", help="The mean that they subtract.")] = None
    std: Annotated[
        str | None, _files(metavar="R,G,B", help="The deviation that they divide by.")
    ] = None
    weights: Annotated[
        str | None,
        _files(metavar="KEY", help="Which weights to take, where a file has several sets."),
    ] = None
    ignore: Annotated[
        list[str] | None, _files(metavar="NAME", help="A tensor that plays no part in the model.")
    ] = None

    def open(self) -> ModelPool | None:
        """Load the models, or give None if none is named."""
        settings = self._settings()
        for field in dataclasses.fields(self) if not self.pool else ():
            if field.name not in ("model", *_PREPROCESSING * bool(self.model)) and getattr(
                self, field.name
            ):
                raise InputError(f"--{field.name.replace('_', '-')} is for the files of a --pool")
        own = {} if self.pool else {key: settings[key] for key in _PREPROCESSING if key in settings}
        teachers = [Teacher.from_name(name, **own) for name in self.model or ()]
        if self.pool:
            teachers[:0] = ModelPool.from_folder(
                *self.pool, skip_unreadable=self.skip_unreadable, **settings
            )
        return ModelPool(teachers) if teachers else None

    def _settings(self) -> dict[str, Any]:
        flags = {
            "arch": _imported(self.model_class) if self.model_class else self.arch,
            "arch_args": assignments(self.arch_arg) or None,
            "input_size": self.input_size,
            "weights": self.weights,
            "ignore": self.ignore or None,
            "mean": self.mean and list(map(number, self.mean.split(","))),
            "std": self.std and list(map(number, self.std.split(","))),
        }
        return {key: value for key, value in flags.items() if value is not None}


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--model-class {path}: {first_line(error)}") from None


def with_pool_flags(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer each of `PoolFlags`' fields, in place of the command's first parameter."""
    flags = inspect.signature(PoolFlags).parameters
    _, *own = inspect.signature(command).parameters.values()

    @functools.wraps(command)
    def gathering(**values: Any) -> None:
        command(PoolFlags(**{name: values.pop(name) for name in flags}), **values)

    parameters = [*own, *flags.values()]
    gathering.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    gathering.__annotations__ = {p.name: p.annotation for p in parameters}
    return gathering
