"""Noticing that `pgd_step`'s default bounds do not suit the images, at next to no cost."""

import warnings
import weakref
from collections.abc import Callable

import torch
from torch import Tensor

from rdfml_ext._support.torch_internals import transforms_are_active

_SLACK = 0.01  # Rounding, and resizing that overshoots, stay within this.
_SAMPLES = 4


class _RangeWatch:
    """An attack passes the same clean images at each step, so a few of them are read once.

    On an accelerator reading is a wait, so there it happens once for each shape of batch.
    """

    def __init__(self) -> None:
        self._last: Callable[[], Tensor | None] = lambda: None
        self._seen: set[tuple[torch.device, torch.Size]] = set()

    def __call__(self, clean: Tensor) -> None:
        if self._last() is clean:
            return
        self._last = weakref.ref(clean)
        if clean.numel() == 0 or clean.is_meta or transforms_are_active():
            return
        if not clean.is_cpu:
            capturing = clean.is_cuda and torch.cuda.is_current_stream_capturing()
            if capturing or (clean.device, clean.shape) in self._seen:
                return
            self._seen.add((clean.device, clean.shape))
        rows = torch.atleast_1d(clean.detach())
        low, high = torch.stack(
            rows[:: -(-len(rows) // _SAMPLES) if rows.dim() > 1 else 1].aminmax()
        ).tolist()
        if low < -_SLACK or high > 1 + _SLACK:
            warnings.warn(
                "clean has values outside the default bounds of [0, 1], and clipping moves those "
                "further than eps; for normalised images pass their own bounds, or bounds=None",
                stacklevel=4,
            )


warn_if_outside_unit_range = _RangeWatch()
