"""Timing contenders against each other, and writing down what was measured where."""

import hashlib
import json
import operator
import platform
import re
import statistics
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from itertools import accumulate
from pathlib import Path
from typing import Any

import torch

import rdfml_ext as rx
from rdfml_ext._support.devices import has_bfloat16
from rdfml_ext._support.files import write_json

Work = Callable[[], object]
_BURST = 0.004  # Seconds for which one contender runs before the next has its turn.


def machine(device: torch.device) -> dict[str, Any]:
    cpuinfo = Path("/proc/cpuinfo")
    lines = cpuinfo.read_text().splitlines() if cpuinfo.exists() else []
    cpu = next(
        (line.split(":")[1].strip() for line in lines if "model name" in line), platform.processor()
    )
    return {
        "hardware": torch.cuda.get_device_name(device) if device.type == "cuda" else cpu,
        "vectors": torch.backends.cpu.get_cpu_capability(),
        "threads": torch.get_num_threads(),
        "bfloat16": has_bfloat16(device),
        "backend": rx.ops.backend(device),
        "torch": torch.__version__,
        "rdfml_ext": rx.__version__,
    }


def fingerprint(*settings: object) -> str:
    """Of the library, its kernels, these scripts, torch and `settings`: a result's causes."""
    digest = hashlib.sha256(repr((torch.__version__, settings)).encode())
    for folder in (*map(Path, rx.__path__), Path(__file__).parent):
        for file in sorted([*folder.rglob("*.py"), *folder.glob("*.so")]):
            if file not in (folder / "page.py", folder / "tables.py"):  # These only lay it out.
                digest.update(file.read_bytes())
    return digest.hexdigest()[:10]


def seconds(work: Work, device: torch.device, calls: int = 1) -> float:
    wait = torch.cuda.synchronize if device.type == "cuda" else lambda: None
    wait()
    start = time.perf_counter()
    for _ in range(calls):
        work()
    wait()
    return (time.perf_counter() - start) / calls


def replayed(work: Work, calls: int) -> Work:
    """So many calls as one CUDA graph, which leaves out the time that the host takes."""
    side, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        work()
    with torch.cuda.graph(graph, stream=side):
        for _ in range(calls):
            work()
    return graph.replay


def race(
    contenders: Mapping[str, Work], device: torch.device, rounds: int, warm_up: int = 3
) -> dict[str, dict[str, float]]:
    """Each one's quartiles in milliseconds. They take turns, so that drift hits all alike."""
    calls = {}
    for name, work in contenders.items():
        calls[name] = max(1, int(_BURST / min(seconds(work, device) for _ in range(warm_up))))
    samples: dict[str, list[float]] = {name: [] for name in contenders}
    for _ in range(rounds):
        for name, work in contenders.items():
            samples[name].append(1e3 * seconds(work, device, calls[name]))
    quartiles = {
        name: statistics.quantiles(times, method="inclusive") for name, times in samples.items()
    }
    return {
        name: dict(zip(("low", "median", "high"), found, strict=True))
        for name, found in quartiles.items()
    }


def speed_row(name: str, times: Mapping[str, Mapping[str, float]]) -> dict[str, str]:
    """Our milliseconds, and each other contender's time over ours."""
    ours = times["ours"]["median"]
    others = {
        f"over {who}": f"{t['median'] / ours:.2f}" for who, t in times.items() if who != "ours"
    }
    return {"work": name, "ours, ms": f"{ours:.0f}", **others}


def peak_megabytes(work: Work, device: torch.device) -> float:
    """The most that torch's allocator holds during one call, beyond the least that it had held."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        before = torch.cuda.memory_allocated(device)
        work()
        return (torch.cuda.max_memory_allocated(device) - before) / 1e6
    with torch.autograd.profiler.profile(profile_memory=True) as profile:
        work()
    events = sorted(profile.kineto_results.events(), key=lambda event: event.start_ns())
    held = list(accumulate((e.nbytes() for e in events if e.name() == "[memory]"), initial=0))
    # The profiler sees an older tensor freed, as by `zero_grad`, only if it knows the address.
    return max(map(operator.sub, held, accumulate(held, min))) / 1e6


def remembered(folder: Path, name: str, compute: Callable[[Path], object] | None) -> Any:
    """Give the result of `compute`, which is called once, with a folder of its own.

    With no `compute`, give the stored result, or None.
    """
    file = folder / re.sub(r"\W+", "-", name) / "result.json"
    if compute and not file.exists():
        file.parent.mkdir(parents=True, exist_ok=True)
        write_json(file, compute(file.parent))
    return json.loads(file.read_text()) if file.exists() else None


def summarise(runs: Sequence[Mapping[str, Any]], key: str) -> list[str]:
    """For each part of a figure, give its mean over the seeds, and its deviation."""

    def cell(values: Sequence[float]) -> str:
        spread = f" ± {statistics.stdev(values):.1f}" if len(values) > 1 else ""
        return f"{statistics.mean(values):.1f}{spread}"

    values = [own["figures"][key] for own in runs if key in own["figures"]]
    return list(map(cell, zip(*values, strict=True)))


def table(rows: Iterable[Mapping[str, object]]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    lines = [
        columns,
        ["---"] * len(columns),
        *([str(row.get(key, "")) for key in columns] for row in rows),
    ]
    return "".join(f"| {' | '.join(line)} |\n" for line in lines)


def publish(out: Path, name: str, about: Mapping[str, Any], results: object, *tables: str) -> None:
    """Write NAME.json and NAME.md, and print the latter."""
    out.mkdir(parents=True, exist_ok=True)
    write_json(out / f"{name}.json", {"machine": about, "results": results})
    text = "\n".join([", ".join(f"{key}: {value}" for key, value in about.items()) + "\n", *tables])
    (out / f"{name}.md").write_text(text)
    print(text)
