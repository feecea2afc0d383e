"""Randomness as a pure function of the seed and a position in the run.

No generator lives longer than an epoch, so a checkpoint needs no random state and a measurement
cannot shift what training draws next.
"""

import hashlib
import random
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import numpy as np
import torch

CPU = torch.device("cpu")


def derive_seed(*position: int | str) -> int:
    digest = hashlib.sha256("/".join(map(str, position)).encode()).digest()
    return int.from_bytes(digest[:7], "big")


def generator_for(*position: int | str) -> torch.Generator:
    return torch.Generator().manual_seed(derive_seed(*position))


def reseed(seed: int, device: torch.device = CPU) -> None:
    """Seed the generators that dropout uses. This is far cheaper than `torch.manual_seed`."""
    torch.default_generator.manual_seed(seed)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(seed)


def reseed_all(seed: int) -> None:
    """Seed every generator that a user's code is likely to draw from, and any GPU in use."""
    random.seed(seed)
    np.random.seed(seed % 2**32)
    reseed(seed)
    for generator in torch.cuda.default_generators:  # there is none until CUDA has started
        generator.manual_seed(seed)


@contextmanager
def all_forked() -> Iterator[None]:
    """Restore the generators of Python, NumPy, torch and every GPU in use after the block."""
    states = random.getstate(), np.random.get_state()
    gpus = range(torch.cuda.device_count()) if torch.cuda.is_initialized() else ()
    try:
        with torch.random.fork_rng(devices=gpus):
            yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])


def forked(device: torch.device = CPU) -> AbstractContextManager[Any]:
    """Restore torch's generators for the CPU and `device` after the block."""
    return torch.random.fork_rng(devices=[device] if device.type == "cuda" else [])


@contextmanager
def seeded(seed: int, device: torch.device = CPU) -> Iterator[None]:
    """Draw from `seed` inside the block, and leave the global generators as they were."""
    with forked(device):
        reseed(seed, device)
        yield
