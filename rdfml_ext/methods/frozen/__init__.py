"""Frozen features: pre-trained networks as they are, chosen, cut and combined."""

from rdfml_ext.methods.frozen.method import FrozenConfig, FrozenFeatures, published_encoder

__all__ = ["FrozenConfig", "FrozenFeatures", "published_encoder"]
