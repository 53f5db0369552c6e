"""`bench/results.py` measures each job once, and writes the manual's tables from the JSON."""

import importlib
import json
import shutil
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
PAGES = ("README.md", "docs/results.md")
# Stands in for a benchmark: counts its calls, and gives the JSON that lies among the inputs.
SCRIPT = """
import pathlib, shutil, sys
with open("calls.txt", "a") as calls:
    calls.write("x")
shutil.copy("found.json", pathlib.Path(sys.argv[-1], "found.json"))
"""


@pytest.fixture
def clone(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(ROOT / "bench")
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "bench/results", "bench/results")
    Path("docs").mkdir()
    for page in PAGES:
        shutil.copy(ROOT / page, page)

    def command(*flags):
        monkeypatch.setattr(sys, "argv", ["results.py", f"--root={tmp_path}", *flags])
        importlib.import_module("results").main()

    return command


@pytest.fixture
def found(clone, tmp_path, monkeypatch):
    """What the job `full-supervision` will find, once it is written to `found.json`."""
    jobs = importlib.import_module("jobs")
    Path("script.py").write_text(SCRIPT)
    monkeypatch.setitem(jobs.JOBS, "full-supervision", jobs.Job(str(tmp_path / "script.py")))
    about = json.loads(Path("bench/results/full-supervision.json").read_text())["machine"]
    tasks = {str(x): dict.fromkeys(("clean", "PGD-20", "AutoMargin"), x) for x in (10, 20, 60)}
    return {"machine": about, "results": tasks}


def unchanged():
    return all(Path(page).read_bytes() == (ROOT / page).read_bytes() for page in PAGES)


def test_the_manual_shows_the_stored_figures(clone):
    clone()
    assert unchanged()


def test_stored_figures_are_of_their_jobs_commands(clone):
    jobs = importlib.import_module("jobs").JOBS
    for file in Path("bench/results").iterdir():
        assert json.loads(file.read_text())["command"] == f"python bench/{jobs[file.stem].command}"


def test_a_failed_job_is_run_again_and_a_finished_one_is_not(clone, found):
    with pytest.raises(SystemExit, match="full-supervision failed"):
        clone("--inputs=.", "--only=full")
    assert unchanged()
    Path("found.json").write_text(json.dumps(found))
    for _ in range(2):
        clone("--inputs=.", "--only=full")
    assert Path("calls.txt").read_text() == "xx"
    assert "| 30.0 (10.0 to 60.0) |" in Path("docs/results.md").read_text("utf-8")


def test_figures_of_two_machines_are_refused(clone, found):
    found["machine"]["hardware"] = "Abacus"
    Path("found.json").write_text(json.dumps(found))
    with pytest.raises(SystemExit, match="full-supervision: Abacus"):
        clone("--inputs=.", "--only=full")
    assert unchanged()


def test_a_run_of_hours_on_another_machine_says_so(clone):
    file = Path("bench/results/long.json")
    stored = json.loads(file.read_text())
    stored["machine"]["hardware"] = "Abacus"
    file.write_text(json.dumps(stored))
    clone()
    assert "long.json) on Abacus" in Path("docs/results.md").read_text("utf-8")
