"""Working through many image files on other threads, while the network runs on this one."""

import collections
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.progress import progress_bar
from rdfml_ext.data.images import read_image

T = TypeVar("T")
R = TypeVar("R")

_THREADS = min(8, os.cpu_count() or 1)  # Pillow and hashlib let go of the interpreter's lock.
_CHECKED_SIZE = 8


def ahead(work: Callable[[T], R], items: Iterable[T], most_waiting: int = 64) -> Iterator[R]:
    """`map`, which keeps a bounded number of results ready."""
    threads = ThreadPoolExecutor(_THREADS)
    waiting: collections.deque[Future[R]] = collections.deque()
    try:
        for item in items:
            waiting.append(threads.submit(work, item))
            if len(waiting) > most_waiting:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        threads.shutdown(cancel_futures=True)


def unreadable(files: Sequence[Path]) -> Iterator[tuple[Path, InputError]]:
    """Each file that does not decode to its end, and why."""

    def fault(file: Path) -> InputError | None:
        try:
            read_image(file, _CHECKED_SIZE, quickly=True)
        except InputError as error:
            return error
        return None

    faults = progress_bar(ahead(fault, files), "checking images", total=len(files))
    return ((file, error) for file, error in zip(files, faults, strict=True) if error is not None)
