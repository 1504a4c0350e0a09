"""Chooses the checkpoint that a call starts from, also after torchrun or SLURM has restarted the job."""

from __future__ import annotations

import hashlib
import itertools
import json
import os
import pickle
import sys
import warnings
from pathlib import Path
from typing import Any

import torch

from dtrainer.distributed import attempts
from dtrainer.errors import UsageError
from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer import internals
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.checkpoints import is_url
from dtrainer.storage import open_file, open_storage

RESUME_NAME = "dtrainer-resume.ckpt"
_RECORDS = ".dtrainer-restarts"
_MAX_RECORDED = 16
_fit_numbers = itertools.count()


def resume_path(trainer: LightningAttributes) -> str | None:
    """Return the file for the trainer's own saves, which is beside those of the first checkpoint callback."""
    if trainer.checkpoint_callback is None or trainer.fast_dev_run:
        return None
    return os.path.join(getattr(trainer.checkpoint_callback, "dirpath", None) or trainer.default_root_dir, RESUME_NAME)


def has_unused_save(trainer: LightningAttributes) -> bool:
    """Return whether an earlier launch's dtrainer-resume.ckpt has steps that this fit's checkpoint lacks.

    If that cannot be told, the answer is True, so that the file is kept.
    """
    path = resume_path(trainer)
    if path is None or not os.path.isfile(path) or path == trainer._own_resume_path:
        return False
    if trainer.ckpt_path is None:
        return True
    start = Path(str(trainer.ckpt_path).removeprefix("file://")).expanduser()
    try:
        if start.samefile(path):
            return False
        if not start.parent.samefile(Path(path).parent):  # It may be of another run.
            return True
        saved_step = torch.load(path, "cpu", weights_only=True, mmap=True)["global_step"]
    except (OSError, RuntimeError, KeyError, pickle.UnpicklingError):
        return True
    return saved_step > trainer.global_step


def set_aside(path: str) -> None:
    """Rename an earlier launch's dtrainer-resume.ckpt, before this launch writes its own."""
    storage, name = open_file(path)
    if storage.exists(name):
        new_name = storage.set_aside(name, ".old.ckpt")
        print(f"An earlier launch's {name} was renamed to {new_name}.", file=sys.stderr)


def choose_path(trainer: LightningAttributes, ckpt_path: Any) -> Any:
    """Turn "best" and "last" into paths."""
    if ckpt_path == "best":
        if not (path := getattr(trainer.checkpoint_callback, "best_model_path", None)):
            raise UsageError(
                'ckpt_path is "best", which is also the default without a model, but no ModelCheckpoint has saved '
                "one. Pass a checkpoint's path, or the model."
            )
        return path
    if ckpt_path == "last":
        path = trainer.strategy.broadcast(_find_last(trainer) if trainer.is_global_zero else None)
        if path is None and trainer.state.fn != "fit" and not trainer.global_step:
            raise UsageError(
                'ckpt_path is "last", but there is no last.ckpt, and this trainer has not trained the model. Pass a '
                "checkpoint's path, or None to use the model as it is."
            )
        if path is None and trainer.is_global_zero:
            callback = trainer.checkpoint_callback
            has_folder = base_class(callback, "ModelCheckpoint")
            folder = internals.checkpoint_folder(callback, trainer) if has_folder else trainer.default_root_dir
            warnings.warn(
                f'ckpt_path is "last", but there is no last.ckpt in {folder}. Nothing is loaded. To resume an earlier '
                "launch, pass its file's path, or give the logger a version or ModelCheckpoint a dirpath.",
                stacklevel=2,
            )
        return path
    if ckpt_path == "hpc" or str(ckpt_path).partition(":")[0] == "registry":
        raise UsageError(f'dtrainer cannot honour ckpt_path={ckpt_path!r}. Pass "best", "last" or a path.')
    return ckpt_path


def _find_last(trainer: LightningAttributes) -> str | None:
    callbacks = [each for each in trainer.callbacks if base_class(each, "ModelCheckpoint")]
    paths = [path for each in callbacks for path in internals.find_last_checkpoints(each, trainer)]
    paths += [os.path.join(internals.checkpoint_folder(each, trainer), RESUME_NAME) for each in callbacks[:1]]
    paths += [each.ckpt_path for each in trainer.callbacks if base_class(each, "OnExceptionCheckpoint")]
    return max(filter(os.path.isfile, paths), key=os.path.getmtime, default=None)


class Restarts:
    """Records a fit's checkpoints for the job's next attempt, which gets a new version folder and would not find them.

    Every rank must construct it and call `find`. Only rank 0 touches the record.

    Attributes:
        are_expected: Whether the job runs under SLURM, or under torchrun with --max-restarts.
    """

    def __init__(self, trainer: LightningAttributes) -> None:
        self._world = trainer._core.world
        self._job = attempts.identify_job(self._world)
        self.are_expected = bool(self._job["slurm"]) or int(os.environ.get("TORCHELASTIC_MAX_RESTARTS", 0)) > 0
        # A SLURM job may run several scripts, and a script may call fit several times.
        identity = [self._job["slurm"], sys.argv, next(_fit_numbers)] if self._job["slurm"] else self._job["torchrun"]
        self._name = f"{_RECORDS}/{hashlib.sha256(json.dumps(identity).encode()).hexdigest()[:16]}.json"
        self._storage = open_storage("." if is_url(trainer.default_root_dir) else trainer.default_root_dir)
        self._paths: list[str] = []

    def find(self) -> str | None:
        """Return the newest checkpoint of an earlier attempt of this job."""

        def read() -> str | None:
            record = json.loads(self._storage.read_bytes(self._name) or "{}")
            if attempts.is_next_attempt(self._job, record.get("job", {})):
                self._paths = [path for path in record["paths"] if is_url(path) or os.path.isfile(path)]
            return self._paths[-1] if self._paths else None

        return self._world.run_on_main(read)

    def remember(self, path: Any, is_for_signal: bool) -> None:
        """torchrun also restarts a job without --max-restarts, when machines join or leave. It sends a signal first."""
        if self.are_expected or (is_for_signal and "TORCHELASTIC_RUN_ID" in os.environ):
            path = os.fspath(path) if is_url(path) else os.path.abspath(os.path.expanduser(path))
            self._paths = [*(each for each in self._paths if each != path), path][-_MAX_RECORDED:]
            os.makedirs(self._storage.local_dir, exist_ok=True)
            self._storage.write_bytes(self._name, json.dumps({"job": self._job, "paths": self._paths}).encode())
