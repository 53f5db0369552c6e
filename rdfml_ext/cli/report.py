"""`rdfml report`"""

from pathlib import Path
from typing import Annotated

from typer import Option

from rdfml_ext._support.file_kinds import PAGE, check_replaceable
from rdfml_ext.cli import options as o
from rdfml_ext.cli.output import say
from rdfml_ext.data import load_dataset


def report(
    run: o.RunFolder,
    data: o.OptionalData = None,
    split: o.Split = None,
    out: Annotated[
        Path | None, Option(help="The page, or a folder for it; by default the run.")
    ] = None,
    episodes: Annotated[int, Option(help="Episodes attacked at each radius.")] = 10,
    device: o.Device = None,
    trusted: o.Trusted = False,
) -> None:
    from rdfml_ext.report import run_page, write_page

    path = out or run
    path = path / "report.html" if path.is_dir() else path
    check_replaceable(path, PAGE)
    test = None if data is None else load_dataset(data, split).test
    write_page(path, run_page(run, test, episodes=episodes, device=device, trusted=trusted))
    say(f"Wrote {path}")
