"""Progress on standard error, from the first rank alone."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from rdfml_ext._support import ranks
from rdfml_ext._support.text import printable

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30.0


class _Lines:
    """Turns the redrawing of a bar into lines, for a log."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(
    items: Iterable[T], label: str, *, shown: bool = True, done: int = 0, total: int | None = None
) -> "tqdm[T]":
    """Show a bar on a terminal, and anywhere else a line now and then."""
    style: dict[str, Any] = {"delay": 0.5}
    if not sys.stderr.isatty():
        style = dict.fromkeys(("delay", "mininterval", "maxinterval"), SECONDS_BETWEEN_LINES)
        line = "{desc}: {n_fmt} of {total_fmt}, {remaining} left{postfix}"
        # Its lines need no cursor movements, which a bar within another would write.
        style |= {"file": _Lines(), "bar_format": line, "position": 0, "miniters": 1}
    hidden = not shown or ranks.rank() != 0
    return tqdm(items, label, total, initial=done, disable=hidden, leave=False, **style)


def notice(text: str) -> None:
    """Tell the user something about a run, in one line on standard error."""
    if ranks.rank() == 0:
        tqdm.write(printable(text), file=sys.stderr)
