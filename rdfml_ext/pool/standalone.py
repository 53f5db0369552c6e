"""Teachers as networks that stand on their own, and need none of the libraries they came from."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.seeds import generator
from rdfml_ext.nn.encoder import FROZEN, Encoder, EncoderSpec
from rdfml_ext.nn.frozen_backbone import FrozenBackbone, Member
from rdfml_ext.pool.cut_points import default_cut
from rdfml_ext.pool.cuts import Cut, CutTeacher
from rdfml_ext.pool.loaded import LoadedTeacher
from rdfml_ext.program import trace_program

DEFAULT_SIZE = 224


class _Joined(CutTeacher):
    """Several cuts' features side by side, each of length one."""

    def forward(self, images: Tensor) -> list[Tensor]:
        return [torch.cat([F.normalize(own, dim=1) for own in super().forward(images)], 1)]


def traced_member(teacher: LoadedTeacher, cuts: Sequence[Cut]) -> Member:
    """Trace the teacher as far as its cuts."""
    return member_of((CutTeacher if len(cuts) == 1 else _Joined)(teacher, cuts))


def member_of(network: CutTeacher) -> Member:
    """Trace a network that gives one tensor, and check the trace at another batch size."""
    side = network.size
    example = torch.rand(3, 3, side, side, generator=generator("trace"))
    try:
        program = trace_program(network, example[:2])
        with torch.no_grad():
            [expected], found = network(example), program(example)
        if not (found - expected).norm() <= 1e-3 * expected.norm():
            raise InputError("its trace gives other features than it does")
    except (InputError, RuntimeError) as error:
        raise InputError(f"{network.teacher.name} cannot be stored: {error}") from error
    return Member(program, side, found.shape[1])


@torch.no_grad()
def feature_sizes(teacher: LoadedTeacher, cuts: Sequence[Cut]) -> tuple[int, ...]:
    blank = torch.zeros(1, 3, cuts[0].size, cuts[0].size)
    return tuple(features.shape[1] for features in CutTeacher(teacher, cuts)(blank))


def frozen_encoder(members: Sequence[Member], size: int) -> Encoder:
    spec = EncoderSpec(FROZEN, input_size=size, mean=(0.0,), std=(1.0,))  # Members normalise.
    return Encoder(spec, FrozenBackbone(members)).eval()


def standard_cut(teacher: LoadedTeacher, max_macs: float = math.inf) -> Cut:
    cut = default_cut(teacher, DEFAULT_SIZE, max_macs)
    if cut is None and max_macs < math.inf:
        raise InputError(f"max_macs is {max_macs:g}, and every cut of {teacher.name} costs more")
    if cut is None:
        raise InputError(f"{teacher.name} gives no features")
    return cut
