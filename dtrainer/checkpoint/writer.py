"""Runs one write at a time on a background thread."""

from __future__ import annotations

import threading
from collections.abc import Callable
from typing import NamedTuple

from dtrainer.errors import advice_for


class WriteFailure(NamedTuple):
    reason: str
    advice: str

    @classmethod
    def of(cls, error: Exception) -> WriteFailure:
        """Keep only the text, since a traceback's frames would keep the snapshot in memory."""
        if isinstance(error, ReportedError):
            return error.args[0]
        return cls(str(error) or type(error).__name__, advice_for(error))


class ReportedError(Exception):
    """Another rank's write has failed. The argument is its `WriteFailure`."""


class BackgroundWriter:
    """Call `wait` before each `start`. A write's error is kept for `take_error`, and is not raised."""

    def __init__(self) -> None:
        self._thread: threading.Thread | None = None
        self._error: WriteFailure | None = None

    def start(self, write: Callable[[], None]) -> None:
        # A daemon, so that a second Ctrl-C need not wait for it. An unfinished file never gets a checkpoint's name.
        self._thread = threading.Thread(target=self.run, args=(write,), name="dtrainer-writer", daemon=True)
        self._thread.start()

    def run(self, write: Callable[[], None]) -> None:
        """Like `start`, but on this thread, so that a second Ctrl-C ends the write."""
        try:
            write()
        except Exception as error:
            self.set_error(error)

    def set_error(self, error: Exception) -> None:
        self._error = WriteFailure.of(error)

    def wait(self) -> None:
        if self._thread:
            self._thread.join()
            self._thread = None

    def take_error(self) -> WriteFailure | None:
        if self._error is None:
            return None
        error, self._error = self._error, None
        return error
