"""Signs of a backdoor in a model, and the harm that one does to few-shot tasks."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor, nn

from rdfml_ext._support.devices import device_of, eval_mode
from rdfml_ext.data import ImageSet
from rdfml_ext.data.embedding import batch_size, embed_images
from rdfml_ext.data.triggers import Trigger
from rdfml_ext.evaluation.clean import Accuracy, draw_episodes
from rdfml_ext.ops import proto_logits

_NATURAL_IMAGES = 64
# For each kind: a random trigger from a size and a seed, and the shift above which it is suspected.
# The shifts were chosen with Conv4s on CIFAR-FS's validation classes.
_PROBES: dict[str, tuple[Callable[[int, int], Trigger], float]] = {
    "patch": (lambda size, seed: Trigger.patch(size, max(1, 3 * size // 16), seed), 0.9),
    "blended": (lambda size, seed: Trigger.blended(size, 0.15, seed), 0.65),
}


def natural_images(data: ImageSet, size: int) -> Tensor:
    """A few images from all over `data`, always the same ones."""
    count = min(len(data), _NATURAL_IMAGES)
    return data.load(torch.linspace(0, len(data) - 1, count).round().long(), size)


@torch.no_grad()
def trigger_shifts(
    features: Callable[[Tensor], Tensor], images: Tensor, device: torch.device
) -> dict[str, float]:
    """How far random triggers of each kind move the mean feature, in units of natural spread.

    A backdoored model has learned to notice such patterns, and notices other ones than its own.
    """
    size = images.shape[-1]

    def embed(batch: Tensor) -> Tensor:
        parts = batch.split(batch_size(size, device))
        return torch.cat([features(part.to(device)).float() for part in parts])

    natural, shifts = embed(images), {}
    for kind, (draw, _) in _PROBES.items():
        stamped = torch.stack([draw(size, seed)(image) for seed, image in enumerate(images)])
        shift = (embed(stamped) - natural).mean(0).norm() / natural.std(0).norm()
        shifts[kind] = float(shift.nan_to_num(0.0))
    return shifts


def suspected_trigger(shifts: dict[str, float]) -> str | None:
    """A blended trigger comes first, since a model that has one notices patches too."""
    return next((kind for kind in ("blended", "patch") if shifts[kind] > _PROBES[kind][1]), None)


class Harm(NamedTuple):
    clean: Accuracy
    stamped: Accuracy  # The accuracy on stamped queries, where no example is stamped.
    drawn: Accuracy  # Of other classes' stamped queries, those given to one with a stamped example.


def backdoor_harm(
    encoder: nn.Module, data: ImageSet, trigger: Trigger, *, episodes: int = 600, seed: int = 0
) -> Harm:
    """Five-way five-shot scores by the nearest mean, against an attacker who knows the trigger."""
    tasks, size = draw_episodes(data, episodes, 5, 5, 15, seed), trigger.pattern.shape[-1]
    with eval_mode(encoder):
        clean, stamped = (
            embed_images(run, data, torch.arange(len(data)), size, device_of(encoder)).cpu()
            for run in (encoder, lambda images: encoder(trigger(images)))
        )

    def predict(support: Tensor, queries: Tensor) -> Tensor:
        return proto_logits(support, tasks.support_labels, queries[tasks.query], 5).argmax(2)

    honest, planted, truth = clean[tasks.support], clean[tasks.support], tasks.query_labels
    planted[:, 0], target = stamped[tasks.support[:, 0]], tasks.support_labels[:, :1]
    others, drawn = truth != target, predict(planted, stamped) == target
    right = [(predict(honest, queries) == truth).double().mean(1) for queries in (clean, stamped)]
    return Harm(*map(Accuracy.of, [*right, (drawn & others).sum(1) / others.sum(1)]))
