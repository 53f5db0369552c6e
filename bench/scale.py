"""Peak memory against the size of a pool, and time against the number of ranks or of patches."""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from dataclasses import replace
from pathlib import Path
from unittest import mock

import numpy as np
import torch
from builders import VIT
from measure import Work, machine, publish, race, table

import rdfml_ext as rx
from rdfml_ext.ops._backend import retain_freed_memory


def cost(ranks: int, *arguments: object) -> tuple[float, float]:
    """The seconds and peak gigabytes of an `rdfml` command, on ranks of one thread each."""
    torchrun = [
        "-m",
        "torch.distributed.run",
        "--standalone",
        "--local-addr=127.0.0.1",
        f"--nproc-per-node={ranks}",
    ]
    command = [
        sys.executable,
        *(torchrun if ranks > 1 else []),
        "-m",
        "rdfml_ext",
        *map(str, arguments),
        "--device=cpu",
    ]
    start = time.perf_counter()
    process = subprocess.Popen(
        command, env=os.environ | {"OMP_NUM_THREADS": "1"}, stdout=subprocess.DEVNULL
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise SystemExit(f"failed: {' '.join(command)}")
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def memory(folder: Path, data: Path) -> list[dict[str, object]]:
    """Recovery is cut to one step: that changes its time, and not what is held."""
    rows: list[dict[str, object]] = []
    short = [
        "--set=recovery.images.steps=1",
        "--set=steps=8",
        "--set=rounds=1",
        "--set=images_per_round=1024",
    ]
    for size in 250, 1000:
        pool, config = folder / f"pool-{size}", rx.PretrainConfig(models=size, steps=0)
        rx.pretrain_pool(rx.load_dataset(data).train, pool, config, device="cpu")
        run = folder / f"run-{size}"
        seconds, peak = cost(1, "train", "distill", "--pool", pool, "--out", run, *short)
        rows.append({"files": size, "seconds": f"{seconds:.0f}", "peak GB": f"{peak:.2f}"})
    return rows


def ranks(folder: Path, data: Path) -> list[dict[str, object]]:
    seconds: dict[str, list[float]] = {}
    for count in 1, 2:
        pool, run = folder / f"pool-{count}", folder / f"run-{count}"
        short = ["--set=min_tasks=40", "--set=steps=1000", "--set=rounds=4"]
        for name, arguments in {
            "pretrain": ["pretrain", "--data", data, "--out", pool, "--models=8", "--steps=200"],
            "train distill": ["train", "distill", "--pool", pool, "--out", run, *short],
            "evaluate --attack pgd": [
                "evaluate",
                run,
                "--data",
                data,
                "--shots=5",
                "--attack=pgd",
                "--eps=0.1/255",
            ],
        }.items():
            seconds.setdefault(name, []).append(cost(count, *arguments)[0])
    return [
        {
            "command": name,
            "1 rank (s)": f"{one:.0f}",
            "2 ranks (s)": f"{two:.0f}",
            "speed-up": f"{one / two:.2f}",
        }
        for name, (one, two) in seconds.items()
    ]


def patches(*_: Path) -> list[dict[str, object]]:
    """Distillation's recovery of ten images from ViT-tiny, whose own size is 14 patches a side."""
    retain_freed_memory()
    pool = rx.ModelPool([rx.Teacher.from_name(VIT)])

    def recover(patches: int | None, fuse: str = "1") -> Work:
        recovery = replace(rx.DistillationConfig().recovery, per_class=2, patches=patches)
        switch = mock.patch.dict(os.environ, RDFML_AUTO_FUSE=fuse)
        return switch(lambda: rx.recover_images(pool, recovery, device="cpu"))

    work = {"14, unfused": recover(None, "0"), **{str(n): recover(n) for n in (14, 10, 8)}}
    times = race(work, torch.device("cpu"), rounds=3, warm_up=1)
    return [{"patches": name, "seconds": f"{t['median'] / 1e3:.1f}"} for name, t in times.items()]


def main() -> None:
    suites = {"memory": memory, "ranks": ranks, "patches": patches}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("what", choices=suites)
    parser.add_argument("--out", type=Path, default=Path("runs/bench"))
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as folder:
        data, noise = (
            Path(folder, "noise.npz"),
            np.random.default_rng(0).integers(256, size=(1000, 32, 32, 3), dtype=np.uint8),
        )
        np.savez(data, images=noise, labels=np.arange(1000) % 20)
        rows = suites[arguments.what](Path(folder), data)
    publish(arguments.out, arguments.what, machine(torch.device("cpu")), rows, table(rows))


if __name__ == "__main__":
    main()
