"""Baselines that recover no images: each gives starting weights, tuned on every support set."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import ClassVar, TypeVar

import torch
from torch import Tensor

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.registry import register
from rdfml_ext.learners import FineTune, Learner
from rdfml_ext.methods.pool_method import PoolMethod
from rdfml_ext.nn import Conv4, Encoder, ResNet12
from rdfml_ext.nn.preprocess import Preprocess
from rdfml_ext.training import Config, Method


@dataclass(frozen=True, kw_only=True)
class TuningConfig(Config):
    """The settings of RANDOM and AVERAGE.

    Attributes:
        learner: How the encoder adapts to a task.

    Example:
        >>> rx.TuningConfig().replace({"learner.steps": 10}).learner
        FineTune(lr=0.001, steps=10)
    """

    learner: Learner = field(default_factory=FineTune)


@register
class Random(Method[TuningConfig]):
    """RANDOM: untrained weights, so that each task is learned from its support set alone.

    Example:
        >>> encoder = rx.Random(seed=1).fit()
        >>> encoder.dim
        128
    """

    name = "random"
    takes: ClassVar[Collection[str]] = ("val",)
    presets: ClassVar[Mapping[str, TuningConfig]] = {
        "fast": TuningConfig(),
        "paper": TuningConfig(defend=False),
    }

    def _untrained_encoder(self) -> Encoder:
        return self.new_encoder(self.config.learner)

    def setup(self) -> None:
        """There is nothing but the encoder."""

    def train_step(self) -> dict[str, float]:
        return {}


C = TypeVar("C", bound=TuningConfig)


class WeightMerging(PoolMethod[C]):
    """Merges teachers in weight space, so they must share one built-in backbone."""

    def setup(self) -> None:
        self._first = self.eligible()[0]
        first = self.pool.load(self._first, self.device)
        if not isinstance(first.model, Conv4 | ResNet12) or self.student is not None:
            raise InputError(
                f"{self.name} needs conv4 or resnet12 models, unlike "
                f"{self.pool[self._first].name}, and takes no student"
            )
        self._preprocess = preprocess = first.preprocess
        self.encoder = self.new_encoder(
            self.config.learner,
            arch=first.model.name,
            width=first.model.width,
            input_size=preprocess.size,
            mean=tuple(preprocess.mean.flatten().tolist()),
            std=tuple(preprocess.std.flatten().tolist()),
        )
        state = self.encoder.backbone.state_dict()
        self._targets = {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}

    def _weights_of(self, teacher: int) -> Tensor:
        """Flatten a teacher's weights, as they would be under the encoder's normalisation."""
        model = self.pool.load(teacher, self.device)
        state = model.model.state_dict()
        for key, own in self._targets.items():
            if key not in state or state[key].shape != own.shape:
                names = f"{self.pool[teacher].name} differs from {self.pool[self._first].name}"
                raise InputError(f"{self.name} needs models of one shape, but {names} at {key!r}")
        _renormalise(state, model.preprocess, self._preprocess)
        return torch.cat([state[key].flatten() for key in self._targets])

    @torch.no_grad()
    def _set_weights(self, weights: Tensor) -> None:
        parts = weights.split([own.numel() for own in self._targets.values()])
        for (key, own), part in zip(self._targets.items(), parts, strict=True):
            own.copy_((part.clamp_min(0) if key.endswith("running_var") else part).view(own.shape))


# The convolutions that read the image in the built-in backbones, and the BatchNorm after each.
_STEMS = {
    "features.0.conv": "features.0.bn",
    "features.0.pooled.conv": "features.0.pooled.bn",
    "features.0.main.0": "features.0.main.1",
    "features.0.shortcut.0": "features.0.shortcut.1",
}


def _renormalise(state: dict[str, Tensor], own: Preprocess, wanted: Preprocess) -> None:
    """Change the first layers to take `wanted`'s output. It is exact but for the padded border."""

    def in_rgb(preprocess: Preprocess) -> list[Tensor]:
        values = [tensor.expand(3, 1, 1) for tensor in (preprocess.mean, preprocess.std)]
        return [tensor.flip(0) for tensor in values] if preprocess.bgr else values

    (mean, std), (new_mean, new_std) = in_rgb(own), in_rgb(wanted)
    for conv, bn in _STEMS.items():
        if (weight := state.get(f"{conv}.weight")) is not None:
            weight = weight.flip(1) if own.bgr else weight
            shift = (weight * (new_mean - mean) / std).sum((1, 2, 3))
            state[f"{conv}.weight"] = weight * (new_std / std)
            state[f"{bn}.running_mean"] = state[f"{bn}.running_mean"] - shift


@register
class Average(WeightMerging[TuningConfig]):
    """AVERAGE: the mean of the pool's weights, by the selector's probabilities.

    Example:
        >>> encoder = rx.Average(pool).fit()
        >>> encoder.learner["name"]
        'finetune'
    """

    name = "average"
    presets: ClassVar[Mapping[str, TuningConfig]] = Random.presets

    def train_step(self) -> dict[str, float]:
        total, shares = torch.zeros((), device=self.device), self.selector.probabilities.tolist()
        for teacher in self.eligible():
            total = total + shares[teacher] * self._weights_of(teacher)
        self._set_weights(total)
        return {}
