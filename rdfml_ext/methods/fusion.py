"""Baselines that recover no images: each gives starting weights, tuned on every support set."""

import dataclasses
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError
from rdfml_ext._support.seeds import seeded
from rdfml_ext.learners import FineTune, Learner
from rdfml_ext.methods.data_free import DataFreeMethod
from rdfml_ext.methods.selection import Selector
from rdfml_ext.nn import Conv4, ResNet12
from rdfml_ext.pool import ModelPool
from rdfml_ext.training.method import Config, Method, Stateful
from rdfml_ext.training.optimisation import Optimisation, Updater


@dataclass(frozen=True)
class FusionConfig(Config):
    learner: Learner = field(default_factory=FineTune)


@dataclass(frozen=True)
class DroConfig(FusionConfig):
    """The defaults are the `fast` preset.

    Attributes:
        embedding, hidden: The sizes of a teacher's embedding and of the hyper-network.
        ascent_steps, ascent_lr, penalty: The search for a worse embedding nearby.
    """

    steps: int = 300
    optimisation: Optimisation = field(default_factory=lambda: Optimisation("adam", 3e-3))
    teachers_a_step: int = 16
    embedding: int = 32
    hidden: int = 64
    ascent_steps: int = 2
    ascent_lr: float = 0.5
    penalty: float = 0.5


class Random(Method[FusionConfig]):
    """RANDOM: untrained weights, so that each task is learned from its support set alone."""

    name = "random"
    presets: ClassVar[Mapping[str, FusionConfig]] = dict.fromkeys(("fast", "paper"), FusionConfig())

    def __init__(
        self,
        *,
        val: Any = None,
        config: FusionConfig | str = "fast",
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        super().__init__(config, val, seed, device)
        self.encoder = self._new_encoder(self.config.learner)

    def _step(self) -> dict[str, float]:
        return {}

    def _parts(self) -> Mapping[str, Stateful]:
        return {"encoder": self.encoder}


C = TypeVar("C", bound=FusionConfig)


class _Fusion(DataFreeMethod[C]):
    """Merges teachers in weight space, so they must share one built-in backbone."""

    def __init__(
        self,
        pool: ModelPool,
        *,
        val: Any = None,
        config: C | str = "fast",
        select: Selector | str = "uniform",
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        super().__init__(pool, config, val, select, seed, device)
        first = pool.load(0, self.device)
        if not isinstance(first.model, Conv4 | ResNet12):
            raise InputError(f"{self.name} needs conv4 or resnet12 models, unlike {pool[0].name}")
        preprocess = first.preprocess
        self.encoder = self._new_encoder(
            self.config.learner,
            arch=type(first.model).__name__.lower(),
            width=first.model.width,
            input_size=preprocess.size,
            mean=tuple(preprocess.mean.flatten().tolist()),
            std=tuple(preprocess.std.flatten().tolist()),
        )
        state = self.encoder.backbone.state_dict()
        self._targets = {key: tensor for key, tensor in state.items() if tensor.is_floating_point()}
        self._prepare()

    def _prepare(self) -> None:
        """Set up whatever the steps need."""

    def _weights_of(self, teacher: int) -> Tensor:
        state = self.pool.load(teacher, self.device).model.state_dict()
        for key, own in self._targets.items():
            if key not in state or state[key].shape != own.shape:
                names = f"{self.pool[teacher].name} differs from {self.pool[0].name}"
                raise InputError(f"{self.name} needs models of one shape, but {names} at {key!r}")
        return torch.cat([state[key].flatten() for key in self._targets])

    @torch.no_grad()
    def _adopt(self, weights: Tensor) -> None:
        parts = weights.split([own.numel() for own in self._targets.values()])
        for (key, own), part in zip(self._targets.items(), parts, strict=True):
            own.copy_((part.clamp_min(0) if key.endswith("running_var") else part).view(own.shape))


class Average(_Fusion[FusionConfig]):
    """AVERAGE: the mean of the pool's weights, by the selector's probabilities."""

    name = "average"
    presets: ClassVar[Mapping[str, FusionConfig]] = Random.presets

    def _step(self) -> dict[str, float]:
        total = torch.zeros((), device=self.device)
        for teacher, share in enumerate(self.selector.probabilities.tolist()):
            if share > 0:
                total = total + share * self._weights_of(teacher)
        self._adopt(total)
        return {}

    def _parts(self) -> Mapping[str, Stateful]:
        return {"encoder": self.encoder}


class _HyperNetwork(nn.Module):
    def __init__(self, teachers: int, weights: int, config: DroConfig) -> None:
        super().__init__()
        self.embeddings = nn.Parameter(torch.randn(teachers, config.embedding))
        self.to_weights = nn.Sequential(
            nn.Linear(config.embedding, config.hidden), nn.ReLU(), nn.Linear(config.hidden, weights)
        )


class Dro(_Fusion[DroConfig]):
    """DRO (Wang et al., 2022), reconstructed from its abstract.

    A hyper-network maps a learned embedding a teacher to that teacher's weights, also from the
    worst embeddings nearby. The encoder starts from its output for the mean embedding.
    """

    name = "dro"
    presets: ClassVar[Mapping[str, DroConfig]] = {
        "fast": DroConfig(),
        "paper": dataclasses.replace(DroConfig(), steps=5000),
    }

    def _prepare(self) -> None:
        with seeded(self.seed, "hyper-network"):
            self.network = _HyperNetwork(len(self.pool), len(self._weights_of(0)), self.config)
        self.update = Updater(
            self.network.to(self.device), self.config.optimisation, self.config.steps
        )

    def _step(self) -> dict[str, float]:
        config, network = self.config, self.network
        teachers = ranks.my_items(self._select(config.teachers_a_step))
        weights = torch.stack([self._weights_of(teacher) for teacher in teachers])
        embeddings = F.embedding(torch.tensor(teachers, device=self.device), network.embeddings)

        def errors(points: Tensor) -> Tensor:
            return (network.to_weights(points) - weights).square().mean(1)

        offsets = torch.zeros_like(embeddings, requires_grad=True)
        for _ in range(config.ascent_steps):
            gain = (
                errors(embeddings.detach() + offsets).sum()
                - config.penalty * offsets.square().sum()
            )
            offsets = offsets + config.ascent_lr * torch.autograd.grad(gain, offsets)[0]
        loss = (errors(embeddings) + errors(embeddings + offsets.detach())).mean()
        value = self.update(loss, self.steps_done)
        with torch.no_grad():
            self._adopt(
                network.to_weights(self.selector.probabilities.to(weights) @ network.embeddings)
            )
        return {"loss": value}

    def _parts(self) -> Mapping[str, Stateful]:
        return {"encoder": self.encoder, "update": self.update, "selector": self.selector}
