"""Episodic scoring: clean, under attack, and of a pool's members."""

from rdfml_ext.evaluation.clean import Accuracy, evaluate
from rdfml_ext.evaluation.robust import Robustness, evaluate_robustness, sweep_eps
from rdfml_ext.evaluation.screening import Audit, Verdict, audit

__all__ = [
    "Accuracy",
    "Audit",
    "Robustness",
    "Verdict",
    "audit",
    "evaluate",
    "evaluate_robustness",
    "sweep_eps",
]
