"""Every op in pure PyTorch: the fallback, and the definition that the kernels are tested against.

See the function of the same name in `rdfml_ext.ops` for shapes and edge cases.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.ops import _checks
from rdfml_ext.ops._checks import acc_dtype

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
    """The mean as a rough value plus a correction, and the variance."""
    x = x.to(acc_dtype(x))
    dims = [0, *range(2, x.dim())]
    rough = _finite_or_zero(x.mean(dims, keepdim=True))
    offsets = x - rough
    correction = offsets.mean(dims, keepdim=True)
    return rough.flatten(), correction.flatten(), (offsets - correction).square().mean(dims)


def channel_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    _checks.check_moments(x)
    rough, correction, var = _split_moments(x)
    return rough + correction, var


def bn_stat_loss(x: Tensor, running_mean: Tensor, running_var: Tensor) -> Tensor:
    _checks.check_bn_stats(x, running_mean, running_var)
    rough, correction, var = _split_moments(x)
    gaps = torch.stack([(rough - running_mean) + correction, var - running_var])
    return _sqrt(gaps.square().sum(1)).sum().to(var.dtype)


def proto_logits(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    n_way: int,
    metric: str = "sqeuclidean",
    *,
    check_labels: bool = True,
) -> Tensor:
    _checks.check_proto(support, labels, query, n_way, metric)
    if check_labels or labels.is_cpu:
        _checks.check_label_values(labels, n_way)
    dtype = torch.promote_types(acc_dtype(support), acc_dtype(query))
    support, query = support.to(dtype), query.to(dtype)
    if metric == "cosine":
        query = _unit(query)
    logits = []
    for label in range(n_way):
        member = (labels == label)[..., None]
        total = torch.where(member, support, 0.0).sum(-2, keepdim=True)
        prototype = total / member.sum(-2, keepdim=True)
        if metric == "cosine":
            logits.append((query * _unit(prototype)).sum(-1) - 1)
        else:
            squares = (query - prototype).square().sum(-1)
            logits.append(-_sqrt(squares) if metric == "euclidean" else -squares)
    return torch.stack(logits, -1)


def pgd_step(
    adv: Tensor,
    clean: Tensor,
    grad: Tensor,
    *,
    step_size: float,
    eps: float,
    norm: str = "linf",
    bounds: tuple[float, float] = (0.0, 1.0),
    out: Tensor | None = None,
) -> Tensor:
    _checks.check_pgd(adv, clean, grad, step_size, eps, norm, bounds, out)
    dtype = adv.dtype
    adv, clean, grad = (tensor.to(acc_dtype(adv)) for tensor in (adv, clean, grad))
    if norm == "linf":
        moved = adv + step_size * grad.nan_to_num(0.0).sign()
        low, high = clean - eps, clean + eps
        inside = torch.where(moved < low, low, torch.where(moved > high, high, moved))
        inside = torch.where(clean.isnan(), clean, inside)
    elif adv.numel() == 0:
        inside = adv + clean + grad
    else:
        rows = grad.reshape(len(grad), -1)
        largest = rows.detach().abs().amax(1, keepdim=True)  # Keeps the squares in range.
        direction = _unit(rows / torch.where(largest == 0, 1.0, largest))
        offset = (adv - clean).reshape(rows.shape) + step_size * direction
        length = _sqrt(offset.square().sum(1, keepdim=True))
        within = length <= eps
        shrink = torch.where(within, 1.0, min(eps, 1e30) / torch.where(within, 1.0, length))
        inside = clean + (offset * shrink).view(clean.shape)
    result = inside.clamp(*bounds).to(dtype)
    return result if out is None else out.copy_(result)


def bn_relu_pool(
    x: Tensor,
    weight: Tensor,
    bias: Tensor,
    running: tuple[Tensor, Tensor] | None,
    eps: float,
    with_stats: bool = False,
) -> tuple[Tensor, Tensor]:
    wide = x.to(acc_dtype(x))
    if with_stats or running is None:
        stats = torch.stack(channel_moments(x))
    else:
        stats = wide.new_empty(2, 0)
    mean, var = (t.to(wide.dtype) for t in (running or stats))
    scale = weight.to(wide.dtype) * (var + eps).rsqrt()
    shift = bias.to(wide.dtype) - mean * scale
    y = F.max_pool2d(F.relu(wide * scale[:, None, None] + shift[:, None, None]), 2)
    return y.to(x.dtype), stats


def leaky_norm(x: Tensor, weight: Tensor, bias: Tensor, eps: float, leak: float) -> Tensor:
    return F.leaky_relu(F.batch_norm(x, None, None, weight, bias, training=True, eps=eps), leak)


def conv3x3(x: Tensor, weight: Tensor, bias: Tensor | None, upsample: bool = False) -> Tensor:
    """A 3x3 convolution with padding 1, after nearest upsampling by two if `upsample`.

    The pair equals a stride-2 transposed convolution with a 4x4 kernel, which takes 2.25 times
    fewer operations and never builds the upsampled tensor.
    """
    if not upsample:
        return F.conv2d(x, weight, bias, padding=1)
    padded = F.pad(weight.transpose(0, 1).flip(2, 3), (1, 1, 1, 1))
    rows = padded[:, :, 1:] + padded[:, :, :-1]
    return F.conv_transpose2d(x, rows[..., 1:] + rows[..., :-1], bias, stride=2, padding=1)
