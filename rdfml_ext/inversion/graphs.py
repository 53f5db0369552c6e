"""Repeating a step as a CUDA graph, which launches all of its kernels at once."""

import warnings
from collections.abc import Callable

import torch

from rdfml_ext._support.errors import first_line

WARM_UP = 3  # Eager steps before capture, in which libraries pick and allocate their plans.


def repeat_as_graph(step: Callable[[], None], times: int, device: torch.device) -> None:
    """`step` keeps its state on the device, and changes it in place.

    A step that cannot be captured, because a model waits for the device, is run in the plain way.
    Capture runs no kernel, so one that failed has changed nothing.
    """
    with torch.cuda.device(device):
        side, graph, repeat = torch.cuda.Stream(), torch.cuda.CUDAGraph(), step
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP):
                step()
            try:
                # Autograd ties each leaf to the stream that first used it, so it must be this one.
                with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                    step()
                repeat = graph.replay
            except RuntimeError as error:
                warnings.warn(f"going on without a CUDA graph: {first_line(error)}", stacklevel=2)
            for _ in range(times - WARM_UP):
                repeat()
        torch.cuda.current_stream().wait_stream(side)
