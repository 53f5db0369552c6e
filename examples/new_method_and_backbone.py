"""A new method and a new backbone. Once registered, they train, resume, load and report."""

from dataclasses import dataclass
from typing import ClassVar

import torch
from torch import nn

import rdfml_ext as rx


@rx.register
class Patches(rx.nn.Backbone):
    name = "patches"

    def __init__(self, width, *, input_size):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(3, width, 4, 4), nn.GELU(), nn.Flatten())

    def forward(self, images):
        return self.layers(images)


@dataclass(frozen=True)
class BaselineConfig(rx.Config):
    """Plain classification of the base classes.

    Attributes:
        hold: Steps for which only the head learns.
    """

    steps: int = 500
    hold: int = 50


@rx.register
class Baseline(rx.Method):
    name = "baseline"
    presets: ClassVar = {"fast": BaselineConfig(encoder=rx.EncoderSpec("patches", normalize=True))}
    needs = ("train",)  # The command line fills `self.train` from --data.

    def setup(self):
        self.encoder = self.new_encoder()
        self.head = nn.Linear(self.encoder.dim, len(self.train.classes), device=self.device)
        nn.init.zeros_(self.head.weight), nn.init.zeros_(self.head.bias)
        both = nn.Sequential(self.encoder, self.head)
        self.update = rx.Updater(both, rx.Optimisation("adam"), self.config.steps)

    def train_step(self):
        rows = torch.randint(len(self.train), (64,), generator=self.rng("batch"))
        features = self.encoder(self.train.load(rows).to(self.device))
        logits = self.head(features if self.steps_done >= self.config.hold else features.detach())
        loss = nn.functional.cross_entropy(10 * logits, self.train.targets[rows].to(self.device))
        return {"loss": self.update(loss, self.steps_done)}
