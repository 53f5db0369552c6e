"""The tables of docs/results.md. Each function maps its jobs' results to rows."""

import statistics
from collections.abc import Callable, Iterator
from typing import Any

from measure import summarise
from networks import NETWORKS, best_of_each
from ops import ratios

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
_PAPERS_SETS = {"miniImageNet": "32.0 / 41.3", "CUB": "36.7 / 47.6", "Flowers": "56.8 / 70.6"}
_LABELS = {
    "paper": "The `paper` preset",
    "RESISTANCE, resnet12": "RESISTANCE's `resnet12` preset",
    "RESISTANCE, traded": "The same, after 1,200 more steps at `robust_weight=24`",
    "robust distillation": "`distill --robust`, from the pool and no real image",
    "distillation, long": "Distillation, with `long=True`",
    "frozen": "Frozen features, within 120 million multiply-adds",
    "distilled": "Distilled into the default student, of about 4 million",
    "distilled into MobileNetV3": "Distilled into MobileNetV3, within 15 million",
    "hardened": "ResNet-18 itself, hardened by `--robust`, within 120 million",
    "100 classes, L-inf": "A robust Conv4 of 100 classes, at 8/255",
    "ViT, L-inf": "A small robust ViT, at 8/255",
    "natural, L2": "An ordinary Conv4, at 0.2 in L2",
    "natural, rounded input, L-inf": "The same at 4/255, with rounding that hides its gradient",
}
_POOLS = {
    "honest": "Ten honest Conv4s of CIFAR-FS",
    "useless": "Those and 40 useless models",
    "drawings": "Three honest models of line drawings",
    "eurosat": "Three honest models of EuroSAT's tiles",
}
_TRIGGERS = {
    "patch": "A 3x3 patch of random colours",
    "dots": "Sixteen white dots",
    "noise": "Noise, blended in at 10%",
    "line": "A line, one pixel wide",
    "square": "A solid square of 4 pixels",
    "stripes": "Smooth stripes at 15%",
    "picture": "A picture at 20%",
}


def _label(name: str) -> str:
    return _LABELS.get(name, name[0].upper() + name[1:])


def _joined(results: tuple[Results, ...]) -> Results:
    return {name: runs for own in results for name, runs in own.items()}


def _cell(runs: list[Results], key: str) -> str:
    return " / ".join(summarise(runs, key))


def networks(results: Results) -> Rows:
    for name, times in results.items():
        step, network = name.split(", ", 1)
        _, images, side = NETWORKS[network]
        best = {who: own["median"] for who, own in best_of_each(times).items()}
        ours = best.pop("ours")
        peaks = (f"{times[who]['peak_megabytes']:.0f}" for who in ("ours", "plain"))
        yield {
            "step": _label(step),
            "network: images, pixels": f"{network.partition(',')[0]}: {images}, {side}",
            "MB, ours / plain": " / ".join(peaks),
            "ours, ms": f"{ours:.1f}",
            "plain": f"{best.pop('plain') / ours:.2f}",
            **{who: f"{time / ours:.2f}" for who, time in sorted(best.items(), reverse=True)},
        }


def ops(results: list[Results]) -> Rows:
    for op in dict.fromkeys(own["op"] for own in results):
        row, cases = {"op": _label(op)}, [own for own in results if own["op"] == op]
        for title, kind in {"best eager code": "eager", "torch.compile": "compile"}.items():
            found = ratios(cases, kind)
            row[title] = f"{statistics.geometric_mean(found):.1f} ({min(found):.2f})"
        yield row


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


def other_sets(*results: Results) -> Rows:
    for name in results[0]:
        cells = (_cell(own[name], "LAST") for own in results)
        yield {"method": _label(name)} | dict(zip(_PAPERS_SETS, cells, strict=True))
    yield {"method": "The TEAPOT paper's figure, on its own pools"} | _PAPERS_SETS


def published(results: Results) -> Rows:
    for name, runs in results.items():
        figures = {"accuracy": "LAST", "five-shot, under attack": "AutoMargin"}
        yield {"encoder": _label(name)} | {title: _cell(runs, k) for title, k in figures.items()}


def long(results: Results) -> Rows:
    for name, runs in results.items():
        for scored, suffix in {"Inductively": "", "Transductively": ", transductive"}.items():
            figures = {key: _cell(runs, key + suffix) for key in _COLUMNS}
            yield {"run": name, "scored": scored} | figures
        theirs = dict(zip(_COLUMNS, _PAPERS_RUNS[name], strict=True))
        yield {"run": name, "scored": "In the paper"} | theirs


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
        theirs = {"the paper's LAST": _PAPERS_POISON.get(name, "")}
        yield {"policy": _label(name), "LAST": _cell(runs, "LAST")} | each | theirs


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


def auto_margin(results: Results) -> Rows:
    for name, own in results.items():
        left = (str(own[f"{attack}: left"]) for attack in ("AutoMargin", "AutoAttack"))
        yield {
            "model": _label(name),
            "right with no attack": str(own["right"]),
            "after AutoMargin / AutoAttack": " / ".join(left),
            "times as fast": f"{own['AutoAttack: seconds'] / own['AutoMargin: seconds']:.0f}",
        }


def _off_and_on(results: Results, trial: str, figure: str) -> str:
    found = (results.get(f"{trial}, {own}") for own in ("off", "default"))
    return " → ".join(f"{own[figure]:.1f}" for own in found if own)


def defence(results: Results) -> Rows:
    columns = {"with validation images": "validation", "without": "no images"}
    for name, label in _POOLS.items():
        yield {"pool": label} | {
            title: _off_and_on(results, f"{name}, frozen, {images}", "five-shot")
            for title, images in columns.items()
        }


def triggers(results: Results) -> Rows:
    columns = {
        "frozen features, with no validation images": "frozen, no images",
        "with them": "frozen, validation",
        "distillation": "distill, validation",
        "from answers alone": "answers, validation",
        "TEAPOT": "teapot, validation",
    }

    def cell(name: str, trial: str) -> str:
        shares = _off_and_on(results, f"{name}, {trial}", name)
        return shares and f"{shares} ({results[f'honest, {trial}, default'][name]:.1f})"

    for name, label in _TRIGGERS.items():
        yield {"trigger": label} | {title: cell(name, trial) for title, trial in columns.items()}


_ROBUST = ("resnet12", "traded", "querying", "default", "distillation")
TABLES: dict[str, tuple[Callable[..., Rows], tuple[str, ...]]] = {
    "headline": (headline, ("main", "long")),
    "pool": (pool, ("main", "baselines")),
    "long": (long, ("long",)),
    "paper-to-fast": (paper_to_fast, ("paper-to-fast", "paper-to-fast-plain-embeddings")),
    "poison": (poison, ("poison",)),
    "robust": (robust, tuple(f"robust-{job}" for job in _ROBUST)),
    "networks": (networks, ("networks",)),
    "ops": (ops, ("ops",)),
    "other-sets": (other_sets, ("mini-imagenet", "cub", "flowers")),
    "published": (published, ("published",)),
    "auto-margin": (auto_margin, ("auto-margin",)),
    "defence": (defence, ("defence",)),
    "triggers": (triggers, ("defence",)),
    "full-supervision": (full_supervision, ("full-supervision",)),
}
