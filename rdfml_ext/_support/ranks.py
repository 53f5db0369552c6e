"""Sharing work between `torch.distributed` ranks. Without a process group there is one rank."""

from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor, nn

from rdfml_ext._support.errors import DivergenceError, InputError

T = TypeVar("T")
R = TypeVar("R")


def world_size() -> int:
    return dist.get_world_size() if dist.is_available() and dist.is_initialized() else 1


def rank() -> int:
    return dist.get_rank() if world_size() > 1 else 0


def my_share(total: int) -> int:
    """Return how many of `total` batch items each rank draws."""
    return -(-total // world_size())


def my_items(items: Sequence[T]) -> Sequence[T]:
    """Return every n-th item.

    With more ranks than items some repeat, so each rank has one to average.
    """
    return items[rank() % len(items) :: world_size()]


def gather(value: T) -> list[T]:
    if world_size() == 1:
        return [value]
    values: list[Any] = [None] * world_size()
    dist.all_gather_object(values, value)
    return values


def any_rank(flag: bool) -> bool:
    """Say whether any rank says yes."""
    if world_size() == 1:
        return flag
    on_cpu = "cpu" in str(dist.get_backend_config())  # NCCL alone takes no CPU tensor.
    votes = torch.tensor(
        [float(flag)], device="cpu" if on_cpu else torch.accelerator.current_accelerator()
    )
    dist.all_reduce(votes)
    return bool(votes)


def share_out(items: Sequence[T], work: Callable[[Sequence[T]], Iterable[R]]) -> list[R]:
    """Give each rank every n-th item to work on. All get all results, or the same error."""
    size = world_size()
    if size == 1:
        return list(work(items))
    mine: list[R] | Exception
    try:
        mine = list(work(items[rank() :: size]))
    except (InputError, DivergenceError, OSError) as error:
        mine = error
    results: list[Any] = [None] * len(items)
    for index, part in enumerate(gather(mine)):
        if isinstance(part, Exception):
            raise part
        results[index::size] = part
    return results


def on_first_rank(work: Callable[[], R]) -> R:
    return share_out([work], lambda jobs: [job() for job in jobs])[0]


@torch.no_grad()
def average(tensors: Sequence[Tensor]) -> None:
    """Replace each tensor by its mean over the ranks, in one message."""
    if world_size() == 1 or not tensors:
        return
    flat = torch.cat([tensor.reshape(-1).float() for tensor in tensors])
    dist.all_reduce(flat)
    parts = (flat / world_size()).split([tensor.numel() for tensor in tensors])
    for tensor, part in zip(tensors, parts, strict=True):
        tensor.copy_(part.view(tensor.shape))


def synchronise(module: nn.Module) -> None:
    """Average gradients and running statistics, so that the ranks' weights stay equal."""
    if world_size() > 1:
        gradients = [p.grad for p in module.parameters() if p.grad is not None]
        average(gradients + [b for b in module.buffers() if b.is_floating_point()])
