"""Measure what docs/results.md shows, keep the JSON in bench/results, and write the page.

The same command goes on where it stopped. Without --inputs it measures nothing, and writes the page
from the JSON that is there.
"""

import argparse
import functools
import json
import os
import re
import shlex
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import page
import torch
from jobs import JOBS
from measure import fingerprint, machine

from rdfml_ext._support.devices import resolve_device
from rdfml_ext._support.files import write_json

BENCH = Path(__file__).resolve().parent


def measure(name: str, inputs: Path, runs: Path, stored: Path) -> bool:
    """Run a job unless it has finished, and store its JSON. Return whether that worked."""
    job, folder = JOBS[name], runs / name
    if not any(folder.glob("*.json")):
        folder.mkdir(parents=True, exist_ok=True)
        script, *flags = shlex.split(job.command)
        command = [sys.executable, BENCH / script, *flags, "--out", folder]
        threads = {} if job.timed else {"OMP_NUM_THREADS": "1"}
        variables = os.environ | threads | {"ORT_DISABLE_TELEMETRY": "1"}
        print(f"{name}: running, with its output in {folder / 'log.txt'}", flush=True)
        with (folder / "log.txt").open("a") as log:
            ended = subprocess.run(command, cwd=inputs, env=variables, stdout=log, stderr=log)
        if ended.returncode:
            return False
    [file] = folder.glob("*.json")
    found = {"command": f"python bench/{job.command}"} | json.loads(file.read_text())
    write_json(stored / f"{name}.json", found)
    return True


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--inputs", type=Path, help="holds the data and pools that jobs.py names")
    parser.add_argument("--only", help="the jobs whose names match; by default all but the longest")
    parser.add_argument("--workers", type=int, default=torch.get_num_threads(), help="jobs at once")
    parser.add_argument("--root", type=Path, default=BENCH.parent, help="the clone to write in")
    arguments = parser.parse_args()
    root = arguments.root.resolve()
    if arguments.inputs:
        about = machine(resolve_device(None)) | {"threads": None}
        runs, pattern = root / "runs/results" / fingerprint(about), arguments.only
        run = functools.partial(
            measure, inputs=arguments.inputs, runs=runs, stored=root / page.STORED
        )
        names = [n for n in JOBS if (re.search(pattern, n) if pattern else not JOBS[n].hours)]
        if not names:
            parser.error(f"--only matches none of {', '.join(JOBS)}")
        worked = {name: run(name) for name in names if JOBS[name].timed}
        with ThreadPoolExecutor(arguments.workers) as workers:
            rest = [name for name in names if name not in worked]
            worked |= zip(rest, workers.map(run, rest), strict=True)
        if failed := [name for name in names if not worked[name]]:
            sys.exit(
                f"{', '.join(failed)} failed, so the page is unchanged. See the logs in {runs}"
            )
    page.write(root)


if __name__ == "__main__":
    main()
