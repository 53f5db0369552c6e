"""From a choice of cuts to an encoder that stands on its own."""

from rdfml_ext.learners import ProtoNet
from rdfml_ext.learners.registry import describe_learner
from rdfml_ext.methods.frozen.combination import Combination
from rdfml_ext.nn.encoder import Encoder
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.standalone import frozen_encoder, traced_member


def assemble(pool: ModelPool, combination: Combination, size: int) -> Encoder:
    members = []
    for part in combination.parts:
        members.append(traced_member(pool[part.member].load(), [part.cut]))
        members[-1].weight.fill_(part.share**0.5)
    encoder = frozen_encoder(members, size)
    encoder.learner = describe_learner(ProtoNet())
    return encoder
