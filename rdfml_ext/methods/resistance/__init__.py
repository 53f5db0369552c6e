"""RESISTANCE: two learners, trained under attack and merged into one encoder."""

from rdfml_ext.methods.resistance.config import ResistanceConfig
from rdfml_ext.methods.resistance.method import Resistance

__all__ = ["Resistance", "ResistanceConfig"]
