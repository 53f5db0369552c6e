"""Where and at what precision models run, and how to borrow a user's model."""

import copy
import functools
import itertools
import threading
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from typing import Literal, TypeVar

import torch
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, check_choice, first_line
from rdfml_ext._support.torch_internals import (
    BatchNormBase,
    constant_under_compile,
    cpu_has_bfloat16,
)

M = TypeVar("M", bound=nn.Module)
Device = str | torch.device
Precision = Literal["auto", "float32", "bfloat16"]


def resolve_device(device: Device | None) -> torch.device:
    """Check `device`. By default it is the current GPU, or the CPU where there is none."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() else "cpu"
    try:
        return torch.empty(0, device=device).device
    except (RuntimeError, AssertionError) as error:
        raise InputError(f"device {str(device)!r} cannot be used: {first_line(error)}") from None


def device_of(module: nn.Module, default: Device = "cpu") -> torch.device:
    first = next(itertools.chain(module.parameters(), module.buffers()), None)
    return torch.device(default) if first is None else first.device


def memory_of(device: torch.device) -> int:
    """Return an accelerator's bytes. Not the free ones, which would depend on other processes."""
    if device.type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    return 8 << 30


def to_device(tensor: Tensor, device: torch.device) -> Tensor:
    """Copy a tensor to the device. Only from pinned memory is it safe not to wait for that."""
    if tensor.device == device:
        return tensor
    pinned = tensor.is_cpu and device.type not in ("mps", "meta")
    return (tensor.pin_memory() if pinned else tensor).to(device, non_blocking=pinned)


def copy_of(model: M) -> M:
    """Return a deep copy, also of a model whose pruning or weight norm keeps a computed weight."""
    values = (value for module in model.modules() for value in list(vars(module).values()))
    computed = (value for value in values if isinstance(value, Tensor) and not value.is_leaf)
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in computed})


@functools.cache
def has_bfloat16(device: torch.device) -> bool:
    """Say whether the hardware multiplies in bfloat16. Emulating it is slower than float32."""
    if device.type == "cuda":
        return torch.cuda.get_device_capability(device)[0] >= 8
    return device.type == "cpu" and cpu_has_bfloat16()


@constant_under_compile
def widest_float(device: torch.device) -> torch.dtype:
    """Give float64, or float32 on a device without it, such as Apple's GPUs."""
    if device.type in ("cpu", "cuda"):
        return torch.float64
    try:
        return torch.empty(0, dtype=torch.float64, device=device).dtype
    except (TypeError, RuntimeError):
        return torch.float32


def autocast(device: torch.device, precision: Precision) -> torch.autocast:
    check_choice("precision", precision, ("auto", "float32", "bfloat16"))
    enabled = has_bfloat16(device) if precision == "auto" else precision == "bfloat16"
    # The cache would hand out stale weights after an optimiser step inside the block.
    return torch.autocast(device.type, torch.bfloat16, enabled=enabled, cache_enabled=False)


# For each model that is in `eval_mode`: how many calls are inside, and the layers to switch back.
_borrowed: dict[int, tuple[int, list[nn.Module]]] = {}
_borrowing = threading.Lock()


@contextmanager
def eval_mode(model: nn.Module) -> Iterator[None]:
    """Put `model` in eval mode, and give each layer its own mode back afterwards.

    Where several threads borrow one model, the last to leave gives the modes back.
    """
    lock = nullcontext() if torch.compiler.is_compiling() else _borrowing
    with lock:
        users, training = _borrowed.get(id(model), (0, []))
        if users == 0:
            training = [module for module in model.modules() if module.training]
            for module in training:
                module.training = False
        _borrowed[id(model)] = users + 1, training
    try:
        yield
    finally:
        with lock:
            users, _ = _borrowed.pop(id(model))
            if users > 1:
                _borrowed[id(model)] = users - 1, training
            else:
                for module in training:
                    module.training = True


@contextmanager
def without_weight_gradients(model: nn.Module) -> Iterator[None]:
    trainable = [p for p in model.parameters() if p.requires_grad]
    for parameter in trainable:
        parameter.requires_grad = False
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad = True


@contextmanager
def frozen(model: nn.Module) -> Iterator[None]:
    """Eval mode, with no gradient computed for any parameter."""
    with without_weight_gradients(model), eval_mode(model):
        yield


@contextmanager
def batch_statistics(model: nn.Module) -> Iterator[None]:
    """Act as `frozen`, but let BatchNorm normalise with each batch and remember nothing of it."""
    layers = [(m, m.momentum) for m in model.modules() if isinstance(m, BatchNormBase)]
    counters = [(c, c.clone()) for m, _ in layers if (c := m.num_batches_tracked) is not None]
    with frozen(model):
        for layer, _ in layers:
            layer.training, layer.momentum = True, 0.0
        try:
            yield
        finally:
            for layer, momentum in layers:
                layer.training, layer.momentum = False, momentum
            for counter, value in counters:
                counter.copy_(value)
