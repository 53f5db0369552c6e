"""Replay under the teachers' guidance.

A recovered image's label says little: it is one of a dozen that were made to have it. But a teacher
can also say how any other image stands to its classes, and so passes on far more of what it knows.
"""

import torch
from torch import Tensor

from rdfml_ext._support.devices import to_device
from rdfml_ext.methods.episodic import kl_divergence
from rdfml_ext.methods.memory import Replay
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.cut_points import SMALL_MACS, WholeMacs


class Guidance:
    """Only small teachers guide, since they run at every step."""

    def __init__(self, pool: ModelPool, temperature: float, device: torch.device) -> None:
        self.pool = pool
        self.temperature = temperature
        self.device = device
        self._macs = WholeMacs(pool, device)

    def divergences(
        self, replay: Replay, task: int, queries: Tensor, logits: Tensor
    ) -> list[Tensor]:
        """Measure the learner's divergence from each teacher of a task, among that one's classes.

        Args:
            queries, logits: All of that task's (Q, 3, H, W) queries, and their (Q, ways) logits.
        """
        found = []
        teachers, outputs = replay.classes[task].unbind(1)
        for teacher in teachers.unique().tolist():
            own = (teachers == teacher).nonzero().flatten()
            if len(own) < 2 or self._macs(teacher) > SMALL_MACS:
                continue
            ours, theirs = to_device(torch.stack([own, outputs[own]]), self.device)
            with torch.no_grad():
                taught = self.pool.load(teacher, self.device)(queries).index_select(1, theirs)
            learned = logits.index_select(1, ours)
            divergence = kl_divergence(taught / self.temperature, learned / self.temperature)
            found.append(self.temperature**2 * divergence)  # Softening shrinks gradients as much.
        return found
