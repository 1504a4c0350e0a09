"""The base class of all loggers, and the description of the run that they are given."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal

from dtrainer.metrics.media import Media

Status = Literal["finished", "interrupted", "failed"]


@dataclass(frozen=True)
class RunInfo:
    """Describes the run to `Logger.start`, at the beginning of `fit`, `validate` or `test`.

    Attributes:
        run_dir: The run folder, as a path on this machine.
        run_id: 32 hex digits that identify the run. Every launch in the same run folder has the same id.
        resumed_step: The step that `fit` resumes from, which is 0 in a new run. If an earlier launch logged later
            steps, their work was lost and they will be logged again. None for `validate` and `test`.
        config: The settings as a flat mapping of JSON values, such as `{"trainer.max_steps": 100, "model.lr": 0.001}`.
    """

    run_dir: Path
    run_id: str
    resumed_step: int | None
    config: Mapping[str, Any]


class Logger:
    """Sends a run's metrics somewhere besides `metrics.jsonl` and `metrics.csv`. Override the methods that you need.

    In each call of `fit`, `validate` or `test`, rank 0 calls `prepare`, `start`, `log_row` and `log_media` for each
    item, `log_status` and `close`, in this order. All but `prepare` run on a background thread, so a slow logger does
    not delay the training steps. An exception in any of them becomes a warning, and training continues.
    """

    def prepare(self) -> None:
        """Do quick work that must happen on the training thread, such as imports. Training waits for this."""

    def start(self, run: RunInfo) -> None:
        """Open the run at the destination, or reopen the one with the same `run.run_id`.

        Args:
            run: The run's folder, id and settings, and the step that it resumes from.
        """

    def log_row(self, row: Mapping[str, Any]) -> None:
        """Send one row of metrics.

        Args:
            row: `step`, `epoch`, `phase` ("train", "val" or "test"), `time` (Unix time in seconds), and each metric
                by name. A metric may be NaN or infinite.
        """

    def log_media(self, item: Media) -> None:
        """Send a text or an image from the module's `log_text` or `log_image`.

        Args:
            item: It has `name`, `phase`, `step`, `kind` ("text" or "image") and `data` (UTF-8 or a PNG file).
        """

    def log_status(self, status: Status) -> None:
        """Record how the call of `fit`, `validate` or `test` ended.

        Args:
            status: "failed" after an error, "interrupted" after a signal or `max_time`, and otherwise "finished".
        """

    def close(self) -> None:
        """Flush the rows and release any resources. A later `fit`, `validate` or `test` may call `start` again."""
