"""Reading a checkpoint's bytes from a `Storage` that may fail for a moment."""

from __future__ import annotations

import contextlib
import errno
import io
import math
import os
import time
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

from dtrainer.checkpoint.format import MissingCheckpointError, ReadError
from dtrainer.errors import StoreError, UsageError
from dtrainer.storage import Storage

T = TypeVar("T")

RETRY_DELAYS_S = (0.5, 1.0, 2.0, 4.0, 8.0)
_HEARTBEAT_PERIOD_S = 0.25
_LASTING_ERRORS: dict[type[OSError], tuple[type[UsageError], str]] = {
    FileNotFoundError: (MissingCheckpointError, "Check the path."),
    NotADirectoryError: (MissingCheckpointError, "Check the path."),
    IsADirectoryError: (UsageError, "Give the path of a checkpoint, such as checkpoints/last.pt in a run folder."),
    PermissionError: (ReadError, "Check the permissions of the file and of its folders."),
}
"""The errors that waiting does not fix, each with the error to raise and its advice."""


class RetryingFile(io.RawIOBase):
    """A seekable file that tries a failed operation again, and then raises `ReadError`.

    It is opened once, so it keeps giving the same bytes if a live run deletes or replaces the file. The storage's
    errors never leave it as an `OSError`, since zipfile takes those for signs of a damaged file.

    Attributes:
        failure: The error that the storage caused, if any. A library may have replaced it with one of its own.
    """

    def __init__(self, storage: Storage, name: str, heartbeat: Callable[[], None]) -> None:
        self.location = storage.location(name)
        self.failure: Exception | None = None
        self._storage, self._heartbeat, self._position = storage, heartbeat, 0
        self._file: Any = None
        self._file = self._retry("open", lambda: storage.read(name))
        try:
            self.size_bytes: int = self._retry("read", lambda: self._file.seek(0, os.SEEK_END))
        except BaseException:
            self.close()
            raise

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        """This does not ask the storage, so an offset from a damaged file cannot cause an error there."""
        position = offset + {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size_bytes}[whence]
        if position < 0:
            raise OSError(errno.EINVAL, "An offset is before the start of the file")
        self._position = position
        return position

    def expect(self, spans: Iterable[range]) -> None:
        """See `Storage.read_ahead`."""
        self._storage.read_ahead(self._file, spans)

    def read(self, size: int | None = -1) -> bytes:
        end = self.size_bytes if size is None or size < 0 else min(self._position + size, self.size_bytes)
        chunks = []
        while self._position < end:
            chunks.append(self._retry("read", lambda: self._read_up_to(end)))
            self._position += len(chunks[-1])
        return b"".join(chunks)

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def close(self) -> None:
        file, self._file = self._file, None
        super().close()
        # An error in closing a file that was only read loses nothing.
        with contextlib.suppress(OSError):
            if file is not None:
                file.close()

    def _read_up_to(self, end: int) -> bytes:
        self._file.seek(self._position)
        if data := self._file.read(end - self._position):
            return data
        raise OSError(errno.EIO, f"It had {self.size_bytes} bytes, but gave nothing after byte {self._position}")

    def _retry(self, verb: str, operation: Callable[[], T]) -> T:
        if self.failure is None:
            self._heartbeat()
            try:
                return retry(operation, self._heartbeat)
            except OSError as error:
                self.failure = explain(error, f"Cannot {verb} the checkpoint {self.location}")
            except Exception as error:
                self.failure = error
        raise self.failure


def retry(operation: Callable[[], T], heartbeat: Callable[[], None]) -> T:
    """Return the operation's result. After an `OSError` that may pass, wait and try again, and raise only the last."""
    for delay_s in RETRY_DELAYS_S:
        try:
            return operation()
        except OSError as error:
            if isinstance(error, (*_LASTING_ERRORS, StoreError)):  # A bucket has tried again by itself.
                raise
        for _ in range(math.ceil(delay_s / _HEARTBEAT_PERIOD_S)):
            time.sleep(_HEARTBEAT_PERIOD_S)
            heartbeat()
    return operation()


def explain(error: OSError, what_failed: str) -> UsageError:
    """Return the error for the user, after `retry` has given up."""
    seen = f"{what_failed}: {error.strerror or error}."
    if isinstance(error, StoreError):
        return ReadError(f"{seen} {error.advice}, and run the same command again.")
    for kind, (usage_error, advice) in _LASTING_ERRORS.items():
        if isinstance(error, kind):
            return usage_error(f"{seen} {advice}")
    return ReadError(
        f"{seen} It was tried {len(RETRY_DELAYS_S) + 1} times. The file may be intact, so keep it. "
        "Check the disk or the connection to it, and run the same command again."
    )
