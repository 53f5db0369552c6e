"""Loading the compiled libraries, and choosing between them and the reference."""

import importlib
import importlib.util
import os
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from types import ModuleType
from typing import Literal

import torch
from torch import Tensor
from torch.autograd import forward_ad

from rdfml_ext._support.errors import InputError, check_choice, first_line

_CHOICES = ("auto", "native", "reference")
INSTRUCTION_SETS = ("baseline", "avx2", "avx512", "avx512_bf16")  # as in csrc/cpu/isa.h


def _load() -> tuple[ModuleType | None, dict[str, str | None]]:
    """The extension module, and for each device type why its kernels are absent, or None."""
    spec = importlib.util.find_spec("rdfml_ext._C")
    if spec is None or spec.origin is None:
        return None, dict.fromkeys(("cpu", "cuda"), "installed without compiled kernels")
    suffix = ".dylib" if sys.platform == "darwin" else ".so"
    cpu, cuda = (Path(spec.origin).with_name(f"librdfml_{d}{suffix}") for d in ("cpu", "cuda"))
    try:
        module = importlib.import_module(spec.name)
        torch.ops.load_library(str(cpu))
    except (ImportError, OSError) as error:
        return None, dict.fromkeys(("cpu", "cuda"), _load_failed(error))
    if not cuda.exists():
        return module, {"cpu": None, "cuda": "built without nvcc or without a CUDA torch"}
    if not torch.cuda.is_available():
        return module, {"cpu": None, "cuda": "no GPU is visible"}
    try:
        torch.ops.load_library(str(cuda))
    except OSError as error:
        return module, {"cpu": None, "cuda": _load_failed(error)}
    return module, {"cpu": None, "cuda": None}


def _load_failed(error: Exception) -> str:
    reason = f"the compiled kernels did not load: {first_line(error.__cause__ or error)}"
    warnings.warn(f"rdfml_ext uses its slower PyTorch fallbacks, since {reason}", stacklevel=2)
    return reason


extension, absent_because = _load()
_chosen = os.environ.get("RDFML_BACKEND") or "auto"


def _is_native(device_type: str) -> bool:
    if _chosen == "reference":
        return False
    reason = absent_because.get(device_type, "there are no kernels for it")
    if _chosen != "auto":
        check_choice("RDFML_BACKEND", _chosen, _CHOICES)
        if reason is not None:
            raise RuntimeError(f"the native backend is absent on {device_type}: {reason}")
    return reason is None


def backend(device: str | torch.device = "cpu") -> Literal["native", "reference"]:
    """Which implementation the ops use for tensors on `device`."""
    return "native" if _is_native(torch.device(device).type) else "reference"


@contextmanager
def use_backend(name: Literal["auto", "native", "reference"]) -> Iterator[None]:
    """Choose the implementation for the whole process, inside a `with` block.

    "native" raises RuntimeError where the kernels are absent; "auto" falls back to the reference.
    The environment variable RDFML_BACKEND sets the initial choice.
    """
    global _chosen
    check_choice("backend", name, _CHOICES)
    previous, _chosen = _chosen, name
    try:
        _is_native("cpu")
        yield
    finally:
        _chosen = previous


def _is_eager() -> bool:
    """`torch.func` transforms and forward-mode AD go to the reference, which supports them all.

    So do exporters, whose files must run where this library is not installed.
    """
    if torch._C._are_functorch_transforms_active() or forward_ad._current_level >= 0:
        return False
    return not (torch.compiler.is_exporting() or torch.jit.is_tracing())


def kernels_are_usable() -> bool:
    """Whether a tensor on some device could run natively just now."""
    return _is_eager() and _is_native("cpu")


def runs_natively(tensor: Tensor) -> bool:
    if not _is_eager() or tensor.is_meta:
        return False
    return _is_native("cpu" if tensor.is_cpu else tensor.device.type)


def instruction_set() -> str:
    """Which build of the CPU kernels runs."""
    return INSTRUCTION_SETS[0 if extension is None else extension.current_isa()]


def set_instruction_set(name: str) -> None:
    if extension is None:
        raise InputError(f"cannot choose an instruction set: {absent_because['cpu']}")
    check_choice("instruction set", name, INSTRUCTION_SETS)
    extension.set_isa(INSTRUCTION_SETS.index(name))


def retain_freed_memory() -> None:
    """Have glibc reuse freed tensors' pages, which it otherwise returns and faults in again.

    This is process-wide, so the command line asks for it and the library does not.
    """
    if extension is not None:
        extension.retain_freed_memory()


if os.environ.get("RDFML_ISA") and extension is not None:
    try:
        set_instruction_set(os.environ["RDFML_ISA"])
    except ValueError as error:
        warnings.warn(f"RDFML_ISA is ignored: {error}", stacklevel=1)
