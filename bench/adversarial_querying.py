"""Adversarial Querying (Goldblum et al., 2020), a peer of RESISTANCE, on the public hooks.

A ridge head is fitted to clean support images, and the encoder learns from attacked queries alone.
The attack and the logits' learned scale are as in its authors' code. For a fair race it gets the
network and optimiser of RESISTANCE's `resnet12` preset, and its growing radius and images.

    rdfml train bench/adversarial_querying.py:AdversarialQuerying --data D --out RUN
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F
from torch import nn

import rdfml_ext as rx
from rdfml_ext.data import sample_episodes
from rdfml_ext.methods.resistance import schedule
from rdfml_ext.nn.augment import shift_and_flip

_OURS = rx.Resistance.preset("resnet12")


@dataclass(frozen=True, kw_only=True)
class QueryingConfig(rx.Config):
    """Adversarial Querying's settings. A step is one episode.

    Attributes:
        ways, shots, queries: An episode's classes, and its support and query images of each.
            They are its authors', and did best of three shapes in short runs on validation classes.
        eps, attack_steps, step_size: The radius and the steps of PGD.
    """

    steps: int = 10_000  # As in the `resnet12` preset, and nearly as long.
    validate_every: int = 1000
    encoder: rx.EncoderSpec = _OURS.encoder
    optimisation: rx.Optimisation = _OURS.optimisation
    ways: int = 5
    shots: int = 15
    queries: int = 6
    eps: float = 8 / 255
    attack_steps: int = 7
    step_size: float = 2 / 255


class AdversarialQuerying(rx.Method[QueryingConfig]):
    presets: ClassVar = {"fast": QueryingConfig()}
    needs = ("train",)

    def setup(self) -> None:
        config, self.head = self.config, rx.learners.Ridge()
        self.encoder = self.new_encoder(self.head)
        self.encoder.robust = True
        self.scale = nn.ParameterDict({"log": torch.zeros(())}).to(self.device)
        self.update = rx.Updater(
            nn.ModuleList([self.encoder, self.scale]), config.optimisation, config.steps
        )

    def train_step(self) -> dict[str, float]:
        ours = _OURS.replace(steps=self.config.steps)
        with schedule.shrinking([self.encoder], schedule.scale_at(ours, self.steps_done)):
            loss = self.episode_loss(schedule.attack_strength(ours, self.steps_done))
        return {"loss": self.update(loss, self.steps_done)}

    def episode_loss(self, strength: float) -> torch.Tensor:
        """`strength` is the share of the full radius."""
        config, rng, device = self.config, self.rng("episode"), self.device
        task = sample_episodes(
            self.train.members, 1, config.ways, config.shots, config.queries, rng
        )
        support, queries = (
            shift_and_flip(self.train.load(rows[0], self.encoder.input_size).to(device), rng)
            for rows in (task.support, task.query)
        )
        known, labels = task.support_labels.to(device), task.query_labels[0].to(device)
        score = self.head.fit(self.encoder(support)[None], known, config.ways, training=True)

        def classify(images: torch.Tensor) -> torch.Tensor:
            return self.scale["log"].exp() * score(self.encoder(images)[None])[0]

        if strength:
            size, steps = strength * config.step_size, config.attack_steps
            attack = rx.attacks.PGD(strength * config.eps, steps=steps, step_size=size)
            queries = attack.perturb(classify, queries, labels)
        return F.cross_entropy(classify(queries), labels)
