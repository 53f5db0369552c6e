"""Few-shot tasks from sets of photographs, for the benchmarks of the classifier."""

import random
from pathlib import Path
from typing import NamedTuple

import torch

import rdfml_ext as rx
from rdfml_ext._support.seeds import generator

CLASSES, PER_CLASS = 19, 36
WAYS, SHOTS, UNLABELLED = 15, 5, 12  # The other classes supply strangers, the other images queries.


class Labelled(NamedTuple):
    files: list[Path]
    labels: list[int]


class Task(NamedTuple):
    """The labelled parts are in the order of their classes. No image is in two parts."""

    examples: Labelled
    inbox: Labelled
    queries: Labelled
    strangers: list[Path]
    random: random.Random

    def uneven_inbox(self) -> list[Path]:
        """All of two classes, four images of a third and one of a fourth."""
        files = self.inbox.files
        return [*files[: 2 * UNLABELLED + 4], files[3 * UNLABELLED]]

    def with_wrong_labels(self, count: int) -> tuple[list[int], list[int]]:
        """The examples' labels, and the positions of those that were changed."""
        labels = list(self.examples.labels)
        rows = self.random.sample(range(len(labels)), count)
        for row in rows:
            labels[row] = self.random.choice(sorted(set(labels) - {labels[row]}))
        return labels, rows


def draw_task(images: rx.ImageSet, seed: int) -> Task:
    rng = random.Random(seed)
    classes = [[images.files[row] for row in members] for members in images.members]
    classes = [rng.sample(files, len(files)) for files in rng.sample(classes, len(classes))]

    def part(rows: slice) -> Labelled:
        pairs = [
            (file, label) for label, files in enumerate(classes[:WAYS]) for file in files[rows]
        ]
        return Labelled(*map(list, zip(*pairs, strict=True)))

    strangers = [file for files in classes[WAYS:] for file in files]
    rng.shuffle(strangers)
    end = SHOTS + UNLABELLED
    return Task(part(slice(SHOTS)), part(slice(SHOTS, end)), part(slice(end, None)), strangers, rng)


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
