"""Each op beside eager PyTorch, torch.compile and the memory floor. Writes JSON, tables, a plot."""

import argparse
import re
import statistics
from pathlib import Path
from typing import Any

import torch
from measure import Work, machine, peak_megabytes, publish, race, replayed, table
from op_cases import Case, Function, cases

from rdfml_ext._support.devices import resolve_device
from rdfml_ext.ops._backend import retain_freed_memory

# Of input: enough that a call's overhead does not count, and more than an H100's cache holds.
LARGE_MEGABYTES = {"cpu": 16, "cuda": 50}
CALLS_IN_A_GRAPH = 4


def contenders(case: Case, backward: bool, device: torch.device, compiled: bool) -> dict[str, Work]:
    inputs = [x.detach().requires_grad_(backward) for x in case.inputs]

    def call(function: Function) -> Work:
        if not backward:
            return lambda: function(*inputs)
        incoming = torch.randn_like(function(*inputs))
        return lambda: torch.autograd.grad(function(*inputs), inputs, incoming)

    torch.compiler.reset()
    functions = {"ours": case.ours, **{f"eager: {name}": f for name, f in case.eager.items()}}
    for name in case.to_compile if compiled else ():
        functions[f"compile: {name}"] = torch.compile(case.eager[name], dynamic=False)
    floor = case.traffic.floor(backward, device)
    return {name: call(f) for name, f in functions.items()} | {"floor": floor}


def timings(field: dict[str, Work], device: torch.device, rounds: int) -> dict[str, Any]:
    """The times of plain calls and, on a GPU, of the same replayed from CUDA graphs."""
    found = {"calls": race(field, device, rounds)}
    if device.type == "cuda":
        graphs = {name: replayed(work, CALLS_IN_A_GRAPH) for name, work in field.items()}
        found["graphs"] = {
            name: {key: time / CALLS_IN_A_GRAPH for key, time in times.items()}
            for name, times in race(graphs, device, rounds).items()
        }
    for name, work in field.items():
        peak = peak_megabytes(work, device)
        for times in found.values():
            times[name]["peak_megabytes"] = peak
    return found


def best(result: dict[str, Any], kind: str) -> dict[str, float] | None:
    found = [times for name, times in result["times"].items() if name.startswith(kind)]
    return min(found, key=lambda times: times["median"], default=None)


def ratios(results: list[dict[str, Any]], kind: str) -> list[float]:
    return [
        other["median"] / r["times"]["ours"]["median"] for r in results if (other := best(r, kind))
    ]


def summary(results: list[dict[str, Any]], op: str, how: str) -> dict[str, str]:
    own = [r for r in results if (r["op"], r["timed as"]) == (op, how)]
    row = {"op": op, "timed as": how}
    usual = {
        "BN loss": "eager: DeepInversion hook",
        "prototypes": "eager: cdist",
        "PGD step": "eager: Foolbox",
    }.get(op, "none")
    for column, kind in (
        ("best eager", "eager"),
        ("best torch.compile", "compile"),
        ("usual code", usual),
    ):
        if found := ratios(own, kind):
            row[f"speed-up on {column} (least)"] = (
                f"{statistics.geometric_mean(found):.1f} ({min(found):.2f})"
            )
    if over := [1 / ratio for ratio in ratios([r for r in own if r["large"]], "floor")]:
        mean = statistics.geometric_mean(over)
        row["time / floor (most)"] = f"{mean:.2f} ({max(over):.2f})"
        row["share of copy bandwidth"] = f"{1 / mean:.0%}"
    return row


def detail(result: dict[str, Any]) -> dict[str, str]:
    row = {key: result[key] for key in ("op", "case", "dtype", "pass", "timed as")}
    for kind in ("ours", "eager", "compile", "floor"):
        if times := best(result, kind):
            row[f"{kind} ms"] = f"{times['median']:.3g} ± {(times['high'] - times['low']) / 2:.1g}"
            row[f"{kind} MB"] = f"{times['peak_megabytes']:.1f}"
    del row["floor MB"]
    return row


def plot(results: list[dict[str, Any]], title: str, path: Path) -> None:
    from matplotlib.figure import Figure

    ops = list(dict.fromkeys(result["op"] for result in results))
    figure = Figure(figsize=(3.2 * len(ops), 3.2), layout="constrained")
    for axes, op in zip(
        figure.subplots(1, len(ops), sharey=True, squeeze=False)[0], ops, strict=True
    ):
        own = [result for result in results if result["op"] == op]
        for kind, label in (("eager", "best eager"), ("compile", "best torch.compile")):
            if found := ratios(own, kind):
                axes.loglog(
                    [result["megabytes"] for result in own], found, "o", alpha=0.6, label=label
                )
        axes.axhline(1, color="black", linewidth=0.8)
        axes.set(title=op, xlabel="input (MB)")
    figure.axes[0].set_ylabel("their time / ours")
    figure.axes[-1].legend(frameon=False)
    figure.suptitle(title)
    figure.savefig(path, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device")
    parser.add_argument("--op", action="append", help="a pattern that the op's name must match")
    parser.add_argument("--dtype", action="append", choices=["float32", "bfloat16"])
    parser.add_argument("--large", action="store_true", help="only what is held to the floor")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--no-compile", action="store_true", help="skip torch.compile, which takes minutes"
    )
    parser.add_argument(
        "--retain-memory",
        action="store_true",
        help="spare all contenders page faults, as rdfml does",
    )
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    device, results = resolve_device(arguments.device), []
    if arguments.retain_memory:
        retain_freed_memory()
    torch.manual_seed(0)
    for dtype in arguments.dtype or ["float32", "bfloat16"]:
        for case in cases(device, getattr(torch, dtype)):
            if arguments.op and not any(re.search(op, case.op) for op in arguments.op):
                continue
            megabytes = sum(x.nbytes for x in case.inputs) / 1e6
            is_large = megabytes > LARGE_MEGABYTES[device.type]
            if arguments.large and not is_large:
                continue
            for backward in (False, True)[: 1 + case.differentiable]:
                field = contenders(case, backward, device, not arguments.no_compile)
                facts = {
                    "op": case.op,
                    "case": case.label,
                    "dtype": dtype,
                    "pass": "forward + backward" if backward else "forward",
                    "megabytes": megabytes,
                    "large": is_large,
                }
                for how, times in timings(field, device, arguments.rounds).items():
                    results.append(facts | {"timed as": how, "times": times})
                    print(*detail(results[-1]).values(), sep="  ", flush=True)
    about = machine(device) | {"retain_memory": arguments.retain_memory}
    groups = dict.fromkeys((result["op"], result["timed as"]) for result in results)
    summaries = [summary(results, *group) for group in groups]
    publish(
        arguments.out, "ops", about, results, table(list(map(detail, results))), table(summaries)
    )
    calls = [result for result in results if result["timed as"] == "calls"]
    plot(calls, f"{about['hardware']}, torch {about['torch']}", arguments.out / "ops.png")


if __name__ == "__main__":
    main()
