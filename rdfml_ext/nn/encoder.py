"""The product of every method: a module from images in [0, 1] to embeddings."""

import copy
from dataclasses import dataclass
from typing import Annotated, Any, Literal

import msgspec
import torch
import torch.nn.functional as F
from msgspec import Meta
from torch import Tensor, nn

from rdfml_ext._support.borrowing import eval_mode
from rdfml_ext._support.devices import copy_of, device_of
from rdfml_ext._support.errors import InputError, check_choice, first_line
from rdfml_ext._support.seeds import seeded
from rdfml_ext._support.settings import Finite, Positive, Settings, Size, override, to_json
from rdfml_ext._support.storage import check_finite
from rdfml_ext.fusion import call_fused, unfused
from rdfml_ext.nn.backbones import BACKBONES
from rdfml_ext.nn.detail import Limits
from rdfml_ext.nn.frozen_backbone import FrozenBackbone
from rdfml_ext.nn.preprocess import MAX_IMAGE_SIZE, Preprocess

CUSTOM, FROZEN = "custom", "frozen"
_CENTRE_MOMENTUM = 0.05
_LARGEST_LAYER = 1 << 28


@dataclass(frozen=True)
class EncoderSpec(Settings):
    """All that is needed to rebuild an encoder around its weights.

    Attributes:
        arch: The backbone: "conv4", "smooth-conv4", "resnet12", "smooth-resnet12",
            "pooled-resnet12" or another registered name.
        width: Its channels: one number, or one for each block.
        input_size: The side that images are resized to.
        projection: The size of a linear layer on top of the backbone, if there is one.
        normalize: Whether embeddings are scaled to unit length.
        branches: How many copies of the backbone have their features concatenated.
        mean, std: What images are normalised by: one number, or one for each colour.
        centre: Whether the mean training embedding is subtracted, outside training.
        task_ways: The classes of a meta-learned head, from which ANIL and MAML start each task.

    Example:
        >>> rx.nn.Encoder(rx.EncoderSpec(width=16, projection=10)).dim
        10
    """

    arch: str = "conv4"
    width: Size | Annotated[tuple[Size, ...], Meta(min_length=1)] = 32
    input_size: Annotated[int, Meta(ge=1, le=MAX_IMAGE_SIZE)] = 32
    projection: Annotated[int, Meta(ge=1, le=4096)] | None = None
    normalize: bool = False
    branches: Literal[1, 2] = 1
    mean: Finite | tuple[Finite, ...] = (0.5,)
    std: Positive | tuple[Positive, ...] = (0.25,)
    centre: bool = False
    task_ways: Annotated[int, Meta(ge=2, le=4096)] | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        Preprocess(self.input_size, self.mean, self.std)
        if self.arch not in (CUSTOM, FROZEN) and self.arch not in BACKBONES:
            check_choice("arch", self.arch, list(BACKBONES))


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
        task_head: The meta-learned head, if it has one. It plays no part in an embedding.
        calibration: Pairs of a number of shots and the margin between logits that gave honest
            probabilities with so many, on the validation classes. Empty if there were none.
        robust: Whether it was trained under attack.
        seen: Short hashes of the classes and images that it learned from or was chosen on, by which
            `evaluate` refuses to score those as unseen.

    Example:
        >>> encoder = rx.nn.Encoder(rx.EncoderSpec(width=16)).eval()
        >>> encoder(torch.rand(2, 3, 100, 80)).shape
        torch.Size([2, 64])
    """

    def __init__(self, spec: EncoderSpec, backbone: nn.Module | None = None) -> None:
        super().__init__()
        self.spec, self.input_size = spec, spec.input_size
        self.learner: dict[str, Any] = {"name": "protonet"}
        self.calibration: list[tuple[int, float]] = []
        self.robust, self.seen = False, frozenset[str]()
        self.preprocess = Preprocess(spec.input_size, spec.mean, spec.std)
        if backbone is None:
            if spec.arch in (CUSTOM, FROZEN):
                raise InputError("this encoder has its own backbone class: pass one as student=")
            backbone = BACKBONES[spec.arch](spec.width, input_size=spec.input_size)
        self.backbone = backbone
        if spec.branches == 2:
            self.backbone = _Branches([backbone, copy.deepcopy(backbone)])
        device = device_of(backbone)
        with torch.no_grad(), eval_mode(self.backbone):
            probe = torch.zeros(1, 3, spec.input_size, spec.input_size, device=device)
            try:
                self.dim = self.backbone(probe).numel()
            except RuntimeError as error:
                raise InputError(
                    f"the backbone fails on {spec.input_size}-pixel images of three channels: "
                    f"{first_line(error)}"
                ) from error
        if self.dim * max(spec.projection or 0, spec.task_ways or 0) > _LARGEST_LAYER:
            raise InputError(
                f"a linear layer on {self.dim:,} features would be over the limit of "
                f"{_LARGEST_LAYER:,} weights"
            )
        self.head: nn.Module = nn.Identity()
        if spec.projection is not None:
            self.head, self.dim = nn.Linear(self.dim, spec.projection), spec.projection
        self.centre = _Centre(self.dim) if spec.centre else nn.Identity()
        self.task_head = None if spec.task_ways is None else nn.Linear(self.dim, spec.task_ways)
        for tensor in self.task_head.parameters() if self.task_head else ():
            nn.init.zeros_(tensor)  # A task's labels are in any order, so random ones only mislead.
        self.to(device)

    @property
    def detail_limits(self) -> Limits | None:
        """The limits on fine detail that it holds images to, outside training."""
        return self.preprocess.detail_limits

    def project(self, images: Tensor) -> Tensor:
        """The embedding before it is scaled to unit length."""
        features = call_fused(self.backbone, self.preprocess(images))
        return self.centre(self.head(features.flatten(1)))

    def forward(self, images: Tensor) -> Tensor:
        embeddings = self.project(images)
        return F.normalize(embeddings, dim=1) if self.spec.normalize else embeddings


def input_size(encoder: nn.Module) -> int | None:
    return encoder.input_size if isinstance(encoder := unfused(encoder), Encoder) else None


def first_head(encoder: nn.Module | None, ways: int) -> tuple[Tensor, Tensor] | None:
    """Return the weight and bias that a task's head starts from. Further classes get zeros."""
    if (
        not isinstance(unfused(encoder), Encoder)
        or (head := getattr(encoder, "task_head", None)) is None
    ):
        return None
    extra = ways - head.out_features
    return F.pad(head.weight, (0, 0, 0, extra)), F.pad(head.bias, (0, extra))


