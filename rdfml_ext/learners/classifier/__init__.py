"""A classifier of a person's own images: fitting it, reviewing it, and making it smaller."""

from rdfml_ext.learners.classifier.model import FewShotClassifier
from rdfml_ext.learners.classifier.review import Review

__all__ = ["FewShotClassifier", "Review"]
