"""How the attack and the images grow over a run of RESISTANCE."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from rdfml_ext._support.devices import device_of, eval_mode
from rdfml_ext._support.errors import InputError
from rdfml_ext.methods.resistance.config import ResistanceConfig
from rdfml_ext.nn import Encoder
from rdfml_ext.nn.cost import blank_image


def attack_strength(config: ResistanceConfig, step: int) -> float:
    """The share of `eps` that a step is attacked with."""
    attacked_steps = step + 1 - int(config.attack_from * config.steps)
    return max(0, min(1, attacked_steps / max(1, config.eps_ramp * config.steps)))


def size_at(config: ResistanceConfig, step: int) -> int | None:
    return config.sizes[step * len(config.sizes) // config.steps] if config.sizes else None


@contextlib.contextmanager
def shrinking(encoders: Sequence[Encoder], size: int | None) -> Iterator[None]:
    """A block in which the encoders resize to `size`. An attack keeps the images' own pixels."""
    for encoder in encoders:
        encoder.preprocess.size = size or encoder.input_size
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.preprocess.size = encoder.input_size


@torch.no_grad()
def check_sizes(encoder: Encoder, sizes: Sequence[int]) -> None:
    features = set()
    for size in encoder.input_size, *sizes:
        if size > encoder.input_size:
            raise InputError(f"sizes must be at most encoder.input_size, {encoder.input_size}")
        with eval_mode(encoder):
            features.add(encoder.backbone(blank_image(size, device_of(encoder))).numel())
    if len(features) > 1:
        raise InputError(
            f"sizes needs a backbone that gives as many features at every size, as resnet12 "
            f"does; {encoder.spec.arch} gives {sorted(features)}"
        )
