"""The methods that TEAPOT's paper compares itself with."""

from rdfml_ext.methods.baselines.dro import Dro, DroConfig
from rdfml_ext.methods.baselines.merging import Average, Random, TuningConfig
from rdfml_ext.methods.baselines.purer import Purer, PurerConfig

__all__ = ["Average", "Dro", "DroConfig", "Purer", "PurerConfig", "Random", "TuningConfig"]
