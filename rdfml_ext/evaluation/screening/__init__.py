"""The audit, which tells useful models from useless ones and looks for backdoors."""

from rdfml_ext.evaluation.screening.procedure import audit, guarded_pool
from rdfml_ext.evaluation.screening.verdicts import Audit, Verdict

__all__ = ["Audit", "Verdict", "audit", "guarded_pool"]
