"""Users' text, such as file names and labels, as it may be shown in a terminal."""

import sys
import unicodedata
from collections.abc import Sequence

_REORDERING = {"LRE", "RLE", "LRO", "RLO", "PDF", "LRI", "RLI", "FSI", "PDI"}


def _could_steer(character: str) -> bool:
    """Recognise control codes, line breaks, stray bytes, and marks that reorder a whole line."""
    reorders = unicodedata.bidirectional(character) in _REORDERING
    return reorders or unicodedata.category(character) in ("Cc", "Cs", "Zl", "Zp")


def printable(value: object) -> str:
    """Escape whatever could steer a terminal, or lies outside the output's encoding."""
    text = "".join(ascii(c)[1:-1] if _could_steer(c) else c for c in str(value))
    encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
    return text.encode(encoding, "backslashreplace").decode(encoding)


def complain(kind: str, message: object) -> None:
    """Write one line on standard error."""
    print(f"{kind}:", printable(" ".join(str(message).splitlines())), file=sys.stderr)


def table_lines(rows: Sequence[Sequence[object]]) -> list[str]:
    """Lay rows out in aligned columns."""
    cells = [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in cells]
