"""How well an encoder does on the validation classes, cheaply enough to ask at every step."""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.borrowing import frozen
from rdfml_ext._support.devices import Precision, autocast, device_of
from rdfml_ext.data import ImageSet
from rdfml_ext.data.embedding import embed_images
from rdfml_ext.defence.selection import RosyRules
from rdfml_ext.evaluation.clean import episodic_accuracy, task_shape
from rdfml_ext.learners import Head
from rdfml_ext.learners.base import embed
from rdfml_ext.learners.heads import class_means
from rdfml_ext.learners.registry import learner_for
from rdfml_ext.nn.encoder import input_size

_CLASSES, _IMAGES, _TASKS, _TASKS_IF_TUNED = 16, 12, 50, 4
_SOFTNESS = 0.3  # In units of the typical margin.


def measure_reward(
    encoder: nn.Module, val: ImageSet, rules: RosyRules, seed: int, precision: Precision
) -> float:
    """Score a handful of validation images in [0, 1], which stands for equation 10 of ROSY."""
    few, device = val.subset(range(min(len(val.classes), _CLASSES)), _IMAGES), device_of(encoder)
    if rules.smooth:
        features, rows = functools.partial(embed, encoder), torch.arange(len(few))
        with frozen(encoder), autocast(device, precision):
            embeddings = embed_images(features, few, rows, input_size(encoder), device)
        return smooth_accuracy(embeddings.cpu(), few.targets)
    is_head = isinstance(learner_for(encoder, None), Head)
    tasks: dict[str, Any] = {"episodes": _TASKS if is_head else _TASKS_IF_TUNED}
    if rules.fresh_tasks:
        tasks = {"episodes": rules.fresh_tasks, "seed": seed}
    return (
        episodic_accuracy(encoder, few, **task_shape(few), **tasks, precision=precision).mean / 100
    )


def smooth_accuracy(embeddings: Tensor, labels: Tensor) -> float:
    """Count, softly, how often an image is nearer to the rest of its class than to another class.

    The embeddings' scale has no say. A cross-entropy would reward a change in that alone.
    """
    own = F.one_hot(labels).bool()
    means, sizes = class_means(embeddings, labels, own.shape[1]), own.sum(0)[labels]
    distances = (embeddings[:, None] - means).square().sum(2)
    left_out = distances[own] * (sizes / (sizes - 1)).square()
    margins = (distances - left_out[:, None])[~own]
    typical = margins.square().mean().sqrt().clamp_min(1e-20)
    return float((margins / (_SOFTNESS * typical)).sigmoid().mean())
