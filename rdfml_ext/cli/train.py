"""`rdfml train` and `rdfml settings`"""

import functools
import json
import sys
import textwrap
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.settings import explain
from rdfml_ext.cli import options as o
from rdfml_ext.cli.output import say, say_records
from rdfml_ext.cli.pools import PoolFlags, with_pool_flags
from rdfml_ext.data import load_dataset
from rdfml_ext.training import METHODS, Config
from rdfml_ext.training.building import make_config, make_method, options_of

_choice = functools.partial(
    Option, rich_help_panel="Method (one that has no use for a flag says so)"
)
_run = functools.partial(Option, rich_help_panel="Run")

MethodName = Annotated[str, Argument(help=", ".join(METHODS))]
Preset = Annotated[
    str, _choice(help="fast; paper, which needs a GPU; or, for resistance, resnet12.")
]
Learner = Annotated[str | None, _choice(help="How the encoder adapts: protonet, anil or maml.")]
Robust = Annotated[bool, _choice("--robust", help="Resist adversarial images.")]
Student = Annotated[
    str | None,
    _choice(metavar="NAME", help="A published model that the student starts from, as for --model."),
]
Settings = Annotated[
    list[str] | None,
    _choice(
        "--set", metavar="KEY=VALUE", help="Change one of `rdfml settings METHOD`. May be repeated."
    ),
]


def _given(**flags: Any) -> dict[str, Any]:
    return {name: value for name, value in flags.items() if value is not None}


def _config(
    method: str, preset: str, learner: Learner, robust: bool, student: Student, settings: Settings
) -> Config:
    options = _given(learner=learner, robust=robust or None, published=bool(student) or None)
    return make_config(METHODS[method], preset, options, o.assignments(settings))


@with_pool_flags
def train(
    models: PoolFlags,
    method: MethodName,
    out: Annotated[Path, _run(help="The folder for the run.")],
    data: o.OptionalData = None,
    split: o.Split = None,
    images: Annotated[
        list[str] | None,
        Option(
            help="Unlabelled images to teach a student on: a folder, an .npz, or a source's name, "
            "such as shapes. May be repeated.",
            rich_help_panel="Data",
        ),
    ] = None,
    preset: Preset = "fast",
    learner: Learner = None,
    robust: Robust = False,
    student: Student = None,
    max_macs: Annotated[
        float | None, _choice(help="The most multiply-adds that one image may cost, such as 120e6.")
    ] = None,
    select: Annotated[
        str,
        _choice(help="Who picks the teachers: uniform, or rosy for a pool that may hold poison."),
    ] = "uniform",
    screening: Annotated[bool, _choice(help="Start ROSY from an audit of the pool.")] = True,
    settings: Settings = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    resume: Annotated[
        bool, _run("--resume", help="Go on from where the same command stopped.")
    ] = False,
    overwrite: Annotated[bool, _run("--overwrite", help="Replace a run in --out.")] = False,
    save_every: Annotated[float, _run(help="Seconds between checkpoints.")] = 30.0,
    trusted: o.Trusted = False,
) -> None:
    """Make a few-shot encoder. From --data, a method with a pool reads only validation classes."""
    config = _config(method, preset, learner, robust, student, settings)
    if split is not None and data is None:
        raise InputError("--split needs --data")
    splits = None if data is None else load_dataset(data, split)
    arguments = _given(
        images=images or None,
        student=student if "published" in options_of(METHODS[method]) else None,
        max_macs=max_macs,
        select=None if select == "uniform" else select,
        screening=None if screening else False,
        trusted=trusted or None,
    )
    arguments |= METHODS[method].inputs(models.open(), splits)
    trainer = make_method(
        METHODS[method], arguments | {"config": config, "seed": seed, "device": device}
    )
    try:
        trainer.fit(out, resume=resume, overwrite=overwrite, save_every=save_every)
    except KeyboardInterrupt:
        where = f" at step {trainer.steps_done}" if trainer.steps_done else ""
        print(f"Stopped{where}. Go on with the same command and --resume.", file=sys.stderr)
        raise
    if table := trainer.summary().get("table"):
        say_records(table)
    done = f"{trainer.steps_done} step{'s' * (trainer.steps_done != 1)}"
    facts = [done] if trainer.describe()["trained"] else []
    facts += [
        f"{name.replace('_', ' ')} {value:.1f}%" for name, value in trainer.validate().items()
    ]
    say(f"Wrote {out}: {', '.join(facts)}".removesuffix(": "))


def settings(
    method: MethodName,
    preset: Preset = "fast",
    learner: Learner = None,
    robust: Robust = False,
    student: Student = None,
    settings: Settings = None,
) -> None:
    """List a method's settings, with their values and meanings."""
    rows = list(explain(_config(method, preset, learner, robust, student, settings)))
    for index, (key, value, meaning) in enumerate(rows):
        say(
            f"{key}={value if isinstance(value, str) else json.dumps(value, separators=(',', ':'))}"
        )
        if all(meaning != following for *_, following in rows[index + 1 : index + 2]):
            for line in textwrap.wrap(meaning, 92):
                say(f"    {line}")
