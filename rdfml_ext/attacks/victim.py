"""Any classifier, as a function from images to logits."""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_pre_hook

from rdfml_ext._support.devices import eval_mode, without_weight_gradients
from rdfml_ext._support.errors import InputError
from rdfml_ext.nn.fusion import call_fused
from rdfml_ext.nn.outputs import tensors_in
from rdfml_ext.pool.heads import examine

Model = Callable[[Tensor], Any]

# Of the logits' length. Rounding moves an image's logits far less when its batch changes.
_BATCH_EFFECT = {torch.float32: 1e-3, torch.float64: 1e-6}
_BATCH_EFFECT_IN_16_BITS = 5e-2


class Victim(nn.Module):
    """Gives a model's logits in at least float32, from whatever it returns.

    Args:
        dtype: That of the user's images. A 16-bit model gets its own instead.
        episodes: The (tasks, queries) that the model wants its images' first axis split into.

    Attributes:
        needs_whole_batch: Whether an image's logits depend on its batch, once `probe` has run.
    """

    def __init__(self, model: Model, dtype: torch.dtype, episodes: tuple[int, ...] = ()) -> None:
        super().__init__()
        self._call = functools.partial(call_fused, model)  # Not a submodule, whatever it is.
        # A bound method, such as `model.forward_logits`, still has a module to be careful with.
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        self._is_function = not isinstance(owner, nn.Module)
        self.module = owner if isinstance(owner, nn.Module) else nn.Identity()
        weights = {p.dtype for p in self.module.parameters() if p.is_floating_point()}
        narrow = len(weights) == 1 and weights <= {torch.float16, torch.bfloat16}
        self.dtype = weights.pop() if narrow else dtype
        self.needs_whole_batch = bool(episodes)
        self._episodes = episodes
        self._key: str | int | None = None
        self._search_for_modules = ExitStack()

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype)
        images = images.unflatten(0, self._episodes) if self._episodes else images
        with self._search_for_modules:  # It ends with the first call.
            outputs = tensors_in(self._call(images))
        if self._key is None and len(outputs) > 1:
            with torch.no_grad(), eval_mode(self.module):
                self._key = examine(self.module, lambda: self._call(images), logits=True).output
        logits = next(iter(outputs.values())) if self._key is None else outputs[self._key]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    def probe(self, images: Tensor, logits: Tensor) -> None:
        """Find out whether the model may be given parts of the batch that gave these logits."""
        if self.needs_whole_batch or len(images) == 1:
            return
        self.needs_whole_batch = True
        if logits.dim() > 2:
            return
        try:
            alone = self(images[-1:]).flatten()
        except Exception:  # A head that reshapes its batch into episodes fails in its own way.
            return
        together = logits[-1].flatten()
        narrow = self.dtype not in _BATCH_EFFECT or torch.is_autocast_enabled(images.device.type)
        slack = (
            _BATCH_EFFECT_IN_16_BITS if narrow else _BATCH_EFFECT[self.dtype]
        ) * together.norm()
        differs = alone.shape != together.shape or (alone - together).norm() > slack
        self.needs_whole_batch = bool(differs)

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
            borrow(self.module)
            stack.enter_context(self._search_for_modules)
            if self._is_function:
                self._search_for_modules.enter_context(register_module_forward_pre_hook(borrow))
            yield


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
    """(N, classes). A single logit is class 1's, against zero for class 0.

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
