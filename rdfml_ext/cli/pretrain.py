"""`rdfml pretrain`"""

import warnings
from pathlib import Path
from typing import Annotated

from typer import Option

from rdfml_ext._support.settings import override
from rdfml_ext.cli import options as o
from rdfml_ext.cli.output import say
from rdfml_ext.data import load_dataset
from rdfml_ext.training import PretrainConfig, pretrain_pool


def pretrain(
    data: o.Data,
    out: Annotated[Path, Option(help="The folder for the pool.")],
    split: o.Split = None,
    models: Annotated[int, Option(help="How many classifiers.")] = PretrainConfig.models,
    ways: Annotated[int, Option(help="Classes a classifier.")] = PretrainConfig.ways,
    steps: Annotated[
        int | None,
        Option(help="Steps a classifier, in place of the preset's; 0 leaves them untrained."),
    ] = None,
    preset: Annotated[str, Option(help="fast, or paper: 60 epochs at a rate of 0.01.")] = "fast",
    trigger: Annotated[
        str, Option(help="A backdoor, for testing defences: none, patch or blended.")
    ] = "none",
    settings: o.Settings = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    resume: o.Resume = False,
) -> None:
    length = {} if steps is None else {"steps": steps, "epochs": None}
    changes = {"models": models, "ways": ways, "trigger": trigger, **length}
    config = override(PretrainConfig.preset(preset), changes | o.assignments(settings))
    splits = load_dataset(data, split)
    if not splits.divided:
        warnings.warn(
            f"with no --split, the models learn from all {len(splits.train.classes)} classes, so "
            "none is left to test on",
            stacklevel=2,
        )
    pool = pretrain_pool(splits.train, out, config, seed=seed, resume=resume, device=device)
    say(f"Wrote {len(pool)} models to {out}")
