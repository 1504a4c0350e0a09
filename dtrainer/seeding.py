"""Randomness by position. The keys made here are part of the checkpoint format."""

from __future__ import annotations

import hashlib
import random
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from dtrainer.errors import UsageError

_CPU = torch.device("cpu")
_last_seed = 0


def seed_everything(seed: int) -> int:
    """Seed torch, `random` and NumPy, and make `seed` the default of every `Trainer`."""
    global _last_seed
    if isinstance(seed, bool) or not isinstance(seed, int | np.integer) or not 0 <= seed < 2**63:
        raise UsageError(f"seed is {seed!r}; expected a whole number from 0 to 2**63 - 1, such as 0.")
    _last_seed = int(seed)
    torch.manual_seed(_last_seed)
    random.seed(_last_seed)
    np.random.seed(_last_seed % 2**32)
    return _last_seed


def last_seed() -> int:
    return _last_seed


def make_key(*parts: int | str) -> int:
    """A 62-bit start, to which callers add a position.

    Positions are added and not hashed because the CPU generator keeps 32 bits of a seed, so
    hashed positions would collide within one long epoch.
    """
    text = "/".join(str(part) for part in parts)
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=8).digest(), "big") >> 2


def reseed(key: int, device: torch.device = _CPU) -> None:
    """Seed the global generators. `torch.manual_seed` would cost a hundred times as much."""
    torch.default_generator.manual_seed(key)
    random.seed(key)
    # torch and NumPy run one algorithm, so one seed would give both the same bits.
    np.random.seed((key + 2**31) % 2**32)
    if device.type == "cuda":
        torch.cuda.default_generators[device.index].manual_seed(key)


@contextmanager
def borrowed_generators(device: torch.device) -> Iterator[None]:
    """Give the global generators back as they were."""
    python_state, numpy_state = random.getstate(), np.random.get_state()
    try:
        with torch.random.fork_rng(devices=[device] if device.type == "cuda" else []):
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)
