"""The errors that dtrainer raises on purpose."""

from __future__ import annotations

from collections.abc import Iterable


class Mistake(Exception):
    """A bad setting or a wrong use. The message says it all, so the command line shows no traceback."""


class UsageError(Mistake, ValueError):
    """A value that cannot work."""


class UsageTypeError(Mistake, TypeError):
    """An object of the wrong kind."""


class RankError(RuntimeError):
    """Another rank raised, died or stalled."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """A loss, a gradient or a weight is NaN or infinite."""


class SaveError(OSError, RuntimeError):
    """The last checkpoint of a launch could not be written."""


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items for a message, and cut a long list short."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {listing(ranks)}"
