"""The BN-statistic loss of a whole model."""

import functools
import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm

from rdfml_ext._support.errors import InputError, check_choice, check_keys
from rdfml_ext.nn.fusion import request_moments, settle
from rdfml_ext.nn.hooks import TemporaryHooks
from rdfml_ext.ops import bn_stat_loss, channel_moments
from rdfml_ext.ops._checks import DISTANCES, acc_dtype

Distance = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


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
    if "_is_replica" in vars(layer):
        raise InputError(
            "under DataParallel each replica sees only part of the batch, so the BN loss would be "
            "wrong; use one device, or DistributedDataParallel with group="
        )
    if layer.training:  # The layer is about to update them in place.
        return layer.running_mean.clone(), layer.running_var.clone()
    return layer.running_mean, layer.running_var


@dataclass
class _Moments:
    """One rank's share of a layer's input. A fused layer fills in `stats` when it runs."""

    elements: int  # of each channel
    dtype: torch.dtype  # of the term
    targets: tuple[Tensor, Tensor]
    stats: Tensor = field(init=False)  # (2, C)

    def fill(self, stats: Tensor) -> None:
        self.stats = stats


def _of_all_ranks(own: list[_Moments], group: Any) -> list[Tensor]:
    """The whole batch's (2, C) moments for each layer, from one message.

    Other ranks' parts are constants, so a rank's gradient is that of its own images.
    """
    device, sizes = own[0].stats.device, [one.stats.shape[1] for one in own]
    rows = [
        torch.cat(
            [one.stats.double(), one.stats.new_full((1, n), one.elements, dtype=torch.float64)]
        ).to(device)
        for one, n in zip(own, sizes, strict=True)
    ]
    mine = torch.cat(rows, 1)
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, mine.detach(), group)
    parts[dist.get_rank(group)] = mine
    means, variances, counts = torch.stack(parts).unbind(1)
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    whole = torch.stack([mean, (shares * (variances + (means - mean).square())).sum(0)])
    return [part.to(one.stats) for part, one in zip(whole.split(sizes, 1), own, strict=True)]


