"""Reads what the report needs from run folders, to which a trainer may still be writing."""

from __future__ import annotations

import json
import math
import os
import re
from array import array
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

import numpy as np

from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.errors import StoreError
from dtrainer.loggers.launches import redact_launch
from dtrainer.metrics import media_files
from dtrainer.metrics.goodput import Goodput, GoodputCount
from dtrainer.metrics.media import Media
from dtrainer.report.curves import Curve, make_curve
from dtrainer.storage import Location, Storage, Url, is_folder, open_storage
from dtrainer.storage.names import LAUNCHES, METRICS

PHASES = ("train", "val", "test")
_MEDIA_PER_NAME = 6
_LIGHTNING_NAME = re.compile(r"\b(lightning_logs|version_\d+|hparams\.yaml)$")

MetricKey = tuple[str, str]
"""A phase and a metric's name, such as ("val", "val_loss")."""


@dataclass(frozen=True)
class RunHistory:
    """What one run folder has recorded: its metrics, its launches and its best checkpoint."""

    name: str
    curves: dict[MetricKey, Curve]
    """The columns `step` and `epoch` have curves too."""
    launches: list[dict[str, Any]]
    """The lines of launches.jsonl, oldest first and without secrets."""
    best_step: int | None
    media: list[Media]
    """A few of the texts and images of each name."""
    goodput: Goodput

    @property
    def resumed_steps(self) -> list[int]:
        """The steps from which the run was resumed."""
        return sorted({launch["step"] for launch in self.launches} - {0})


def read_runs(run_dirs: Sequence[Location]) -> list[RunHistory]:
    """Read each distinct folder once. A run is named by its path below the common parent of all the folders."""
    folders = list(dict.fromkeys(each if isinstance(each, Url) else each.resolve() for each in run_dirs))
    paths = {folder: f"/{folder}" if isinstance(folder, Url) else str(folder) for folder in folders}
    common_parent = os.path.commonpath([os.path.dirname(path) for path in paths.values()])
    try:
        for run_dir in run_dirs:
            _check_is_run_folder(run_dir)
        return [_read_run(open_storage(folder), os.path.relpath(paths[folder], common_parent)) for folder in folders]
    except StoreError:
        raise
    except OSError as error:
        raise ValueError(
            f"Could not read {error.filename}: {error.strerror}. Check its permissions, or leave the run out."
        ) from error


def _check_is_run_folder(run_dir: Location) -> None:
    if open_storage(run_dir).exists(METRICS):
        return
    problem = f"has no {METRICS}" if is_folder(run_dir) else "is not a folder"
    # A common mistake is to give the folder above the runs.
    inside = [run_dir / name for name in open_storage(run_dir).list("")[:100]] if is_folder(run_dir) else []
    runs_inside = [str(each) for each in inside if is_folder(each) and open_storage(each).exists(METRICS)]
    hint = f"It contains these runs: {' '.join(runs_inside[:5])}" if runs_inside else "Give the run_dir of a trainer."
    if not runs_inside and any(_LIGHTNING_NAME.search(str(each)) for each in (run_dir, *inside)):
        hint = (
            "This looks like a folder of Lightning's loggers, so open it with TensorBoard or read its metrics.csv. For "
            "a report, train the module with dt.Trainer and dtrainer.lightning.adapt."
        )
    raise ValueError(f"{run_dir} {problem}; expected a run folder. {hint}")


def _read_run(storage: Storage, name: str) -> RunHistory:
    checkpoints = CheckpointFolder(storage)
    best_step = checkpoints.linked_best_step() or checkpoints.best_step()
    launches = _read_launches(storage)
    curves = _read_curves(storage, best_step, count := GoodputCount(launches))
    # Later files are from steps that a resume will repeat.
    last_step = max((int(curve.last) for (_, column), curve in curves.items() if column == "step"), default=0)
    media = list(media_files.read(storage, last_step, _MEDIA_PER_NAME))
    return RunHistory(name, curves, launches, best_step, media, count.total)


def _read_curves(storage: Storage, best_step: int | None, count: GoodputCount) -> dict[MetricKey, Curve]:
    # A million rows as dicts would take gigabytes. So the rows that have the same phase and column names are
    # appended to one flat array, at eight bytes a value.
    tables: dict[tuple[str, tuple[str, ...]], array[float]] = defaultdict(lambda: array("d"))
    for line_number, row in _read_jsonl(storage, METRICS):
        with suppress(TypeError):  # What is not a number is reported below.
            count.add(row)
        phase = row.pop("phase", None)
        row.pop("time", None)
        if phase not in PHASES:
            raise _damaged_line(storage, METRICS, line_number, "a phase of train, val or test")
        try:
            tables[phase, tuple(row)].fromlist([math.nan if value is None else value for value in row.values()])
        except (TypeError, OverflowError):
            raise _damaged_line(storage, METRICS, line_number, "metrics that are numbers or null") from None

    # A metric may be a column of several tables. Collect its steps and values from each of them.
    pieces = defaultdict(list)
    for (phase, names), flat in tables.items():
        columns = np.frombuffer(flat).reshape(-1, len(names)).T
        step_column = columns[names.index("step")]
        for name, column in zip(names, columns, strict=True):
            pieces[phase, name].append((step_column, column))
    curves = {}
    for key, parts in pieces.items():
        steps, values = zip(*parts, strict=True)
        curves[key] = make_curve(np.concatenate(steps), np.concatenate(values), best_step)
    return curves


def _read_launches(storage: Storage) -> list[dict[str, Any]]:
    if not storage.exists(LAUNCHES):
        return []
    launches = []
    for line_number, launch in _read_jsonl(storage, LAUNCHES):
        if not all(isinstance(launch.get(key, {}), dict) for key in ("config", "versions", "monitor", "earlier")):
            raise _damaged_line(
                storage, LAUNCHES, line_number, "config, versions, monitor and earlier to be JSON objects"
            )
        launches.append(redact_launch(launch))
    return launches


def _read_jsonl(storage: Storage, name: str) -> Iterator[tuple[int, dict[str, Any]]]:
    """Yield each line's number and object. Skip blank lines, and a last line that is still being written."""
    with storage.read_text(name) as lines:
        for line_number, line in enumerate(lines, start=1):
            try:
                record = json.loads(line)
            except (ValueError, RecursionError):
                if not line.endswith("\n"):
                    return
                if line.isspace():
                    continue
                record = None
            if not isinstance(record, dict) or not isinstance(record.get("step"), int):
                raise _damaged_line(storage, name, line_number, "a JSON object with a whole number as its step")
            yield line_number, record


def _damaged_line(storage: Storage, name: str, line_number: int, expected: str) -> ValueError:
    return ValueError(
        f"Line {line_number} of {storage.location(name)} is damaged; expected {expected}. Fix or delete that line."
    )
