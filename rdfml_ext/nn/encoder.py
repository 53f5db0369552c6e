"""The product of every method: a module from images in [0, 1] to embeddings."""

import copy
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.devices import device_of, eval_mode
from rdfml_ext._support.errors import InputError, check_choice, check_count
from rdfml_ext.nn.backbones import BACKBONES
from rdfml_ext.nn.preprocess import Preprocess

CUSTOM = "custom"
_CENTRE_MOMENTUM = 0.05


@dataclass(frozen=True)
class EncoderSpec:
    """All that is needed to rebuild an encoder around its weights."""

    arch: str = "conv4"  # or "resnet12", or "custom" for a user's own backbone
    width: int | tuple[int, ...] = 32
    input_size: int = 32
    projection: int | None = None  # the size of a linear head
    normalize: bool = False  # to unit length
    branches: int = 1  # backbones whose features are concatenated
    mean: tuple[float, ...] = (0.5,)
    std: tuple[float, ...] = (0.25,)
    centre: bool = False  # outside training, subtract the mean training embedding first


class _Branches(nn.ModuleList):
    def forward(self, x: Tensor) -> Tensor:
        return torch.cat([branch(x).flatten(1) for branch in self], 1)


class _Centre(nn.Module):
    """SimpleShot's centring (Wang et al., 2019). Training only tracks the mean."""

    mean: Tensor

    def __init__(self, features: int) -> None:
        super().__init__()
        self.register_buffer("mean", torch.zeros(features))

    def forward(self, x: Tensor) -> Tensor:
        if not self.training:
            return x - self.mean
        self.mean.lerp_(x.detach().mean(0).to(self.mean.dtype), _CENTRE_MOMENTUM)
        return x


class Encoder(nn.Module):
    """(N, 3, H, W) images in [0, 1], of any size, to (N, `dim`) embeddings.

    Attributes:
        input_size: The side that images are resized to.
        learner: The name and settings of the few-shot learner that it was trained for.
    """

    def __init__(self, spec: EncoderSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        check_count("branches", spec.branches, 1, 2)
        self.spec, self.input_size = spec, spec.input_size
        self.learner: dict[str, Any] = {"name": "protonet"}
        self.preprocess = Preprocess(spec.input_size, spec.mean, spec.std)
        if backbone is None:
            if spec.arch == CUSTOM:
                raise InputError("this encoder has its own backbone class: pass one as student=")
            check_choice("arch", spec.arch, BACKBONES)
            backbone = BACKBONES[spec.arch](spec.width, input_size=spec.input_size)  # type: ignore[arg-type]
        self.backbone = backbone
        if spec.branches == 2:
            self.backbone = _Branches([backbone, copy.deepcopy(backbone)])
        with torch.no_grad(), eval_mode(self.backbone):
            probe = torch.zeros(1, 3, spec.input_size, spec.input_size, device=device_of(backbone))
            self.dim = self.backbone(probe).numel()
        self.head: nn.Module = nn.Identity()
        if spec.projection is not None:
            check_count("projection", spec.projection, 1, 4096)
            self.head, self.dim = nn.Linear(self.dim, spec.projection), spec.projection
        self.centre = _Centre(self.dim) if spec.centre else nn.Identity()

    def project(self, images: Tensor) -> Tensor:
        """The embedding before it is scaled to unit length."""
        return self.centre(self.head(self.backbone(self.preprocess(images)).flatten(1)))

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.project(images)
        return F.normalize(embeddings, dim=1) if self.spec.normalize else embeddings
