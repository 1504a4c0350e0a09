"""`resume="restart"`: moves the earlier run's files into a subfolder, unless this job is that run's next attempt."""

from __future__ import annotations

import itertools
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from dtrainer.distributed import attempts
from dtrainer.errors import UsageError
from dtrainer.loggers.launches import RunRecords
from dtrainer.metrics import media_files
from dtrainer.storage import Storage
from dtrainer.storage.names import (
    CHECKPOINTS,
    CONFIG,
    CSV,
    EARLIER,
    LAUNCHES,
    METRICS,
    PREDICTIONS,
    PRETRAINED,
    REMOVED_METRICS,
    RUN_ID,
    TENSORBOARD,
)

_OWN_FILES = "|".join(map(re.escape, (METRICS, REMOVED_METRICS, CSV, RUN_ID, TENSORBOARD, PREDICTIONS)))
_OWN_NAMES = {
    CHECKPOINTS: re.compile(r"(best|last)\.pt|step-\d{8,}(\.pt)?"),
    media_files.FOLDER: media_files.SERIES,
    media_files.REMOVED_FOLDER: media_files.SERIES,
    "": re.compile(rf"{_OWN_FILES}|profile-step-\d+(\.\d+)?\.json"),
}
"""What dtrainer writes for a run, by subfolder. Those of MLflow and W&B stay, since each holds any number of runs."""


def is_next_attempt(job: Mapping[str, Any], records: RunRecords) -> bool:
    """Return whether the folder's last launch was this job's, and torchrun or SLURM has restarted the job since."""
    launches = records.launches()
    return attempts.is_next_attempt(job, launches[-1].get("job", {}) if launches else {})


def check_can_set_aside(storage: Storage) -> None:
    if (target := storage.read_link(CHECKPOINTS)) is not None:
        raise UsageError(
            f'{storage.location(CHECKPOINTS)} is a link to {target}, and resume="restart" moves no files out of '
            "a linked folder. Choose a new run_dir."
        )


def set_aside(storage: Storage, records: RunRecords) -> str | None:
    """Move the run's files, and return where they are now. Return None if the folder has no run."""
    names = [
        posixpath.join(folder, name)
        for folder, pattern in _OWN_NAMES.items()
        if storage.is_folder(folder)
        for name in filter(pattern.fullmatch, storage.list(folder))
    ]
    if not (storage.exists(LAUNCHES) or any(name.startswith(f"{CHECKPOINTS}/step-") for name in names)):
        return None
    if storage.is_folder(PRETRAINED) and any(name.startswith(".dtrainer") for name in storage.list(PRETRAINED)):
        names.append(PRETRAINED)  # A recipe has written it.
    # The launches come last. If this is cut short, the next attempt then finishes it, in the same subfolder.
    names += [CONFIG] * records.has_written_config() + [LAUNCHES] * storage.exists(LAUNCHES)
    subfolders = (f"{EARLIER}/{number}" for number in itertools.count(1))
    subfolder = next(
        each for each in subfolders if not any(storage.exists(f"{each}/{name}") for name in (*names, LAUNCHES))
    )
    for name in names:
        storage.rename(name, f"{subfolder}/{name}")
    return storage.location(subfolder)
