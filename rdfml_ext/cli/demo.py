"""`rdfml demo`"""

import itertools
from collections.abc import Mapping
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
from rdfml_ext.data import ImageSet, load_dataset
from rdfml_ext.data.glyphs import draw_glyphs
from rdfml_ext.evaluation import evaluate, evaluate_robustness
from rdfml_ext.methods import Rosy, Selector, Teapot, Uniform
from rdfml_ext.methods.demo import demo_methods, demo_pools
from rdfml_ext.nn.encoder import Encoder, EncoderSpec
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import PretrainConfig, Run

_ATTACKED_EPISODES = 30


def _free_folder() -> Path:
    names = (f"demo-{n}" if n > 1 else "demo" for n in itertools.count(1))
    return next(path for name in names if not (path := Path("runs", name)).exists())


def demo(
    data: Annotated[
        str | None, Option(help="Real images instead of glyphs, such as cifar100.")
    ] = None,
    split: o.Split = None,
    out: Annotated[Path | None, Option(help="A new folder; by default runs/demo.")] = None,
    models: Annotated[int, Option(help="The honest models of the pool.")] = 10,
    steps: Annotated[
        int, Option(help="Steps of each student; a classifier takes a quarter.")
    ] = 500,
    seed: o.Seed = 0,
    device: o.Device = None,
) -> None:
    folder, target = out or ranks.on_first_rank(_free_folder), resolve_device(device)
    if ranks.on_first_rank(lambda: folder.is_dir() and visible_entries(folder)):
        raise InputError(f"{folder} is not empty; choose another --out")
    splits = load_dataset(
        data or draw_glyphs(seed=seed), split or ("cifar-fs" if data == "cifar100" else None)
    )
    if not splits.divided:
        splits = load_dataset(splits.train, "auto")
    flip = data is not None  # A mirrored letter is another letter.

    say(
        f"1/4 Training five-way classifiers on {len(splits.train.classes)} classes, some of "
        "them badly"
    )
    config = PretrainConfig(
        models=models, steps=steps // 4, batch=32 if data is None else 64, flip=flip
    )
    pools = demo_pools(splits.train, folder, config, seed, target)
    pool = ModelPool(itertools.chain(*pools.values()))
    say("2/4 TEAPOT and distillation learn from the weights alone, and RESISTANCE from the images")
    with seeded(seed, "untrained"):
        encoders: dict[str, nn.Module] = {"untrained": Encoder(EncoderSpec()).to(target)}
    methods = demo_methods(
        pool, splits.train, steps, flip, val=splits.val, seed=seed, device=target
    )
    for label, method in methods.items():
        encoders[label] = method.fit(folder / method.name)
    say("3/4 The chance that TEAPOT picks a teacher of each kind")
    _say_picks(pools, next(m for m in methods.values() if isinstance(m, Teapot)).selector)
    say(f"4/4 Five-way accuracy on {len(splits.test.classes)} unseen classes, in percent")
    _say_scores(encoders, splits.test, min(_ATTACKED_EPISODES, steps // 4), seed)
    say(f"The recovered images are in {Run(folder / Teapot.name).recovered}")


def _say_picks(pools: Mapping[str, ModelPool], rosy: Selector) -> None:
    """Set ROSY's last policy beside the one that the audit gave it to start from."""
    stages = Uniform(len(rosy)), Rosy(len(rosy), verdicts=rosy.verdicts), rosy
    rows: list[list[object]] = [
        ["models", "in the pool", "set aside", "undefended", "after the audit", "after ROSY too"]
    ]
    verdicts = iter(rosy.verdicts or ())
    for kind, pool in pools.items():
        own = list(itertools.islice(verdicts, len(pool)))
        shares = (f"{stage.rsr(verdict.index for verdict in own):.0%}" for stage in stages)
        rows.append([kind, len(own), sum(not verdict.trusted for verdict in own), *shares])
    say()
    say_table(rows)
    say()
    say("The audit sets models aside. ROSY then only shifts picks among the others.")
    say("A backdoored model has good features, so it is kept. Guards act on its trigger instead.")


def _say_scores(
    encoders: Mapping[str, nn.Module], test: ImageSet, attacked: int, seed: int
) -> None:
    rows: list[list[object]] = [["encoder", "1-shot", "5-shot", "5-shot, attacked at 8/255"]]
    for name, encoder in reversed(list(encoders.items())):
        clean = (evaluate(encoder, test, shots=shots, seed=seed) for shots in (1, 5))
        found = evaluate_robustness(encoder, test, episodes=max(1, attacked), queries=3, seed=seed)
        rows.append([name, *clean, found.worst])
    say()
    say_table(rows)
    say()
