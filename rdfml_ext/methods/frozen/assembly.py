"""From a choice of cuts to an encoder that stands on its own."""

import torch

from rdfml_ext._support.errors import InputError
from rdfml_ext.learners import ProtoNet
from rdfml_ext.learners.registry import describe_learner
from rdfml_ext.methods.frozen.combination import Combination
from rdfml_ext.nn.encoder import FROZEN, Encoder, EncoderSpec
from rdfml_ext.nn.frozen_backbone import FrozenBackbone, Member
from rdfml_ext.nn.program import Program
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.cuts import CutTeacher

SPEC = EncoderSpec(FROZEN, mean=(0.0,), std=(1.0,))  # Each member normalises for itself.


def assemble(pool: ModelPool, combination: Combination, size: int) -> Encoder:
    """Each part is traced, and checked against its teacher at another batch size."""
    members = []
    for part in combination.parts:
        teacher, side = pool[part.member], part.cut.size
        network, example = CutTeacher(teacher.load(), [part.cut]), torch.rand(3, 3, side, side)
        try:
            program = Program.trace(network, example[:2])
            with torch.no_grad():
                [expected], got = network(example), program(example)
            if not (got - expected).norm() <= 1e-3 * expected.norm():
                raise InputError("its trace gives other features than it does")
        except (InputError, RuntimeError) as error:
            raise InputError(f"{teacher.name} cannot be stored: {error}") from error
        members.append(Member(program, side, got.shape[1]))
        members[-1].weight.fill_(part.share**0.5)
    spec = EncoderSpec(FROZEN, input_size=size, mean=SPEC.mean, std=SPEC.std)
    encoder = Encoder(spec, FrozenBackbone(members))
    encoder.learner = describe_learner(ProtoNet())
    return encoder
