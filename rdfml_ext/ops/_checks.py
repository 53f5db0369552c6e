"""Argument checks, shared so that an op and its reference refuse the same input the same way."""

import math

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError, check_choice

METRICS = ("sqeuclidean", "euclidean", "cosine")
_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def acc_dtype(tensor: Tensor) -> torch.dtype:
    return torch.float64 if tensor.dtype == torch.float64 else torch.float32


def _check_float(name: str, tensor: Tensor) -> None:
    if not isinstance(tensor, Tensor) or tensor.dtype not in _FLOATS:
        found = tensor.dtype if isinstance(tensor, Tensor) else type(tensor).__name__
        raise InputError(f"{name} must be a 16, 32 or 64-bit float tensor, not {found}")


def _check_fits(name: str, tensor: Tensor, shape: tuple[int, ...], other: str, of: Tensor) -> None:
    if tensor.shape != shape:
        raise InputError(
            f"{name} must have shape {tuple(shape)} to match {other}, not {tuple(tensor.shape)}"
        )
    if tensor.device != of.device:
        raise InputError(f"{name} is on {tensor.device}, but {other} is on {of.device}")


def check_moments(x: Tensor) -> None:
    _check_float("x", x)
    if x.dim() < 2 or x.numel() == 0:
        raise InputError(f"x must have shape (N, C, *) and not be empty, but is {tuple(x.shape)}")


def check_bn_stats(x: Tensor, running_mean: Tensor, running_var: Tensor) -> None:
    check_moments(x)
    for name, tensor in (("running_mean", running_mean), ("running_var", running_var)):
        _check_float(name, tensor)
        _check_fits(name, tensor, (x.shape[1],), "x", x)


def check_proto(support: Tensor, labels: Tensor, query: Tensor, n_way: int, metric: str) -> None:
    check_choice("metric", metric, METRICS)
    _check_float("support", support)
    _check_float("query", query)
    if support.dim() not in (2, 3) or support.shape[-1] == 0:
        raise InputError(f"support must be (B, S, D) or (S, D), D > 0, not {tuple(support.shape)}")
    if query.dim() != support.dim():
        raise InputError(f"query has {query.dim()} dimensions, but support has {support.dim()}")
    shape = (*support.shape[:-2], query.shape[-2], support.shape[-1])
    _check_fits("query", query, shape, "support", support)
    if not isinstance(labels, Tensor) or labels.dtype != torch.int64:
        raise InputError("labels must be an int64 tensor")
    _check_fits("labels", labels, support.shape[:-1], "support", support)
    if not 0 < n_way <= support.shape[-2]:
        raise InputError(
            f"n_way is {n_way}, but must be between 1 and the {support.shape[-2]} support labels"
        )


def check_label_values(labels: Tensor, n_way: int) -> None:
    outside = (labels < 0) | (labels >= n_way)
    missing = (labels[..., None] != torch.arange(n_way, device=labels.device)).all(-2)
    if torch.compiler.is_compiling():
        message = "labels must lie in 0..n_way-1, and cover every class"
        torch._assert_async(~(outside.any() | missing.any()), message)
    elif labels.is_meta or torch._C._functorch.is_batchedtensor(labels):
        return
    elif outside.any():
        raise InputError(f"labels holds {labels[outside][0]}, outside 0..{n_way - 1} (n_way - 1)")
    elif missing.any():
        task, label = missing.reshape(-1, n_way).nonzero()[0].tolist()
        raise InputError(f"labels has no support for class {label} in task {task}")


def check_pgd(
    adv: Tensor,
    clean: Tensor,
    grad: Tensor,
    step_size: float,
    eps: float,
    norm: str,
    bounds: tuple[float, float],
    out: Tensor | None,
) -> None:
    check_choice("norm", norm, ("linf", "l2"))
    _check_float("adv", adv)
    for name, tensor in (("clean", clean), ("grad", grad), ("out", adv if out is None else out)):
        if tensor is not adv:
            _check_float(name, tensor)
            _check_fits(name, tensor, adv.shape, "adv", adv)
    if norm == "l2" and adv.dim() == 0:
        raise InputError("adv needs a batch dimension for norm='l2'")
    if not 0 <= step_size < math.inf:
        raise InputError(f"step_size must be finite and at least 0, not {step_size}")
    if not eps >= 0:
        raise InputError(f"eps must be at least 0, not {eps}")
    if len(bounds) != 2 or not bounds[0] <= bounds[1]:
        raise InputError(f"bounds must be (low, high) with low <= high, not {bounds}")
    if out is not None:
        if out.dtype != adv.dtype:
            raise InputError(f"out must have adv's dtype {adv.dtype}, not {out.dtype}")
        if torch.is_grad_enabled() and any(t.requires_grad for t in (adv, clean, grad, out)):
            raise InputError("out= is not differentiable; call pgd_step under torch.no_grad()")
