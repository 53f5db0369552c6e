"""ProtoNet logits for a batch of tasks."""

from typing import Any

import torch
from torch import Tensor

from rdfml_ext.ops import _checks, reference
from rdfml_ext.ops._backend import runs_natively
from rdfml_ext.ops._checks import METRICS, acc_dtype
from rdfml_ext.ops._native import kernels, reference_gradients, register_fake


def proto_logits(
    support: Tensor,
    labels: Tensor,
    query: Tensor,
    n_way: int,
    metric: str = "sqeuclidean",
    *,
    check_labels: bool = True,
) -> Tensor:
    """Minus the distance from each query to the mean of each class's support embeddings.

    Distances come from differences, so they do not cancel far from the origin, and no
    (Q, n_way, D) tensor is built.

    Args:
        support: (B, S, D). Here and below, B is optional.
        labels: (B, S) int64 in 0..n_way-1, in any order; each class at least once in each task.
        query: (B, Q, D).
        metric: "sqeuclidean", "euclidean" or "cosine" (the logit is the cosine less one).
        check_labels: On a GPU the check waits for the device. Without it, a label out of range
            is ignored and a class without support gets NaN. On the CPU labels are always checked.

    Returns:
        (B, Q, n_way): float64 if an input is, and otherwise float32. A zero distance has zero
        gradient; a zero vector has zero cosine and gradient. A NaN or infinity spoils only the
        logits of its own query or class.
    """
    _checks.check_proto(support, labels, query, n_way, metric)
    if not runs_natively(query):
        return reference.proto_logits(
            support, labels, query, n_way, metric, check_labels=check_labels
        )
    if support.dtype != query.dtype:
        dtype = torch.promote_types(support.dtype, query.dtype)
        support, query = support.to(dtype), query.to(dtype)
    settings = n_way, METRICS.index(metric), check_labels
    if query.dim() == 2:
        return _Proto.apply(support[None], labels[None], query[None], *settings).squeeze(0)
    return _Proto.apply(support, labels, query, *settings)


class _Proto(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        support: Tensor,
        labels: Tensor,
        query: Tensor,
        n_way: int,
        metric: int,
        check: bool,
    ) -> Tensor:
        logits, prototypes, norms = kernels.proto.default(
            support, labels, query, n_way, metric, check
        )
        ctx.save_for_backward(support, labels, query, logits, prototypes, norms)
        ctx.metric = metric
        return logits.clone()  # Callers may scale or mask their logits in place.

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        support, labels, query, logits, prototypes, norms = ctx.saved_tensors
        if torch.is_grad_enabled():

            def function(support: Tensor, query: Tensor) -> Tensor:
                return reference.proto_logits(
                    support, labels, query, grad.shape[2], METRICS[ctx.metric], check_labels=False
                )

            grad_support, grad_query = reference_gradients(function, (support, query), grad)
        else:
            grad_support, grad_query = kernels.proto_backward.default(
                grad, labels, query, logits, prototypes, norms, ctx.metric
            )
        return grad_support, None, grad_query, None, None, None


@register_fake("proto")
def _forward_shapes(
    support: Tensor, labels: Tensor, query: Tensor, n_way: int, metric: int, check_labels: bool
) -> tuple[Tensor, ...]:
    batch, queries, features = query.shape
    norms = queries + n_way if METRICS[metric] == "cosine" else 0
    shapes = (batch, queries, n_way), (batch, n_way, features), (batch, norms)
    return tuple(query.new_empty(shape, dtype=acc_dtype(query)) for shape in shapes)


@register_fake("proto_backward")
def _backward_shapes(grad: Tensor, labels: Tensor, query: Tensor, *_: Any) -> tuple[Tensor, Tensor]:
    return query.new_empty((*labels.shape, query.shape[2])), query.new_empty(query.shape)
