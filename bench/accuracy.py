"""Train and score a suite of experiments on the test classes, and write its table.

Each run has a process of its own, which gives its peak memory. Finished runs are kept in --out,
so the same command goes on where it stopped.
"""

import argparse
import json
import multiprocessing
import re
import resource
import shutil
import statistics
import time
from pathlib import Path
from typing import Any

from experiments import SUITES, Experiment, Lab, is_benign
from matplotlib.figure import Figure
from measure import machine, publish, table
from torch import nn

import rdfml_ext as rx
from rdfml_ext._support.devices import resolve_device
from rdfml_ext.cli.options import assignments
from rdfml_ext.nn.cost import blank_image, counting_macs
from rdfml_ext.ops._backend import retain_freed_memory


def train(
    experiment: Experiment, lab: Lab, folder: Path
) -> tuple[dict[str, nn.Module], dict[str, Any]]:
    start, subject = time.perf_counter(), experiment.build(lab)
    if isinstance(subject, nn.Module):
        return {"LAST": subject}, {}
    shutil.rmtree(folder / "run", ignore_errors=True)
    pool = getattr(subject, "pool", ())
    benign, curve = [i for i, teacher in enumerate(pool) if is_benign(teacher)], []

    def note_rsr(_: object = None) -> None:
        if len(benign) < len(pool):
            curve.append((subject.steps_done, subject.selector.rsr(benign)))

    note_rsr()
    encoders = {"LAST": subject.fit(folder / "run", callback=note_rsr)}
    facts: dict[str, Any] = {
        "seconds": time.perf_counter() - start,
        "GB": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6,
        "parameters": sum(parameter.numel() for parameter in encoders["LAST"].parameters()),
    }
    if score := subject.validate().get("val_accuracy"):
        facts["validation"] = f"{score:.1f}"
    with counting_macs() as macs:
        encoders["LAST"](blank_image(encoders["LAST"].input_size, lab.device))
        facts["million multiply-adds"] = f"{macs() / 1e6:.1f}"
    if rx.training.Run(folder / "run").weights("best").exists() and subject.total_steps > 1:
        encoders["PEAK"] = rx.load_encoder(folder / "run", "best").to(lab.device)
    if curve:
        facts["RSR"] = curve
    return encoders, facts


def run(suite: str, name: str, seed: int, folder: Path, arguments: argparse.Namespace) -> None:
    retain_freed_memory()
    experiment, device = SUITES[suite][name], resolve_device(arguments.device)
    lab = Lab(
        arguments.data,
        arguments.pools,
        arguments.out,
        seed,
        device,
        experiment.split,
        assignments(arguments.set),
    )
    encoders, result = train(experiment, lab, folder)
    test = lab.data.test.subset(range(len(lab.data.test.classes)), experiment.per_class)
    for which, encoder in encoders.items():
        result[which] = [
            rx.evaluate(encoder, test, shots=k, episodes=experiment.episodes, seed=seed)
            for k in (1, 5)
        ]
    for shots, episodes in experiment.attacked.items():
        found = rx.evaluate_robustness(
            encoders["LAST"], test, shots=shots, episodes=episodes, seed=seed
        )
        result[f"attacked, {shots}-shot"] = str(found.worst)
    if experiment.autoattack:
        attacks = "pgd", "cw", "autoattack"
        found = rx.evaluate_robustness(
            encoders["LAST"], test, attacks=attacks, episodes=experiment.autoattack, seed=seed
        )
        means = found.clean, *(found.attacked[attack] for attack in attacks)
        result["subset: clean, PGD, CW, AutoAttack"] = ", ".join(
            f"{accuracy.mean:.1f}" for accuracy in means
        )
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "result.json").write_text(json.dumps(result))


def row(name: str, experiment: Experiment, results: list[dict[str, Any]]) -> dict[str, object]:
    """Scores are means over the seeds, and costs the largest. The rest is the first seed's."""
    cells: dict[str, object] = {"run": name, "seeds": len(results)}
    for key, first in results[0].items():
        values = [result[key] for result in results]
        if key in ("LAST", "PEAK"):
            cells[key] = " / ".join(
                f"{statistics.mean(v[shot][0] for v in values):.1f}" for shot in (0, 1)
            )
        elif key == "RSR":
            cells[key] = f"{statistics.mean(curve[-1][1] for curve in values):.2f}"
        elif key in ("seconds", "GB"):
            cells[key] = f"{max(values):.{0 if key == 'seconds' else 2}f}"
        else:
            cells[key] = first
    return cells | ({"paper": experiment.paper} if experiment.paper else {})


def plot_rsr(results: dict[str, list[dict[str, Any]]], path: Path) -> None:
    """The first seed's RSR against the step, for each run on a poisoned pool."""
    curves = {name: found[0]["RSR"] for name, found in results.items() if "RSR" in found[0]}
    if curves:
        figure = Figure(figsize=(9, 5.5), layout="constrained")
        axes = figure.subplots(subplot_kw={"xlabel": "step", "ylabel": "RSR", "ylim": (0, 1.02)})
        for name, curve in curves.items():
            axes.plot(*zip(*curve, strict=True), marker=".", label=name)
        figure.legend(loc="outside right upper", frameon=False)
        figure.savefig(path, dpi=150)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suite", choices=SUITES)
    parser.add_argument("--data", type=Path, required=True, help="CIFAR-100 as an .npz")
    parser.add_argument(
        "--pools", type=Path, required=True, help="holds the pools cifar-fs and off-domain"
    )
    parser.add_argument(
        "--only", default="", help="run the experiments whose names match this pattern"
    )
    parser.add_argument(
        "--set", action="append", metavar="KEY=VALUE", help="change a setting of every run"
    )
    parser.add_argument("--device")
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    forks, results = multiprocessing.get_context("forkserver"), {}
    forks.set_forkserver_preload(["rdfml_ext", "torch._dynamo"])
    for name, experiment in SUITES[arguments.suite].items():
        for seed in range(experiment.seeds):
            folder = arguments.out / arguments.suite / re.sub(r"\W+", "-", f"{name} {seed}")
            if re.search(arguments.only, name) and not (folder / "result.json").exists():
                process = forks.Process(
                    target=run, args=(arguments.suite, name, seed, folder, arguments)
                )
                process.start()
                process.join()
                if process.exitcode:
                    raise SystemExit(f"{name} failed")
            if (folder / "result.json").exists():
                results.setdefault(name, []).append(
                    json.loads((folder / "result.json").read_text())
                )
    rows = [row(name, SUITES[arguments.suite][name], found) for name, found in results.items()]
    publish(
        arguments.out,
        arguments.suite,
        machine(resolve_device(arguments.device)),
        results,
        table(rows),
    )
    plot_rsr(results, arguments.out / f"{arguments.suite}-rsr.png")


if __name__ == "__main__":
    main()
