"""Printing. File names and labels are users' text, which must stay text."""

import csv
import sys
import unicodedata
from collections.abc import Mapping, Sequence
from typing import Any

from rdfml_ext._support import ranks

_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def say(*parts: object) -> None:
    if ranks.rank() == 0:
        print(*map(printable, parts), flush=True)


def say_table(rows: Sequence[Sequence[object]]) -> None:
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    for row in cells:
        say("  ".join(map(str.ljust, row, widths)).rstrip())


def say_records(records: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for record in records for key in record))
    say_table([columns, *([record.get(key, "") for key in columns] for record in records)])


def say_tabbed(cells: Sequence[object]) -> None:
    if ranks.rank() == 0:
        print(*map(printable, cells), sep="\t", flush=True)


def say_csv(cells: Sequence[object]) -> None:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""

    def text(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)

    if ranks.rank() == 0:
        csv.writer(sys.stdout, lineterminator="\n").writerow(map(text, cells))


def complain(kind: str, message: object) -> None:
    """One line on standard error."""
    print(f"{kind}:", printable(" ".join(str(message).splitlines())), file=sys.stderr)


def _could_steer(character: str) -> bool:
    """Control codes, line breaks, stray bytes, and the marks that reorder a whole line."""
    reorders = unicodedata.bidirectional(character) in _REORDERING
    return reorders or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")


def printable(value: object) -> str:
    """With nothing that could steer a terminal. The spaces and joiners of any script stay."""
    return "".join(ascii(c)[1:-1] if _could_steer(c) else c for c in str(value))
