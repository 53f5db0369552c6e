"""TEAPOT: meta-learning from tasks that are recovered from teachers, and replayed."""

from rdfml_ext.methods.teapot.config import TeapotConfig
from rdfml_ext.methods.teapot.method import Teapot

__all__ = ["Teapot", "TeapotConfig"]
