"""Pool distillation: a student learns what all teachers say about recovered images."""

import functools
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, batch_statistics
from rdfml_ext._support.errors import InputError, check_choice, check_range
from rdfml_ext._support.seeds import generator
from rdfml_ext.attacks.base import check_eps
from rdfml_ext.attacks.steps import random_start_fgsm
from rdfml_ext.data.images import to_bytes, to_floats
from rdfml_ext.inversion import GeneratorImages, Recovery
from rdfml_ext.inversion.images import QUICK_PYRAMID
from rdfml_ext.learners import ProtoNet
from rdfml_ext.methods.data_free import DataFreeMethod
from rdfml_ext.methods.feature_space import FeatureSpace, Response
from rdfml_ext.methods.memory import MemoryBank
from rdfml_ext.methods.robustness import robust_accuracy
from rdfml_ext.methods.selection import Selector
from rdfml_ext.nn.augment import fade_colours, mix_images, shift_and_flip
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.pool import ModelPool
from rdfml_ext.training.method import Config, Stateful
from rdfml_ext.training.optimisation import Optimisation, Updater

_TEACHER_BATCH = 64  # Activations then stay in cache.


@dataclass(frozen=True)
class DistillationConfig(Config):
    """The defaults are the `fast` preset. `steps` counts the student's steps, after recovery.

    Attributes:
        least_tasks: One task is recovered for each eligible teacher, but at least this many.
        tasks_a_step, memory_tasks: How many are recovered at once, and how many are kept.
        labellers: At most this many teachers, the likeliest, respond to images.
        anchors: The images on which the principal components of their responses are found.
        rounds, images_a_round, labellers_a_round: The student's training set grows in rounds over
            the first half of its steps. In each, fresh images go to a draw of the labellers.
        temperature, balance: A teacher's response is its features and its softened predictions.
            Predictions tell classes apart better, but only where the labellers have many classes
            between them. The two weigh the same at `balance` classes.
        whitening: Each component is divided by this power of its deviation.
        mix, fade: The share of images blended with another, and the most by which they lose colour.
        robust_weight, eps: The weight of the distance between the outputs on an image and on an
            adversarial copy within `eps` of it. Zero is natural training.
    """

    steps: int = 8000
    validate_every: int = 1000
    encoder: EncoderSpec = field(
        default_factory=lambda: EncoderSpec(width=(32, 32, 48, 32), projection=64, normalize=True)
    )
    optimisation: Optimisation = field(default_factory=lambda: Optimisation(weight_decay=0.05))
    recovery: Recovery = field(default_factory=lambda: Recovery(QUICK_PYRAMID))
    least_tasks: int = 100
    tasks_a_step: int = 4
    memory_tasks: int = 1000
    labellers: int = 100
    anchors: int = 1024
    rounds: int = 20
    images_a_round: int = 1024
    labellers_a_round: int = 50
    temperature: float = 4.0
    balance: int = 100
    whitening: float = 0.3
    batch: int = 64
    mix: float = 0.5
    fade: float = 0.8
    robust_weight: float = 0.0
    eps: float = 8 / 255

    def __post_init__(self) -> None:
        super().__post_init__()
        check_eps(self.eps)
        check_range("robust_weight", self.robust_weight, 0)
        check_range("anchors", self.anchors, 2, 8192)
        if self.encoder.projection is None:
            raise InputError("encoder.projection must be a number: the components to distil")


_FAST = DistillationConfig()
_ROBUST = {"robust_weight": 4.0, "steps": 9000}


class _Lessons:
    """Images as bytes, the points that the student should give for them, and the last labellers."""

    def __init__(self) -> None:
        self.images, self.targets = torch.empty(0, dtype=torch.uint8), torch.empty(0)
        self.labellers: list[int] = []

    def add(self, images: Tensor, targets: Tensor) -> None:
        self.images = torch.cat([self.images, images])
        self.targets = torch.cat([self.targets, targets])

    def draw(self, count: int, rng: torch.Generator) -> tuple[Tensor, Tensor]:
        rows = torch.randint(len(self.images), (count,), generator=rng)
        return to_floats(self.images[rows]), self.targets[rows]

    def state_dict(self) -> dict[str, Any]:
        return vars(self).copy()

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.images, self.targets, self.labellers = (
            state["images"],
            state["targets"],
            state["labellers"],
        )


