"""What one image costs a network, in multiply-adds as `torch.utils.flop_counter` sees them."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch


@contextmanager
def counting_macs() -> Iterator[Callable[[], int]]:
    """Gives a function that reads the count so far."""
    from torch.utils.flop_counter import FlopCounterMode

    counter = FlopCounterMode(display=False)
    with torch.inference_mode(False), torch.enable_grad(), counter:
        yield lambda: counter.get_total_flops() // 2


def blank_image(size: int, device: torch.device) -> torch.Tensor:
    """It asks for a gradient, which keeps attention layers off a fused path that is not counted."""
    return torch.full((1, 3, size, size), 0.5, device=device, requires_grad=True)
