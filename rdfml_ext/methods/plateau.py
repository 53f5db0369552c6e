"""Noticing that a score has stopped rising."""

from dataclasses import asdict, dataclass
from typing import Any


@dataclass
class Plateau:
    best: float = -1.0
    misses: int = 0

    def observe(self, score: float) -> None:
        self.misses = 0 if score > self.best else self.misses + 1
        self.best = max(self.best, score)

    def reached(self, patience: int) -> bool:
        """Say whether `patience` scores in a row brought no gain. If so, counting starts again."""
        if self.misses < patience:
            return False
        self.misses = 0
        return True

    def state_dict(self) -> dict[str, Any]:
        return asdict(self)

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.best, self.misses = state["best"], state["misses"]
