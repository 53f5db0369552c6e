"""The mode that sees a model's calls, and gathers them into patterns."""

import threading
import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Self, TypeGuard

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.overrides import TorchFunctionMode

from rdfml_ext.nn.fusion import calls
from rdfml_ext.nn.fusion.pending import Chain, Listener, Normalisation, Pending
from rdfml_ext.ops import channel_moments
from rdfml_ext.ops._backend import kernels_are_usable, runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops.conv import conv2d
from rdfml_ext.ops.reference import BatchNorm, Tail

_FLOATS = {torch.float32, torch.bfloat16, torch.float16, torch.float64}
_PLAIN_TYPES = {Tensor}


class _Active(threading.local):
    mode: "Fusion | None" = None


_active = _Active()


class Fusion(TorchFunctionMode):
    """Any call that extends no pattern first has everything that is pending computed.

    Each rule gives the call's result, or None to leave the call to torch.

    Attributes:
        changed_layout: Whether images were made channels-last that would not have been.
        witness: If set, it is told of each convolution, each fused chain and each other function.
    """

    def __init__(self) -> None:
        super().__init__()
        self.changed_layout = False
        self.witness: Callable[[Any], None] | None = None
        self._newest: dict[Normalisation, Pending] = {}
        self._extended: list[weakref.ref[Pending]] = []  # Computed only if someone holds them.
        self._requests: list[tuple[Tensor, Listener]] = []

    def __enter__(self) -> Self:
        _active.mode = self
        return super().__enter__()

    def __exit__(self, *error: Any) -> None:
        _active.mode = None
        super().__exit__(*error)
        self.settle()

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if func in calls.QUESTIONS or torch.compiler.is_compiling():
            return func(*args, **kwargs)
        read = calls.READERS.get(func)
        if read is not None and _PLAIN_TYPES.issuperset(types) and _saves_plainly():
            call = read(*args, **kwargs)
            if call is not None and (result := _RULES[type(call)](self, call)) is not None:
                return result
        self.settle()
        if self.witness is not None:
            self.witness(func)
        if self.changed_layout and func in calls.BY_STRIDES and args:
            return _as_if_contiguous(func, *args, **kwargs)
        return func(*args, **kwargs)

    def settle(self) -> None:
        """Compute all that is pending."""
        while self._newest:
            self._force(next(iter(self._newest.values())))
        while self._extended:
            self._force(self._extended.pop()())
        while self._requests:
            x, listener = self._requests.pop()
            listener(torch.stack(channel_moments(x)).double())

    def request_moments(self, x: Tensor, listener: Listener) -> None:
        self._requests.append((x, listener))

    def _force(self, tensor: Any) -> None:
        if type(tensor) is Pending:
            if self._newest.get(tensor.chain.start) is tensor:
                del self._newest[tensor.chain.start]
            tensor.resolve()

    def _convolve(self, call: calls.Convolve) -> Tensor | None:
        x, weight, bias, geometry = call
        self._force(x)
        self._force(weight)
        if not (_is_dense(weight) and _is_dense(x) and runs_natively(x)):
            return None
        if x.stride(1) != 1:
            self.changed_layout |= weight.stride(1) != 1 or weight.is_contiguous()
            x = x.to(memory_format=torch.channels_last)
        if self.witness is not None:
            self.witness(call)
        return conv2d(x, weight, bias, geometry)

    def _normalise(self, call: calls.Normalise) -> Tensor | None:
        x, norm = call
        self._force(x)
        if not (_is_dense(x) and _fits(norm, x) and runs_natively(x)):
            return None
        if norm.training and self._is_awaited(norm.running_mean):
            self.settle()
        self.changed_layout |= x.stride(1) != 1
        listeners = []
        while self._requests and self._requests[-1][0] is x:
            listeners.append(self._requests.pop()[1])
        start = Normalisation(x, norm, listeners, torch.is_grad_enabled(), self.witness)
        self._newest[start] = result = Pending.of(Chain(start))
        return result

    def _is_awaited(self, running_mean: Tensor | None) -> bool:
        held = [*self._newest.values(), *(reference() for reference in self._extended)]
        return running_mean is not None and any(
            type(one) is Pending and one.chain.start.norm.running_mean is running_mean
            for one in held
        )

    def _add(self, call: calls.Add) -> Tensor | None:
        x, other, inplace = call
        if inplace and isinstance(other, int) and x.dtype == torch.long:  # BatchNorm's counter.
            return x.add_(other)
        if not inplace and not _takes_residual(x):
            x, other = other, x
        if x is other or not _takes_residual(x) or not isinstance(other, Tensor):
            return None
        self._force(other)
        if (other.shape, other.dtype, other.device) != (x.shape, x.dtype, x.device):
            return None
        return self._extend(x, Chain(x.chain.start, other), inplace)

    def _activate(self, call: calls.Activate) -> Tensor | None:
        x, slope, cap, inplace, smooth = call
        if not _is_open(x) or x.chain.tail.activates:
            return None
        start, residual, tail = x.chain
        # The kernels activate before they pool, which is the same only if both keep the order.
        if tail.average or (smooth and (tail.window > 1 or residual is not None)):
            return None
        chain = Chain(start, residual, tail._replace(slope=slope, cap=cap, smooth=smooth))
        return self._extend(x, chain, inplace)

    def _pool(self, call: calls.Pool) -> Tensor | None:
        x, window, padding, average = call
        if not _is_open(x) or x.chain.tail.window > 1 or min(x.shape[2:]) < window:
            return None
        start, residual, tail = x.chain
        if residual is not None if average else tail.smooth:
            return None
        tail = tail._replace(window=window, padding=padding, average=average)
        return self._extend(x, Chain(start, residual, tail), False)

    def _extend(self, old: Pending, chain: Chain, inplace: bool) -> Tensor:
        if inplace:
            old.replace(chain)
            return old
        if (newest := self._newest.get(chain.start)) is not None:
            self._extended.append(weakref.ref(newest))
        self._newest[chain.start] = result = Pending.of(chain)
        return result


