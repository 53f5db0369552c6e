"""Writes stored figures into the manual, between `<!-- results: NAME -->` and `<!-- end -->`."""

import functools
import json
import re
from pathlib import Path
from typing import Any

from jobs import JOBS
from measure import table
from tables import TABLES

from rdfml_ext._support.files import write_atomically
from rdfml_ext.report import plots

STORED = "bench/results"
PAGES = ("README.md", "docs/results.md")
_REGION = re.compile(r"(<!-- results: ([\w-]+) -->\n).*?(?=<!-- end -->)", re.S)
Stored = dict[str, dict[str, Any]]


def _hardware(about: dict[str, Any]) -> str:
    products = "with" if about["bfloat16"] else "without"
    kind = f"{about['vectors']}, {products} bfloat16 products"
    return f"{about['hardware']} ({kind}) under torch {about['torch'].partition('+')[0]}"


def _the_machine(stored: Stored) -> str:
    """Name the one machine of all jobs but those of hours."""
    found = {name: _hardware(own["machine"]) for name, own in stored.items()}
    found = {name: own for name, own in found.items() if not JOBS[name].hours}
    if len(machines := set(found.values())) > 1:
        listed = "".join(f"\n  {name}: {own}" for name, own in found.items())
        raise SystemExit(f"the figures are of several machines, so measure all on one:{listed}")
    return machines.pop()


def _region(stored: Stored, with_sources: bool, marked: re.Match[str]) -> str:
    opening, name = marked.groups()
    usual = _the_machine(stored)
    if name == "machine":
        return f"{opening}The machine is {usual}.\n"
    rows, jobs = TABLES[name]
    if missing := [job for job in jobs if job not in stored]:
        raise SystemExit(f"the table {name} lacks {', '.join(missing)}: pass --inputs and --only")
    text = table(rows(*(stored[job]["results"] for job in jobs)))

    def source(job: str) -> str:
        own = _hardware(stored[job]["machine"])
        return f"[`{job}`](../{STORED}/{job}.json)" + ("" if own == usual else f" on {own}")

    sources = f"From {', '.join(map(source, jobs))}.\n" if with_sources else ""
    return f"{opening}{text}\n{sources}"


def write(root: Path) -> None:
    """Rewrite the tables and the picture in the clone at `root`, from its stored JSON."""
    stored = {file.stem: json.loads(file.read_text()) for file in (root / STORED).glob("*.json")}
    for name in PAGES:
        region = functools.partial(_region, stored, name != "README.md")
        write_atomically(
            root / name, _REGION.sub(region, (root / name).read_text("utf-8")).encode()
        )
    long = stored["long"]["results"]
    curves = {name: [own["curve"] for own in runs] for name, runs in long.items()}
    write_atomically(root / "docs/long.png", plots.curves(curves))