class BNStatLoss:
    """Measures how far a batch's statistics are from those that each BatchNorm layer has stored.

    Example:
        with BNStatLoss(model) as stats:
            logits = model(images)
            loss = F.cross_entropy(logits, targets) + stats.loss()

    The loss is that of the latest forward pass, so one `with` block can hold a whole loop. A pass
    is a call of the model. It may also be a call of a part, such as `forward_features`, provided
    that the loss is read, or `reset` is called, before the next. Leaving the block removes the
    hooks and drops the graph. Put the model in eval mode first: in train mode it overwrites the
    statistics that are the target.

    Args:
        weights: A factor for each of some layers, by name. The others weigh one.
        distance: "l2" sums the norms of the gaps in mean and in variance, and "squared" their
            squares. Or give a function of (mean, var, running_mean, running_var) to a scalar.
        group: A process group, over whose ranks the batch is spread. All must read the loss, and
            all get the whole batch's, with the gradient of their own part of it.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, float] | None = None,
        distance: str | Distance = "l2",
        group: Any = None,
    ) -> None:
        self._layers = {name: m for name, m in model.named_modules() if has_bn_stats(m)}
        if not self._layers:
            name = type(model).__name__
            if any(isinstance(module, _BatchNorm) for module in model.modules()):
                raise InputError(f"the BatchNorm layers of {name} keep no running statistics")
            raise InputError(f"{name} has no BatchNorm layer")
        check_keys("BatchNorm layer in weights:", weights or {}, self._layers)
        if not callable(distance):
            check_choice("distance", distance, DISTANCES)
        self._model, self._weights = model, dict(weights or {})
        self._distance, self._group = distance, group
        self._hooks: TemporaryHooks | None = None
        self._depth = 0  # of calls of the model
        self.reset()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise RuntimeError("this BNStatLoss is already in use")
        self._hooks, self._depth, model = TemporaryHooks(), 0, self._model
        self._hooks.add(model.register_forward_pre_hook, self._begin_call)
        self._hooks.add(model.register_forward_hook, self._end_call, always_call=True)
        for name, layer in self._layers.items():
            hook = functools.partial(self._add_input, name)
            self._hooks.add(layer.register_forward_pre_hook, hook, with_kwargs=True)
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None
        self.reset()

    def reset(self) -> None:
        """Start a new sum. A call of the model does that by itself."""
        self._calls: list[tuple[str, Any]] = []  # Each layer's name, and its term or its _Moments.
        self._names: set[str] = set()
        self._complete = self._ambiguous = False

    def terms(self) -> dict[str, Tensor]:
        """Each layer's unweighted scalar, by name. A layer that ran twice has the sum of both."""
        terms: dict[str, Tensor] = {}
        for name, term in self._read():
            terms[name] = terms[name] + term if name in terms else term
        return terms

    def loss(self) -> Tensor:
        """The weighted sum of the terms."""
        calls, weights = self._read(), self._weights
        terms = [weights[name] * term if name in weights else term for name, term in calls]
        return torch.stack([term.to(terms[0].device) for term in terms]).sum()

    def _read(self) -> list[tuple[str, Tensor]]:
        if not self._calls:
            raise RuntimeError("no BatchNorm layer has run: call the model inside the `with` block")
        if self._ambiguous:
            raise InputError(
                f"the layer {self._calls[0][0]!r} ran again outside a call of the model, which "
                "could be one pass or two; call reset() between passes, or call the model itself"
            )
        if pending := [i for i, (_, one) in enumerate(self._calls) if isinstance(one, _Moments)]:
            settle()
            own = [self._calls[i][1] for i in pending]
            alone = self._group is None
            stats = [one.stats for one in own] if alone else _of_all_ranks(own, self._group)
            with torch.set_grad_enabled(any(one.requires_grad for one in stats)):
                terms = self._terms(own, stats)
            for i, term in zip(pending, terms, strict=True):
                self._calls[i] = self._calls[i][0], term
        self._complete = True
        return self._calls

    def _begin_call(self, *_: Any) -> None:
        if self._depth == 0 and not _in_backward():
            self.reset()
        self._depth += 1

    def _end_call(self, *_: Any) -> None:
        self._depth = max(0, self._depth - 1)
        self._complete = self._complete or self._depth == 0

    def _add_input(self, name: str, layer: nn.Module, args: Any, kwargs: dict[str, Any]) -> None:
        x, targets = args[0] if args else next(iter(kwargs.values())), _targets(layer)
        shape = x.shape
        moments = _Moments(math.prod(shape[:1] + shape[2:]), acc_dtype(x), targets)
        if len(shape) != 4 or not request_moments(x, moments.fill):
            if isinstance(self._distance, str) and self._group is None:
                return self._record(name, bn_stat_loss(x, *targets, self._distance))
            moments.fill(torch.stack(channel_moments(x)))
        self._record(name, moments)

    def _terms(self, layers: list[_Moments], stats: list[Tensor]) -> list[Tensor]:
        """Layers of one width are measured together, which takes far fewer launches."""
        if callable(distance := self._distance):
            pairs = ((own.to(one.dtype), one) for one, own in zip(layers, stats, strict=True))
            return [_scalar(distance(own[0], own[1], *one.targets)) for own, one in pairs]
        alike: dict[Any, list[int]] = {}
        for i, own in enumerate(stats):
            alike.setdefault((own.shape, own.device, layers[i].dtype), []).append(i)
        terms: dict[int, Tensor] = {}
        for (shape, _, dtype), places in alike.items():
            targets = torch.stack([target for i in places for target in layers[i].targets])
            gaps = torch.stack([stats[i] for i in places]) - targets.view(-1, *shape)
            lengths = gaps.square().sum(2) if distance == "squared" else gaps.norm(dim=2)
            terms.update(zip(places, lengths.sum(1).to(dtype).unbind(), strict=True))
        return [terms[i] for i in range(len(layers))]

    def _record(self, name: str, value: Tensor | _Moments) -> None:
        if _in_backward():
            return
        if self._depth == 0 and name in self._names:
            if self._complete:
                self.reset()
            elif name == self._calls[0][0]:
                self._ambiguous = True
        self._calls.append((name, value))
        self._names.add(name)
        self._complete = False


def _scalar(term: Any) -> Tensor:
    if not isinstance(term, Tensor) or term.numel() != 1:
        raise InputError("distance must return a tensor of one number")
    return term.reshape(())


def _in_backward() -> bool:
    """Activation checkpointing runs layers again there, which is no new pass."""
    return not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
