"""Progress on standard error, from the first rank alone."""

import sys
from collections.abc import Iterable
from typing import Any, TypeVar

from tqdm import tqdm

from rdfml_ext._support import ranks
from rdfml_ext._support.text import printable

T = TypeVar("T")

SECONDS_BETWEEN_LINES = 30.0
_LEFT = ", {remaining} left"
_LINE = "{desc}: {n_fmt} of {total_fmt}" + _LEFT + "{postfix}"
_BAR = "{l_bar}{bar}| {n_fmt} of {total_fmt}" + _LEFT + "{postfix}"


class _Bar(tqdm):
    """Gives no time left before the first twentieth. A run's first steps are often its slowest."""

    @property
    def format_dict(self) -> Any:
        facts = super().format_dict
        if self.total and self.n - self.initial < (self.total - self.initial) / 20:
            facts["bar_format"] = facts["bar_format"].replace(_LEFT, "")
        return facts


class _Lines:
    """Turns the redrawing of a bar into lines, for a log."""

    def write(self, text: str) -> None:
        if text.strip():
            print(text.strip(), file=sys.stderr, flush=True)


def progress_bar(
    items: Iterable[T], label: str, *, shown: bool = True, done: int = 0, total: int | None = None
) -> "tqdm[T]":
    """Show a bar on a terminal, and anywhere else a line now and then."""
    style: dict[str, Any] = {"delay": 0.5, "bar_format": _BAR}
    if not sys.stderr.isatty():
        style = dict.fromkeys(("delay", "mininterval", "maxinterval"), SECONDS_BETWEEN_LINES)
        # Its lines need no cursor movements, which a bar within another would write.
        style |= {"file": _Lines(), "bar_format": _LINE, "position": 0, "miniters": 1}
    hidden = not shown or ranks.rank() != 0
    return _Bar(
        items, label, total, initial=done, disable=hidden, leave=False, smoothing=0.1, **style
    )


def notice(text: str) -> None:
    """Tell the user something about a run, in one line on standard error."""
    if ranks.rank() == 0:
        tqdm.write(printable(text), file=sys.stderr)
