"""The errors that dtrainer raises on purpose, and helpers for their messages."""

from __future__ import annotations

import errno
import sys
from collections.abc import Iterable

from dtrainer.redaction import redact_message


class Mistake(Exception):
    """The base of errors for a bad setting or a wrong use. The command line prints these without a traceback."""

    def __str__(self) -> str:
        return redact_message(super().__str__())


class UsageError(Mistake, ValueError):
    """A setting or an argument has a value that cannot work."""


class UsageTypeError(Mistake, TypeError):
    """A setting or an argument has the wrong type."""


class RankError(RuntimeError):
    """Another rank raised an error, died or stalled."""


class NonFiniteError(FloatingPointError, RuntimeError):
    """A loss, a gradient or a weight is NaN or infinite."""


class SaveError(OSError, RuntimeError):
    """The checkpoint at the end of `fit` could not be written."""


class StoreError(Mistake, OSError):
    """A request to an object store has failed, after any retries. The arguments are an errno, a text and advice."""

    def __str__(self) -> str:
        return str(self.strerror)

    @property
    def advice(self) -> str:
        return str(self.filename)


class FolderInUseError(UsageError):
    """Another live job owns the run folder."""


class FolderTakenError(Mistake, SaveError):
    """Another job has taken over the run folder of this one."""


def add_note(error: BaseException, note: str) -> None:
    """Add a line to the error's traceback. Python 3.10 has no notes, so there it is printed now."""
    if sys.version_info >= (3, 11):
        error.add_note(note)
    else:
        print(note, file=sys.stderr)


def with_notes(error: BaseException) -> str:
    return "\n".join([str(error), *getattr(error, "__notes__", ())])


def advice_for(error: BaseException) -> str:
    """Return what the user can do about a failed write, as a sentence without its full stop."""
    if isinstance(error, StoreError):
        return error.advice
    number = getattr(error, "errno", None)
    if number in (errno.ENOSPC, errno.EDQUOT):
        return "Free some space"
    if number == errno.EFBIG:
        return "Raise the limit on the size of a file"
    if number in (errno.EACCES, errno.EPERM, errno.EROFS):
        return "Make the folder writable or choose another run_dir"
    if number in (errno.EEXIST, errno.ENOTDIR, errno.EISDIR, errno.ENAMETOOLONG):
        return "Check that path"
    return "Check the file system" if isinstance(error, OSError) else "Fix that"


def listing(items: Iterable[object], most: int = 8) -> str:
    """Join items with commas, and cut a long list short, as in "a, b and 5 more"."""
    names = [str(item) for item in items]
    more = f" and {len(names) - most} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def name_ranks(ranks: Iterable[int]) -> str:
    """Return "rank 1" or "ranks 1, 2"."""
    ranks = list(ranks)
    return f"rank{'s' if len(ranks) > 1 else ''} {listing(ranks)}"


USING_NEW_VALUE = " Using the new value."


def change_notice(name: str, saved: object, new: object) -> str:
    """Return the notice for something that differs from the checkpoint that a run resumes from."""
    return f"{name} changed from {saved} to {new}.{USING_NEW_VALUE}"
