"""Randomness as a pure function of the seed and a position in the run.

No generator lives longer than an epoch, so a checkpoint needs no random state and a measurement
cannot shift what training draws next.
"""

import hashlib
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch

CPU = torch.device("cpu")


def derive_seed(*position: int | str) -> int:
    digest = hashlib.sha256("/".join(map(str, position)).encode()).digest()
    return int.from_bytes(digest[:7], "big")


def generator_for(*position: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*position))


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed the generators that dropout uses; far cheaper than `torch.manual_seed`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def forked(device: torch.device = CPU) -> AbstractContextManager[Any]:
    """Whatever the block draws, the global generators are afterwards as they were."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave the global generators as they were."""
    with forked(device):
        reseed(seed, device)
        yield
