"""What `Fused.explain` found."""

import itertools
from collections import Counter
from collections.abc import Iterable

from torch import nn

from rdfml_ext.fusion.steps import KernelNote


class Explanation:
    """What one call of a fused model did. Print it for a table.

    Attributes:
        fused: In the order of running, each layer that used our kernels, and the kernel's work.
        left: How often each other function was called between those.
        reasons: For each module whose own code ran as written, why. The modules that it calls may
            still be fused. The model itself has the empty name.
    """

    def __init__(self, model: nn.Module) -> None:
        self.fused: list[tuple[str, str]] = []
        self.left: Counter[str] = Counter()
        self.reasons: dict[str, str] = {}
        tensors = itertools.chain(model.named_parameters(), model.named_buffers())
        self._names = {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}
        self._names |= {id(layer): name for name, layer in model.named_modules()}

    def note_work(self, notes: Iterable[KernelNote | str]) -> None:
        for note in notes:
            if isinstance(note, str):
                self.left[note] += 1
            else:
                layer = self._names.get(id(note.weight), "(computed weights)")
                self.fused.append((layer, note.work))

    def note_reason(self, layer: nn.Module, reason: str) -> None:
        self.reasons.setdefault(self._names.get(id(layer), type(layer).__name__), reason)

    def __str__(self) -> str:
        lines = ["Nothing is fused: the model runs as it is."]
        if self.fused:
            width = max(len(layer) for layer, _ in self.fused)
            left = ", ".join(f"{name} x{count}" for name, count in self.left.most_common())
            lines = [f"{layer:{width}}  {work}" for layer, work in self.fused]
            lines.append(f"Left as it is: {left or 'nothing'}")
        for layer, reason in self.reasons.items():
            lines.append(f"{layer or 'The model'} runs as written, since {reason}")
        return "\n".join(lines)
