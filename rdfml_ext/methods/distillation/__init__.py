"""Pool distillation: a small student learns the features of all teachers at once."""

from rdfml_ext.methods.distillation.config import DistillationConfig
from rdfml_ext.methods.distillation.method import PoolDistillation

__all__ = ["DistillationConfig", "PoolDistillation"]
