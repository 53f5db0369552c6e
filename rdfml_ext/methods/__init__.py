"""Frozen features, pool distillation, TEAPOT, ROSY, RESISTANCE, and the papers' baselines."""

from rdfml_ext.learners.classifier.published import published_encoder
from rdfml_ext.methods.baselines import (
    Average,
    Dro,
    DroConfig,
    Purer,
    PurerConfig,
    Random,
    TuningConfig,
)
from rdfml_ext.methods.distillation import DistillationConfig, PoolDistillation
from rdfml_ext.methods.frozen import FrozenConfig, FrozenFeatures
from rdfml_ext.methods.pool_method import PoolMethod
from rdfml_ext.methods.resistance import Resistance, ResistanceConfig
from rdfml_ext.methods.selection import Rosy, Selector, Uniform
from rdfml_ext.methods.teapot import Teapot, TeapotConfig

__all__ = [
    "Average",
    "DistillationConfig",
    "Dro",
    "DroConfig",
    "FrozenConfig",
    "FrozenFeatures",
    "PoolDistillation",
    "PoolMethod",
    "Purer",
    "PurerConfig",
    "Random",
    "Resistance",
    "ResistanceConfig",
    "Rosy",
    "Selector",
    "Teapot",
    "TeapotConfig",
    "TuningConfig",
    "Uniform",
    "published_encoder",
]
