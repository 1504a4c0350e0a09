"""A process's resident memory, on Linux."""

from __future__ import annotations

import ctypes
import re
from pathlib import Path

MIB = 2**20
GIB = 2**30
M_MMAP_THRESHOLD = -3


def peak_mib() -> float:
    """Return this process's peak. `getrusage` would count the peak of the process that started this one."""
    return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024


def give_freed_memory_back() -> None:
    """Otherwise glibc keeps freed tensors of up to 32 MiB, and the peak depends on the order of the allocations."""
    ctypes.CDLL(None).mallopt(M_MMAP_THRESHOLD, 2**17)
