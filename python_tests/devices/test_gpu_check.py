"""The script's own logic, with a stand-in for Python."""

import os
import subprocess
from pathlib import Path

SCRIPT = Path(__file__).parents[2] / ".ci/gpu-check"


def verdict(folder, behaviour, *stages):
    python = folder / "python"
    python.write_text(f'#!/bin/sh\necho "$@"\ncase "$*" in {behaviour} esac\n')
    python.chmod(0o755)
    settings = {"PYTHON": str(python), "OUT": str(folder), "LIMIT": "2", "DEVICE": "cuda"}
    done = subprocess.run(["bash", SCRIPT, *stages], env=os.environ | settings, capture_output=True)
    lines = (folder / "verdict.txt").read_text().splitlines()
    return done.returncode, [line.split(" after")[0] for line in lines]


def test_a_stage_that_fails_or_hangs_hides_no_other(tmp_path):
    behaviour = "*python_tests/cli*) exit 1;; *networks.py*) sleep 60;;"
    assert verdict(tmp_path, behaviour, "commands", "networks", "recovery") == (
        1,
        [
            "build: passed",
            "commands: FAILED",
            "networks: ran out of time",
            "recovery: passed",
            "gpu-check on cuda: FAILED",
        ],
    )
    assert "--device cuda" in (tmp_path / "recovery.log").read_text()


def test_a_whole_check_leaves_at_most_eight_files(tmp_path):
    assert len(verdict(tmp_path, "")[1]) == 12
    assert len({path.name for path in tmp_path.iterdir()} - {"python"}) <= 8


def test_a_missing_package_is_named_before_the_build(tmp_path):
    assert verdict(tmp_path, '"") echo msgspec;;')[1][0] == "build: FAILED"
    log = (tmp_path / "build.log").read_text()
    assert "msgspec" in log
    assert "pip install" not in log


def test_nothing_follows_a_failed_build(tmp_path):
    assert verdict(tmp_path, "*pip*) exit 1;;") == (
        1,
        ["build: FAILED", "gpu-check on cuda: FAILED"],
    )
