"""`rdfml train`"""

import sys
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from rdfml_ext._support.errors import InputError, check_choice
from rdfml_ext.cli import options as o
from rdfml_ext.data import Splits, load_dataset
from rdfml_ext.inversion import recover_images
from rdfml_ext.methods import (
    Average,
    Dro,
    PoolDistillation,
    Purer,
    Random,
    Resistance,
    Rosy,
    Teapot,
)
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Config, Method

METHODS: dict[str, Any] = {
    m.name: m for m in (PoolDistillation, Teapot, Resistance, Purer, Dro, Average, Random)
}


def _config(kind: Any, preset: str, learner: str | None, robust: bool) -> Config:
    check_choice("preset", preset, kind.presets)
    if robust and kind not in (PoolDistillation, Resistance):
        raise InputError(f"--robust is for distill, not {kind.name}")
    if learner is not None:
        if kind not in (Teapot, Purer):
            raise InputError(f"--learner is for teapot and purer, not {kind.name}")
        return kind.preset(preset, learner)
    return kind.preset(preset, robust) if kind is PoolDistillation else kind.presets[preset]


def _method(
    kind: Any,
    pool: ModelPool | None,
    data: Splits | None,
    select: str,
    screening: bool,
    common: dict[str, Any],
) -> Method:
    # With no split, the data is whichever the method lacks: training images, or validation images.
    trains_on_data = kind is Resistance and pool is None
    val = (
        data.val
        if data is not None and "val" in data and (data.divided or not trains_on_data)
        else None
    )
    if kind is Random:
        return Random(val=val, **common)
    if pool is None:
        if kind is not Resistance or data is None:
            raise InputError(
                f"{kind.name} needs {'--data or ' if kind is Resistance else ''}--pool"
            )
        if select == "rosy":
            raise InputError("--select picks among the models of a --pool")
        return Resistance(data.train, val=val, **common)
    if select == "rosy" and val is None:
        raise InputError("--select rosy needs --data with validation classes")
    if kind is not Resistance:
        return kind(
            pool,
            val=val,
            select=Rosy(len(pool)) if select == "rosy" and not screening else select,
            **common,
        )
    if select == "rosy":
        trusted = Rosy.screened(pool, val, device=common["device"]).trusted
        pool = ModelPool(teacher for teacher, keep in zip(pool, trusted, strict=True) if keep)
    size = common["config"].encoder.input_size
    return Resistance(
        recover_images(pool, size=size, seed=common["seed"], device=common["device"]),
        val=val,
        **common,
    )


def train(
    method: Annotated[str, Argument(help=", ".join(METHODS))],
    out: Annotated[Path, Option(help="The folder for the run.")],
    pool: o.Pools = None,
    model: o.Models = None,
    data: o.OptionalData = None,
    split: o.Split = None,
    preset: Annotated[str, Option(help="fast, or paper, which needs a GPU.")] = "fast",
    learner: Annotated[
        str | None, Option(help="For teapot and purer: protonet, anil or maml.")
    ] = None,
    select: Annotated[
        str, Option(help="uniform, or rosy for a pool that may hold poison.")
    ] = "uniform",
    screening: Annotated[bool, Option(help="Start ROSY from an audit of the pool.")] = True,
    robust: Annotated[
        bool, Option("--robust", help="For distill: resist adversarial images.")
    ] = False,
    settings: o.Settings = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    resume: o.Resume = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace a run in --out.")] = False,
    save_every: Annotated[float, Option(help="Seconds between checkpoints.")] = 30.0,
    arch: o.Arch = None,
    model_class: o.ModelClass = None,
    arch_arg: o.ArchArgs = None,
    input_size: o.InputSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    skip_unreadable: o.SkipUnreadable = False,
) -> None:
    """Train a few-shot encoder. From --data, a method with a pool reads only validation classes."""
    check_choice("method", method, METHODS)
    check_choice("selector", select, ("uniform", "rosy"))
    if split is not None and data is None:
        raise InputError("--split needs --data")
    config = _config(METHODS[method], preset, learner, robust).replace(o.assignments(settings))
    splits = None if data is None else load_dataset(data, split)
    teachers = None
    if pool or model:
        teachers = o.open_pool(
            pool,
            model,
            arch=arch,
            model_class=model_class,
            arch_args=arch_arg,
            input_size=input_size,
            mean=mean,
            std=std,
            skip_unreadable=skip_unreadable,
        )
    common = {"config": config, "seed": seed, "device": device}
    trainer = _method(METHODS[method], teachers, splits, select, screening, common)
    try:
        trainer.fit(out, resume=resume, overwrite=overwrite, save_every=save_every)
    except KeyboardInterrupt:
        print(
            f"Stopped at step {trainer.steps_done}. Go on with the same command and --resume.",
            file=sys.stderr,
        )
        raise
    scores = "".join(
        f", {name.replace('_', ' ')} {value:.1f}%" for name, value in trainer.validate().items()
    )
    o.say(f"Wrote {out}: {trainer.steps_done} steps{scores}")
