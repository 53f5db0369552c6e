"""Randomness as a pure function of a seed and a purpose.

A draw depends on its keys, such as (seed, "replay", step), and on nothing that happened before.
So a resumed run and a run on more ranks see the same numbers, with no generator state to carry.
"""

import hashlib
from collections.abc import Iterator
from contextlib import contextmanager

import torch


def derive_seed(*keys: int | str) -> int:
    text = "/".join(map(str, keys)).encode(errors="surrogatepass")  # A file's name may have any.
    digest = hashlib.blake2b(text, digest_size=8).digest()
    return int.from_bytes(digest, "little") >> 1


def generator(*keys: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*keys))


@contextmanager
def seeded(*keys: int | str, device: torch.device | None = None) -> Iterator[None]:
    """Lend the global generator to code that takes none (layer constructors, dropout)."""
    gpus = [device] if device is not None and device.type == "cuda" else []
    with torch.random.fork_rng(gpus):
        torch.default_generator.manual_seed(derive_seed(*keys))
        for gpu in gpus:
            with torch.cuda.device(gpu):
                torch.cuda.manual_seed(derive_seed(*keys))
        yield
