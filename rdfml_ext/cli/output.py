"""Printing. File names and labels are users' text, which must stay text."""

import csv
import sys
from collections.abc import Mapping, Sequence
from typing import Any

from tqdm import tqdm

from rdfml_ext._support import ranks
from rdfml_ext._support.text import printable, table_lines


def _print(line: str) -> None:
    with tqdm.external_write_mode():  # Any progress bar makes way.
        print(line, flush=True)


def say(*parts: object) -> None:
    if ranks.rank() == 0:
        _print(" ".join(map(printable, parts)))


def say_table(rows: Sequence[Sequence[object]]) -> None:
    for line in table_lines(rows):
        say(line)


def say_records(records: Sequence[Mapping[str, Any]]) -> None:
    columns = list(dict.fromkeys(key for record in records for key in record))
    say_table([columns, *([record.get(key, "") for key in columns] for record in records)])


def say_tabbed(cells: Sequence[object]) -> None:
    if ranks.rank() == 0:
        _print("\t".join(map(printable, cells)))


def say_csv(cells: Sequence[object]) -> None:
    """A spreadsheet would run text that starts like a formula, so that gets an apostrophe."""

    def text(cell: object) -> object:
        if not isinstance(cell, str):
            return cell
        return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)

    if ranks.rank() == 0:
        csv.writer(sys.stdout, lineterminator="\n").writerow(map(text, cells))
