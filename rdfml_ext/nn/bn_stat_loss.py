"""The BN-statistic loss of a whole model."""

from types import TracebackType
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm
from torch.utils.hooks import RemovableHandle

from rdfml_ext._support.errors import InputError
from rdfml_ext.nn.block import ConvBlock
from rdfml_ext.ops import bn_stat_loss


def has_bn_stats(module: nn.Module) -> bool:
    """Whether this is a BatchNorm layer with running statistics.

    The frozen kinds of torchvision, timm and Hugging Face share no base class, only buffers.
    """
    if not isinstance(module, _BatchNorm) and "BatchNorm" not in type(module).__name__:
        return False
    return all(
        isinstance(getattr(module, n, None), Tensor) for n in ("running_mean", "running_var")
    )


def _targets(layer: Any) -> tuple[Tensor, Tensor]:
    if layer.training:  # The layer is about to update them in place.
        return layer.running_mean.clone(), layer.running_var.clone()
    return layer.running_mean, layer.running_var


class BNStatLoss:
    """Sums `ops.bn_stat_loss` over every call of a BatchNorm layer in a model.

    Example:
        with BNStatLoss(model) as stats:
            logits = model(images)
            loss = F.cross_entropy(logits, targets) + stats.loss()

    Each call of the model starts a new sum, so one `with` block can hold a whole loop. Leaving it
    removes the hooks and drops the graph. Put the model in eval mode first: in train mode it
    overwrites the statistics that are the target.
    """

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._layers = [module for module in model.modules() if has_bn_stats(module)]
        if not self._layers:
            name = type(model).__name__
            if any(isinstance(module, _BatchNorm) for module in model.modules()):
                raise InputError(f"the BatchNorm layers of {name} keep no running statistics")
            raise InputError(f"{name} has no BatchNorm layer")
        self._handles: list[RemovableHandle] = []
        self._terms: list[Tensor] = []

    def __enter__(self) -> Self:
        if self._handles:
            raise RuntimeError("this BNStatLoss is already in use")
        self._handles = [self._model.register_forward_pre_hook(lambda *_: self._terms.clear())]
        modules = self._model.modules()
        blocks = [m for m in modules if isinstance(m, ConvBlock) and has_bn_stats(m.bn)]
        blocks = [block for block in blocks if not block.bn.training]
        self._handles += [block.register_stats_hook(self._add_stats) for block in blocks]
        self._handles += [
            layer.register_forward_pre_hook(self._add_input, with_kwargs=True)
            for layer in self._layers
            if not any(layer is block.bn for block in blocks)
        ]
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        for handle in self._handles:
            handle.remove()
        self._handles, self._terms = [], []

    def loss(self) -> Tensor:
        """The scalar sum for the model's latest call."""
        if not self._terms:
            raise RuntimeError("no BatchNorm layer has run: call the model inside the `with` block")
        return torch.stack(self._terms).sum()

    def _add_input(self, layer: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        x = args[0] if args else next(iter(kwargs.values()))
        self._terms.append(bn_stat_loss(x, *_targets(layer)))

    def _add_stats(self, layer: nn.Module, stats: Tensor) -> None:
        gaps = stats - torch.stack(_targets(layer))
        self._terms.append(torch.linalg.vector_norm(gaps, dim=1).sum())
