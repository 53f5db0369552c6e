"""Fused ops. Each has a pure-PyTorch twin of the same signature in `reference`."""

from rdfml_ext.ops import reference
from rdfml_ext.ops._backend import backend, use_backend
from rdfml_ext.ops.bn_stats import bn_stat_loss, channel_moments
from rdfml_ext.ops.pgd import pgd_step
from rdfml_ext.ops.proto import proto_logits

__all__ = [
    "backend",
    "bn_stat_loss",
    "channel_moments",
    "pgd_step",
    "proto_logits",
    "reference",
    "use_backend",
]
