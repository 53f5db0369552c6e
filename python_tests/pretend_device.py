"""A pretend GPU: it computes on the CPU, refuses what CUDA refuses, and counts what CUDA pays for.

    with pretend_device() as device:
        method = rx.Resistance(images, device=device)
        with counting() as counts:
            method.step()
    print(counts.launches, counts.syncs)  # by op, and by the line that waited

It refuses an op on CPU and device tensors together (but for 0-dim inputs, indices and copies), a
CPU generator for a device tensor, and `.numpy()`.

A launch is an op on the device that is neither a view nor a bare allocation. An `rdfml` op runs its
native CPU kernel, and counts as the CUDA kernels that it would launch. Each of torch's counts as
one, though some of cuDNN's are several.

A sync is a wait for the device: `.item()` and its kin, a copy in either direction without
`non_blocking`, a CPU or boolean index, a result whose size depends on values, a linear-algebra
status check, and `proto_logits` checking its labels.

Patched in rdfml_ext: one entry of `ops._backend.absent_because`, so that the device has kernels.
Patched in torch: the lists of tensor types that may take foreach paths. Also, `torch.tensor` builds
on the CPU and copies, `Module.to` swaps tensors in place, and backward runs on the calling thread.
The device stays registered as the process's accelerator, so give it a process of its own.

Its type is "pretend", so branches on "cuda" are not taken: it computes in float32, without
autocast's casts; its memory is taken to be 8 GB; and there are no CUDA graphs, streams or device
generators. It says nothing about time, or about the CUDA kernels themselves.
"""

import functools
import sys
import traceback
from collections import Counter
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor
from torch.optim import optimizer
from torch.utils import _foreach_utils, backend_registration
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only

import rdfml_ext as rx
from rdfml_ext.ops import _backend

NAME = "pretend"

_COPIES = {"_to_copy", "copy_"}
_INDEXING = {"index", "index_put", "index_put_", "_index_put_impl_"}
_FREE = {"empty", "empty_like", "empty_strided", "new_empty", "new_empty_strided", "_unsafe_view"}
_STATUS_CHECKS = {"_linalg_check_errors", "_linalg_eigh", "_linalg_svd", "linalg_pinv"}
_VALUE_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


@dataclass
class Counts:
    launches: Counter[str] = field(default_factory=Counter)
    syncs: Counter[str] = field(default_factory=Counter)


_open: list[Counts] = []
_lacks_float64 = False


@contextmanager
def counting() -> Iterator[Counts]:
    _open.append(Counts())
    try:
        yield _open[-1]
    finally:
        _open.pop()


class DeviceTensor(Tensor):
    """Claims to be on the device. Its values are in `host`."""

    host: Tensor
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, host: Tensor) -> "DeviceTensor":
        layout = host.shape, host.stride(), host.storage_offset()
        self = Tensor._make_wrapper_subclass(cls, *layout, dtype=host.dtype, device=f"{NAME}:0")
        self.host = host
        return self

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})

    def tolist(self) -> Any:
        return self.cpu().tolist()

    def numpy(self, *, force: bool = False) -> Any:
        if not force:
            raise TypeError(f"can't convert a {NAME} tensor to numpy: use Tensor.cpu() first")
        return self.detach().cpu().numpy()

    def __format__(self, spec: str) -> str:
        return format(self.detach().cpu(), spec)

    def __repr__(self) -> str:
        return f"DeviceTensor({self.detach().cpu()})"


class _Mode(TorchDispatchMode):
    """Sees the factories and copies too, which have no device tensor among their arguments."""

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return _run(op, args, kwargs or {})


