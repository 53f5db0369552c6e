"""What the process needs for a command: its allocator, its warnings, and `torchrun`'s ranks."""

import os
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from datetime import timedelta

import torch
import torch.distributed as dist

from rdfml_ext._support.errors import InputError
from rdfml_ext._support.text import complain
from rdfml_ext.ops._backend import retain_freed_memory


@contextmanager
def _ranks_of_torchrun(arguments: Sequence[str]) -> Iterator[None]:
    # A cluster's scheduler may set WORLD_SIZE for a lone process too, but not RANK.
    if "RANK" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield
        return
    if missing := {"MASTER_ADDR", "MASTER_PORT"} - os.environ.keys():
        raise InputError(f"RANK and WORLD_SIZE are set, but not {min(missing)}; use torchrun")
    on_gpus = not re.search(r"--device[= ]cpu\b", " ".join(arguments)) and torch.cuda.is_available()
    if on_gpus:
        torch.cuda.set_device(int(os.environ.get("LOCAL_RANK", 0)))
    # One rank's recovery or validation can take hours. torchrun stops them all if one dies.
    dist.init_process_group("cpu:gloo,cuda:nccl" if on_gpus else "gloo", timeout=timedelta(days=7))
    try:
        yield
    finally:
        dist.destroy_process_group()


@contextmanager
def set_up_process(arguments: Sequence[str]) -> Iterator[None]:
    retain_freed_memory()
    with _ranks_of_torchrun(arguments), warnings.catch_warnings():
        warnings.showwarning = lambda message, *_: complain("warning", message)
        yield
