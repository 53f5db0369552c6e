"""What the compiler's output says of the CUDA kernels for an H100."""

import re
import shutil
import subprocess
from pathlib import Path

import pytest
import torch

CSRC = Path(__file__).parents[2] / "csrc"
WIDE = r"\.global(\.\w+)*\.(v4\.[a-z]32|v2\.[a-z]64)"
# A kernel for 16 bytes' worth of floats, doubles, halves or bfloat16s, by its mangled name.
PACKED = re.compile(r"_kernelI(fLi4E|dLi2E|N3c10\w+ELi8E)")
REDUCES = re.compile(r"(sums|moments|logits)_kernel")  # Every other kernel writes whole maps.


def innermost_loops(body):
    """The code from each label to a branch back to it, where that holds no other such loop."""
    labels = {match[1]: match.start() for match in re.finditer(r"^(\$L\w+):", body, re.M)}
    branches = re.finditer(r"bra(?:\.uni)?\s+(\$L\w+);", body)
    loops = [(labels[one[1]], one.end()) for one in branches if labels[one[1]] < one.start()]
    inner = (a for a in loops if not any(b != a and a[0] <= b[0] and b[1] <= a[1] for b in loops))
    return [body[start:stop] for start, stop in inner]


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("op", ["bn_stats", "norm_act", "norm_act_backward", "proto", "pgd"])
def test_kernels_move_16_bytes_at_once_with_no_spill_and_no_double_in_a_float_loop(op, tmp_path):
    includes = [f"-I{CSRC}", f"-I{Path(torch.__file__).parent / 'include'}"]
    command = ["nvcc", "-std=c++20", "-O3", "-arch=sm_90", "-cubin", "--keep", "-Xptxas=-v"]
    log = subprocess.run(
        [*command, *includes, CSRC / f"cuda/{op}.cu"],
        cwd=tmp_path,
        check=True,
        capture_output=True,
        text=True,
    )
    assert set(re.findall(r"(\d+) bytes spill", log.stderr + log.stdout)) == {"0"}
    kernels = (tmp_path / f"{op}.ptx").read_text().split(".entry ")[1:]
    packed = {body.split("(")[0]: body for body in kernels if PACKED.search(body.split("(")[0])}
    writers = {name: body for name, body in packed.items() if not REDUCES.search(name)}
    assert len(packed) >= 8 <= 2 * len(writers)
    assert [name for name, body in packed.items() if not re.search(f"ld{WIDE}", body)] == []
    assert [name for name, body in writers.items() if not re.search(f"st{WIDE}", body)] == []
    for name, body in writers.items():
        streaming = [loop for loop in innermost_loops(body) if re.search(f"st{WIDE}", loop)]
        assert not any("cvt.rn.f32.f64" in loop for loop in streaming), name
