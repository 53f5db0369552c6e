"""Options that several commands share, and what they are turned into."""

import importlib
import json
import sys
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rdfml_ext._support import ranks
from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.pool import ModelPool, Teacher

RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run's folder.")]
_DATA = Option(
    help="An .npz, a folder of class folders or of train/val/test, or a name such as cifar100."
)
Data = Annotated[str, _DATA]
OptionalData = Annotated[str | None, _DATA]
Split = Annotated[
    str | None, Option(help="cifar-fs, fc100, auto, a JSON file or a folder of lists.")
]
Seed = Annotated[int, Option(help="The same seed gives the same result.")]
Device = Annotated[
    str | None, Option(help="cpu, cuda or cuda:N. By default a GPU if there is one.")
]
Json = Annotated[bool, Option("--json", help="Print JSON, and nothing else.")]
Resume = Annotated[bool, Option("--resume", help="Go on from where the same command stopped.")]
Settings = Annotated[
    list[str] | None,
    Option("--set", metavar="KEY=VALUE", help="Change a setting. May be repeated."),
]
Head = Annotated[str | None, Option(help="nearest-mean or logistic. By default the run's own.")]

Pools = Annotated[
    list[Path] | None, Option("--pool", help="A folder of checkpoints. May be repeated.")
]
Models = Annotated[
    list[str] | None,
    Option("--model", help="torchvision:NAME, timm:NAME or hf:OWNER/NAME. May be repeated."),
]
Arch = Annotated[
    str | None,
    Option(help="The checkpoints' architecture: conv4, resnet12, torchvision:NAME or timm:NAME."),
]
ModelClass = Annotated[
    str | None, Option(metavar="MODULE:CLASS", help="Import the checkpoints' class instead.")
]
ArchArgs = Annotated[
    list[str] | None,
    Option("--arch-arg", metavar="KEY=VALUE", help="An argument of the architecture."),
]
InputSize = Annotated[int | None, Option(help="The side of the checkpoints' input images.")]
Mean = Annotated[
    str | None, Option(metavar="R,G,B", help="The mean that the checkpoints subtract.")
]
Std = Annotated[str | None, Option(metavar="R,G,B", help="The deviation that they divide by.")]
SkipUnreadable = Annotated[
    bool, Option("--skip-unreadable", help="Warn about files that do not load, and go on.")
]


def say(*parts: object) -> None:
    if ranks.rank() == 0:
        print(*parts, flush=True)


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def printable(value: object) -> str:
    """File names are untrusted, and must not steer a terminal."""
    return "".join(c if c.isprintable() else ascii(c)[1:-1] for c in str(value))


def number(text: str) -> float:
    """Such as "0.03", "8/255" or "0.5/255"."""
    numerator, slash, denominator = text.partition("/")
    try:
        return float(numerator) / float(denominator) if slash else float(text)
    except (ValueError, ZeroDivisionError):
        raise InputError(f"{text!r} is not a number or a fraction such as 8/255") from None


def _value(text: str) -> Any:
    for parse in (json.loads, number):
        try:
            return parse(text)
        except ValueError:
            continue
    return {"True": True, "False": False, "None": None}.get(text, text)


def assignments(pairs: Sequence[str] | None) -> dict[str, Any]:
    for pair in pairs or ():
        if "=" not in pair:
            raise InputError(f"expected KEY=VALUE, not {pair!r}")
    return {key: _value(text) for key, _, text in (pair.partition("=") for pair in pairs or ())}


def _imported(path: str) -> Any:
    module, _, name = path.partition(":")
    sys.path.append(str(Path.cwd()))
    try:
        return getattr(importlib.import_module(module), name)
    except (ImportError, AttributeError, ValueError) as error:
        raise InputError(f"--model-class {path}: {first_line(error)}") from None


def open_pool(
    folders: Sequence[Path] | None,
    names: Sequence[str] | None,
    *,
    arch: str | None,
    model_class: str | None,
    arch_args: Sequence[str] | None,
    input_size: int | None,
    mean: str | None,
    std: str | None,
    skip_unreadable: bool,
) -> ModelPool:
    if not folders and not names:
        raise InputError("name the models with --pool or --model")
    flags = {
        "arch": _imported(model_class) if model_class else arch,
        "arch_args": assignments(arch_args) or None,
        "input_size": input_size,
        "mean": mean and list(map(number, mean.split(","))),
        "std": std and list(map(number, std.split(","))),
    }
    settings = {key: value for key, value in flags.items() if value is not None}
    teachers = list(map(Teacher.from_name, names or ()))
    if folders:
        teachers[:0] = ModelPool.from_folder(*folders, skip_unreadable=skip_unreadable, **settings)
    return ModelPool(teachers)
