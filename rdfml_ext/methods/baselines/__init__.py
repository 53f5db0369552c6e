"""The methods that TEAPOT's paper compares itself with."""

from rdfml_ext.methods.baselines.dro import Dro, DroConfig
from rdfml_ext.methods.baselines.fusion import Average, FusionConfig, Random
from rdfml_ext.methods.baselines.purer import Purer, PurerConfig

__all__ = ["Average", "Dro", "DroConfig", "FusionConfig", "Purer", "PurerConfig", "Random"]
