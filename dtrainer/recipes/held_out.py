"""Chooses the validation samples when the user gives none.

A sample is held out if the hash of its contents is below `val_share`. So adding, removing or reordering samples moves
no other sample to the other side, and copies of a sample are all on one side. The hash is part of the recipe format.
"""

from __future__ import annotations

import hashlib

import numpy as np


def hash_of(contents: bytes) -> float:
    """Return a number from 0 up to 1."""
    return int.from_bytes(hashlib.sha256(contents).digest()[:6], "big") / 2**48


def choose(hashes: np.ndarray, val_share: float) -> np.ndarray:
    """Return whether each sample is held out. With a `val_share` above 0, at least the smallest hash is."""
    if not (val_share and len(hashes)):
        return np.zeros(len(hashes), dtype=bool)
    return (hashes < val_share) | (hashes == hashes.min())
