"""Keeping the results of slow preparation, so that a run that is killed need not repeat it."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from pathlib import Path
from typing import Any, TypeVar

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.seeds import derive_seed
from rdfml_ext._support.storage import load_state, save_state

T = TypeVar("T")


class _Journal:
    def __init__(self, path: Path, save_every: float) -> None:
        self.path = path
        self.save_every = save_every
        self.entries: dict[int, Any] = {}
        self.unsaved = False
        self.saved_at = time.monotonic()
        with suppress(InputError):  # All that it held can be computed again.
            self.entries = dict(load_state(path))

    def save(self) -> None:
        if self.unsaved:
            save_state(self.path, self.entries)
        self.unsaved = False
        self.saved_at = time.monotonic()


_open: ContextVar[_Journal | None] = ContextVar("journal", default=None)


@contextmanager
def journal(path: Path, save_every: float) -> Iterator[None]:
    """Open a block in which `remembered` keeps its results in this file."""
    own = _Journal(path, save_every)
    token = _open.set(own)
    try:
        yield
    finally:
        _open.reset(token)
        own.save()


def remembered(compute: Callable[[], T], *causes: object) -> T:
    """Return `compute()`, or what it gave before. `causes` are all that its result depends on."""
    if (own := _open.get()) is None:
        return compute()
    key = derive_seed(*map(repr, causes))
    if key not in own.entries:
        own.entries[key] = compute()
        own.unsaved = True
        if time.monotonic() - own.saved_at >= own.save_every:
            own.save()
    return own.entries[key]
