"""How a wide image is laid over a square.

Either its central square is taken, or all of it. A plain stretch would shrink and distort the
subject, which is usually in the middle. So the middle keeps its proportions, as far as it can, and
a strip at each end is squeezed harder.
"""

import torch
from torch import Tensor

_END_SHARE = 6  # Each end gets a sixth of the square.
_LEAST_PACE = 0.75  # So an end is squeezed at most 1.5 times as hard as in a plain stretch.
_CUBIC_FROM = 224


def is_cubic(size: int, whole: bool) -> bool:
    """Say whether the filter is bicubic, on which published models of this size do better."""
    return whole and size >= _CUBIC_FROM


def bends(size: int) -> tuple[int, int, int, int]:
    """Give the places across the square between which the squeeze is even."""
    return 0, size // _END_SHARE, size - size // _END_SHARE, size


def sources(places: Tensor, length: Tensor, across: Tensor, size: int, whole: bool) -> Tensor:
    """Give the places along one axis of an image that these places of the square show.

    Args:
        length, across: The image's pixels along that axis, and along the other.
    """
    side = torch.minimum(length, across)
    if not whole:
        return (length - side) / 2 + places * side / size
    _, first, last, _ = bends(size)
    if first == 0:
        return places * length / size
    pace = (side / length).clamp_min(_LEAST_PACE)
    in_ends = places.clamp_max(first) + (places - last).relu()
    return length * (pace * places / size + (1 - pace) * in_ends / (2 * first))


def resampling(rows: Tensor, columns: Tensor, size: int, whole: bool) -> Tensor:
    """Give the (size, rows) weights of Pillow's filter, for the first of two axes.

    Each axis is given as its `arange` in floats, so that one trace serves images of every shape.
    """
    places = torch.arange(size + 1, dtype=rows.dtype, device=rows.device)
    edges = sources(places, rows.amax(0) + 1, columns.amax(0) + 1, size, whole)[:, None]
    centres, widths = (edges[1:] + edges[:-1]) / 2, edges[1:] - edges[:-1]
    away = (rows + 0.5 - centres).abs() / widths.clamp_min(1)
    weights = (1 - away).relu()
    if is_cubic(size, whole):  # Catmull and Rom's
        near, far = 1 + away - 1.5 * away * away, 0.5 * (2 - away).relu() ** 2
        weights = (1 - away) * torch.where(away < 1, near, far)
    return weights / weights.sum(1, keepdim=True)
