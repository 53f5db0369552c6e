"""Any classifier, as a function from images to logits."""

import functools
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.devices import eval_mode, without_weight_gradients
from rdfml_ext._support.errors import InputError
from rdfml_ext.nn.fusion import call_fused
from rdfml_ext.nn.outputs import tensors_in
from rdfml_ext.pool.heads import examine

Model = Callable[[Tensor], Any]


class Victim(nn.Module):
    """Gives a model's logits in at least float32, from whatever it returns.

    Args:
        dtype: That of the user's images. A 16-bit model gets its own instead.
    """

    def __init__(self, model: Model, dtype: torch.dtype) -> None:
        super().__init__()
        self._call = functools.partial(model)  # Not a submodule, whatever it is.
        # A bound method, such as `model.forward_logits`, still has a module to be careful with.
        owner = model if isinstance(model, nn.Module) else getattr(model, "__self__", None)
        self.module = owner if isinstance(owner, nn.Module) else nn.Identity()
        weights = {p.dtype for p in self.module.parameters() if p.is_floating_point()}
        narrow = len(weights) == 1 and weights <= {torch.float16, torch.bfloat16}
        self.dtype = weights.pop() if narrow else dtype
        self._key: str | int | None = None

    def forward(self, images: Tensor) -> Tensor:
        images = images.to(self.dtype)
        outputs = tensors_in(call_fused(self._call.func, images))
        if self._key is None and len(outputs) > 1:
            with torch.no_grad(), eval_mode(self.module):
                self._key = examine(self.module, lambda: self._call(images), logits=True).output
        logits = next(iter(outputs.values())) if self._key is None else outputs[self._key]
        return logits.to(torch.promote_types(logits.dtype, torch.float32))

    @contextmanager
    def borrowed(self, keep_mode: bool) -> Iterator[None]:
        """No weight gets a gradient, and afterwards the model's mode and buffers are as before."""
        with ExitStack() as stack:
            stack.enter_context(torch.inference_mode(False))
            stack.enter_context(without_weight_gradients(self.module))
            if not keep_mode:
                stack.enter_context(eval_mode(self.module))
            layers = (layer for layer in self.module.modules() if layer.training)
            # `.data`, since a graph that the caller has built may have saved these buffers.
            if buffers := [b.data for layer in layers for b in layer.buffers(recurse=False)]:
                stack.callback(torch._foreach_copy_, buffers, [b.clone() for b in buffers])
            yield


def by_class(logits: Tensor) -> Tensor:
    """(N, classes). A single logit is class 1's, against zero for class 0."""
    if logits.dim() == 1 or logits.shape[1:] == (1,):
        return F.pad(logits.view(-1, 1), (1, 0))
    if logits.dim() != 2:
        raise InputError(f"the model must give (N, classes) logits, not {tuple(logits.shape)}")
    return logits
