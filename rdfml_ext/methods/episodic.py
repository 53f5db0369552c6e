"""The loss of a learner on a batch of tasks."""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from rdfml_ext._support.errors import InputError
from rdfml_ext.learners import Learner


def check_trainable(learner: Learner) -> None:
    """Raise unless it gives logits for a batch of tasks to train on."""
    if type(learner).meta_logits is Learner.meta_logits:
        raise InputError(f"the learner {learner.name} cannot be meta-trained")


def query_logits(
    learner: Learner,
    encoder: nn.Module,
    images: Tensor,
    shots: int,
    mix: Tensor | None = None,
    soft_labels: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Adapt to the first `shots` images of each class, and classify the rest.

    Args:
        images: (tasks, ways, per_class, 3, H, W).
        soft_labels: (tasks, ways * shots, ways) probabilities to adapt to, in place of the classes.

    Returns:
        The queries' (N, ways) logits and (N,) labels.
    """
    tasks, ways, per_class = images.shape[:3]
    classes = torch.arange(ways, device=images.device)
    support, query = images[:, :, :shots].flatten(1, 2), images[:, :, shots:].flatten(1, 2)
    labels = classes.repeat_interleave(shots).expand(tasks, -1)
    labels = labels if soft_labels is None else soft_labels
    logits = learner.meta_logits(encoder, support, labels, query, ways, mix)
    return logits.flatten(0, 1), classes.repeat_interleave(per_class - shots).repeat(tasks)


def kl_divergence(target_logits: Tensor, logits: Tensor) -> Tensor:
    """KL(target || prediction), averaged over the batch."""
    target, prediction = (t.float().log_softmax(-1) for t in (target_logits, logits))
    return F.kl_div(prediction, target, reduction="batchmean", log_target=True)