class PoolDistillation(DataFreeMethod[DistillationConfig]):
    """Learns a few-shot encoder from the features of a whole pool. The arguments are `Teapot`'s.

    Args:
        robust: With a preset's name as `config`, take its attack-resistant variant.
    """

    name = "distill"
    presets: ClassVar[Mapping[str, DistillationConfig]] = {
        "fast": _FAST,
        "paper": _FAST.replace(
            steps=60_000,
            batch=256,
            least_tasks=400,
            rounds=200,
            labellers_a_round=100,
            recovery=Recovery(GeneratorImages()),
        ),
    }

    @classmethod
    def preset(cls, name: str = "fast", robust: bool = False) -> DistillationConfig:
        """A preset: "fast", or "paper", with the TEAPOT paper's generator and number of steps."""
        check_choice("preset", name, cls.presets)
        config = cls.presets[name]
        if not robust:
            return config
        return config.replace(_ROBUST if name == "fast" else {**_ROBUST, "steps": config.steps})

    def __init__(
        self,
        pool: ModelPool,
        *,
        val: Any = None,
        config: DistillationConfig | str = "fast",
        robust: bool = False,
        select: Selector | str = "uniform",
        student: nn.Module | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        if robust and not isinstance(config, str):
            raise InputError("robust goes with a preset's name; in a config, set robust_weight")
        config = self.preset(config, robust) if isinstance(config, str) else config
        super().__init__(pool, config, val, select, seed, device)
        self.encoder = self._new_encoder(ProtoNet(), student)
        self.update = Updater(self.encoder, config.optimisation, config.steps)
        self.memory = MemoryBank(config.memory_tasks)
        self.space = FeatureSpace(self.encoder.dim, config.whitening, self.device)
        self.lessons = _Lessons()
        tasks = max(config.least_tasks, int(self.selector.probabilities.count_nonzero()))
        self._recovery_steps = -(-tasks // config.tasks_a_step)

    @property
    def total_steps(self) -> int:
        return self._recovery_steps + self.config.steps

    def _step(self) -> dict[str, float]:
        config, step = self.config, self.steps_done - self._recovery_steps
        if step < 0:
            self.memory.add(self._recover(config.recovery, self._select(config.tasks_a_step)))
            return {"tasks_recovered": self.memory.added}
        if step == 0:
            self._fit_space()
        round_number, into_round = divmod(step, max(1, config.steps // (2 * config.rounds)))
        if into_round == 0 and round_number < config.rounds:
            self._label_fresh_images()
        rng = self._rng("batch")
        images, targets = (
            t.to(self.device) for t in self.lessons.draw(ranks.my_share(config.batch), rng)
        )
        images = self._view(images, rng)
        with self._autocast():
            outputs = self.encoder.project(images).float()
            loss = F.mse_loss(outputs, targets)
            if config.robust_weight > 0:
                loss = loss + config.robust_weight * self._sensitivity(images, outputs, rng)
        return {"loss": self.update(loss, step)}

    def _fresh_images(self, count: int, rng: torch.Generator) -> Tensor:
        images = self._view(self.memory.images(count, rng).to(self.device), rng)
        return fade_colours(mix_images(images, self.config.mix, rng), self.config.fade, rng)

    def _view(self, images: Tensor, rng: torch.Generator) -> Tensor:
        return shift_and_flip(images, rng, self.config.recovery.flip)

    @torch.no_grad()
    def _respond(self, images: Tensor, teacher: int) -> Response:
        """Each teacher sees its own shifts and mirror images, so their consensus ignores both."""
        model = self.pool.load(teacher, self.device)
        rng = generator(self.seed, "view", self.steps_done, teacher)
        with self._autocast():
            parts = [
                model.features_and_logits(self._view(part, rng))
                for part in images.split(_TEACHER_BATCH)
            ]
        features, logits = (torch.cat(column).float() for column in zip(*parts, strict=True))
        return features, (logits / self.config.temperature).softmax(1)

    def _fit_space(self) -> None:
        config, rng = self.config, generator(self.seed, "anchors")
        shares = self.selector.probabilities
        ties = 1e-9 * torch.rand(len(shares), generator=rng, dtype=torch.float64)
        count = min(config.labellers, int(shares.count_nonzero()))
        teachers = sorted((shares + ties).topk(count).indices.tolist())
        classes = sum(self.pool[teacher].facts.num_classes for teacher in teachers)
        of_features = config.balance / (config.balance + classes)
        respond = functools.partial(self._respond, self._fresh_images(config.anchors, rng))
        self.space.fit(teachers, respond, (of_features, 1 - of_features))

    def _label_fresh_images(self) -> None:
        if self.lessons.labellers:
            self._reward(self.lessons.labellers)
        rng, candidates = self._rng("round", per_rank=False), torch.tensor(self.space.teachers)
        count = min(self.config.labellers_a_round, len(candidates))
        drawn = self.selector.probabilities[candidates].multinomial(count, generator=rng)
        self.lessons.labellers = candidates[drawn].tolist()
        images = self._fresh_images(self.config.images_a_round, rng)
        mine = images.tensor_split(ranks.world_size())[ranks.rank()]
        targets = self.space.locate(self.lessons.labellers, functools.partial(self._respond, mine))
        self.lessons.add(to_bytes(images).cpu(), torch.cat(ranks.gather(targets.cpu())))

    def _sensitivity(self, images: Tensor, outputs: Tensor, rng: torch.Generator) -> Tensor:
        """The mean squared change of the outputs under a one-step attack."""
        with batch_statistics(self.encoder):
            adversarial = random_start_fgsm(
                lambda x: F.mse_loss(self.encoder.project(x).float(), outputs.detach()),
                images,
                self.config.eps,
                rng,
            )
        return F.mse_loss(self.encoder.project(adversarial).float(), outputs)

    def validate(self) -> dict[str, float]:
        scores = super().validate()
        if self.config.robust_weight > 0 and self.val is not None:
            scores["val_robust"] = robust_accuracy(
                self.encoder, self.val, self.config.eps, single_step=True
            )
        return scores

    def _parts(self) -> Mapping[str, Stateful]:
        return {
            "update": self.update,
            "memory": self.memory,
            "space": self.space,
            "lessons": self.lessons,
            "selector": self.selector,
        }

    def sample_images(self) -> Tensor | None:
        return self.memory.sample()
