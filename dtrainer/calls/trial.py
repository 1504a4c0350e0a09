"""`fit` with `fast_dev_run`: the first steps of the run, without its folder, checkpoints or loggers."""

from __future__ import annotations

import atexit
import functools
import os
import shutil
import tempfile

from dtrainer.calls.fit import FitCall
from dtrainer.checkpoint.checkpointer import Checkpointer


@functools.cache
def scratch_dir() -> str:
    """Return the folder that stands in for the run's, so that callbacks can write. It is deleted at the exit."""
    folder = tempfile.mkdtemp(prefix="dtrainer-fast-dev-run-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


class _UnsavedCheckpointer(Checkpointer):
    """`check_saveable` still finds state that a real run could not save."""

    def save(self) -> None:
        pass

    def save_and_wait(self) -> None:
        pass


class TrialCall(FitCall):
    """Its storage is the `scratch_dir`, which has no checkpoint to resume from."""

    _checkpointer_class = _UnsavedCheckpointer

    def _open_run_folder(self, resume: str | os.PathLike[str]) -> None:
        pass

    def _prepare_run_folder(self) -> None:
        pass

    def _load_best_weights(self) -> None:
        pass

    def _last_step(self) -> int | None:
        return min(self.config.fast_dev_run, self._data.total_steps or self.config.fast_dev_run)

    def _describe_run_folder(self) -> str:
        return "none: fast_dev_run writes nothing"

    def _describe_stop(self, cause: str) -> str:
        return f"Stopped by {cause}."
