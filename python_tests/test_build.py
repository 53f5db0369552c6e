"""The wheel as users get it. `make wheel` builds it under isolation; without that, these skip."""

import os
import subprocess
import sys
import zipfile
from pathlib import Path

import pytest

WHEELS = sorted(Path(__file__).parents[1].glob("dist/*.whl"))
IN_A_FRESH_PROCESS = """
import sys
sys.meta_path[:] = [f for f in sys.meta_path if "ScikitBuild" not in type(f).__name__]
import torch, rdfml_ext as rx
from rdfml_ext.cli import main
assert rx.__file__.startswith(sys.argv[1]), rx.__file__
x = torch.rand(4, 3, 5, 5)
torch.testing.assert_close(rx.ops.channel_moments(x), rx.ops.reference.channel_moments(x))
sys.exit(main(["info"]))
"""


@pytest.mark.parametrize("wheel", WHEELS, ids=lambda path: path.name)
def test_the_wheel_runs_outside_the_checkout(wheel, tmp_path):
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(tmp_path)
    assert (tmp_path / "rdfml_ext/report/templates/run.html").exists()
    settings = {"PYTHONPATH": str(tmp_path), "RDFML_BACKEND": "native", "RDFML_ISA": "avx3"}
    command = [sys.executable, "-c", IN_A_FRESH_PROCESS, tmp_path]
    done = subprocess.run(
        command, cwd=tmp_path, env=os.environ | settings, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    assert "RDFML_ISA is ignored" in done.stderr
