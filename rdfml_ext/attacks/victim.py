"""Any classifier, as a function from images to logits."""

import functools
import gc
import itertools
import operator
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from types import FunctionType, MethodType
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rdfml_ext._support.devices import eval_mode, without_weight_gradients
from rdfml_ext._support.errors import InputError
from rdfml_ext.fusion import call_fused
from rdfml_ext.nn.logits import Run, logits_getter
from rdfml_ext.nn.outputs import tensors_in
from rdfml_ext.pool.heads import examine

Model = Callable[[Tensor], Any]

# Of the largest logit. Rounding moves an image's logits far less when its batch changes.
_BATCH_EFFECT = {torch.float32: 1e-3, torch.float64: 1e-6}
_BATCH_EFFECT_IN_16_BITS = 5e-2
_MOST_SEARCHED = 64  # items of a list, for modules


class Victim(nn.Module):
    """Gives a model's logits in at least float32, from whatever it returns.

    Args:
        dtype: That of the user's images. A 16-bit model gets its own instead.
        episodes: The (tasks, queries) that the model wants its images' first axis split into.
        raw: Leave a final softmax or sigmoid as it is.

    Attributes:
        needs_whole_batch: Whether an image's logits depend on its batch, once `probe` has run.
    """

    def __init__(
        self, model: Model, dtype: torch.dtype, episodes: tuple[int, ...] = (), raw: bool = False
    ) -> None:
        super().__init__()
        self._call = functools.partial(call_fused, model)  # Not a submodule, whatever it is.
        self._is_function = not isinstance(model, nn.Module)
        self.module = model if isinstance(model, nn.Module) else nn.ModuleList(_modules_in(model))
        owner = getattr(model, "__self__", model)
        own = owner.parameters() if isinstance(owner, nn.Module) else ()
        weights = {p.dtype for p in own if p.is_floating_point()}
        narrow = len(weights) == 1 and weights <= {torch.float16, torch.bfloat16}
        self.dtype = weights.pop() if narrow else dtype
        self.needs_whole_batch = bool(episodes)
        self._episodes = episodes
        self._key: str | int | None = None
        self._get_logits: Callable[[Run], Tensor] | None = operator.call if raw else None
        self._search_for_modules = ExitStack()

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype)
        images = images.unflatten(0, self._episodes) if self._episodes else images
        run = functools.partial(self._output, images)
        if self._get_logits is None:
            logits = run()
            self._get_logits = logits_getter(run, logits) or operator.call
            logits = logits if self._get_logits is operator.call else self._get_logits(run)
        else:
            logits = self._get_logits(run)
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def _output(self, images: Tensor) -> Tensor:
        with self._search_for_modules:  # It ends with the first call.
            outputs = tensors_in(self._call(images))
        if self._key is None and len(outputs) > 1:
            with torch.no_grad(), eval_mode(self.module):
                self._key = examine(self.module, lambda: self._call(images), logits=True).output
        return next(iter(outputs.values())) if self._key is None else outputs[self._key]

    def _differ(self, first: Tensor, second: Tensor) -> bool:
        narrow = self.dtype not in _BATCH_EFFECT or torch.is_autocast_enabled(first.device.type)
        slack = _BATCH_EFFECT_IN_16_BITS if narrow else _BATCH_EFFECT[self.dtype]
        first, second = (one.flatten().nan_to_num(0, 0, 0) for one in (first, second))
        return first.shape != second.shape or bool(
            (first - second).abs().max() > slack * second.abs().max()
        )

    def probe(self, images: Tensor, logits: Tensor) -> None:
        """Find out whether the model may be given parts of the batch that gave these logits.

        A model that gives other logits each time is refused, since no success against it would
        last.
        """
        if not self.needs_whole_batch and logits.dim() <= 2:
            with suppress(
                Exception
            ):  # A head that reshapes its batch into episodes fails in its own way.
                if not self._differ(self(images[-1:]), logits[-1]):
                    return
        if self._differ(self(images), logits):
            raise InputError(
                "the model is random: two calls on the same images disagree, so no attack's count "
                "would be true. Put it in eval mode, or fix or average its noise"
            )
        self.needs_whole_batch = len(images) > 1 or self.needs_whole_batch

    @contextmanager
    def borrowed(self, keep_mode: bool) -> Iterator[None]:
        """No weight gets a gradient, and afterwards the model's mode and buffers are as before.

        If the model is a plain function, that holds for each module that its first call calls.
        """
        thread, known = threading.get_ident(), set[int]()

        def borrow(module: nn.Module, *_: Any) -> None:
            if torch.compiler.is_compiling() or threading.get_ident() != thread:
                return
            if id(module) not in known and module is not self:
                known.update(map(id, module.modules()))
                stack.enter_context(_borrowed(module, keep_mode))

        with torch.inference_mode(False), ExitStack() as stack:
            for module in self.module.children() if self._is_function else [self.module]:
                borrow(module)
            stack.enter_context(self._search_for_modules)
            if self._is_function:
                self._search_for_modules.enter_context(register_module_forward_pre_hook(borrow))
            yield


def _modules_in(value: Any, depth: int = 4) -> Iterator[nn.Module]:
    """Find the modules that a method, a partial, a closure or a plain object holds."""
    inner: Iterable[Any] = ()
    if isinstance(value, nn.Module):
        yield value
    elif isinstance(value, MethodType):
        inner = [value.__self__]
    elif isinstance(value, functools.partial):
        inner = value.func, *value.args, *value.keywords.values()
    elif isinstance(value, FunctionType):
        named = (value.__globals__.get(name) for name in value.__code__.co_names)
        inner = (
            *(c for cell in value.__closure__ or () for c in gc.get_referents(cell)),
            *(value.__defaults__ or ()),
            *named,
        )
        inner = [
            one
            for one in inner
            if not isinstance(one, FunctionType) or one.__globals__ is value.__globals__
        ]
    elif isinstance(value, list | tuple | dict):
        inner = itertools.islice(
            value.values() if isinstance(value, dict) else value, _MOST_SEARCHED
        )
    elif callable(value) and not isinstance(value, type):
        inner = getattr(value, "__dict__", {}).values()
    for item in inner if depth else ():
        yield from _modules_in(item, depth - 1)


@contextmanager
def _borrowed(module: nn.Module, keep_mode: bool) -> Iterator[None]:
    with ExitStack() as stack:
        stack.enter_context(without_weight_gradients(module))
        if not keep_mode:
            stack.enter_context(eval_mode(module))
        layers = (layer for layer in module.modules() if layer.training)
        # `.data`, since a graph that the caller has built may have saved these buffers.
        if buffers := [b.data for layer in layers for b in layer.buffers(recurse=False)]:
            stack.callback(torch._foreach_copy_, buffers, [b.clone() for b in buffers])
        yield


def by_class(logits: Tensor, images: int | None = None) -> Tensor:
    """Give (N, classes) logits. A single logit is class 1's, against zero for class 0.

    Args:
        images: Their number, by which (tasks, queries, classes) logits are recognised.
    """
    if logits.dim() == 3 and logits.shape[0] * logits.shape[1] == images:
        logits = logits.flatten(0, 1)
    if logits.dim() == 1 or logits.shape[1:] == (1,):
        return F.pad(logits.view(-1, 1), (1, 0))
    if logits.dim() != 2:
        raise InputError(
            "the model must give (N, classes) or (tasks, queries, classes) logits, "
            f"not {tuple(logits.shape)}"
        )
    return logits
