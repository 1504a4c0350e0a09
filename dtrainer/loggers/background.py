"""Runs each logger on a background thread, so that a slow or failing logger cannot delay or end a run."""

from __future__ import annotations

import queue
import threading
import warnings
from collections.abc import Callable, Mapping
from typing import Any

from dtrainer.loggers.base import Logger, RunInfo, Status
from dtrainer.metrics.media import Media
from dtrainer.redaction import redact_message

CLOSE_TIMEOUT_S = 20.0
MAX_WAITING_ROWS = 100_000

# The `id()` of each logger whose thread is running. If `close` timed out, that thread outlives its call of `fit`,
# and the next call must not start a second thread for the same logger.
_busy_loggers: set[int] = set()


class BackgroundLogger:
    """Runs one logger on its own thread for one call of `fit`, `validate` or `test`.

    The constructor, `put` and `close` are called on the training thread. They do not raise the logger's errors: the
    first failure becomes a warning, and later ones are ignored.

    Args:
        logger: The logger to run. Its `prepare` is called at once, and its `start` on the new thread.
        run_info: Passed to `logger.start`.
    """

    def __init__(self, logger: Logger, run_info: RunInfo) -> None:
        self._logger = logger
        self._rows: queue.SimpleQueue[Mapping[str, Any] | Media | None] = queue.SimpleQueue()
        """None ends the thread."""
        self._status: Status = "finished"
        self._failure: str | None = None
        self._warned = False
        self._thread = threading.Thread(target=self._run_logger, args=(run_info,), name="dtrainer-logger", daemon=True)
        if id(logger) in _busy_loggers:
            self._record_failure("is still busy with an earlier fit, validate or test, so it is skipped in this one")
        elif self._try_call(logger.prepare):
            _busy_loggers.add(id(logger))
            self._thread.start()

    def put(self, row: Mapping[str, Any] | Media) -> None:
        """Queue a row, a text or an image for the logger, without waiting. It is dropped if the queue is full."""
        if self._rows.qsize() >= MAX_WAITING_ROWS:
            self._record_failure(f"is {MAX_WAITING_ROWS} rows behind, so new rows are not sent to it")
        elif self._thread.is_alive():
            self._rows.put(row if isinstance(row, Media) else dict(row))
        self._warn_once()

    def close(self, status: Status = "finished") -> None:
        """Wait until the logger has sent its rows and closed. Give up if it takes no row for `CLOSE_TIMEOUT_S`."""
        self._status = status
        self._rows.put(None)
        while self._thread.is_alive():
            waiting = self._rows.qsize()
            self._thread.join(CLOSE_TIMEOUT_S)
            if self._thread.is_alive() and self._rows.qsize() == waiting:
                self._record_failure(f"did not respond for {CLOSE_TIMEOUT_S:g} s, so it may be missing rows")
                break
        self._warn_once()

    def _run_logger(self, run_info: RunInfo) -> None:
        if self._try_call(self._logger.start, run_info):
            while (row := self._rows.get()) is not None:
                self._try_call(self._logger.log_media if isinstance(row, Media) else self._logger.log_row, row)
            self._try_call(self._logger.log_status, self._status)
            self._try_call(self._logger.close)
        _busy_loggers.discard(id(self._logger))

    def _try_call(self, method: Callable[..., None], *args: Any) -> bool:
        """Call one of the logger's methods, and return whether it succeeded."""
        try:
            method(*args)
        except (Exception, SystemExit) as error:
            self._record_failure(f"failed with {type(error).__name__}: {str(error).rstrip('.')}")
            return False
        return True

    def _record_failure(self, what_happened: str) -> None:
        self._failure = self._failure or redact_message(what_happened)

    def _warn_once(self) -> None:
        if self._failure and not self._warned:
            self._warned = True
            warnings.warn(
                f"{type(self._logger).__name__} {self._failure}. "
                "The run continues, and metrics.jsonl and metrics.csv still have every row.",
                stacklevel=2,
            )
