"""Every op in pure PyTorch: the fallback, and the definition that the kernels are tested against.

See the function of the same name in `rdfml_ext.ops` for shapes and edge cases.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support.devices import widest_float
from rdfml_ext.ops import _checks
from rdfml_ext.ops._checks import Bounds, Setting, acc_dtype

__all__ = ["bn_stat_loss", "channel_moments", "pgd_step", "proto_logits"]


def _sqrt(squares: Tensor) -> Tensor:
    """A square root whose derivatives of every order are zero at zero."""
    zero = squares == 0
    return torch.where(zero, 0.0, torch.where(zero, 1.0, squares).sqrt())


def _unit(rows: Tensor) -> Tensor:
    squares = rows.square().sum(-1, keepdim=True)
    zero = squares == 0
    return rows * torch.where(zero, 0.0, torch.where(zero, 1.0, squares).rsqrt())


def _finite_or_zero(pivot: Tensor) -> Tensor:
    return pivot.detach().nan_to_num(0.0, 0.0, 0.0)


def _split_moments(x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the mean as a rough value plus a correction, and the variance."""
    x = x.to(acc_dtype(x))
    dims = [0, *range(2, x.dim())]
    rough = _finite_or_zero(x.mean(dims, keepdim=True))
    offsets = x - rough
    correction = offsets.mean(dims, keepdim=True)
    return rough.flatten(), correction.flatten(), (offsets - correction).square().mean(dims)


def channel_moments(x: Tensor, *, per_sample: bool = False) -> tuple[Tensor, Tensor]:
    _checks.check_moments(x)
    if per_sample:
        mean, var = channel_moments(x.flatten(0, 1)[None])
        return mean.view(x.shape[:2]), var.view(x.shape[:2])
    rough, correction, var = _split_moments(x)
    return rough + correction, var


def stacked_moments(x: Tensor, per_sample: bool = False) -> Tensor:
    if per_sample:
        return stacked_moments(x.flatten(0, 1)[None]).view(2, *x.shape[:2])
    rough, correction, var = _split_moments(x)
    wide = widest_float(x.device)
    return torch.stack([rough.to(wide) + correction, var.to(wide)])


def bn_stat_loss(
    x: Tensor, running_mean: Tensor, running_var: Tensor, distance: str = "l2"
) -> Tensor:
    _checks.check_bn_stats(x, running_mean, running_var, distance)
    rough, correction, var = _split_moments(x)
    gaps = torch.stack([(rough - running_mean) + correction, var - running_var])
    squares = gaps.square().sum(1)
    return (squares if distance == "squared" else _sqrt(squares)).sum().to(var.dtype)


def _prototypes(
    support: Tensor, labels: Tensor, n_way: int, mask: Tensor | None
) -> Iterator[tuple[Tensor, Tensor]]:
    """Return each class's (*, 1, D) prototype, and whether it is padding, as (*, 1, 1)."""
    present = (
        torch.ones_like(support[..., :1], dtype=torch.bool) if mask is None else mask[..., None]
    )
    soft, origin = labels.is_floating_point(), support.new_zeros(())
    if soft:  # Offsets from the middle keep the labels' gradient from cancelling.
        shares, support = labels.to(support.dtype).where(present, 0.0), support.where(present, 0.0)
        origin = _finite_or_zero(support.sum(-2, keepdim=True) / present.sum(-2, keepdim=True))
    for label in range(n_way):
        if soft:
            weights = shares[..., label, None]
            terms = weights * (support - origin)
        else:
            weights = (labels == label)[..., None] & present
            terms = support.where(weights, 0.0)
        size = weights.sum(-2, keepdim=True)
        padding = torch.zeros_like(size, dtype=torch.bool) if mask is None else size == 0
        yield origin + terms.sum(-2, keepdim=True) / size.masked_fill(padding, 1), padding


def proto_logits(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    n_way: int,
    metric: str = "sqeuclidean",
    *,
    check_labels: bool = True,
    mask: Tensor | None = None,
) -> Tensor:
    labels, mask = _checks.check_proto(support, labels, query, n_way, metric, mask)
    if check_labels or labels.is_cpu:
        _checks.check_label_values(labels, n_way, mask)
    dtype = torch.promote_types(acc_dtype(support), acc_dtype(query))
    support, query = support.to(dtype), query.to(dtype)
    if metric == "cosine":
        query = _unit(query)
    logits = []
    for prototype, padding in _prototypes(support, labels, n_way, mask):
        if metric == "cosine":
            logit = (query * _unit(prototype)).sum(-1) - 1
        elif metric == "dot":
            logit = (query * prototype).sum(-1)
        else:
            squares = (query - prototype).square().sum(-1)
            logit = -_sqrt(squares) if metric == "euclidean" else -squares
        logits.append(logit if mask is None else logit.masked_fill(padding[..., 0], -torch.inf))
    return torch.stack(logits, -1)


def _relative(setting: Setting, like: Tensor) -> tuple[Tensor, Setting]:
    """Give each sample's largest value as (N, 1), and the (N, size) ratios to it, or one."""
    values = (setting if isinstance(setting, Tensor) else like.new_full((), setting)).clamp_max(
        1e30
    )
    if varies_within_samples(values, like):
        rows = values.expand_as(like).flatten(1)
        largest = rows.amax(1, keepdim=True)
        return largest, rows / largest.masked_fill(largest == 0, 1)
    return values.reshape(-1, 1), 1.0


def varies_within_samples(setting: Setting, like: Tensor) -> bool:
    shape = setting.shape if isinstance(setting, Tensor) else ()
    return math.prod(shape[1:] if len(shape) == like.dim() else shape) > 1


