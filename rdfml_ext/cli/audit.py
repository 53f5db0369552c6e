"""`rdfml audit`"""

import json
from pathlib import Path
from typing import Annotated

from typer import Option

from rdfml_ext import evaluation
from rdfml_ext._support import ranks
from rdfml_ext._support.files import write_atomically
from rdfml_ext.cli import options as o
from rdfml_ext.data import load_dataset


def audit(
    data: o.Data,
    pool: o.Pools = None,
    model: o.Models = None,
    split: o.Split = None,
    sheet: Annotated[
        Path | None, Option(help="Write an HTML page with each model's recovered images.")
    ] = None,
    seed: o.Seed = 0,
    device: o.Device = None,
    as_json: o.Json = False,
    arch: o.Arch = None,
    model_class: o.ModelClass = None,
    arch_arg: o.ArchArgs = None,
    input_size: o.InputSize = None,
    mean: o.Mean = None,
    std: o.Std = None,
    skip_unreadable: o.SkipUnreadable = False,
) -> None:
    """Rank models by how well their features suit the validation classes. Say which to trust."""
    val = load_dataset(data, split).val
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
    verdicts = evaluation.audit(teachers, val, seed=seed, device=device)
    if as_json:
        o.say(
            json.dumps(
                [
                    {"model": v.model, "score": v.score, "trusted": v.trusted, "reason": v.reason}
                    for v in verdicts
                ]
            )
        )
    else:
        rows = [
            [f"{v.score:.1f}", "trusted" if v.trusted else "REJECTED", v.model, v.reason]
            for v in verdicts
        ]
        o.say_table([["score", "verdict", "model", "reason"], *rows])
        o.say(f"{sum(v.trusted for v in verdicts)} of {len(verdicts)} models are trusted")
    if sheet is not None:
        from rdfml_ext.report import audit_page

        page = audit_page(teachers, verdicts, seed=seed, device=device)
        ranks.on_first_rank(lambda: write_atomically(sheet, page.encode(errors="replace")))
