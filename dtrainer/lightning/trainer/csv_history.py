"""Keeps the rows that an earlier launch wrote with a `CSVLogger`, which deletes its metrics.csv when it starts."""

from __future__ import annotations

import csv
import warnings
from pathlib import Path
from typing import Any

from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer import internals
from dtrainer.storage import open_storage


def start_logger(logger: Any, is_main: bool, continues: bool) -> None:
    """Start a logger of any kind, without losing the metrics.csv that an earlier launch's `CSVLogger` wrote.

    If the call `continues` from a checkpoint, new rows follow that file's rows. Otherwise the file is renamed.
    """
    if is_main and base_class(logger, "CSVLogger") and not internals.has_started(logger):
        path = Path(logger.log_dir, "metrics.csv")
        if path.is_file():
            _start_and_keep_rows(logger, path, continues)
    getattr(logger, "experiment", None)


def _start_and_keep_rows(logger: Any, path: Path, continues: bool) -> None:
    earlier = path.with_name(open_storage(path.parent).set_aside(path.name, ".old.csv"))
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Experiment logs directory")  # It says that files will be deleted.
        writer = logger.experiment
    rows = _read_rows(earlier) if continues else None
    if rows is None:
        warnings.warn(f"{path} is of an earlier launch, and was renamed to {earlier.name}.", stacklevel=2)
        return
    for step, row in rows:
        writer.log_metrics(row, step)
    writer.save()
    earlier.unlink()


def _read_rows(path: Path) -> list[tuple[int, dict[str, str]]] | None:
    """Return each row with its step, or None if the file is not as the logger writes it."""
    try:
        with path.open(newline="") as file:
            rows = list(csv.DictReader(file))
        return None if any(None in row for row in rows) else [(int(row["step"]), row) for row in rows]
    except (ValueError, KeyError, TypeError, csv.Error):
        return None
