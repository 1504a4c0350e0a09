"""Measures how quickly the ranks add up their gradients."""

from __future__ import annotations

import time

import torch
import torch.distributed as dist

from dtrainer import devices

_TIMED_BYTES = 2**25


def all_reduce_s_per_byte(device: torch.device) -> float:
    """Every rank must call this. The first all-reduce connects the ranks, and is not timed."""
    tensor = torch.zeros(_TIMED_BYTES // 4, dtype=torch.float32, device=device)
    dist.all_reduce(tensor)
    devices.synchronize(device)
    start_s = time.perf_counter()
    dist.all_reduce(tensor)
    devices.synchronize(device)
    return (time.perf_counter() - start_s) / _TIMED_BYTES