def describe_encoder(encoder: Encoder) -> dict[str, Any]:
    """Describe all of an encoder but its weights, as JSON for a file."""
    description = {
        "encoder": to_json(encoder.spec),
        "learner": encoder.learner,
        "calibration": encoder.calibration,
        "robust": encoder.robust,
        "detail_limits": encoder.detail_limits,
    }
    if isinstance(encoder.backbone, FrozenBackbone):
        description["members"] = encoder.backbone.layout()
    return description


def warn_if_unsafe_to_open(encoder: nn.Module) -> None:
    if isinstance(backbone := getattr(encoder, "backbone", None), FrozenBackbone):
        backbone.warn_if_unsafe()


def rebuild_encoder(
    description: dict[str, Any], weights: Any, student: nn.Module | None, trusted: bool = False
) -> Encoder:
    """Invert `describe_encoder`, on the CPU and in eval mode. Its input is untrusted."""
    check_finite(weights)
    try:
        spec = override(EncoderSpec(), description["encoder"])
        with seeded("load"), torch.inference_mode(False):
            backbone = None if student is None else copy_of(student).cpu()
            if spec.arch == FROZEN:
                own = {k.removeprefix("backbone."): v for k, v in weights.items()}
                backbone = FrozenBackbone.from_layout(description["members"], own, trusted)
            encoder = Encoder(spec, backbone)
            encoder.load_state_dict(weights)
        encoder.learner = dict(description["learner"])
        limits = description.get("detail_limits")
        encoder.preprocess.detail_limits = msgspec.convert(limits, Limits | None)
        encoder.robust = bool(description.get("robust"))
        encoder.seen = frozenset(description.get("seen", ()))
        encoder.calibration = [(int(k), float(f)) for k, f in description.get("calibration", [])]
    except InputError:
        raise
    except (LookupError, TypeError, ValueError, RuntimeError, AttributeError) as error:
        cause = " ".join(str(error).split())
        raise InputError(f"does not fit the encoder: {first_line(ValueError(cause))}") from error
    return encoder.eval()
