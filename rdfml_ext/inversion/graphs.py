"""Repeating a step as a CUDA graph, which launches all of its kernels at once."""

import warnings
from collections.abc import Callable

import torch

Step = Callable[[], None]

WARM_UP = 3  # Eager steps before capture, in which libraries pick and allocate their plans.


def _waits_for_the_device(step: Step) -> bool:
    """Runs the step once, whatever the answer."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            step()
        finally:
            torch.cuda.set_sync_debug_mode(mode)
    return any("synchronizing CUDA operation" in str(warning.message) for warning in caught)


def repeat_as_graph(step: Step, times: int, device: torch.device) -> Step:
    """Repeat `step`, which keeps its state on the device and changes it in place; give its replay.

    A step that waits for the device cannot be captured, and is run in the plain way. That is found
    out beforehand, since a capture that fails leaves the process unfit to go on under torch 2.11.
    """
    with torch.cuda.device(device):
        side, graph, repeat = torch.cuda.Stream(), torch.cuda.CUDAGraph(), step
        side.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(side):
            for _ in range(WARM_UP - 1):
                step()
            if _waits_for_the_device(step):
                warnings.warn(
                    "going on without a CUDA graph: a model waits for the GPU", stacklevel=2
                )
            else:
                try:
                    # Autograd ties each leaf to the stream that first used it, so it must be this.
                    with torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local"):
                        step()
                except RuntimeError as error:
                    error.add_note("Set recovery.cuda_graph=false to do without a CUDA graph.")
                    raise
                repeat = graph.replay
            for _ in range(times - WARM_UP):
                repeat()
        torch.cuda.current_stream().wait_stream(side)
    return repeat
