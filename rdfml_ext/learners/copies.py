"""Finding copies among examples. One that is held out alone would be vouched for by its twin."""

import torch
from torch import Tensor

# Of the usual squared distance within a class. A photo that is saved again stays under it.
_NEAR = 0.05
_IDENTICAL = 1e-5  # Of an embedding's squared length: the rounding of another batch.
_FEWEST_FEATURES = 16  # With fewer, different images often lie as near as copies do.
_ROWS_AT_ONCE = 1024
_MOST_FOR_USUAL = 64


def _classes(labels: Tensor) -> tuple[Tensor, ...]:
    return labels.argsort(stable=True).split(labels.bincount().tolist())


def _radius(x: Tensor, labels: Tensor) -> float:
    """Return the squared distance within which two embeddings are of one picture."""
    exact = _IDENTICAL * float((x - x.mean(0)).square().sum(1).mean())
    pairs = torch.cat([torch.pdist(x[own[:_MOST_FOR_USUAL]]) for own in _classes(labels)]).square()
    pairs = pairs[pairs > exact]
    if len(pairs) == 0 or x.shape[1] < _FEWEST_FEATURES:
        return exact
    return max(exact, _NEAR * float(pairs.median()))


def _first_copies(x: Tensor, radius: float) -> Tensor:
    x = x.double()  # Distances from products cancel in float32.
    parts = [(torch.cdist(rows, x).square() <= radius) for rows in x.split(_ROWS_AT_ONCE)]
    first = torch.cat([near.byte().argmax(1) for near in parts]).minimum(torch.arange(len(x)))
    while not torch.equal(first, first[first]):
        first = first[first]
    return first


def copy_groups(embeddings: Tensor, labels: Tensor, across_classes: bool = False) -> Tensor:
    """Find for each example the position of the first that shows the same picture."""
    x, labels = embeddings.detach().cpu().float(), labels.cpu()
    radius = _radius(x, labels)
    groups = torch.arange(len(x))
    for own in [groups.clone()] if across_classes else _classes(labels):
        if len(own) > 1:
            groups[own] = own[_first_copies(x[own], radius)]
    return groups


def has_copy_among(embeddings: Tensor, others: Tensor, labelled: Tensor, labels: Tensor) -> Tensor:
    """Mask the embeddings that have a copy in `others`.

    The `labelled` ones show how near that is.
    """
    radius = _radius(labelled.detach().cpu().float(), labels)
    rows, others = embeddings.detach().cpu().double(), others.detach().cpu().double()
    nearest = [torch.cdist(part, others).amin(1) for part in rows.split(_ROWS_AT_ONCE)]
    return torch.cat(nearest).square() <= radius
