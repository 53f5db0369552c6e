"""TEAPOT: meta-learning from tasks that are recovered from teachers, and replayed."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device
from rdfml_ext._support.errors import InputError, check_choice, check_range
from rdfml_ext.data.images import to_floats
from rdfml_ext.inversion import GeneratorImages, PyramidImages, RecoveredTask, Recovery
from rdfml_ext.learners import Anil, Learner, Maml, ProtoNet
from rdfml_ext.methods.data_free import DataFreeMethod
from rdfml_ext.methods.episodic import kl_divergence, query_logits
from rdfml_ext.methods.memory import MemoryBank
from rdfml_ext.methods.plateau import Plateau
from rdfml_ext.methods.selection import Selector
from rdfml_ext.nn.augment import fade_colours, mix_images, shift_and_flip
from rdfml_ext.nn.encoder import EncoderSpec
from rdfml_ext.pool import ModelPool
from rdfml_ext.training import Config
from rdfml_ext.training.method import Stateful
from rdfml_ext.training.optimisation import Optimisation, Updater

# Replay learns the images' labels, so it gains more from careful images than from many.
_PYRAMID = PyramidImages(steps=40, lr=0.2, betas=(0.5, 0.99))


@dataclass(frozen=True)
class TeapotConfig(Config):
    """The defaults are the `fast` preset.

    Attributes:
        teachers_a_step: Tasks recovered in one teacher-guided step.
        opening_tasks: Until this many are recovered, new tasks come every `opening_every` steps.
        check_every, patience: After that, validation runs every `check_every` steps, and new tasks
            come after `patience` checks without a gain; with no validation data, as if none gained.
        task_budget: No more tasks are recovered than this.
        memory_tasks: The bank's capacity.
        replay_tasks, ways, shots, queries: The shape of a replay step.
        together: Replayed classes come in groups of this many from one teacher. Recovered images
            bear their teacher's style, which would otherwise be enough to tell classes apart.
        mix: The share of replayed tasks whose features are mixed with another's.
        blend: The share of replayed images that are blended with one from another task.
        fade: The most by which replayed images lose colour, which recovery exaggerates.
        interpolate: Draw replayed classes across stored tasks; otherwise replay whole tasks.
        teacher_guided: Learn new tasks from the teacher's predictions; otherwise from hard labels.
    """

    steps: int = 3000
    encoder: EncoderSpec = field(default_factory=lambda: EncoderSpec(normalize=True, centre=True))
    learner: Learner = field(default_factory=lambda: ProtoNet(scale=20.0))
    optimisation: Optimisation = field(default_factory=lambda: Optimisation(lr=0.003))
    recovery: Recovery = field(default_factory=lambda: Recovery(_PYRAMID, per_class=12))
    teachers_a_step: int = 4
    opening_tasks: int = 100
    opening_every: int = 8
    check_every: int = 40
    patience: int = 10
    task_budget: int = 120
    memory_tasks: int = 2000
    replay_tasks: int = 2
    ways: int = 15
    together: int = 5
    shots: int = 2
    queries: int = 2
    mix: float = 0.5
    blend: float = 1.0
    fade: float = 0.8
    interpolate: bool = True
    teacher_guided: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_range("ways", self.ways, 2)
        check_range("together", self.together, 1)
        if self.shots + self.queries > self.recovery.per_class:
            raise InputError(
                f"shots + queries is {self.shots + self.queries}, "
                f"but recovery.per_class is only {self.recovery.per_class}"
            )


_FAST = TeapotConfig()
_PAPER = TeapotConfig(
    steps=60_000,
    encoder=EncoderSpec(),
    learner=ProtoNet(),
    optimisation=Optimisation("adam", 1e-3, warm_up=None),
    recovery=Recovery(GeneratorImages()),
    opening_tasks=4,
    check_every=1,
    task_budget=240_000,
    replay_tasks=4,
    ways=5,
    together=1,
    shots=5,
    queries=15,
    blend=0.0,
    fade=0.0,
)
# A linear head on top lets the encoder find the scale that suits the inner learning rate.
_LINEAR_HEAD = {"encoder.normalize": False, "encoder.centre": False, "encoder.projection": 64}
_FOR_LEARNER: dict[tuple[str, str], dict[str, Any]] = {
    ("fast", "protonet"): {},
    ("fast", "anil"): {"learner": Anil(inner_lr=0.02), **_LINEAR_HEAD},
    ("fast", "maml"): {
        "learner": Maml(inner_lr=0.005, train_steps=2, test_steps=3, first_order=True),
        **_LINEAR_HEAD,
        "steps": 1500,
        "ways": 5,
        "shots": 3,
        "queries": 5,
    },
    ("paper", "protonet"): {},
    ("paper", "anil"): {"learner": Anil()},
    ("paper", "maml"): {"learner": Maml()},
}


class Teapot(DataFreeMethod[TeapotConfig]):
    """Learns a few-shot encoder from a pool of classifiers, with none of their data.

    Args:
        val: Labelled images of other classes. They time the recovery of new tasks, pick the best
            checkpoint and inform ROSY, and are never trained on.
        config: "fast", "paper" or a `TeapotConfig`.
        select: "uniform", "rosy" (with screening) or a `Selector`.
        student: A backbone of your own, which is copied; it gets normalised images.
    """

    name = "teapot"
    presets: ClassVar[Mapping[str, TeapotConfig]] = {"fast": _FAST, "paper": _PAPER}

    @classmethod
    def preset(cls, name: str = "fast", learner: str = "protonet") -> TeapotConfig:
        """A preset with the settings that suit the learner: "protonet", "anil" or "maml"."""
        check_choice("preset", name, cls.presets)
        check_choice("learner", learner, ("protonet", "anil", "maml"))
        return cls.presets[name].replace(_FOR_LEARNER[name, learner])

    def __init__(
        self,
        pool: ModelPool,
        *,
        val: Any = None,
        config: TeapotConfig | str = "fast",
        select: Selector | str = "uniform",
        student: nn.Module | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        super().__init__(pool, config, val, select, seed, device)
        self.encoder = self._new_encoder(self.config.learner, student)
        self.update = Updater(self.encoder, self.config.optimisation, self.config.steps)
        self.memory, self.plateau = MemoryBank(self.config.memory_tasks), Plateau()

    def _step(self) -> dict[str, float]:
        if self._wants_new_tasks():
            teachers = self._select(self.config.teachers_a_step)
            tasks = self._recover(self.config.recovery, teachers)
            self.memory.add(tasks)
            loss = self.update(self._new_task_loss(tasks), self.steps_done)
            self._reward(teachers)
        else:
            loss = self.update(self._replay_loss(), self.steps_done)
        if self._watching() and (self.steps_done + 1) % self.config.check_every == 0:
            self.plateau.observe(-1.0 if self.val is None else self._val_accuracy())
        return {"loss": loss, "tasks_recovered": self.memory.added}

    def _watching(self) -> bool:
        return self.config.opening_tasks <= self.memory.added < self.config.task_budget

    def _wants_new_tasks(self) -> bool:
        if self.memory.added < min(self.config.opening_tasks, self.config.task_budget):
            return self.steps_done % self.config.opening_every == 0
        return self._watching() and self.plateau.reached(self.config.patience)

    def _new_task_loss(self, tasks: Sequence[RecoveredTask]) -> Tensor:
        losses, shots = [], self.config.shots
        for task in ranks.my_items(tasks):
            images = to_floats(task.images).to(self.device)
            with self._autocast():
                logits, labels = query_logits(
                    self.config.learner, self.encoder, images[None], shots
                )
                if self.config.teacher_guided:
                    teacher = self.pool.load(task.teacher, self.device)
                    taught = teacher(images[:, shots:].flatten(0, 1))[:, task.outputs]
                    losses.append(kl_divergence(taught, logits))
                else:
                    losses.append(F.cross_entropy(logits, labels))
        return torch.stack(losses).mean()

    def _replay_loss(self) -> Tensor:
        config, rng = self.config, self._rng("replay")
        # Mixing needs a partner, so a rank's share is never a single task if the whole is not.
        count = max(ranks.my_share(config.replay_tasks), min(2, config.replay_tasks))
        if config.interpolate:
            images = self.memory.interpolated(
                count, config.ways, config.shots + config.queries, rng, config.together
            )
        else:
            images = self.memory.whole(count, config.shots + config.queries, rng)
        images = shift_and_flip(images.to(self.device), rng, config.recovery.flip)
        beta = (math.pi / 2 * torch.rand(count, generator=rng)).sin().square()  # Beta(0.5, 0.5)
        mix = beta * (torch.rand(count, generator=rng) < config.mix)
        with self._autocast():
            images = mix_images(fade_colours(images, config.fade, rng), config.blend, rng)
            return F.cross_entropy(
                *query_logits(config.learner, self.encoder, images, config.shots, mix)
            )

    def _parts(self) -> Mapping[str, Stateful]:
        return {
            "update": self.update,
            "memory": self.memory,
            "plateau": self.plateau,
            "selector": self.selector,
        }

    def sample_images(self) -> Tensor | None:
        return self.memory.sample()
