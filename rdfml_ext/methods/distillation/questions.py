"""The one set of images that all of a pool's black boxes are asked about."""

import torch
from torch import Tensor

from rdfml_ext.evaluation.screening.procedure import queries_of_audit
from rdfml_ext.pool import ModelPool
from rdfml_ext.pool.black_box import DEFAULT_QUERIES

MOST_QUESTIONS = 50_000


def question_counts(pool: ModelPool, audited: bool, useful: int) -> dict[int, int]:
    """Give the number of images for each black box: what its budget leaves, up to the `useful`."""
    return {
        index: min(
            teacher.max_queries - audited * queries_of_audit(teacher.max_queries),
            useful,
            MOST_QUESTIONS,
        )
        for index, teacher in enumerate(pool)
        if teacher.answers_only
    }


def image_count(counts: dict[int, int], has_others: bool, useful: int) -> int:
    """Give the number of images to draw. Teachers with no budget may answer further ones."""
    return max(*counts.values(), min(DEFAULT_QUERIES, useful) * has_others)


def filled(rows: Tensor, probabilities: Tensor, count: int) -> Tensor:
    """Give all `count` rows. One that is missing gets the mean answer, which teaches nothing."""
    mean = probabilities.mean(0).nan_to_num(0.0)
    return mean.repeat(count, 1).index_copy_(0, rows, probabilities)


def spans(counts: list[int], total: int) -> list[range]:
    """Cut the images into stretches that the same teachers have answered."""
    ends = torch.tensor([0, total, *counts]).clamp(max=total).unique().tolist()
    return list(map(range, ends, ends[1:]))