_RULES: dict[type, Callable[[Fusion, Any], Tensor | None]] = {
    calls.Convolve: Fusion._convolve,
    calls.Normalise: Fusion._normalise,
    calls.Add: Fusion._add,
    calls.Activate: Fusion._activate,
    calls.Pool: Fusion._pool,
}


def is_channels_last(x: Tensor) -> bool:
    return x.is_contiguous(memory_format=torch.channels_last) and not x.is_contiguous()


def _as_if_contiguous(func: Any, x: Tensor, *args: Any, **kwargs: Any) -> Any:
    if func is not Tensor.view:
        return func(x.contiguous() if is_channels_last(x) else x, *args, **kwargs)
    try:
        return x.view(*args, **kwargs)
    except RuntimeError:
        if type(x) is Tensor and x._base is None:  # So that writing to the view still reaches x.
            x.data = x.data.contiguous()
        return x.contiguous().view(*args, **kwargs)


def _saves_plainly() -> bool:
    """Checkpointing runs a part again outside the mode, and it must then save the same tensors."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True) is None


def _is_dense(x: Any) -> bool:
    """Whether it is four-dimensional floats, and not sharded, quantised, sparse or empty."""
    if not isinstance(x, Tensor) or hasattr(type(x), "__tensor_flatten__") or x.is_nested:
        return False
    return x.dtype in _FLOATS and x.layout is torch.strided and x.dim() == 4 and x.numel() > 0


def _fits(norm: BatchNorm, x: Tensor) -> bool:
    """Whatever does not goes to torch, which computes it or names the mistake."""
    wanted, (mean, var) = ((x.shape[1],), acc_dtype(x), x.get_device()), norm[2:4]
    for tensor in norm[:4]:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.get_device()) != wanted:
            return False
    if norm.training and x.numel() == x.shape[1]:
        return False
    if mean is None or var is None:
        return norm.training and mean is var
    return mean.stride() == var.stride() == (1,) and not (mean.requires_grad or var.requires_grad)


def _is_open(x: Any) -> TypeGuard[Pending]:
    """Whether it is a pending result that the next call may still join."""
    if type(x) is not Pending or x.value is not None:
        return False
    return x.chain.start.grad_enabled == torch.is_grad_enabled()


def _takes_residual(x: Any) -> TypeGuard[Pending]:
    return _is_open(x) and x.chain.residual is None and x.chain.tail == Tail()


def _gains(model: nn.Module) -> bool:
    """Transformers have nothing to fuse, and a compiled part is better left to its compiler."""
    found = False
    for layer in model.modules():
        compiled = layer._compiled_call_impl is not None or "dynamo_ctx" in vars(layer)
        if compiled or isinstance(layer, torch.jit.ScriptModule):
            return False
        if not found:
            overlaps = isinstance(layer, nn.Conv2d) and layer.kernel_size > layer.stride
            found = overlaps or isinstance(layer, _BatchNorm)
    return found


def fusing(model: nn.Module | None = None) -> AbstractContextManager[Fusion | None]:
    """A block in which calls are fused, unless `model` is given and has nothing to gain."""
    if torch.compiler.is_compiling() or _active.mode is not None or not kernels_are_usable():
        return nullcontext()
    return Fusion() if model is None or _gains(model) else nullcontext()


def request_moments(x: Tensor, listener: Listener) -> bool:
    """Have the BatchNorm that is about to read `x` measure it too. False if nothing is fusing."""
    if torch.compiler.is_compiling() or (mode := _active.mode) is None or not _saves_plainly():
        return False
    mode.request_moments(x, listener)
    return True


def settle() -> None:
    """Compute whatever this thread has pending."""
    if not torch.compiler.is_compiling() and _active.mode is not None:
        with torch._C.DisableTorchFunction():
            _active.mode.settle()
