"""Teachers, their loading, and pools of them."""

from rdfml_ext.pool.pool import ModelPool, mix_pools
from rdfml_ext.pool.sources import TeacherSource
from rdfml_ext.pool.teacher import Teacher

__all__ = ["ModelPool", "Teacher", "TeacherSource", "mix_pools"]
