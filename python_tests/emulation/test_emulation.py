"""The CUDA kernels' own source, built for the host and run under AddressSanitizer.

The library takes the place of the CPU kernels in a second process, which runs the parity tests.
"""

import os
import platform
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

pytestmark = [
    pytest.mark.emulation,
    pytest.mark.xdist_group("emulation"),
    pytest.mark.skipif(
        platform.machine() != "x86_64" or sys.platform != "linux", reason="needs x86-64 Linux"
    ),
]
ROOT, SHIM = Path(__file__).parents[2], Path(__file__).with_name("shim")
TORCH = Path(torch.__file__).parent
OPS = ["bn_stats", "norm_act", "proto", "pgd"]
SANITISE = ["-fsanitize=address,alignment", "-fno-sanitize-recover=all"]


def gxx(*arguments):
    command = ["g++", "-std=c++20", "-fPIC", "-fvisibility=hidden", "-U_FORTIFY_SOURCE"]
    command += ["-isystem", TORCH / "include", *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()


def compile_kernel(csrc, op, folder):
    gxx(
        "-c",
        "-O1",
        *SANITISE,
        f"-I{csrc}",
        f"-I{SHIM}",
        "-xc++",
        csrc / f"cuda/{op}.cu",
        "-o",
        folder / f"{op}.o",
    )


@pytest.fixture(scope="module")
def objects(tmp_path_factory):
    folder, csrc = tmp_path_factory.mktemp("objects"), ROOT / "csrc"
    bindings = folder / "bindings.cpp"
    bindings.write_text("".join(f'#include "binding/{name}.cpp"\n' for name in ["tensors", *OPS]))
    stable = "-DTORCH_TARGET_VERSION=0x020a000000000000"
    gxx("-c", stable, f"-I{csrc}", bindings, "-o", folder / "bindings.o")
    gxx("-c", "-O2", "-fcf-protection=none", SHIM / "scheduler.cpp", "-o", folder / "scheduler.o")
    for kernel in csrc.glob("cuda/*.cu"):
        compile_kernel(csrc, kernel.stem, folder)
    return folder


def run_parity_tests(folder, selection):
    library = folder / "emulated.so"
    gxx("-shared", *SANITISE, *folder.glob("*.o"), TORCH / "lib/libtorch_cpu.so", "-o", library)
    environment = {
        "RDFML_EMULATED_KERNELS": str(library),
        "RDFML_BACKEND": "native",
        "CUDA_VISIBLE_DEVICES": "",
        "LD_PRELOAD": " ".join(
            gxx(f"-print-file-name={name}.so") for name in ("libasan", "libstdc++")
        ),
        "ASAN_OPTIONS": "detect_leaks=0:detect_stack_use_after_return=0:symbolize=0",
    }
    options = ["-qxs", "-p", "no:cacheprovider", "-m", "parity", "-k", f"native and {selection}"]
    command = [sys.executable, "-m", "pytest", *options, "python_tests/ops"]
    return subprocess.run(
        command, cwd=ROOT, env=os.environ | environment, capture_output=True, text=True
    )


def test_the_cuda_kernels_pass_the_parity_tests(objects):
    result = run_parity_tests(objects, "cpu")
    assert result.returncode == 0, result.stdout[-4000:] + result.stderr[:4000]


@pytest.mark.parametrize(
    ("file", "right", "wrong", "symptom"),
    [
        (
            "pgd.cu",
            "first < a.sample_size",
            "first <= a.sample_size",
            "AddressSanitizer: heap-buffer-overflow",
        ),
        (
            "runtime.cuh",
            "__syncthreads();  // Every warp has written.",
            "",
            "Tensor-likes are not close",
        ),
    ],
    ids=["indexing bug", "removed barrier"],
)
def test_a_planted_bug_is_caught(file, right, wrong, symptom, objects, tmp_path):
    csrc, folder = (
        shutil.copytree(ROOT / "csrc", tmp_path / "csrc"),
        shutil.copytree(objects, tmp_path / "objects"),
    )
    source = csrc / "cuda" / file
    source.write_text(source.read_text().replace(right, wrong))
    compile_kernel(csrc, "pgd", folder)
    result = run_parity_tests(folder, "test_pgd and test_parity and float32")
    assert result.returncode != 0
    assert symptom in result.stdout + result.stderr
