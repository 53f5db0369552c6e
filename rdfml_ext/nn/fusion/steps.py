"""The steps of a plan. Each looks at its tensors as it runs, and leaves to PyTorch what it must."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from rdfml_ext.nn.fusion.graph import Call, Value, replace
from rdfml_ext.nn.fusion.layout import (
    CHANNELS_LAST,
    CONTIGUOUS,
    Frame,
    entering,
    gradient_in,
    has_layout,
    is_ambiguous,
    is_images,
    suggested_layout,
    with_gradient_in,
)
from rdfml_ext.nn.fusion.patterns import Chain, Convolution
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import acc_dtype
from rdfml_ext.ops._native import needs_grad
from rdfml_ext.ops.conv import choose_kernel, convolve
from rdfml_ext.ops.conv_kernels import TORCH, Geometry, Shape
from rdfml_ext.ops.conv_norm_act import PendingConv, conv_norm_act
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm


class Step(Protocol):
    def run(self, frame: Frame) -> None: ...


class Fusion(NamedTuple):
    """A note that one of our kernels ran. A note of any other call is just its name."""

    weight: Tensor | None
    work: str


class AsItIs(NamedTuple):
    """The model's own call, on tensors that have the plain model's strides."""

    call: Call

    def run(self, frame: Frame) -> None:
        call = self.call
        result = call.function(*frame.plainly(call.args), **frame.plainly(call.kwargs))
        frame.values[call.result.index] = result
        if frame.notes is not None:
            frame.notes.append(call.name)


class InAnyLayout(NamedTuple):
    """The model's own call, of a function that does not care how its tensors lie."""

    call: Call

    def run(self, frame: Frame) -> None:
        call = self.call
        hidden = [value.index in frame.disguised for value in call.operands]
        if not any(hidden) or not (call.in_place or all(map(frame.is_contiguous, call.operands))):
            return AsItIs(call).run(frame)
        args, kwargs = replace((call.args, call.kwargs), Value, frame.held)
        result = call.function(*args, **kwargs)
        if isinstance(result, Tensor) and (hidden[0] or not call.in_place):
            frame.put(call.result, result, CONTIGUOUS)
        else:
            frame.values[call.result.index] = result
        if frame.notes is not None:
            frame.notes.append(call.name)


class Question(NamedTuple):
    call: Call

    def run(self, frame: Frame) -> None:
        call = self.call
        frame.values[call.result.index] = call.function(*replace(call.args, Value, frame.held))


