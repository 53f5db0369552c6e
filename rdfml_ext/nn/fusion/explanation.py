"""What `Fused.explain` found."""

import itertools
import math
from collections import Counter
from typing import Any

from torch import nn

from rdfml_ext.nn.fusion.calls import Convolve
from rdfml_ext.nn.fusion.pending import Chain
from rdfml_ext.ops.conv import choose_route


class Explanation:
    """What one call of a fused model did. Print it for a table.

    Attributes:
        fused: In the order of running, each layer that used our kernels, and the kernel's work.
        left: How often each other function was called. Empty if the whole model ran as it is.
    """

    def __init__(self, model: nn.Module) -> None:
        self.fused: list[tuple[str, str]] = []
        self.left: Counter[str] = Counter()
        tensors = itertools.chain(model.named_parameters(), model.named_buffers())
        self._layers = {id(tensor): name.rpartition(".")[0] for name, tensor in tensors}

    def note(self, event: Any) -> None:
        if isinstance(event, Chain):
            norm = event.start.norm
            self._add(norm.running_mean if norm.weight is None else norm.weight, _steps(event))
        elif not isinstance(event, Convolve):
            self.left[getattr(event, "__name__", str(event))] += 1
        elif (route := choose_route(*event)) == "torch":
            self.left["conv2d"] += 1
        else:
            self._add(event.weight, f"{route} convolution")

    def _add(self, tensor: Any, work: str) -> None:
        self.fused.append((self._layers.get(id(tensor), "(computed weights)"), work))

    def __str__(self) -> str:
        if not self.fused:
            return "Nothing is fused: the model runs as it is."
        width = max(len(layer) for layer, _ in self.fused)
        left = (f"{name} x{n}" for name, n in self.left.most_common() if name != "__get__")
        rows = [f"{layer:{width}}  {work}" for layer, work in self.fused]
        return "\n".join([*rows, f"Left as it is: {', '.join(left) or 'nothing'}"])


def _steps(chain: Chain) -> str:
    tail = chain.tail
    activation = "LeakyReLU" if tail.slope else "ReLU" if tail.cap == math.inf else "capped ReLU"
    steps = {
        "BatchNorm": True,
        "residual": chain.residual is not None,
        "SiLU" if tail.smooth else activation: tail.activates,
        "average pool" if tail.average else "max-pool": tail.window > 1,
    }
    return " + ".join(step for step, present in steps.items() if present)
