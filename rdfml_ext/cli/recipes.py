"""The flags that choose a method and its settings, and what they are turned into."""

import functools
from collections.abc import Collection, Mapping, Sequence
from typing import Annotated, Any

from typer import Argument, Option

from rdfml_ext._support.errors import InputError
from rdfml_ext.cli.options import given
from rdfml_ext.inversion.sources import IMAGE_SOURCES
from rdfml_ext.training import METHODS
from rdfml_ext.training.recipe import Recipe

choice = functools.partial(Option, rich_help_panel="Method")
MethodName = Annotated[str, Argument(help=", ".join(METHODS))]
Preset = Annotated[
    str | None,
    choice(help="fast, the default; paper, which needs a GPU; or, for resistance, resnet12."),
]
Learner = Annotated[str | None, choice(help="How the encoder adapts: protonet, anil or maml.")]
Robust = Annotated[bool, choice("--robust", help="Resist adversarial images.")]
Student = Annotated[
    str | None,
    choice(metavar="NAME", help="A published model that the student starts from, as for --model."),
]
Settings = Annotated[
    list[str] | None,
    choice(
        "--set", metavar="KEY=VALUE", help="Change one of `rdfml settings METHOD`. May be repeated."
    ),
]
_FLAGS = {
    "train": "--data",
    "val": "--data",
    "pool": "--pool or --model",
    "screening": "--no-screening",
    "published": "--student",
}


def flag_of(argument: str) -> str:
    return _FLAGS.get(argument, f"--{argument.replace('_', '-')}")


def check_taken(kind: type[Recipe[Any]], typed: Mapping[str, Any], taken: Collection[str]) -> None:
    for name in typed:
        if name not in taken:
            raise InputError(f"{kind.name} does not use {flag_of(name)}; leave it out")


def preset_options(
    kind: type[Recipe[Any]],
    preset: Preset,
    learner: Learner,
    robust: bool,
    student: Student,
    images: Sequence[str] = (),
) -> dict[str, Any]:
    """Give the arguments of `kind.preset` that were typed."""
    options = given(learner=learner, robust=robust or None, published=bool(student) or None)
    check_taken(kind, options, kind.variants)
    if "long" in kind.variants and not all(source in IMAGE_SOURCES for source in images):
        options["long"] = True
    return given(name=preset) | options
