"""TEAPOT, ROSY, RESISTANCE, pool distillation, and the papers' baselines."""

from rdfml_ext.methods.distillation import PoolDistillation
from rdfml_ext.methods.fusion import Average, Dro, Random
from rdfml_ext.methods.purer import Purer
from rdfml_ext.methods.resistance import Resistance
from rdfml_ext.methods.selection import Rosy, Selector, Uniform
from rdfml_ext.methods.teapot import Teapot

__all__ = [
    "Average",
    "Dro",
    "PoolDistillation",
    "Purer",
    "Random",
    "Resistance",
    "Rosy",
    "Selector",
    "Teapot",
    "Uniform",
]
