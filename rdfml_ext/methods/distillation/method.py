"""The phases of pool distillation."""

import functools
import warnings
from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, batch_statistics
from rdfml_ext._support.errors import InputError
from rdfml_ext._support.ranges import noisy_on_purpose
from rdfml_ext._support.registry import register
from rdfml_ext._support.seeds import generator
from rdfml_ext.attacks.steps import ascend, random_offset
from rdfml_ext.data import ImageSet
from rdfml_ext.data.embedding import batch_size
from rdfml_ext.data.image_set import largest_side
from rdfml_ext.data.images import to_bytes, to_floats
from rdfml_ext.inversion.sources import GivenImages
from rdfml_ext.methods.distillation.config import (
    FAST,
    PAPER,
    PUBLISHED,
    PUBLISHED_ROBUST,
    ROBUST,
    DistillationConfig,
)
from rdfml_ext.methods.distillation.feature_space import FeatureSpace, Response
from rdfml_ext.methods.distillation.images import ImageMixture, requested_sources
from rdfml_ext.methods.distillation.labellers import Panel
from rdfml_ext.methods.distillation.lessons import Lessons
from rdfml_ext.methods.distillation.student import fit_last_layer, published_student
from rdfml_ext.methods.pool_method import PoolMethod
from rdfml_ext.methods.robustness import robust_accuracy
from rdfml_ext.methods.selection import Selector
from rdfml_ext.nn import Encoder
from rdfml_ext.nn.augment import shift_and_flip
from rdfml_ext.pool import ModelPool, Teacher
from rdfml_ext.pool.cuts import CutTeacher
from rdfml_ext.pool.pool import require_logits
from rdfml_ext.training import Updater
from rdfml_ext.training.method import Stateful

_TEACHER_BATCH = 64  # Activations then stay in cache.


