"""Noticing images that are far outside [0, 1], at next to no cost."""

import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch
from torch import Tensor

from rdfml_ext._support.torch_internals import transforms_are_active

_SAMPLES = 4


class _Thread(threading.local):
    expects_noise = False


_thread = _Thread()


@contextmanager
def noisy_on_purpose() -> Iterator[None]:
    """A block in which images may leave [0, 1] without a warning."""
    before, _thread.expects_noise = _thread.expects_noise, True
    try:
        yield
    finally:
        _thread.expects_noise = before


class RangeWatch:
    """Reads a few images of a batch, and warns if they lie more than `slack` outside [0, 1].

    A loop that passes the same batch again pays nothing. On an accelerator reading is a wait, so
    there it happens once for each size of image.
    """

    def __init__(self, slack: float, message: str) -> None:
        self._slack = slack
        self._message = message
        self._last: Callable[[], Tensor | None] = lambda: None
        self._seen: set[tuple[torch.device, torch.Size]] = set()

    def __call__(self, images: Tensor) -> None:
        if torch.compiler.is_compiling() or self._last() is images or _thread.expects_noise:
            return
        self._last = weakref.ref(images)
        if images.numel() == 0 or images.is_meta or transforms_are_active():
            return
        if torch.jit.is_tracing() or not (images.is_cpu or self._is_new(images)):
            return
        rows = torch.atleast_1d(images.detach())
        sample = rows[:: -(-len(rows) // _SAMPLES)] if rows.dim() > 1 else rows
        low, high = torch.stack([sample.amin(), sample.amax()]).tolist()
        if low < -self._slack or high > 1 + self._slack:
            warnings.warn(self._message, stacklevel=4)

    def _is_new(self, images: Tensor) -> bool:
        key = images.device, images.shape[1:]
        if key in self._seen or (images.is_cuda and torch.cuda.is_current_stream_capturing()):
            return False
        self._seen.add(key)
        return True
