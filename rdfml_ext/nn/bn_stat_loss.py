"""The BN-statistic loss of a whole model."""

import functools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from types import TracebackType
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError, check_choice, check_keys, check_range
from rdfml_ext._support.torch_internals import WRAPPER_NAMES, BatchNormBase, in_backward, is_replica
from rdfml_ext.fusion.hooks import MomentsHook, PassHook, TemporaryHooks
from rdfml_ext.fusion.scope import fusing_calls_of
from rdfml_ext.ops._checks import DISTANCES, acc_dtype

Distance = Callable[[Tensor, Tensor, Tensor, Tensor], Tensor]


def has_bn_stats(module: nn.Module) -> bool:
    """Say whether this is a BatchNorm layer with running statistics.

    The frozen kinds of torchvision, timm and Hugging Face share no base class, only buffers.
    """
    if not isinstance(module, BatchNormBase) and "BatchNorm" not in type(module).__name__:
        return False
    return all(
        isinstance(getattr(module, n, None), Tensor) for n in ("running_mean", "running_var")
    )


def _unwrapped(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in WRAPPER_NAMES)


def _targets(layer: Any) -> tuple[Tensor, Tensor]:
    if is_replica(layer):
        raise InputError(
            "under DataParallel each replica sees only part of the batch, so the BN loss would be "
            "wrong; use one device, or DistributedDataParallel with group="
        )
    if layer.training:  # The layer is about to update them in place.
        return layer.running_mean.clone(), layer.running_var.clone()
    return layer.running_mean, layer.running_var


@dataclass
class _Moments:
    """One call of a layer.

    Attributes:
        stats: The (2, C) mean and variance of this rank's share of its input. Reading the loss
            turns them into those that are matched: of all ranks, and averaged over passes.
        term: Their distance from `targets`, once the loss has been read.
    """

    name: str
    elements: int  # of each channel
    dtype: torch.dtype  # of the term
    targets: tuple[Tensor, Tensor]
    stats: Tensor = field(init=False)
    term: Tensor | None = None

    def fill(self, stats: Tensor) -> None:
        self.stats = stats


def _pooled(means: Tensor, variances: Tensor, counts: Tensor) -> Tensor:
    """Return the (2, C) moments of a whole, from those of its parts along the first axis."""
    shares = counts / counts.sum(0)
    mean = (shares * means).sum(0)
    return torch.stack([mean, (shares * (variances + (means - mean).square())).sum(0)])


def _of_all_ranks(own: list[_Moments], group: Any) -> list[Tensor]:
    """Return the whole batch's (2, C) moments for each layer, from one message.

    Other ranks' parts are constants, so a rank's gradient is that of its own images.
    """
    device, sizes = own[0].stats.device, [one.stats.shape[1] for one in own]
    rows = [
        torch.cat([one.stats, one.stats.new_full((1, n), one.elements)]).to(device)
        for one, n in zip(own, sizes, strict=True)
    ]
    mine = torch.cat(rows, 1)
    parts = [torch.empty_like(mine) for _ in range(dist.get_world_size(group))]
    dist.all_gather(parts, mine.detach(), group)
    parts[dist.get_rank(group)] = mine
    whole = _pooled(*torch.stack(parts).unbind(1))
    return [part.to(one.stats) for part, one in zip(whole.split(sizes, 1), own, strict=True)]


