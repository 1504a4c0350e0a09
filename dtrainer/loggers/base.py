"""What an outside logger implements."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any


@dataclass(frozen=True)
class RunInfo:
    """What a logger is told when a call of `fit`, `validate` or `test` begins."""

    run_dir: Path
    run_id: str
    """32 hex digits that stay the same for as long as the run folder lives."""
    resumed_step: int | None
    """The step that `fit` goes on from (0 in a new run): rows of later steps are void. Else `None`."""
    config: Mapping[str, Any]
    """Flat settings, such as `{"trainer.max_steps": 100, "model.lr": 0.001}`, with JSON values."""


class Logger:
    """Sends rows somewhere else. The methods run on rank 0, in order, and off the training thread."""

    def prepare(self) -> None:
        """The exception: runs on the training thread, before each `start`. For imports; must not block."""

    def start(self, run: RunInfo) -> None:
        """Open the run, or go on with the one that has this `run.run_id`."""

    def log_row(self, row: Mapping[str, Any]) -> None:
        """Take one row: `step`, `epoch`, `phase`, `time` and the metrics, which may be non-finite."""

    def close(self) -> None:
        """Flush and let go. `start` may be called again afterwards."""
