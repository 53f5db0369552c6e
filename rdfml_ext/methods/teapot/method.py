"""TEAPOT's two kinds of step: on new tasks, and on replayed ones."""

import dataclasses
import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor

from rdfml_ext._support import ranks
from rdfml_ext._support.errors import check_choice
from rdfml_ext._support.registry import register
from rdfml_ext.data.images import to_floats
from rdfml_ext.inversion import RecoveredTask
from rdfml_ext.methods.episodic import kl_divergence, query_logits
from rdfml_ext.methods.memory import MemoryBank, Replay
from rdfml_ext.methods.plateau import Plateau
from rdfml_ext.methods.pool_method import PoolMethod
from rdfml_ext.methods.selection import Selector
from rdfml_ext.methods.teapot.config import FOR_LEARNER, PAPER, TeapotConfig
from rdfml_ext.methods.teapot.guidance import Guidance
from rdfml_ext.nn.augment import crop_and_flip, fade_colours, mix_images, shift_and_flip
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.pool import require_logits
from rdfml_ext.training.method import Stateful
from rdfml_ext.training.optimisation import Updater


@register
class Teapot(PoolMethod[TeapotConfig]):
    """Learns a few-shot encoder from a pool of classifiers, with none of their data.

    Validation classes also time the recovery of new tasks. The arguments are `PoolMethod`'s.
    Its presets take a `learner`: "protonet", "anil" or "maml".

    Example:
        >>> config = rx.Teapot.preset(steps=2).replace({"recovery.images.steps": 2})
        >>> encoder = rx.Teapot(pool, config=config).fit()
        >>> encoder(torch.rand(1, 3, 32, 32)).shape
        torch.Size([1, 128])
    """

    name = "teapot"
    presets: ClassVar[Mapping[str, TeapotConfig]] = {"fast": TeapotConfig(), "paper": PAPER}
    variants: ClassVar[Mapping[str, Any]] = {"learner": "protonet"}

    @classmethod
    def variant(cls, name: str, learner: str = "protonet") -> Mapping[str, Any]:
        check_choice("learner", learner, ("protonet", "anil", "maml"))
        return FOR_LEARNER.get((name, learner), {})

    def defend(self) -> tuple[ModelPool, Selector]:
        return self.defence.apply(self, rules=self.config.rosy)

    def setup(self) -> None:
        config = self.config
        require_logits(self._eligible_teachers(), self.name)
        self.encoder = self.new_encoder(config.learner)
        self.update = Updater(self.encoder, config.optimisation, config.steps)
        support = config.shots if config.support_apart else 0
        self._recovery = dataclasses.replace(
            config.recovery, support=support or config.recovery.support
        )
        self.memory = MemoryBank(config.memory_tasks, device=self.device, support=support)
        self.plateau = Plateau()
        self._guidance = Guidance(self.pool, config.temperature, self.device)

    def train_step(self) -> dict[str, float]:
        if self._wants_new_tasks():
            teachers = self.select(self.config.teachers_per_step)
            tasks = self.recover(self._recovery, teachers)
            self.memory.add(tasks)
            if self.config.plateau_restarts:
                self.plateau.best = -1.0
            loss = self.update(self._new_task_loss(tasks), self.steps_done)
        else:
            rng = self.rng("replay")
            replay = self._draw_replay(rng)
            teachers = replay.teachers
            loss = self.update(self._replay_loss(replay, rng), self.steps_done)
        self.reward(teachers)
        if self._watching() and (self.steps_done + 1) % self.config.check_every == 0:
            self.plateau.observe(-1.0 if self.val is None else self.val_accuracy())
        return {"loss": loss, "tasks_recovered": self.memory.added}

    def expected_seconds(self, timed: Sequence[float]) -> float | None:
        """Count the steps that recover images apart, since they take many times as long."""
        config, recent = self.config, timed[1:][-2 * self.config.opening_every :]
        if len(timed) <= 2 * config.opening_every:
            return None
        steps = self.total_steps - self.steps_done
        tasks = min(config.opening_tasks, config.task_budget) - self.memory.added
        recoveries = min(steps / config.opening_every, max(0, tasks) / config.teachers_per_step)
        return steps * statistics.median_low(recent) + recoveries * (max(recent) - min(recent))

    def _watching(self) -> bool:
        return self.config.opening_tasks <= self.memory.added < self.config.task_budget

    def _wants_new_tasks(self) -> bool:
        if self.memory.added < min(self.config.opening_tasks, self.config.task_budget):
            return self.steps_done % self.config.opening_every == 0
        return self._watching() and self.plateau.reached(self.config.patience)

    def _new_task_loss(self, tasks: Sequence[RecoveredTask]) -> Tensor:
        rng = self.rng("new tasks")
        return torch.stack([self._task_loss(task, rng) for task in ranks.my_items(tasks)]).mean()

    def _task_loss(self, task: RecoveredTask, rng: torch.Generator) -> Tensor:
        config, shots = self.config, self.config.shots
        images = to_floats(task.images).to(self.device)
        if config.crop_new:
            images = crop_and_flip(images, rng, config.recovery.flip)

        def taught(part: Tensor) -> Tensor:
            return self.pool.load(task.teacher, self.device)(part.flatten(0, 1))[:, task.outputs]

        with self.autocast():
            soft_labels = None
            if config.teacher_guided and config.soft_support:
                soft_labels = taught(images[:, :shots]).float().softmax(1)[None]
            logits, labels = query_logits(
                config.learner, self.encoder, images[None], shots, soft_labels=soft_labels
            )
            if config.teacher_guided:
                return kl_divergence(taught(images[:, shots:]), logits)
            return F.cross_entropy(logits, labels)

    def _draw_replay(self, rng: torch.Generator) -> Replay:
        config, per_class = self.config, self.config.shots + self.config.queries
        # Mixing needs a partner, so a rank's share is never a single task if the whole is not.
        count = max(ranks.my_share(config.replay_tasks), min(2, config.replay_tasks))
        if config.interpolate:
            return self.memory.interpolated(count, config.ways, per_class, rng, config.together)
        return self.memory.whole(count, per_class, rng)

    def _replay_loss(self, replay: Replay, rng: torch.Generator) -> Tensor:
        config = self.config
        images = replay.images
        count = len(images)
        if config.shift_replayed:
            images = shift_and_flip(images, rng, config.recovery.flip)
        beta = (math.pi / 2 * torch.rand(count, generator=rng)).sin().square()  # Beta(0.5, 0.5)
        mix = beta * (torch.rand(count, generator=rng) < config.mix)
        with self.autocast():
            images = mix_images(fade_colours(images, config.fade, rng), config.blend, rng)
            logits, labels = query_logits(config.learner, self.encoder, images, config.shots, mix)
            loss = F.cross_entropy(logits, labels)
            if not (config.teacher_guided and config.guidance):
                return loss
            divergences = []
            for task, own in enumerate(logits.chunk(count)):
                if mix[task] == 0:  # No teacher can be shown a mixture of features.
                    queries = images[task, :, config.shots :].flatten(0, 1)
                    divergences += self._guidance.divergences(replay, task, queries, own)
        return loss.lerp(torch.stack(divergences).mean(), config.guidance) if divergences else loss

    def parts(self) -> Mapping[str, Stateful]:
        return {name: getattr(self, name) for name in ("update", "memory", "plateau", "selector")}

    def sample_images(self) -> Tensor | None:
        return self.memory.sample()
