"""The tables of docs/results.md. Each function maps its jobs' results to rows."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from measure import summarise

Results = dict[str, Any]
Rows = Iterator[dict[str, str]]
_COLUMNS = ("LAST", "PEAK", "VARIATION")

# The papers' own figures.
_PAPERS_RUNS = {
    "TEAPOT": ("40.3 / 55.7", "40.8 / 57.1", "-0.5 / -1.4"),
    "V": ("26.8 / 39.2", "35.3 / 50.3", "-8.6 / -11.1"),
}
_PAPERS_POISON = {"no defence": "30.5 / 41.0", "ROSY as published": "33.1 / 43.6"}
_PAPERS_RESISTANCE = {"clean": "74.8", "AutoMargin": "58.8 under AutoAttack"}
_LABELS = {
    "paper": "The `paper` preset",
    "RESISTANCE, resnet12": "RESISTANCE's `resnet12` preset",
    "RESISTANCE, traded": "The same, after 1,200 more steps at `robust_weight=24`",
    "distillation, long": "Distillation, with `long=True`",
}


def _label(name: str) -> str:
    return _LABELS.get(name, name[0].upper() + name[1:])


def _joined(results: tuple[Results, ...]) -> Results:
    return {name: runs for own in results for name, runs in own.items()}


def _cell(runs: list[Results], key: str) -> str:
    return " / ".join(summarise(runs, key))


def pool(*results: Results) -> Rows:
    for name, runs in _joined(results).items():
        figures = {"accuracy": _cell(runs, "LAST"), "minutes": _cell(runs[:1], "minutes")}
        yield {"method": _label(name)} | figures


def headline(main: Results, long: Results) -> Rows:
    departs = "[departs from the paper](docs/results.md#from-paper-to-fast)"
    on_a_cpu = "[with each task recovered once](docs/results.md#all-60000-steps)"
    rows = {
        "Pool distillation": _cell(main["distillation"], "LAST"),
        f"TEAPOT's `fast` preset, which {departs}": _cell(main["TEAPOT"], "LAST"),
        f"TEAPOT's `paper` preset, {on_a_cpu}": _cell(long["TEAPOT"], "LAST"),
        "The TEAPOT paper's figure, on its own pool": _PAPERS_RUNS["TEAPOT"][0],
    }
    for name, accuracy in rows.items():
        yield {"from 100 small models, and none of their images": name, "accuracy": accuracy}


def long(results: Results) -> Rows:
    for name, runs in results.items():
        for scored, suffix in {"Inductively": "", "Transductively": ", transductive"}.items():
            figures = {key: _cell(runs, key + suffix) for key in _COLUMNS}
            yield {"run": name, "scored": scored} | figures
        published = dict(zip(_COLUMNS, _PAPERS_RUNS[name], strict=True))
        yield {"run": name, "scored": "In the paper"} | published


def paper_to_fast(results: Results, plain: Results) -> Rows:
    [without] = plain.values()
    for name, runs in (
        results | {"the row above, without centred unit embeddings": without}
    ).items():
        figures = {"five-shot, validation classes": "validation", "LAST, test classes": "LAST"}
        yield {"change": _label(name)} | {title: _cell(runs, key) for title, key in figures.items()}


def poison(results: Results) -> Rows:
    titles = {"RSR, %": "each seed's RSR, %", "teachers in use": "teachers in use at the end"}
    for name, runs in results.items():
        each = {
            title: ", ".join(f"{own['figures'][key][0]:.0f}" for own in runs)
            for key, title in titles.items()
        }
        published = {"the paper's LAST": _PAPERS_POISON.get(name, "")}
        yield {"policy": _label(name), "LAST": _cell(runs, "LAST")} | each | published


def robust(*results: Results) -> Rows:
    for name, runs in _joined(results).items():
        keys = ("PGD-20", "AutoMargin", "AutoMargin / AutoAttack, 4 episodes", "minutes")
        clean = {"method": _label(name), "clean": summarise(runs, "LAST")[1]}
        yield clean | {key: _cell(runs, key) for key in keys}
    yield {"method": "The RESISTANCE paper's ResNet-12"} | _PAPERS_RESISTANCE


def full_supervision(results: Results) -> Rows:
    def cell(key: str) -> str:
        found = [task[key] for task in results.values()]
        return f"{statistics.fmean(found):.1f} ({min(found):.1f} to {max(found):.1f})"

    yield {key: cell(key) for key in ("clean", "PGD-20", "AutoMargin")}


TABLES: dict[str, tuple[Callable[..., Rows], tuple[str, ...]]] = {
    "headline": (headline, ("main", "long")),
    "pool": (pool, ("main", "baselines")),
    "long": (long, ("long",)),
    "paper-to-fast": (paper_to_fast, ("paper-to-fast", "paper-to-fast-plain-embeddings")),
    "poison": (poison, ("poison",)),
    "robust": (robust, ("robust-resnet12", "robust-traded", "robust-querying", "robust-default")),
    "full-supervision": (full_supervision, ("full-supervision",)),
}
