"""Learners by name, as runs store them and users type them."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from torch import nn

from rdfml_ext._support.errors import check_choice, check_keys
from rdfml_ext.learners.base import Learner
from rdfml_ext.learners.heads import Anil, Ensemble, LogisticRegression, ProtoNet
from rdfml_ext.learners.tuning import FineTune, Maml
from rdfml_ext.nn import Encoder

LEARNERS: dict[str, type[Learner]] = {
    "nearest-mean": ProtoNet,
    **{kind.name: kind for kind in (ProtoNet, LogisticRegression, Anil, Maml, FineTune, Ensemble)},
}


def make_learner(spec: Learner | str | Mapping[str, Any]) -> Learner:
    if isinstance(spec, Learner):
        return spec
    settings = {"name": spec} if isinstance(spec, str) else dict(spec)
    name = settings.pop("name", "")
    check_choice("learner", name, LEARNERS)
    check_keys(name, settings, [field.name for field in dataclasses.fields(LEARNERS[name])])
    return LEARNERS[name](**settings)


def learner_for(encoder: nn.Module, head: Learner | str | None) -> Learner:
    """`head` if given, or the learner that a run trained the encoder for, or the nearest mean."""
    if head is not None:
        return make_learner(head)
    return make_learner(encoder.learner) if isinstance(encoder, Encoder) else ProtoNet()
