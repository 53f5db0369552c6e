"""Few-shot tasks from sets of photographs, for the benchmarks of the classifier."""

from pathlib import Path

import torch

import rdfml_ext as rx
from rdfml_ext._support.seeds import generator

CLASSES, PER_CLASS = 19, 36  # Fifteen classes make a task, and the others supply strangers.


def photos(folder: Path, part: str) -> rx.ImageSet:
    """The same images each time, of the "val" classes, which tune, or of the "test" classes.

    A set with no split of its own has its classes dealt out in turn. One with too few for that
    has its images dealt out instead.
    """
    splits, side = rx.load_dataset(folder), ("val", "test").index(part)
    data = splits[part]
    classes = [i for i, members in enumerate(data.members) if len(members) >= PER_CLASS]
    by_images = not splits.divided and len(classes) < 2 * CLASSES
    if not splits.divided and not by_images:
        classes = classes[side::2]
    rng, rows = generator("photos", part), []
    for place in torch.randperm(len(classes), generator=rng)[:CLASSES].tolist():
        members = (
            data.members[classes[place]][side::2] if by_images else data.members[classes[place]]
        )
        rows += members[torch.randperm(len(members), generator=rng)[:PER_CLASS]].tolist()
    return rx.ImageSet(data.at(torch.tensor(rows)).files, data.targets[rows])
