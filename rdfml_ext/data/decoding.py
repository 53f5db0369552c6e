"""Working through many image files on other threads, while the network runs on this one."""

import collections
import functools
import os
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import TypeVar

from rdfml_ext._support.progress import progress_bar
from rdfml_ext.data.images import WHOLE, read_image

T = TypeVar("T")
R = TypeVar("R")

_THREADS = min(8, os.cpu_count() or 1)  # Pillow and hashlib let go of the interpreter's lock.
_CHECKED_SIZE = 8


def ahead(work: Callable[[T], R], items: Iterable[T], most_waiting: int = 64) -> Iterator[R]:
    """Map `work` over the items in order, keeping a bounded number of results ready."""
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


def check_readable(files: Sequence[Path]) -> None:
    """Raise for the first file that does not decode to its end."""
    read = functools.partial(read_image, size=_CHECKED_SIZE, reading=WHOLE)
    for _ in progress_bar(ahead(read, files), "checking images", total=len(files)):
        pass
