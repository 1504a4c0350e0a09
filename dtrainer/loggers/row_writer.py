"""Sends each row to everything that wants it."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager

from dtrainer.distributed import World
from dtrainer.loggers.background import BackgroundLogger
from dtrainer.loggers.base import Logger, RunInfo, Status
from dtrainer.loggers.progress import Progress
from dtrainer.metrics.media import Kind, Media
from dtrainer.metrics.recorder import Receiver
from dtrainer.metrics.rows import Row
from dtrainer.state import TrainingState


class RowWriter:
    """Labels reduced values as a row. Rank 0 then hands that to the metrics files, the terminal and the loggers."""

    def __init__(self, state: TrainingState, world: World, progress: Progress) -> None:
        self.higher_is_better: dict[str, bool] = {}
        """On rank 0: what torchmetrics objects have said of their columns."""
        self.phases_with_media: set[str] = set()
        self._state, self._world, self._progress = state, world, progress
        self._save: Callable[[Row], None] | None = None
        self._save_media: Callable[[Media], None] | None = None
        self._loggers: list[BackgroundLogger] = []

    @contextmanager
    def saving_with(self, save: Callable[[Row], None], save_media: Callable[[Media], None] | None) -> Iterator[None]:
        """In the `with` block, rank 0 calls these with each row and each text or image, to add it to the run folder."""
        self._save, self._save_media = save, save_media
        try:
            yield
        finally:
            self._save = self._save_media = None

    def receiver(self, phase: str, suffix: str = "", writes_media: bool = True) -> Receiver:
        """Return the `receiver` for a `Recorder` of this phase, whose names get a loader's suffix."""

        def receive(media: dict[str, tuple[Kind, bytes]], higher_is_better: dict[str, bool]) -> None:
            self.higher_is_better.update({name + suffix: value for name, value in higher_is_better.items()})
            if not writes_media:
                return
            for name, (kind, data) in media.items():
                self._write_media(Media(name + suffix, phase, self._state.step, kind, data))

        return receive

    def _write_media(self, item: Media) -> None:
        self._world.heartbeat(f"writing a logged {item.kind}")
        self.phases_with_media.add(item.phase)
        if self._save_media:
            self._save_media(item)
        for logger in self._loggers:
            logger.put(item)

    def start_loggers(self, loggers: Sequence[Logger], info: RunInfo, cleanup: ExitStack) -> None:
        """On rank 0: start each logger on its own thread. `cleanup` tells them how the call ended, and closes them."""

        def close(logger: BackgroundLogger, error_type: type[BaseException] | None, *_: object) -> None:
            logger.close(self._status(error_type, is_fit=info.resumed_step is not None))

        for logger in loggers:
            self._loggers.append(BackgroundLogger(logger, info))
            cleanup.push(functools.partial(close, self._loggers[-1]))

    def _status(self, error_type: type[BaseException] | None, is_fit: bool) -> Status:
        if error_type is not None:
            return "interrupted" if issubclass(error_type, KeyboardInterrupt | SystemExit) else "failed"
        return "interrupted" if is_fit and not self._state.finished else "finished"

    def write(self, phase: str, values: dict[str, float]) -> Row:
        """Write a row of the current step, add its values to `trainer.metrics`, and return it."""
        row = {"step": self._state.step, "epoch": self._state.epoch, "phase": phase, "time": time.time(), **values}
        self._state.metrics.update(values)
        if self._world.is_main:
            self._world.heartbeat("writing a row")
            if self._save:
                self._save(row)
            self._progress.show_row(row)
            for logger in self._loggers:
                logger.put(row)
        return row