@register
class PoolDistillation(PoolMethod[DistillationConfig]):
    """Teaches a small encoder the features of a whole pool.

    Args:
        images: What the student is taught on. By default that is procedural shapes, and images
            recovered from the small teachers. Give your own unlabelled images as a folder, a
            tensor or an `ImageSet`; or an `ImageSource` or its name; or a mapping of several of
            these to their weights.
        robust: With a preset's name as `config`, take its attack-resistant variant.
        student: A backbone of your own; or a published model, by its name or as a `Teacher`. That
            starts from its weights, cut as for frozen features, and its run opens without it.
        max_macs: The most multiply-adds that one image may cost a published student.

    Other arguments are `PoolMethod`'s.

    Example:
        >>> config = rx.PoolDistillation.preset(steps=2, rounds=1, anchors=70, batch=8)
        >>> encoder = rx.PoolDistillation(pool, images="shapes", config=config).fit()
        >>> encoder.dim
        64
    """

    name = "distill"
    presets: ClassVar[Mapping[str, DistillationConfig]] = {"fast": FAST, "paper": PAPER}

    def __init__(
        self,
        pool: ModelPool,
        *,
        images: Any = None,
        val: Any = None,
        config: DistillationConfig | str = "fast",
        robust: bool = False,
        select: Selector | str = "uniform",
        screening: bool = True,
        student: nn.Module | Teacher | str | None = None,
        max_macs: float | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        if robust and not isinstance(config, str):
            raise InputError("robust goes with a preset's name; in a config, set robust_weight")
        self._requested = requested_sources(images)
        student = Teacher.from_name(student) if isinstance(student, str) else student
        self._published = student if isinstance(student, Teacher) else None
        if isinstance(config, str):
            config = self.preset(config, robust, published=self._published is not None)
        config = self._resolve_config(config)
        config = config if max_macs is None else config.replace(max_macs=max_macs)
        if config.max_macs is not None and self._published is None:
            warnings.warn(f"{self.name} does not use --max-macs without --student", stacklevel=2)
        super().__init__(
            pool,
            val=val,
            config=config,
            select=select,
            screening=screening,
            student=None if isinstance(student, Teacher) else student,
            seed=seed,
            device=device,
        )

    @classmethod
    def variant(cls, name: str, robust: bool = False, published: bool = False) -> Mapping[str, Any]:
        if published:
            return PUBLISHED_ROBUST if robust else PUBLISHED
        return ROBUST if robust else {}

    @classmethod
    def preset(cls, name: str = "fast", robust: bool = False, **options: Any) -> DistillationConfig:
        """A preset: "fast", or "paper", with the TEAPOT paper's generator and number of steps.

        `published=True` gives the settings that suit a published student.
        """
        return super().preset(name, robust=robust, **options)

    def _given_images(self) -> list[ImageSet]:
        return [source.images for source in self._requested if isinstance(source, GivenImages)]

    def _image_sets(self) -> Iterable[ImageSet]:
        return [*super()._image_sets(), *self._given_images()]

    def _is_slow_to_set_up(self) -> bool:
        return self._published is not None or super()._is_slow_to_set_up()

    def _new_student(self) -> Encoder:
        if (model := self._published) is None:
            return self.new_encoder()
        side = max(map(largest_side, self._given_images()), default=None)
        return ranks.on_first_rank(
            lambda: published_student(
                model,
                self.val,
                self.config.max_macs,
                side,
                self.config.encoder.projection,
                self.seed,
                self.device,
            )
        ).to(self.device)

    def setup(self) -> None:
        config = self.config
        self.encoder = self._new_student()
        self.update = Updater(self.encoder, config.optimisation, config.steps)
        self.panel = Panel(self.pool, self.eligible(), config, self.device)
        self.images = ImageMixture(self._requested, config, can_recover=bool(self.panel.small))
        self.memory = self.images.recovered.memory
        self.space = FeatureSpace(self.encoder.dim, config.whitening, self.device)
        self.lessons = Lessons(config.rounds, self.device)
        self._inverted = set(self.panel.small or self.panel.with_heads)
        if self.images.needs_recovery and not self._inverted:
            require_logits(self._eligible_teachers(), "recovering images")
        tasks = max(config.min_tasks, len(self._inverted)) * self.images.needs_recovery
        self._recovery_steps = -(-tasks // config.tasks_per_step)

    @property
    def total_steps(self) -> int:
        return self._recovery_steps + self.config.steps

    def train_step(self) -> dict[str, float]:
        config, step = self.config, self.steps_done - self._recovery_steps
        if step < 0:
            return self._recover_images()
        if step == 0:
            self._choose_labellers()
            self._fit_target_space()
        round_number, into_round = divmod(step, max(1, config.steps // (2 * config.rounds)))
        if into_round == 0 and round_number < config.rounds:
            self._label_fresh_images()
        if step == 0 and self._published is not None:
            batches = self.lessons.images.split(config.batch)
            fit_last_layer(self.encoder, map(to_floats, batches), self.lessons.targets)
        return self._train_student(step)

    def _recover_images(self) -> dict[str, float]:
        rng, wanted = self.rng("select", per_rank=False), self._inverted
        teachers: list[int] = []
        while (missing := self.config.tasks_per_step - len(teachers)) > 0:
            teachers += [index for index in self.selector.select(missing, rng) if index in wanted]
        self.memory.add(self.recover(self.config.recovery, teachers))
        return {"tasks_recovered": self.memory.added}

    def _choose_labellers(self) -> None:
        self._anchor_rng = generator(self.seed, "anchors")
        shares = self.selector.probabilities
        shares = shares + 1e-9 * torch.rand(
            len(shares), generator=self._anchor_rng, dtype=torch.float64
        )
        real = any(isinstance(source, GivenImages) for source in self.images.shares)
        choose = functools.partial(
            self.panel.choose, shares, self.val, self.encoder.input_size, real, self.seed
        )
        self.panel.labellers = ranks.on_first_rank(choose)

    def _fit_target_space(self) -> None:
        config, labellers = self.config, self.panel.labellers
        whole = [index for index, labeller in labellers.items() if not labeller.cut]
        classes = sum(self.pool[index].facts.num_classes for index in whole)
        of_features = config.balance / (config.balance + classes)

        def shares(index: int) -> list[float]:
            both = index in whole and self.pool[index].facts.num_classes > 1
            weight = labellers[index].weight
            return [weight * of_features, weight * (1 - of_features)] if both else [weight]

        anchors = self._fresh_images(config.anchors, self._anchor_rng)
        self.space.fit(list(labellers), functools.partial(self._respond, anchors), shares)

    def _label_fresh_images(self) -> None:
        if self.lessons.labellers:
            self.reward(self.lessons.labellers)
        rng, candidates = self.rng("round", per_rank=False), torch.tensor(self.space.teachers)
        weights = torch.tensor(
            [self.panel.labellers[index].weight for index in self.space.teachers]
        )
        count = min(self.config.labellers_per_round, len(candidates))
        drawn = (self.selector.probabilities[candidates] * weights).multinomial(
            count, generator=rng
        )
        self.lessons.labellers = labellers = candidates[drawn].tolist()
        images = self._fresh_images(
            self.panel.images_per_round(labellers, self.encoder.input_size), rng
        )
        mine = images.tensor_split(ranks.world_size())[ranks.rank()]
        targets = self.space.locate(labellers, functools.partial(self._respond, mine))
        self.lessons.add(to_bytes(images), torch.cat(ranks.gather(targets.cpu())))

    def _train_student(self, step: int) -> dict[str, float]:
        config, rng = self.config, self.rng("batch")
        images, targets = self.lessons.draw(ranks.my_share(config.batch), rng)
        images = self._view(images, rng)
        if config.noise > 0:  # The rest stay clean, as a classifier's examples will be.
            images[len(images) // 4 :] += config.noise * torch.randn_like(
                images[len(images) // 4 :]
            )
        with self.autocast(), noisy_on_purpose():
            loss = self._loss(images, targets, step, rng)
        return {"loss": self.update(loss, step)}

    def _fresh_images(self, count: int, rng: torch.Generator) -> Tensor:
        return self.images.draw(count, self.encoder.input_size, rng).to(self.device)

    def _view(self, images: Tensor, rng: torch.Generator) -> Tensor:
        return shift_and_flip(images, rng, self.config.recovery.flip)

    @torch.no_grad()
    def _respond(self, images: Tensor, teacher: int) -> Response:
        model, cut = self.pool.load(teacher, self.device), self.panel.labellers[teacher].cut
        if cut is not None:
            network, parts = (
                CutTeacher(model, [cut]),
                images.split(batch_size(cut.size, self.device)),
            )
            with self.autocast():
                features = torch.cat([network(part)[0] for part in parts]).float()
            # The square root evens out channels that seldom fire and those that dominate.
            return [features.sign() * features.abs().sqrt()]
        # Each sees its own shifts and mirror images, so the teachers' consensus ignores both.
        rng = generator(self.seed, "view", self.steps_done, teacher)
        on_cpu = self.device.type == "cpu"
        count = _TEACHER_BATCH if on_cpu else batch_size(model.preprocess.size, self.device)
        with self.autocast():
            found = [
                model.features_and_logits(self._view(part, rng)) for part in images.split(count)
            ]
        features, logits = (torch.cat(column).float() for column in zip(*found, strict=True))
        predictions = (logits / self.config.temperature).softmax(1)
        return [features, predictions] if model.num_classes > 1 else [features]

    def _loss(self, images: Tensor, targets: Tensor, step: int, rng: torch.Generator) -> Tensor:
        config = self.config
        if config.robust_weight > 0 and config.anchored:
            return self._under_attack(images, targets, step, rng)
        outputs = self.encoder.project(images).float()
        loss = F.mse_loss(outputs, targets)
        if config.robust_weight > 0:
            loss = loss + config.robust_weight * self._under_attack(images, outputs, step, rng)
        return loss

    def _under_attack(
        self, images: Tensor, wanted: Tensor, step: int, rng: torch.Generator
    ) -> Tensor:
        """The mean squared distance from `wanted` of the outputs on adversarial copies."""
        config = self.config
        eps = config.eps * min(1, (step + 1) / max(1, config.eps_ramp * config.steps))
        with batch_statistics(self.encoder):
            adversarial = ascend(
                lambda x: F.mse_loss(self.encoder.project(x).float(), wanted.detach()),
                images + random_offset(images, eps, "linf", rng),
                images,
                steps=config.attack_steps,
                step_size=1.25 * eps / config.attack_steps**0.5,
                eps=eps,
            )
        return F.mse_loss(self.encoder.project(adversarial).float(), wanted)

    def validate(self) -> dict[str, float]:
        scores = super().validate()
        if self.config.robust_weight > 0 and self.val is not None:
            scores["val_robust"] = robust_accuracy(
                self.encoder, self.val, self.config.eps, single_step=self.config.attack_steps == 1
            )
        return scores

    def summary(self) -> dict[str, Any]:
        return super().summary() | ({"table": self.panel.table()} if self.finished else {})

    def describe(self) -> dict[str, Any]:
        description = super().describe() | {"images": self.images.describe()}
        if self._published is not None:
            description["student"] = ModelPool([self._published]).describe()
        return description

    def parts(self) -> Mapping[str, Stateful]:
        names = "update", "memory", "panel", "space", "lessons", "selector"
        return {name: getattr(self, name) for name in names}

    def sample_images(self) -> Tensor | None:
        return self.memory.sample()