def _run(op: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    name = op.overloadpacket.__name__
    if name == "_pin_memory":
        return args[0].clone()
    if name == "is_pinned":
        return False
    if kwargs.get("pin_memory"):
        kwargs = {**kwargs, "pin_memory": False}
    from_device = any(isinstance(leaf, DeviceTensor) for leaf in tree_leaves((args, kwargs)))
    to_device = kwargs["device"].type == NAME if kwargs.get("device") else from_device
    if not (from_device or to_device):
        return op(*args, **kwargs)
    if torch._C._dispatch_has_kernel_for_dispatch_key(op.name(), "CompositeImplicitAutograd"):
        with _Mode():  # Inference mode hands these over whole.
            return op.decompose(*args, **kwargs)

    named = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    if name in _COPIES:
        ends = from_device, to_device
        if name == "copy_":
            ends = tuple(isinstance(tensor, DeviceTensor) for tensor in args[:2])
        syncs = int(ends[0] != ends[1] and not named.get("non_blocking"))
    else:
        if from_device and not name.endswith("_like") and not name.startswith("new_"):
            _check_one_device(op, name, named)
        if named.get("generator") is not None:
            raise RuntimeError(f"{op}: expected a '{NAME}' generator, but found a 'cpu' one")
        syncs = _syncs(op, name, named)
    is_view = op.is_view or torch.Tag.inplace_view in op.tags
    for counts in _open:
        if not (is_view or name in _FREE or name == "_local_scalar_dense"):
            counts.launches[f"{op.namespace}::{name}"] += kernels_of(op, args, kwargs)
        if syncs:
            counts.syncs[f"{_caller()} {name}"] += syncs

    host_args, host_kwargs = tree_map_only(DeviceTensor, lambda t: t.host, (args, kwargs))
    if kwargs.get("device") and to_device:
        host_kwargs["device"] = torch.device("cpu")
    result = op(*host_args, **host_kwargs)
    if (
        _lacks_float64
        and to_device
        and any(getattr(t, "dtype", None) is torch.float64 for t in tree_leaves(result))
    ):
        raise TypeError(f"{op}: the device has no float64 ({_caller()})")
    if name == "copy_":
        return args[0]
    if not to_device or result is None:
        return result
    return return_and_correct_aliasing(
        op, args, kwargs, tree_map_only(Tensor, DeviceTensor, result)
    )


def kernels_of(op: Any, args: Any, kwargs: dict[str, Any]) -> int:
    """ops/test_launches.py holds these numbers to the emulated CUDA source."""
    if op.namespace != "rdfml":
        return 1
    given = dict(zip((a.name for a in op._schema.arguments), args, strict=False)) | kwargs
    match op.overloadpacket.__name__:
        case "norm_act":
            return 3 if given["training"] else 1 + given["with_stats"]
        case "norm_act_backward":
            reduces = given["training"] or given["for_affine"]
            return 2 * reduces + (given["for_x"] or given["for_residual"])
        case "proto_backward":
            return 1 + (given["prototypes"].shape[1] > 5) + given["labels"].is_floating_point()
        case "pgd_step" | "pgd_step_into":  # An L2 step of large images clears counters too.
            return 1
        case "sample_moments":
            return 1 if given["x"].stride(1) == 1 else 2
        case name:
            return {"moments": 2, "bn_stat_loss": 3, "proto": 2}.get(name, 1)


def _check_one_device(op: Any, name: str, named: dict[str, Any]) -> None:
    for argument in op._schema.arguments:
        if name in _INDEXING and argument.name == "indices":
            continue
        strict = argument.is_write or op.namespace == "rdfml"
        for leaf in tree_leaves(named.get(argument.name)):
            if isinstance(leaf, Tensor) and leaf.is_cpu and (leaf.dim() or strict):
                raise RuntimeError(
                    f"{op}: expected all tensors on one device, but {argument.name} is on the CPU"
                )


def _syncs(op: Any, name: str, named: dict[str, Any]) -> int:
    if name in _INDEXING:
        indices = [index for index in named["indices"] if index is not None]
        masks = [index.dtype == torch.bool for index in indices]
        if masks == [True] and "values" in named and named["values"].is_cpu:
            return int(indices[0].is_cpu)  # CUDA makes this a masked_fill_.
        return sum(index.is_cpu or mask for index, mask in zip(indices, masks, strict=True))
    if op.namespace == "rdfml":
        return int(named.get("check_labels", False))
    by_value = not _VALUE_DEPENDENT.isdisjoint(op.tags) and named.get("output_size") is None
    return int(by_value or name in _STATUS_CHECKS)


def _caller() -> str:
    root = Path(rx.__file__).parent
    for frame, line in traceback.walk_stack(sys._getframe()):
        if (path := Path(frame.f_code.co_filename)).is_relative_to(root):
            return f"{path.relative_to(root)}:{line}"
    return "(outside the library)"


class _Module(backend_registration._DummyBackendModule):
    def get_amp_supported_dtype(self) -> list[torch.dtype]:
        return []


@functools.cache
def _register() -> None:
    backend_registration._setup_privateuseone_for_python_backend(NAME, _Module())
    optimizer._foreach_supported_types.append(DeviceTensor)
    _foreach_utils._foreach_supported_types.append(DeviceTensor)


@contextmanager
def pretend_device(like_mps: bool = False) -> Iterator[torch.device]:
    """With `like_mps` it has neither our kernels nor float64."""
    _register()
    with ExitStack() as stack:
        for get, put in (
            (torch._C._only_lift_cpu_tensors, torch._C._set_only_lift_cpu_tensors),
            (
                torch.__future__.get_swap_module_params_on_conversion,
                torch.__future__.set_swap_module_params_on_conversion,
            ),
        ):
            stack.callback(put, get())
            put(True)
        stack.enter_context(mock.patch.dict(globals(), _lacks_float64=like_mps))
        stack.enter_context(
            mock.patch.dict(_backend.absent_because, {} if like_mps else {NAME: None})
        )
        stack.enter_context(rx.use_backend("auto" if like_mps else "native"))
        stack.enter_context(torch.autograd.set_multithreading_enabled(False))
        stack.enter_context(_Mode())
        yield torch.device(NAME, 0)