class BNStatLoss:
    """Measures how far a batch's statistics are from those that each BatchNorm layer has stored.

    Example:
        >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8)).eval()
        >>> images = torch.rand(4, 3, 16, 16, requires_grad=True)
        >>> with rx.BNStatLoss(model) as stats:
        ...     _ = model(images)
        ...     stats.loss().backward()
        ...     mean, var = stats.moments()["1"]
        >>> mean.shape
        torch.Size([8])

    The loss is that of the latest forward pass, so one `with` block can hold a whole loop. A pass
    is a call of the model. It may also be a call of a part, such as `forward_features`, provided
    that the loss is read, or `reset` is called, before the next. Leaving the block removes the
    hooks and drops the graph. Put the model in eval mode first: in train mode it overwrites the
    statistics that are the target. On the CPU, the model's calls within the block run as under
    `fuse`.

    Args:
        weights: A factor for each of some layers, by name. The others weigh one.
        distance: "l2" sums the norms of the gaps in mean and in variance, and "squared" their
            squares. Or give a function of (mean, var, running_mean, running_var) to a scalar.
        group: A process group, over whose ranks the batch is spread. All must read the loss, and
            all get the whole batch's, with the gradient of their own part of it.
        momentum: Match a running average of the moments, in which the earlier passes weigh this
            much and the current one the rest. Only the current one gets a gradient. The first
            pass starts the average, each pass that is read joins it once, and it is kept from one
            `with` block to the next.
        per_sample: Match each image's own moments, as ZeroQ does. A layer's term is then the mean
            over the images, and `moments` and a function as `distance` get (N, C) tensors.
    """

    def __init__(
        self,
        model: nn.Module,
        weights: Mapping[str, float] | None = None,
        distance: str | Distance = "l2",
        group: Any = None,
        *,
        momentum: float = 0.0,
        per_sample: bool = False,
    ) -> None:
        self._layers = {name: m for name, m in model.named_modules() if has_bn_stats(m)}
        if not self._layers:
            name = type(model).__name__
            if any(isinstance(module, BatchNormBase) for module in model.modules()):
                raise InputError(f"the BatchNorm layers of {name} keep no running statistics")
            raise InputError(f"{name} has no BatchNorm layer")
        # A layer is known by its own name, whatever wrappers the model has been put in since.
        names = {_unwrapped(name): name for name in self._layers} | {
            name: name for name in self._layers
        }
        weights = {names.get(k, names.get(_unwrapped(k), k)): v for k, v in (weights or {}).items()}
        check_keys("BatchNorm layer in weights:", weights, self._layers)
        if per_sample and group is not None:
            raise InputError("per_sample needs nothing from other ranks, so it takes no group")
        if not callable(distance):
            check_choice("distance", distance, DISTANCES)
        check_range("momentum", momentum, 0, 0.9999)
        self._model = model
        self._weights = weights
        self._per_sample = per_sample
        self._distance = distance
        self._group = group
        self._momentum = momentum
        # By a layer's name, and by which of its calls in a pass it is.
        self._averages: dict[tuple[str, int], Tensor] = {}
        self._hooks: TemporaryHooks | None = None
        self._fusing = ExitStack()
        self._depth = 0  # of calls of the model
        self.reset()

    def __enter__(self) -> Self:
        if self._hooks is not None:
            raise RuntimeError("this BNStatLoss is already in use")
        model = self._model
        self._hooks = TemporaryHooks()
        self._depth = 0
        self._hooks.add(model.register_forward_pre_hook, PassHook(self._begin_call))
        self._hooks.add(model.register_forward_hook, PassHook(self._end_call), always_call=True)
        for name, layer in self._layers.items():
            hook = MomentsHook(functools.partial(self._expect, name), self._per_sample)
            self._hooks.add(layer.register_forward_pre_hook, hook, with_kwargs=True)
        self._fusing.enter_context(fusing_calls_of(model))
        return self

    def __exit__(
        self,
        kind: type[BaseException] | None,
        error: BaseException | None,
        trace: TracebackType | None,
    ) -> None:
        self._fusing.close()
        if self._hooks is not None:
            self._hooks.remove()
        self._hooks = None
        self.reset()

    def reset(self) -> None:
        """Start a new sum. A call of the model does that by itself."""
        self._calls: list[_Moments] = []
        self._names: set[str] = set()
        self._complete = self._ambiguous = False

    def terms(self) -> dict[str, Tensor]:
        """Give each layer's unweighted scalar, by name.

        A layer that ran twice has the sum of both.
        """
        terms: dict[str, Tensor] = {}
        for name, term in self._named_terms():
            terms[name] = terms[name] + term if name in terms else term
        return terms

    def moments(self) -> dict[str, tuple[Tensor, Tensor]]:
        """Give each layer's (C,) mean and biased variance, by name, as the loss matches them.

        They are differentiable. A layer that ran twice has those of both of its inputs together.
        """
        by_name: dict[str, list[_Moments]] = {}
        for call in self._read():
            by_name.setdefault(call.name, []).append(call)
        moments = {}
        for name, calls in by_name.items():
            means, variances = torch.stack([call.stats for call in calls], 1)
            counts = means.new_tensor([call.elements for call in calls]).view(
                -1, *[1] * (means.dim() - 1)
            )
            mean, var = _pooled(means, variances, counts).to(calls[0].dtype)
            moments[name] = mean, var
        return moments

    def loss(self) -> Tensor:
        """Give the weighted sum of the terms."""
        weights = self._weights
        terms = [weights[n] * term if n in weights else term for n, term in self._named_terms()]
        return torch.stack([term.to(terms[0].device) for term in terms]).sum()

    def _named_terms(self) -> list[tuple[str, Any]]:
        return [(call.name, call.term) for call in self._read()]

    def _read(self) -> list[_Moments]:
        if not self._calls:
            raise RuntimeError("no BatchNorm layer has run: call the model inside the `with` block")
        if self._ambiguous:
            raise InputError(
                f"the layer {self._calls[0].name!r} ran again outside a call of the model, which "
                "could be one pass or two; call reset() between passes, or call the model itself"
            )
        if new := [call for call in self._calls if call.term is None]:
            with torch.set_grad_enabled(any(call.stats.requires_grad for call in new)):
                if self._group is not None:
                    for call, stats in zip(new, _of_all_ranks(new, self._group), strict=True):
                        call.stats = stats
                if self._momentum:
                    self._average()
                for call, term in zip(new, self._terms(new), strict=True):
                    call.term = term
        self._complete = True
        return self._calls

    def _average(self) -> None:
        seen = Counter[str]()
        for call in self._calls:
            seen[call.name] += 1
            key = call.name, seen[call.name]
            if call.term is None:
                if key in self._averages:
                    call.stats = call.stats.lerp(self._averages[key].to(call.stats), self._momentum)
                self._averages[key] = call.stats.detach()

    def _begin_call(self) -> None:
        if self._depth == 0 and not in_backward():
            self.reset()
        self._depth += 1

    def _end_call(self) -> None:
        self._depth = max(0, self._depth - 1)
        self._complete = self._complete or self._depth == 0

    def _expect(self, name: str, layer: nn.Module, x: Tensor) -> Callable[[Tensor], None]:
        elements = math.prod(x.shape[:1] + x.shape[2:])
        call = _Moments(name, elements, acc_dtype(x), _targets(layer))
        if not in_backward():  # Activation checkpointing runs layers again, which is no new pass.
            self._record(call)
        return call.fill

    def _terms(self, layers: list[_Moments]) -> list[Tensor]:
        """Layers of one width are measured together, which takes far fewer launches."""
        stats = [layer.stats for layer in layers]
        if callable(distance := self._distance):
            pairs = ((own.to(one.dtype), one) for one, own in zip(layers, stats, strict=True))
            return [_scalar(distance(own[0], own[1], *one.targets)) for own, one in pairs]
        alike: dict[Any, list[int]] = {}
        for i, own in enumerate(stats):
            alike.setdefault((own.shape, own.device, layers[i].dtype), []).append(i)
        terms: dict[int, Tensor] = {}
        for (shape, _, dtype), places in alike.items():
            targets = torch.stack([target for i in places for target in layers[i].targets])
            images = torch.stack([stats[i] for i in places]).view(len(places), 2, -1, shape[-1])
            gaps = images - targets.view(-1, 2, 1, shape[-1])
            lengths = gaps.square().sum(3) if distance == "squared" else gaps.norm(dim=3)
            totals = (
                lengths.sum((1, 2)) / images.shape[2] if self._per_sample else lengths.sum((1, 2))
            )
            terms.update(zip(places, totals.to(dtype).unbind(), strict=True))
        return [terms[i] for i in range(len(layers))]

    def _record(self, call: _Moments) -> None:
        name = call.name
        if self._depth == 0 and name in self._names:
            if self._complete:
                self.reset()
            elif name == self._calls[0].name:
                self._ambiguous = True
        self._calls.append(call)
        self._names.add(name)
        self._complete = False


def _scalar(term: Any) -> Tensor:
    if not isinstance(term, Tensor) or term.numel() != 1:
        raise InputError("distance must return a tensor of one number")
    return term.reshape(())
