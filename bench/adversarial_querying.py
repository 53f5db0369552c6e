"""Adversarial Querying (Goldblum et al., 2020), a peer of RESISTANCE, on the public hooks.

A ridge head is fitted to clean support images, and the encoder learns from attacked queries alone.
The attack is that of its authors' code. The network and the optimiser are RESISTANCE's.

    rdfml train bench/adversarial_querying.py:AdversarialQuerying --data D --out RUN
"""

from dataclasses import dataclass
from typing import ClassVar

import torch
import torch.nn.functional as F

import rdfml_ext as rx
from rdfml_ext.data import sample_episodes
from rdfml_ext.nn.augment import shift_and_flip

_OURS = rx.Resistance.preset("resnet12")


@dataclass(frozen=True, kw_only=True)
class QueryingConfig(rx.Config):
    """Adversarial Querying's settings. A step is one episode.

    Attributes:
        ways, shots, queries: An episode's classes, and its support and query images of each.
        eps, attack_steps, step_size: The radius and the steps of PGD.
    """

    steps: int = 5600  # As much time as the `resnet12` preset takes.
    validate_every: int = 560
    encoder: rx.EncoderSpec = _OURS.encoder
    optimisation: rx.Optimisation = _OURS.optimisation
    ways: int = _OURS.ways
    shots: int = _OURS.shots
    queries: int = _OURS.queries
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
        self.update = rx.Updater(self.encoder, config.optimisation, config.steps)
        self.attack = rx.attacks.PGD(
            config.eps, steps=config.attack_steps, step_size=config.step_size
        )

    def train_step(self) -> dict[str, float]:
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
            return score(self.encoder(images)[None])[0]

        attacked = self.attack.perturb(classify, queries, labels)
        return {"loss": self.update(F.cross_entropy(classify(attacked), labels), self.steps_done)}