def _l2_offset(offset: Tensor, grad: Tensor, step_size: Setting, eps: Setting) -> Tensor:
    """Where a setting varies within a sample, it is the unit in which lengths are measured."""
    (step, step_units), (radius, units) = _relative(step_size, offset), _relative(eps, offset)
    rows = grad.reshape(len(grad), -1) * step_units
    largest = rows.detach().abs().amax(1, keepdim=True)  # Keeps the squares in range.
    direction = step_units * _unit(rows / torch.where(largest == 0, 1.0, largest))
    moved = measured = offset.reshape(rows.shape) + step * direction
    if isinstance(units, Tensor):
        moved = moved * (units > 0)
        measured = moved / units.masked_fill(units == 0, 1)
    length = _sqrt(measured.square().sum(1, keepdim=True))
    within = length <= radius
    return (moved * torch.where(within, 1.0, radius / torch.where(within, 1.0, length))).view(
        offset.shape
    )


def pgd_step(
    adv: Tensor,
    clean: Tensor,
    grad: Tensor,
    *,
    step_size: Setting,
    eps: Setting,
    norm: str = "linf",
    bounds: Bounds = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    settings = _checks.check_pgd(adv, clean, grad, step_size, eps, norm, bounds, out)
    _checks.check_setting_values(*settings)
    dtype, wide = adv.dtype, acc_dtype(adv)
    adv, clean, grad = (tensor.to(wide) for tensor in (adv, clean, grad))
    step_size, eps, low, high = (s.to(wide) if isinstance(s, Tensor) else s for s in settings)
    # The bounds are widened to hold `clean`, so that clipping never moves a pixel away from it.
    least, most = torch.where(clean < low, clean, low), torch.where(clean > high, clean, high)
    if norm == "linf":
        least, most = _clipped(clean - eps, least, most), _clipped(clean + eps, least, most)
        inside = _clipped(adv + step_size * grad.nan_to_num(0.0).sign(), least, most)
        inside = torch.where(clean.isnan(), clean, inside)
    elif adv.numel() == 0:
        inside = adv + clean + grad
    else:
        inside = _clipped(clean + _l2_offset(adv - clean, grad, step_size, eps), least, most)
        least, most = inside.minimum(clean), inside.maximum(clean)
    result = inside.to(dtype)
    if dtype != wide:
        nearest = result.detach()
        outside = (nearest < least) | (nearest > most)
        inwards = nearest.nextafter(torch.where(nearest < least, math.inf, -math.inf).to(dtype))
        result = result + torch.where(outside, inwards - nearest, 0)
    return result if out is None else out.copy_(result)


def _clipped(values: Tensor, least: Tensor, most: Tensor) -> Tensor:
    return torch.where(values < least, least, torch.where(values > most, most, values))


class BatchNorm(NamedTuple):
    """The arguments of `torch.batch_norm`."""

    weight: Tensor | None = None
    bias: Tensor | None = None
    running_mean: Tensor | None = None
    running_var: Tensor | None = None
    training: bool = False
    momentum: float = 0.1
    eps: float = 1e-5


SILU, HARD_SWISH = 1, 2  # as in csrc/common/norm_act.h


class Tail(NamedTuple):
    """An activation and then pooling. The defaults do neither.

    Attributes:
        slope, cap: The activation's slope below zero, which is not negative, and its upper limit.
        window, padding: The side of windows that lie two pixels apart, and the padding.
        swish: `SILU` or `HARD_SWISH`, if that is the activation instead. No maximum may follow it.
        average: Whether a window gives its mean, not its maximum. It is then 2x2, and unpadded.
    """

    slope: float = 1.0
    cap: float = math.inf
    window: int = 1
    padding: int = 0
    swish: int = 0
    average: bool = False

    @property
    def activates(self) -> bool:
        return bool(self.swish) or self.slope != 1 or self.cap != math.inf

    @property
    def needs_input(self) -> bool:
        """Whether the kernels find its gradient from BatchNorm's input, and so take no residual."""
        return bool(self.swish) or self.average

    def shape(self, of: Sequence[int]) -> tuple[int, ...]:
        """Return the result's size, given the input's."""
        if self.window == 1:
            return tuple(of)
        return *of[:2], *((side + 2 * self.padding - self.window) // 2 + 1 for side in of[2:])


def norm_act(
    x: Tensor,
    norm: BatchNorm,
    residual: Tensor | None = None,
    tail: Tail = Tail(),  # noqa: B008
    with_stats: bool = False,
) -> tuple[Tensor, Tensor]:
    z = x.to(acc_dtype(x))
    stats = torch.stack(channel_moments(x)) if with_stats or norm.training else z.new_empty(2, 0)
    z = torch.batch_norm(z, *norm, cudnn_enabled=False)
    z = z if residual is None else z + residual
    if tail.swish:
        z = F.silu(z) if tail.swish == SILU else F.hardswish(z)
    elif tail.activates:
        z = F.leaky_relu(z, tail.slope) if tail.slope else z.relu()
        z = z if tail.cap == math.inf else F.hardtanh(z, -math.inf, tail.cap)
    if tail.average:
        z = F.avg_pool2d(z, 2)
    elif tail.window > 1:
        z = F.max_pool2d(z, tail.window, 2, tail.padding)
    return z.to(x.dtype), stats.to(widest_float(x.device))


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None, upsample: bool = False) -> Tensor:
    """Apply a 3x3 convolution with padding 1, after nearest upsampling by two if `upsample`.

    The pair equals a stride-2 transposed convolution with a 4x4 kernel, which takes 2.25 times
    fewer operations and never builds the upsampled tensor.
    """
    if not upsample:
        return F.conv2d(x, weight, bias, padding=1)
    padded = F.pad(weight.transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return F.conv_transpose2d(x, rows[..., 1:] + rows[..., :-1], bias, stride=2, padding=1)
