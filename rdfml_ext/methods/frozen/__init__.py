"""Frozen features: pre-trained networks as they are, chosen, cut and combined."""

from rdfml_ext.methods.frozen.method import FrozenConfig, FrozenFeatures

__all__ = ["FrozenConfig", "FrozenFeatures"]
