"""How well images suit the teachers that they are recovered from."""

import warnings
from collections.abc import Callable, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext.nn import BNStatLoss, Conv4
from rdfml_ext.nn.block import ConvBlock
from rdfml_ext.ops.norm_act import norm_act
from rdfml_ext.ops.reference import BatchNorm, Tail
from rdfml_ext.pool.frozen import FrozenTeacher

# (T, N, 3, H, W) images to each teacher's (N, classes) logits and the (T,) BN-statistic losses.
Critic = Callable[[Tensor], tuple[Sequence[Tensor], Tensor]]

_NO_BN = "a teacher has no BatchNorm statistics; its images are recovered with image priors instead"
# Mean steps between neighbouring pixels are near 0.1 in photographs, so this weight puts the
# prior on the scale of the BN loss that it stands in for.
_PRIOR_WEIGHT = 10.0


def total_variation(images: Tensor) -> Tensor:
    return images.diff(dim=-1).abs().mean() + images.diff(dim=-2).abs().mean()


def judge(teacher: FrozenTeacher, images: Tensor) -> tuple[Tensor, Tensor]:
    """One teacher's logits, and its BN-statistic loss or the priors that stand in for it."""
    if not teacher.has_bn:
        pixels = images.float()
        return teacher(images), _PRIOR_WEIGHT * total_variation(pixels) + (
            pixels - 0.5
        ).square().mean()
    with BNStatLoss(teacher) as stats:
        return teacher(images), stats.loss()


_warned = False


def warn_once_without_bn(teachers: Sequence[FrozenTeacher]) -> None:
    global _warned
    if not _warned and not all(teacher.has_bn for teacher in teachers):
        _warned = True
        warnings.warn(_NO_BN, stacklevel=2)


def one_by_one(teachers: Sequence[FrozenTeacher]) -> Critic:
    def critic(images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        logits, losses = zip(*map(judge, teachers, images), strict=True)
        return logits, torch.stack(losses)

    return critic


def can_stack(teachers: Sequence[FrozenTeacher]) -> bool:
    if len(teachers) < 2 or any(type(teacher.model) is not Conv4 for teacher in teachers):
        return False
    layouts = [(t.preprocess.size, [p.shape for p in t.parameters()]) for t in teachers]
    return all(layout == layouts[0] for layout in layouts)


class Stacked:
    """Conv4 teachers of one shape as a single grouped network: one launch a layer for all."""

    def __init__(self, teachers: Sequence[FrozenTeacher]) -> None:
        self.teachers = teachers
        blocks = [
            [m for m in teacher.modules() if isinstance(m, ConvBlock)] for teacher in teachers
        ]
        self.layers = [
            (
                {
                    key: torch.cat([b.state_dict()[key] for b in layer])
                    for key, t in layer[0].state_dict().items()
                    if t.dim()
                },
                layer[0].bn.eps,
            )
            for layer in zip(*blocks, strict=True)
        ]
        self.heads: list[nn.Module] = [
            teacher.model.get_submodule("classifier") for teacher in teachers
        ]

    def __call__(self, images: Tensor) -> tuple[Sequence[Tensor], Tensor]:
        count = len(self.teachers)
        x = torch.cat([t.preprocess(own) for t, own in zip(self.teachers, images, strict=True)], 1)
        x = x.contiguous(memory_format=torch.channels_last)
        losses = []
        for layer, eps in self.layers:
            x = F.conv2d(x, layer["conv.weight"], layer["conv.bias"], padding=1, groups=count)
            running = layer["bn.running_mean"], layer["bn.running_var"]
            norm = BatchNorm(layer["bn.weight"], layer["bn.bias"], *running, eps=eps)
            x, stats = norm_act(x, norm, tail=Tail(slope=0.0, window=2), with_stats=True)
            gaps = (stats - torch.stack(running)).view(2, count, -1)
            losses.append(torch.linalg.vector_norm(gaps, dim=2))
        logits = [
            head(own.flatten(1)) for head, own in zip(self.heads, x.chunk(count, 1), strict=True)
        ]
        return logits, torch.cat(losses).sum(0).float()
