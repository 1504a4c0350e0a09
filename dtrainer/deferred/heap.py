"""Gives freed memory back to the operating system."""

from __future__ import annotations

import ctypes
import functools
import sys
from typing import Any


def release_freed_memory() -> None:
    """glibc often fails to reuse a freed tensor's memory for the next tensor, and would grow to the model's size."""
    if trim := _find_malloc_trim():
        trim(0)


@functools.cache
def _find_malloc_trim() -> Any:
    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None
