"""The audit: telling useful models from useless ones, and finding those that may have a backdoor."""

from rdfml_ext.evaluation.screening.procedure import audit, guarded_pool
from rdfml_ext.evaluation.screening.verdicts import Audit, Verdict

__all__ = ["Audit", "Verdict", "audit", "guarded_pool"]
