"""From a choice of cuts to an encoder that stands on its own."""

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext.learners import ProtoNet
from rdfml_ext.learners.registry import describe_learner
from rdfml_ext.methods.frozen.combination import Combination, Part
from rdfml_ext.methods.frozen.kinship import backbone_of, heads_of
from rdfml_ext.nn.encoder import Encoder
from rdfml_ext.nn.frozen_backbone import Member
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.cuts import Cut, CutTeacher
from rdfml_ext.pool.loaded import LoadedTeacher
from rdfml_ext.pool.standalone import feature_sizes, frozen_encoder, member_of, traced_member

# Beside features of length one. These were chosen on the validation classes of CUB and Flowers.
_HEADS_LENGTH = 0.5
_CLASSES_FOR_FULL_LENGTH = 100


class _WithHeads(CutTeacher):
    """A backbone's features, and beside them what its descendants' heads make of those."""

    heads: Tensor

    def __init__(self, backbone: LoadedTeacher, cut: Cut, heads: Tensor) -> None:
        super().__init__(backbone, [cut])
        self.register_buffer("heads", heads)
        self.length = _HEADS_LENGTH * min(1, len(heads) / _CLASSES_FOR_FULL_LENGTH)

    def forward(self, images: Tensor) -> list[Tensor]:
        [features] = super().forward(images)
        logits = self.length * F.normalize(F.linear(features, self.heads))
        return [torch.cat([F.normalize(features), logits], 1)]


def _member(pool: ModelPool, part: Part) -> Member:
    if part.family is None:
        return traced_member(pool[part.member].load(), [part.cut])
    backbone, cut = backbone_of(pool, part.family), part.cut
    [width] = feature_sizes(backbone, [cut])
    heads = [head for head in heads_of(pool, part.family) if head.shape[1] == width]
    if not heads or (cut.layer, cut.side) != backbone.tap:
        return traced_member(backbone, [cut])
    return member_of(_WithHeads(backbone, cut, torch.cat(heads)))


def assemble(pool: ModelPool, combination: Combination, size: int) -> Encoder:
    members = [_member(pool, part) for part in combination.parts]
    for member, part in zip(members, combination.parts, strict=True):
        member.weight.fill_(part.share**0.5)
    encoder = frozen_encoder(members, size)
    encoder.learner = describe_learner(ProtoNet())
    return encoder
