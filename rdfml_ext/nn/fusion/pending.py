"""A BatchNorm's result that has not been computed yet, and what has been done to it since."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from rdfml_ext.ops import reference
from rdfml_ext.ops._native import needs_grad, reference_gradients
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm, Tail

Listener = Callable[[Tensor], None]  # of the (2, C) moments of a BatchNorm's input


@dataclass(eq=False)
class Normalisation:
    """One call of BatchNorm. Its effects happen once, however many results are made from it."""

    x: Tensor
    norm: BatchNorm
    listeners: list[Listener]
    grad_enabled: bool
    on_run: Callable[["Chain"], None] | None


class Chain(NamedTuple):
    start: Normalisation
    residual: Tensor | None = None
    tail: Tail = Tail()

    def inputs(self) -> tuple[Tensor | None, ...]:
        return self.start.x, self.residual, self.start.norm.weight, self.start.norm.bias

    def run(self) -> Tensor:
        start = self.start
        if start.grad_enabled != torch.is_grad_enabled():
            with torch.set_grad_enabled(start.grad_enabled):
                return self.run()
        y, stats = norm_act(start.x, start.norm, self.residual, self.tail, bool(start.listeners))
        if start.norm.training:
            start.norm = start.norm._replace(running_mean=None, running_var=None)
        while start.listeners:
            start.listeners.pop()(stats)
        if start.on_run is not None:
            start.on_run(self)
        return y


class Pending(Tensor):
    """Stands for the result of `chain`. `resolve` turns this very object into that result."""

    chain: Chain
    value: Tensor | None  # Set on what is left over by `_become`, which C++ code may still hold.
    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    @staticmethod
    def of(chain: Chain) -> "Pending":
        inputs = chain.inputs()
        return _Promise.apply(chain, *inputs) if needs_grad(*inputs) else _placeholder(chain)

    def replace(self, chain: Chain) -> None:
        """Stand for a longer chain from now on, as after an operation in place."""
        if chain.residual is not self.chain.residual:
            return _become(self, Pending.of(chain))
        self.chain = chain
        if self.grad_fn is not None:
            self.grad_fn.chain = chain  # type: ignore[attr-defined]

    def resolve(self) -> None:
        result = self.chain.run()
        if self.value is not None:  # Unseen code has it, and may have changed it in place.
            result.data = self.value
        _become(self, result)

    @classmethod
    def __torch_dispatch__(  # type: ignore[override]
        cls, op: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        """Reached by code that the mode cannot see, such as TorchScript."""

        def value(pending: Pending) -> Tensor:
            if pending.value is None:
                chain = pending.chain
                pending.value = norm_act(chain.start.x.detach(), *_constant(chain))[0]
            return pending.value

        args, kwargs = tree_map_only(Pending, value, (args, kwargs or {}))
        return op(*args, **kwargs)


def _constant(chain: Chain) -> tuple[BatchNorm, Tensor | None, Tail]:
    """The arguments after x, with nothing to update and nothing to differentiate."""
    norm = chain.start.norm
    if norm.training:
        norm = norm._replace(running_mean=None, running_var=None)
    return tree_map_only(Tensor, Tensor.detach, (norm, chain.residual, chain.tail))


def _placeholder(chain: Chain) -> Pending:
    x = chain.start.x
    _, channels, height, width = shape = chain.tail.shape(x.shape)
    strides = height * width * channels, 1, width * channels, channels
    self: Any = Tensor._make_wrapper_subclass(
        Pending, shape, strides, dtype=x.dtype, device=x.device
    )
    self.chain, self.value = chain, None
    return self


def _become(target: Tensor, value: Tensor) -> None:
    """Make the object `target` be `value`, for all who hold it.

    This is `torch.utils.swap_tensors`, which refuses a tensor that anything else refers to.
    """
    target.__class__, value.__class__ = value.__class__, target.__class__
    target.__dict__, value.__dict__ = value.__dict__, target.__dict__
    torch._C._swap_tensor_impl(target, value)
    if isinstance(value, Pending):
        value.value = target


class _Promise(torch.autograd.Function):
    """Gives a Pending its place in the graph.

    It is used only if a custom autograd function or TorchScript takes the Pending as an input,
    since those link to its node before any mode hears of them.
    """

    @staticmethod
    def forward(ctx: Any, chain: Chain, *_: Tensor | None) -> Tensor:
        ctx.chain = chain
        return _placeholder(chain)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        inputs, (norm, _, tail) = ctx.chain.inputs(), _constant(ctx.chain)
        given = {place: tensor for place, tensor in enumerate(inputs) if tensor is not None}

        def function(given: Any) -> Tensor:
            own = norm._replace(weight=given.get(2), bias=given.get(3))
            return reference.norm_act(given[0], own, given.get(1), tail)[0]

        grads = reference_gradients(function, (given,), grad)[0]  # type: ignore[arg-type]
        return None, *map(grads.get, range(len(inputs)))
