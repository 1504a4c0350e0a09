"""Finds a name for a file that must not replace another."""

from __future__ import annotations

import itertools
from collections.abc import Callable


def unused_name(stem: str, suffix: str, is_taken: Callable[[str], bool]) -> str:
    """Return the first of "trace.json", "trace.2.json", "trace.3.json" and so on that is not taken."""
    numbered = (f"{stem}.{number}{suffix}" for number in itertools.count(2))
    return next(name for name in itertools.chain([stem + suffix], numbered) if not is_taken(name))
