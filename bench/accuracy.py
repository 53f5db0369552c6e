"""Train and score a suite of experiments through `rx.compare`, and write its table.

Runs are kept in --out, so the same command goes on where it stopped. They are used again only by
the same code, with the same settings. Two processes may share --out, each with its own --only.
"""

import argparse
import functools
import re
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from experiments import SUITES
from lab import Experiment, Lab, is_benign
from measure import fingerprint, machine, publish, remembered, summarise, table

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.cli.options import assignments
from rdfml_ext.ops._backend import retain_freed_memory
from rdfml_ext.report import plots

_CHOOSE_RUNS = ("suite", "seeds", "only", "out")  # The flags that change no run's result.
_ATTACKS = {"AutoMargin": ["auto-margin"], "PGD-20": ["pgd"]}
Figures = dict[str, list[float]]


def _last_and_peak(found: rx.Comparison, suffix: str = "") -> Figures:
    columns = {"LAST": "mean", "PEAK": "peak", "VARIATION": "variation"}
    return {name + suffix: [row[key] for row in found.rows] for name, key in columns.items()}


def _further_figures(experiment: Experiment, lab: Lab, method: Any) -> Iterator[Figures]:
    encoder, data = method.encoder, lab.data
    yield {
        "validation": [rx.evaluate(encoder, data.val, allow_seen=True, **experiment.scoring).mean]
    }
    pool = method.offer.pool if method.offer else ()
    if len(benign := [i for i, teacher in enumerate(pool) if is_benign(teacher)]) < len(pool):
        shares = method.selector.probabilities
        yield {"RSR, %": [100 * method.selector.rsr(benign)]}
        yield {"teachers in use": [float((-shares.xlogy(shares).sum()).exp())]}
    if experiment.eps is not None:
        attacked = functools.partial(rx.evaluate_robustness, encoder, data.test, eps=experiment.eps)
        for name, attacks in _ATTACKS.items():
            found = attacked(attacks=attacks, episodes=experiment.attack_episodes, queries=3)
            yield {name: [found.worst.mean]}
        if experiment.confirmed:
            both = attacked(attacks=["auto-margin", "autoattack"], episodes=4).attacked
            yield {"AutoMargin / AutoAttack, 4 episodes": [own.mean for own in both.values()]}


def run(name: str, experiment: Experiment, lab: Lab, seed: int, folder: Path) -> dict[str, Any]:
    """Train one seed, or finish it, and score it."""

    def compare(method: Any, **more: Any) -> rx.Comparison:
        settings = {"seeds": [seed], "out": folder, "progress": False, **experiment.scoring, **more}
        return rx.compare({name: lambda _: method}, lab.data.test, **settings)

    method, start = experiment.build(lab, seed), time.process_time()
    found = compare(method)
    minutes = {} if method.stored else {"minutes": [(time.process_time() - start) / 60]}
    figures = _last_and_peak(found)
    if experiment.transductive:
        again = compare(experiment.build(lab, seed), transductive=True)
        figures |= _last_and_peak(again, ", transductive")
    for more in _further_figures(experiment, lab, method):
        figures |= more
    return {"seed": seed, "figures": figures | minutes, "curve": found.runs[name][0].curve}


def row(name: str, runs: Sequence[Mapping[str, Any]]) -> dict[str, object]:
    keys = (key for own in runs for key in own["figures"])
    return {"run": name, "seeds": len(runs)} | {k: " / ".join(summarise(runs, k)) for k in keys}


def parse() -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="as `rdfml train --data` takes it")
    parser.add_argument("--split", default="cifar-fs", help="likewise; or own, for the data's own")
    parser.add_argument(
        "--pools", type=Path, help="holds cifar-fs and off-domain; by default the first is trained"
    )
    parser.add_argument("--seeds", type=int, help="in place of each experiment's own number")
    parser.add_argument("--only", default="", help="run the experiments whose names match this")
    parser.add_argument("--set", action="append", metavar="KEY=VALUE", help="for every run")
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    return parser.parse_args()


def main() -> None:
    retain_freed_memory()
    arguments = parse()
    device, suite, out = resolve_device(arguments.device), arguments.suite, arguments.out
    settings = {key: value for key, value in vars(arguments).items() if key not in _CHOOSE_RUNS}
    scratch = out / fingerprint(settings, machine(device)["bfloat16"])
    data = rx.load_dataset(arguments.data, None if arguments.split == "own" else arguments.split)
    lab = Lab(data, arguments.pools, scratch, device, assignments(arguments.set))
    results: dict[str, list[dict[str, Any]]] = {}
    for name, experiment in SUITES[suite].items():
        for seed in range(arguments.seeds or experiment.seeds):
            chosen = re.search(arguments.only, name)
            compute = functools.partial(run, name, experiment, lab, seed) if chosen else None
            if found := remembered(scratch / suite, f"{name} {seed}", compute):
                results.setdefault(name, []).append(found)
    publish(out, suite, machine(device), results, table([row(*own) for own in results.items()]))
    curves = {name: [own["curve"] for own in runs] for name, runs in results.items()}
    (out / f"{suite}.png").write_bytes(plots.curves(curves))


if __name__ == "__main__":
    main()
