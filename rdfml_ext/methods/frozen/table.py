"""The table of accuracy against cost that a search found."""

from typing import Any

from rdfml_ext.methods.frozen.combination import Combination
from rdfml_ext.pool import ModelPool


def tabulate(
    pool: ModelPool, found: list[Combination], chosen: Combination, shots: int = 0
) -> list[dict[str, Any]]:
    """The chosen one, with its parts, and each other that beats all cheaper ones by a point."""
    shown, best = [chosen], -1.0
    for other in sorted(found, key=lambda other: other.macs):
        if other.accuracies and other.accuracies.mean > best:
            best = other.accuracies.mean + 1
            shown += [other] if other != chosen else []

    def row(combination: Combination, mark: str) -> dict[str, Any]:
        first, *others = combination.parts
        cells = {
            "": mark,
            "model": f"{1 + len(others)} models" if others else pool[first.member].label,
            "layer": "" if others else str(first.cut),
            "pixels": "" if others else first.cut.size,
            "million multiply-adds": round(combination.macs / 1e6, 1),
        }
        if accuracies := combination.accuracies:
            cells["1-shot"] = round(accuracies.one_shot, 1)
            cells[f"{shots}-shot"] = round(accuracies.few_shot, 1)
        return cells

    rows = []
    for combination in sorted(shown, key=lambda other: other.macs):
        rows.append(row(combination, "chosen" if combination is chosen else ""))
        if combination is chosen and len(chosen.parts) > 1:
            rows += [row(Combination([part]), f"  {part.share:.0%}") for part in chosen.parts]
    return rows
