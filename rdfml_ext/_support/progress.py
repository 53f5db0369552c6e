"""Progress bars, on a terminal's standard error and from the first rank alone."""

from collections.abc import Iterable
from typing import TypeVar

from tqdm import tqdm

from rdfml_ext._support import ranks

T = TypeVar("T")


def progress_bar(
    items: Iterable[T], label: str, *, shown: bool = True, done: int = 0, total: int | None = None
) -> "tqdm[T]":
    hidden = None if shown and ranks.rank() == 0 else True  # None: hidden unless on a terminal
    return tqdm(items, label, total, initial=done, disable=hidden, leave=False, delay=0.5)
