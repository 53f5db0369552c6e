"""`rdfml demo`"""

import itertools
from pathlib import Path
from typing import Annotated

from torch import nn
from typer import Option

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import resolve_device
from rdfml_ext._support.errors import InputError
from rdfml_ext._support.files import visible_entries
from rdfml_ext._support.seeds import seeded
from rdfml_ext.cli import options as o
from rdfml_ext.cli.output import say, say_table
from rdfml_ext.data import load_dataset
from rdfml_ext.data.glyphs import draw_glyphs
from rdfml_ext.evaluation import evaluate
from rdfml_ext.methods.demo import demo_methods
from rdfml_ext.nn.encoder import Encoder, EncoderSpec
from rdfml_ext.training import PretrainConfig, Run, pretrain_pool


def _free_folder() -> Path:
    names = (f"demo-{n}" if n > 1 else "demo" for n in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def demo(
    data: Annotated[
        str | None, Option(help="Real images instead of glyphs, such as cifar100.")
    ] = None,
    split: o.Split = None,
    out: Annotated[Path | None, Option(help="A new folder; by default runs/demo.")] = None,
    models: Annotated[int, Option(help="The size of the pool.")] = 10,
    steps: Annotated[
        int, Option(help="Steps of each student; a classifier takes a quarter.")
    ] = 500,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    """Train a small pool, learn from the pool alone, and score on unseen classes. Works offline."""
    folder, target = out or ranks.on_first_rank(_free_folder), resolve_device(device)
    if ranks.on_first_rank(lambda: folder.is_dir() and visible_entries(folder)):
        raise InputError(f"{folder} is not empty; choose another --out")
    splits = load_dataset(
        data or draw_glyphs(seed=seed), split or ("cifar-fs" if data == "cifar100" else None)
    )
    if not splits.divided:
        splits = load_dataset(splits.train, "auto")
    flip = data is not None  # A mirrored letter is another letter.

    say(f"1/3 Training {models} five-way classifiers on {len(splits.train.classes)} classes")
    recipe = PretrainConfig(models, steps=steps // 4, batch=32 if data is None else 64, flip=flip)
    pool = pretrain_pool(splits.train, folder / "pool", recipe, seed=seed, device=target)

    say("2/3 Learning from their weights alone")
    with seeded(seed, "untrained"):
        encoders: dict[str, nn.Module] = {"untrained": Encoder(EncoderSpec()).to(target)}
    methods = demo_methods(pool, steps, flip, val=splits.val, seed=seed, device=target)
    for label, method in methods.items():
        encoders[label] = method.fit(folder / method.name)

    say(f"3/3 Five-way accuracy on {len(splits.test.classes)} unseen classes, in percent")
    say()
    rows = [
        [name, *(evaluate(e, splits.test, shots=k, seed=seed) for k in (1, 5))]
        for name, e in encoders.items()
    ]
    say_table([["encoder", "1-shot", "5-shot"], *reversed(rows)])
    say()
    say(f"The recovered images are in {Run(folder / method.name).recovered}")
