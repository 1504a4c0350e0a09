"""The formats that this release reads, and which of them a file or a folder has."""

from __future__ import annotations

import posixpath

from dtrainer.checkpoint.format import Checkpoint, CheckpointFormat
from dtrainer.checkpoint.retrying_file import explain, retry
from dtrainer.checkpoint.sharded.format import ShardedFormat
from dtrainer.checkpoint.single_file.format import SingleFileFormat
from dtrainer.storage import Storage

SINGLE_FILE, SHARDED = SingleFileFormat(), ShardedFormat()


def step_of(name: str) -> int | None:
    """Return the step whose checkpoint has this name in either format, or None if it is no such name."""
    step = SINGLE_FILE.step_of(name)
    return SHARDED.step_of(name) if step is None else step


def format_at(storage: Storage, name: str) -> CheckpointFormat:
    """For anything that is not a checkpoint, this is format 1, whose `read` says what is wrong."""
    entry = posixpath.basename(name)
    if SINGLE_FILE.step_of(entry) is not None:
        return SINGLE_FILE

    def is_sharded() -> bool:
        has_step_name = SHARDED.step_of(entry) is not None
        return SHARDED.has_own_files(storage, name) or (has_step_name and SHARDED.is_saved(storage, name))

    try:
        return SHARDED if retry(is_sharded, lambda: None) else SINGLE_FILE
    except OSError as error:
        raise explain(error, f"Cannot open the checkpoint {storage.location(name)}") from None


def read_summary(storage: Storage, name: str) -> Checkpoint | None:
    """See `CheckpointFormat.read_summary`."""
    return format_at(storage, name).read_summary(storage, name)