class Convolve(NamedTuple):
    """A convolution on the fastest kernel for its shape.

    Attributes:
        watched: Whether other code may see the gradient of its input.
        then: The next step, if nothing else uses the result. The kernel may do its work too.
        reuse: Whether it may then write over that step's residual.
    """

    call: Call
    parts: Convolution
    watched: bool
    then: "Normalise | None" = None
    reuse: bool = False

    def run(self, frame: Frame) -> None:
        x = frame.held(self.parts.x)
        weight, bias = frame.plainly((self.parts.weight, self.parts.bias))
        geometry = self.geometry(weight) if is_images(x) and is_images(weight) else None
        if geometry is None or not isinstance(bias, Tensor | None) or not runs_natively(x):
            return AsItIs(self.call).run(frame)
        layout = self.layout(frame, x, weight)
        kernel = choose_kernel(x, weight, bias, geometry)
        # Only oneDNN is known to keep that layout for every shape that our kernels take. A map of
        # one pixel lies the same in both, so there a 1x1 weight must have it.
        is_pointwise = weight.shape[2:] == (1, 1) and suggested_layout(weight) is CHANNELS_LAST
        is_clear = x.shape[2:] != (1, 1) or is_pointwise
        foreseen = kernel is not None and torch.backends.mkldnn.enabled and is_clear
        if layout is CHANNELS_LAST and not foreseen:
            return AsItIs(self.call).run(frame)
        if frame.notes is not None:
            own = kernel not in (None, TORCH)
            frame.notes.append(Fusion(weight, f"{kernel.name} convolution") if own else "conv2d")  # type: ignore[union-attr]
        x = entering(x, layout, self.watched)
        if self.then is not None and kernel is not None and not needs_grad(x, weight, bias):
            pending = PendingConv(kernel, x, weight, bias, geometry)
            if self.then.run_as_epilogue(frame, pending, layout, self.reuse):
                return
        if kernel is None:
            weight = with_gradient_in(layout, weight) if needs_grad(weight) else weight
            y = torch.conv2d(x, weight, bias, *geometry)
        else:
            y = convolve(kernel, x, weight, bias, geometry, functools.partial(gradient_in, layout))
        frame.put(self.call.result, y, layout)

    def layout(self, frame: Frame, x: Tensor, weight: Tensor) -> torch.memory_format:
        """That of the plain result."""
        if suggested_layout(weight) is CHANNELS_LAST:
            return CHANNELS_LAST
        return CONTIGUOUS if self.parts.x.index in frame.disguised else suggested_layout(x)

    def geometry(self, weight: Tensor) -> Geometry | None:
        if not self.parts.keeps_size:
            return self.parts.geometry
        height, width = weight.shape[2:]
        symmetric = height % 2 == width % 2 == 1
        return (
            self.parts.geometry._replace(padding=(height // 2, width // 2)) if symmetric else None
        )


def fits(norm: BatchNorm, shape: Shape, like: Tensor) -> bool:
    """Whatever does not goes to PyTorch, which computes it or names the mistake."""
    wanted = (shape[1],), acc_dtype(like), like.device
    for tensor in norm.weight, norm.bias, norm.running_mean, norm.running_var:
        if tensor is not None and (tensor.shape, tensor.dtype, tensor.device) != wanted:
            return False
    if norm.training and math.prod(shape) == shape[1]:
        return False
    mean, var = norm.running_mean, norm.running_var
    if mean is None or var is None:
        return norm.training and mean is var
    return mean.stride() == var.stride() == (1,) and not (mean.requires_grad or var.requires_grad)


class Normalise(NamedTuple):
    """A chain as one kernel.

    Attributes:
        measures: The calls of `BNStatLoss`'s hooks on its input, whose moments the kernel takes.
        watched: Whether other code may see the gradient of its input.
        otherwise: The same calls in smaller steps, for tensors that the kernel does not take.
        feeds_convolution: Whether only a convolution uses its result. The gradient of that is then
            a new tensor, which nothing else holds.
    """

    chain: Chain
    measures: Sequence[Call]
    watched: bool
    otherwise: Sequence[Step]
    feeds_convolution: bool = False

    def run(self, frame: Frame) -> None:
        calls, _, residual_value, tail = self.chain
        if frame.held(calls[-1].result) is not None:  # It ran as a convolution's epilogue.
            return
        x = frame.held(calls[0].args[0])
        norm = BatchNorm(*frame.plainly(tuple(self.chain.norm)))
        layout = self._layout(frame, x) if is_images(x) and fits(norm, x.shape, x) else None
        if layout is None or not runs_natively(x):
            for step in self.otherwise:
                step.run(frame)
            return
        listeners = self.listeners(frame, x)
        residual = None if residual_value is None else frame.held(residual_value)
        x = entering(x, layout, self.watched)
        y, moments = norm_act(x, norm, residual, tail, bool(listeners), self.feeds_convolution)
        for listener in listeners:
            listener(moments)
        self._keep(frame, y, layout, norm)

    def listeners(self, frame: Frame, x: Tensor) -> list[Callable[[Any], None]]:
        """Tell the hooks that it is about to run on `x`. Each result takes the moments."""
        hooks = (map(frame.held, call.args[1:]) for call in self.measures)
        return [hook.expect(layer, x) for hook, layer in hooks]

    def run_as_epilogue(
        self, frame: Frame, conv: PendingConv, layout: torch.memory_format, reuse: bool
    ) -> bool:
        """Whether it did, on a convolution whose plain result would have `layout`."""
        _, _, residual_value, tail = self.chain
        if self.measures or not conv.takes_epilogue(tail):
            return False
        norm, shape = BatchNorm(*frame.plainly(tuple(self.chain.norm))), conv.shape
        residual = None if residual_value is None else frame.held(residual_value)
        if norm.training or is_ambiguous(shape) or not fits(norm, shape, conv.x):
            return False
        if not self._takes_residual(frame, shape, conv.x, layout):
            return False
        if needs_grad(residual, norm.weight, norm.bias):
            return False
        self._keep(frame, conv_norm_act(conv, norm, residual, tail, reuse), layout, norm)
        return True

    def _keep(self, frame: Frame, y: Tensor, layout: torch.memory_format, norm: BatchNorm) -> None:
        last = self.chain.calls[-1]
        # Of two layouts that are the same in memory, an elementwise operator picks the first.
        if "pool" not in last.name and not last.in_place and y.is_contiguous():
            layout = CONTIGUOUS
        frame.put(last.result, y, layout)
        if frame.notes is not None:
            named_by = norm.running_mean if norm.weight is None else norm.weight
            frame.notes.append(Fusion(named_by, self.chain.describe()))

    def _layout(self, frame: Frame, x: Tensor) -> torch.memory_format | None:
        """That of the plain BatchNorm's result; or None if the rest of the chain does not suit."""
        calls, _, _, tail = self.chain
        contiguous = calls[0].args[0].index in frame.disguised or x.is_contiguous()
        layout = CONTIGUOUS if contiguous else suggested_layout(x)
        if min(x.shape[2:]) < tail.window - 2 * tail.padding:
            return None
        if layout is CHANNELS_LAST and is_ambiguous(x.shape):
            return None
        return layout if self._takes_residual(frame, x.shape, x, layout) else None

    def _takes_residual(
        self, frame: Frame, shape: Shape, like: Tensor, layout: torch.memory_format
    ) -> bool:
        """Whether there is none, or adding it changes neither shape, type nor layout."""
        if (residual := self.chain.residual) is None:
            return True
        other, wanted = frame.held(residual), (shape, like.dtype, like.device)
        if not is_images(other) or (other.shape, other.dtype, other.device) != wanted:
            return False
        if layout is CONTIGUOUS:
            return frame.is_contiguous(residual)
        return residual.index not in frame.disguised and has_layout(other, layout)
