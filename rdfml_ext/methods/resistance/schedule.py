"""How the attack and the images grow over a run of RESISTANCE."""

import contextlib
from collections.abc import Iterator, Sequence

import torch

from rdfml_ext._support.borrowing import eval_mode
from rdfml_ext._support.devices import device_of
from rdfml_ext._support.errors import InputError, first_line
from rdfml_ext.methods.resistance.config import ResistanceConfig
from rdfml_ext.nn import Encoder
from rdfml_ext.nn.cost import blank_image

_LEAST_SIZE = 16  # Four poolings leave one pixel of it.


def attack_strength(config: ResistanceConfig, step: int) -> float:
    """Return the share of `eps` that a step is attacked with."""
    attacked_steps = step + 1 - int(config.attack_from * config.steps)
    return max(0, min(1, attacked_steps / max(1, config.eps_ramp * config.steps)))


def scale_at(config: ResistanceConfig, step: int) -> float:
    return config.scales[min(step, config.steps - 1) * len(config.scales) // config.steps]


@contextlib.contextmanager
def shrinking(encoders: Sequence[Encoder], scale: float) -> Iterator[None]:
    """Open a block in which the encoders resize to less. An attack keeps the images' own pixels."""
    for encoder in encoders:
        own = encoder.input_size
        encoder.preprocess.size = min(own, max(_LEAST_SIZE, round(scale * own)))
    try:
        yield
    finally:
        for encoder in encoders:
            encoder.preprocess.size = encoder.input_size


@torch.no_grad()
def check_scales(encoder: Encoder, scales: Sequence[float]) -> None:
    needs = "scales below 1 need a backbone that takes any size, as smooth-resnet12 does"
    for scale in set(scales) - {1}:
        try:
            with eval_mode(encoder), shrinking([encoder], scale):
                image = blank_image(encoder.input_size, device_of(encoder))
                shape = encoder(image).shape
        except RuntimeError as error:
            raise InputError(f"{needs}; at {scale:g}: {first_line(error)}") from error
        if shape != (1, encoder.dim):
            raise InputError(
                f"{needs}; at {scale:g} it gives {shape[1]} features, not {encoder.dim}"
            )
