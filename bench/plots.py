"""The accuracy suites' plots. Each is drawn only if the results hold something for it."""

from pathlib import Path
from typing import Any

import numpy as np
from lab import Experiment
from matplotlib.figure import Figure

Results = dict[str, list[dict[str, Any]]]  # for each experiment, those of its seeds


def plot(results: Results, key: str, path: Path) -> None:
    """The seeds' mean against the step, in a band from the lowest to the highest."""
    if not any(key in found[0] for found in results.values()):
        return
    figure = Figure(figsize=(8, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": key})
    for name, found in results.items():
        if key in found[0]:
            steps, values = np.array([result[key] for result in found]).transpose(2, 0, 1)
            [line] = axes.plot(steps[0], values.mean(0), label=name)
            axes.fill_between(
                steps[0], values.min(0), values.max(0), color=line.get_color(), alpha=0.15, lw=0
            )
    figure.legend(loc="outside right upper", frameon=False)
    figure.savefig(path, dpi=100)


def plot_trade_off(suite: dict[str, Experiment], results: Results, path: Path) -> None:
    """Attacked against clean five-shot accuracy, with each point's `robust_weight` beside it."""
    lines: dict[str, list[tuple[float, float, float]]] = {}
    for name, found in results.items():
        if place := suite[name].trade_off:
            scores = np.mean([(r["LAST"][1], *r["attacked, 5-shot"]) for r in found], 0)
            lines.setdefault(place[0], []).append((*scores, place[1]))
    if not lines:
        return
    figure = Figure(figsize=(6, 4), layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "clean accuracy", "ylabel": "attacked accuracy"})
    for label, points in lines.items():
        axes.plot(*np.array(points).T[:2], "o-", label=label)
        for *point, weight in points:
            axes.annotate(f"{weight:g}", point, (5, 5), textcoords="offset points")
    axes.margins(0.1)
    axes.legend(frameon=False)
    figure.savefig(path, dpi=100)


def plot_compute(suite: dict[str, Experiment], results: Results, path: Path) -> None:
    """Five-shot accuracy against the processor time of training. Each point is a whole run."""
    lines: dict[str, list[np.ndarray]] = {}
    for name, found in results.items():
        if label := suite[name].scaling:
            points = [(r["CPU seconds"] / 60, r["LAST"][1], *r["attacked, 5-shot"]) for r in found]
            lines.setdefault(label, []).append(np.mean(points, 0))
    if not lines:
        return
    figure = Figure(figsize=(8, 3.5), layout="constrained")
    shared = {"xlabel": "processor minutes", "xscale": "log"}
    attacked, clean = figure.subplots(1, 2, subplot_kw=shared)
    for axes, column, title in (attacked, 2, "attacked accuracy"), (clean, 1, "clean accuracy"):
        for label, means in lines.items():
            axes.plot(*np.array(means).T[[0, column]], "o-", label=label)
        axes.set_ylabel(title)
        axes.xaxis.set_major_formatter("{x:g}")
    attacked.legend(frameon=False)
    figure.savefig(path, dpi=100)
