"""What the compiler's output says of the CUDA kernels for an H100."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

CSRC = Path(__file__).parents[2] / "csrc"
WIDE_LOAD = re.compile(r"ld\.global(\.nc)?\.(v4\.[a-z]32|v2\.[a-z]64)")
# A kernel for 16 bytes' worth of floats, doubles, halves or bfloat16s, by its mangled name.
PACKED = re.compile(r"_kernelI(fLi4E|dLi2E|N3c10\w+ELi8E)")


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("op", ["bn_stats", "norm_act", "proto", "pgd"])
def test_kernels_do_not_spill_and_load_16_bytes_at_once(op, tmp_path):
    includes = [f"-I{CSRC}", f"-I{Path(torch.__file__).parent / 'include'}"]
    command = [
        "nvcc",
        "-std=c++20",
        "-O3",
        "-arch=sm_90",
        "-cubin",
        "--keep",
        "-Xptxas=-v",
        *includes,
    ]
    log = subprocess.run(
        [*command, CSRC / f"cuda/{op}.cu"], cwd=tmp_path, check=True, capture_output=True, text=True
    )
    assert set(re.findall(r"(\d+) bytes spill", log.stderr + log.stdout)) == {"0"}
    if op == "norm_act":  # Three blocks of 256 threads then share 65,536 registers.
        assert max(map(int, re.findall(r"Used (\d+) registers", log.stderr + log.stdout))) <= 80
    kernels = (tmp_path / f"{op}.ptx").read_text().split(".entry ")[1:]
    packed = {body.split("(")[0]: body for body in kernels if PACKED.search(body.split("(")[0])}
    assert len(packed) >= 8
    assert [name for name, body in packed.items() if not WIDE_LOAD.search(body)] == []
