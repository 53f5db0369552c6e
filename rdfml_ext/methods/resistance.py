"""RESISTANCE: a similarity learner and a class-concept learner, trained under attack and merged."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support import ranks
from rdfml_ext._support.devices import Device, batch_statistics, frozen
from rdfml_ext._support.seeds import seeded
from rdfml_ext.attacks.steps import ascend, n_fgsm, random_offset, random_start_fgsm
from rdfml_ext.data import ImageSet, sample_episodes
from rdfml_ext.data.image_set import check_disjoint
from rdfml_ext.learners import Ensemble, ProtoNet
from rdfml_ext.methods.co_distillation import GlobalPerturbations, co_distil, harmonise
from rdfml_ext.methods.episodic import kl_divergence
from rdfml_ext.methods.resistance_config import PAPER, ResistanceConfig
from rdfml_ext.methods.robustness import robust_accuracy
from rdfml_ext.nn.augment import shift_and_flip
from rdfml_ext.ops import proto_logits
from rdfml_ext.training import Method
from rdfml_ext.training.method import Stateful
from rdfml_ext.training.optimisation import Updater


@dataclass(frozen=True)
class _Episode:
    classes: Tensor  # (ways,) base classes
    images: Tensor  # (ways, shots + queries, 3, H, W)
    start: Tensor | None  # the same, under the global perturbations


class Resistance(Method[ResistanceConfig]):
    """Trains an adversarially robust few-shot encoder on labelled images.

    Args:
        train: The base classes: real images, or those of `recover_images`.
        val, config, student: As for `Teapot`.

    Attributes:
        encoders: The learners' encoders, under "similarity" and "concept".
    """

    name = "resistance"
    presets: ClassVar[Mapping[str, ResistanceConfig]] = {"fast": ResistanceConfig(), "paper": PAPER}

    def __init__(
        self,
        train: Any,
        *,
        val: Any = None,
        config: ResistanceConfig | str = "fast",
        student: nn.Module | None = None,
        seed: int = 0,
        device: Device | None = None,
    ) -> None:
        super().__init__(config, val, seed, device)
        config, self.train = self.config, ImageSet.of(train)
        self.train.require(2, config.shots + config.queries, "the training data")
        check_disjoint({"train": self.train.classes, "val": self.val.classes if self.val else []})
        self._unify = config.unify if config.learners == "both" else None
        names = ["similarity", "concept"] if self._unify else [config.learners]
        self.encoder = self._new_encoder(ProtoNet(scale=config.logit_scale), student)
        self.encoders = {name: copy.deepcopy(self.encoder) for name in names}
        if self._unify is None:
            self.encoder = self.encoders[config.learners]
        elif self._unify.endswith("ensemble"):
            vote = Ensemble if self._unify == "prediction-ensemble" else ProtoNet
            self.encoder = self._new_encoder(vote(scale=config.logit_scale), student, branches=2)
            for branch, own in zip(
                self.encoder.backbone.children(), self.encoders.values(), strict=True
            ):
                own.backbone = branch
        with seeded(seed, "concept head"):
            self.concept_head = nn.Linear(self.encoders[names[0]].dim, len(self.train.classes)).to(
                self.device
            )
        trained: dict[str, nn.Module] = dict(self.encoders)
        if "concept" in trained:
            trained["concept"] = nn.Sequential(trained["concept"], self.concept_head)
        self.updates = {
            name: Updater(m, config.optimisation, config.steps) for name, m in trained.items()
        }
        if self._unify == "feature-distillation":
            self.updates["unified"] = Updater(
                self.encoder, config.optimisation, self.total_steps - config.steps
            )
        self.perturbations: GlobalPerturbations | None = None
        if config.global_perturbation and config.attack == "pgd":
            self.perturbations = GlobalPerturbations(
                len(self.train.classes), self.encoder.input_size, self.device
            )

    @property
    def total_steps(self) -> int:
        distilled = self.config.learners == "both" and self.config.unify == "feature-distillation"
        return self.config.steps + (-(-self.config.steps // 4) if distilled else 0)

    def _step(self) -> dict[str, float]:
        config, step, episode = self.config, self.steps_done, self._episode()
        if step >= config.steps:
            return {"loss": self._distil_features(episode)}
        with self._autocast():
            terms = {name: self._losses(name, episode) for name in self.encoders}
        kl = torch.stack([robust.detach() for _, robust in terms.values()])
        ranks.average([kl])
        metrics = {}
        for (name, (natural, robust)), own, other in zip(
            terms.items(), kl.tolist(), kl.flip(0).tolist(), strict=True
        ):
            factor = (
                harmonise(own, other, config.tau)
                if config.harmonise and self._unify == "co-distillation"
                else 1.0
            )
            metrics[f"{name}_loss"] = self.updates[name](
                natural + config.robust_weight * robust, step, factor
            )
        if self._unify == "co-distillation":
            co_distil(
                self.encoder,
                self.encoders["similarity"],
                self.encoders["concept"],
                config.beta,
                config.gamma,
            )
            due = (
                step >= config.redistribute_from * config.steps
                and (step + 1) % config.redistribute_every == 0
            )
            if config.redistribute and due:
                for encoder in self.encoders.values():
                    encoder.load_state_dict(self.encoder.state_dict())
        return metrics

    def _episode(self) -> _Episode:
        config, rng = self.config, self._rng("episode")
        ways = min(config.ways, len(self.train.classes))
        drawn = sample_episodes(self.train.members, 1, ways, config.shots + config.queries, 0, rng)
        images = self.train.load(drawn.support.view(ways, -1), self.encoder.input_size).to(
            self.device
        )
        images, classes = shift_and_flip(images, rng, config.flip), drawn.classes[0].to(self.device)
        if self.perturbations is None or self.steps_done >= config.steps:
            return _Episode(classes, images, None)
        unified = [self.encoder] if self._unify == "co-distillation" else []
        with self._autocast():
            self.perturbations.advance(
                [*self.encoders.values(), *unified],
                images[:, config.shots :],
                classes,
                config.step_size,
                config.eps,
            )
        return _Episode(classes, images, images + self.perturbations.deltas[classes, None])

    def _losses(self, name: str, episode: _Episode) -> tuple[Tensor, Tensor]:
        """A learner's cross-entropy on clean images, and the KL to its predictions under attack."""
        encoder, shots = self.encoders[name].train(), self.config.shots
        ways, per_class = episode.images.shape[:2]
        first = 0 if name == "concept" and self.config.concept_sees_support else shots
        clean = episode.images[:, first:].flatten(0, 1)
        classify: Callable[[Tensor], Tensor]
        if name == "concept":
            classify, features = self.concept_head, encoder(clean)
            labels = episode.classes.repeat_interleave(per_class - first)
        else:
            embedded = encoder(episode.images.flatten(0, 1)).unflatten(0, (ways, per_class))
            support, features = embedded[:, :shots].flatten(0, 1), embedded[:, shots:].flatten(0, 1)
            local = torch.arange(ways, device=self.device)
            known, labels = (
                local.repeat_interleave(shots),
                local.repeat_interleave(per_class - shots),
            )

            def classify(query: Tensor) -> Tensor:
                return self.config.logit_scale * proto_logits(
                    support, known, query, ways, check_labels=False
                )

        logits = classify(features)
        if self.config.attack == "none":
            return F.cross_entropy(logits, labels), logits.new_zeros(())

        def objective(images: Tensor) -> Tensor:
            if self.config.attack_loss == "kl":
                return kl_divergence(logits.detach(), classify(encoder(images)))
            return F.cross_entropy(classify(encoder(images)), labels)

        with batch_statistics(encoder):
            start = None if episode.start is None else episode.start[:, first:].flatten(0, 1)
            adversarial = self._attack(objective, clean, start, self._rng(name))
        return F.cross_entropy(logits, labels), kl_divergence(
            logits, classify(encoder(adversarial))
        )

    def _attack(
        self,
        objective: Callable[[Tensor], Tensor],
        clean: Tensor,
        start: Tensor | None,
        rng: torch.Generator,
    ) -> Tensor:
        config = self.config
        if config.attack != "pgd":
            return (n_fgsm if config.attack == "n-fgsm" else random_start_fgsm)(
                objective, clean, config.eps, rng
            )
        if start is None:
            start = clean + random_offset(clean, config.eps, "linf", rng)
        return ascend(
            objective,
            start,
            clean,
            steps=config.attack_steps,
            step_size=config.step_size,
            eps=config.eps,
        )

    def _distil_features(self, episode: _Episode) -> float:
        """The supplement's equation 14, with `gamma` on the similarity learner."""
        query, gamma = episode.images[:, self.config.shots :].flatten(0, 1), self.config.gamma
        with self._autocast():
            features, loss = self.encoder(query), query.new_zeros(())
            for teacher, share in zip(self.encoders.values(), (gamma, 1 - gamma), strict=True):
                with frozen(teacher):
                    loss = loss + share * F.mse_loss(features, teacher(query))
        return self.updates["unified"](loss, self.steps_done - self.config.steps)

    def validate(self) -> dict[str, float]:
        scores, config = super().validate(), self.config
        single_step = config.attack.endswith("fgsm")
        if config.attack != "none" and self.val is not None:
            scores["val_robust"] = robust_accuracy(self.encoder, self.val, config.eps, single_step)
        elif single_step:
            robust_accuracy(self.encoder, self.train, config.eps, single_step)
        return scores

    def describe(self) -> dict[str, Any]:
        return {**super().describe(), "train": self.train.describe()}

    def _parts(self) -> Mapping[str, Stateful]:
        optional = {"perturbations": self.perturbations} if self.perturbations else {}
        return {"encoder": self.encoder, **self.updates, **optional}
