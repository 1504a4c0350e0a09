"""The record of an ordinary run, which is kept in its run folder."""

from __future__ import annotations

import dataclasses
import os
import time
import weakref
from contextlib import AbstractContextManager
from pathlib import Path
from typing import Any

from torch import nn

from dtrainer.calls import best_weights, restart
from dtrainer.calls.call import Call
from dtrainer.calls.record import RunRecord, Training
from dtrainer.checkpoint.checkpointer import Checkpointer
from dtrainer.checkpoint.late_checks import verifying_first
from dtrainer.checkpoint.saver import Saver
from dtrainer.devices import device_name
from dtrainer.distributed import attempts
from dtrainer.errors import UsageError
from dtrainer.metrics.goodput import GoodputCount
from dtrainer.metrics.rows import Row
from dtrainer.train import resume
from dtrainer.train.changes import Change
from dtrainer.train.resume import SavedSettings

_models_finished_here: dict[Path, weakref.ref[nn.Module]] = {}
"""For each run folder whose run this process has finished, the model that it trained."""


class FolderRecord(RunRecord):
    """`resume_from` is the trainer's `resume`."""

    def __init__(self, call: Call, resume_from: str | os.PathLike[str]) -> None:
        super().__init__(call)
        self.location = call.storage.location()
        self._resume_from = resume_from
        self._started = time.time()
        self._job: dict[str, Any] | None = None
        """With resume="restart": identifies this job to its later attempts."""
        self._starts_anew = False
        """The folder's checkpoints are those of an earlier run, which is to be set aside."""

    def saving_rows(self) -> AbstractContextManager[None]:
        run_folder = self.call.run_folder
        return self.call.row_writer.saving_with(run_folder.metrics.append, run_folder.add_media)

    def open(self) -> Saver:
        """Become the folder's owner, and load the checkpoint to resume from."""
        call = self.call
        if self._resume_from == "restart":
            self._job = attempts.identify_job(call.world)
        self._starts_anew = call.world.run_on_main(self._claim)
        if call.strategy.is_sharded:
            call.run_folder.check_shared(call.world)
        keep_newest = call.config.keep_checkpoints
        self._checkpointer = Checkpointer(
            call.checkpoints, call.world, call.state, keep_newest, call.callbacks, call.run_folder, call.make_shard
        )
        first_checkpoint = None if self._resume_from in ("auto", "never", "restart") else self._resume_from
        # A damaged checkpoint must not overwrite weights that the one before it leaves out.
        with verifying_first(not call.model.save_frozen_weights):
            self._checkpointer.load_for_resume(first_checkpoint, call.cleanup, self._starts_anew)
        return self._checkpointer

    def _claim(self) -> bool:
        """Return whether the run in the folder is to be set aside."""
        call = self.call
        with call.run_folder.explaining_errors():
            call.run_folder.claim(call.cleanup, call.progress.notice)
            if self._job and not restart.is_next_attempt(self._job, call.run_folder.records):
                restart.check_can_set_aside(call.storage)
                return True
            call.checkpoints.check_can_fit()
            rows = call.run_folder.metrics.rows()
            if self._resume_from == "never" and (call.checkpoints.steps() or any(row["step"] for row in rows)):
                raise UsageError(
                    f'{self.location} already contains a run, and resume is "never". Choose another run_dir, '
                    'or pass resume="auto" to continue that run, or resume="restart" to set it aside.'
                )
            return False

    def check_can_continue(self, settings: SavedSettings) -> None:
        if self._checkpointer.resumed_from and self._checkpointer.saved_steps():
            settings.refuse_to_mix_overfitting(self.location)
        if self.call.state.finished:
            self.call.world.run_on_main(self._refuse_second_model)

    def _refuse_second_model(self) -> None:
        """Catch a k-fold loop that reuses one `run_dir`, whose second model would get the first one's results."""
        storage = self.call.storage
        finished = _models_finished_here.get(storage.local_dir.resolve())
        if finished is not None and finished() is not self.call.model:
            raise UsageError(
                f"This process has already finished the run in {storage.address} with another model, and would train "
                'nothing now. Give each model its own run_dir or, as when you run a cell again, pass resume="restart" '
                "to set that run aside. To load its result, use dt.load_weights(run_dir)."
            )

    def changed_arguments(self, settings: SavedSettings) -> list[Change]:
        if not self._checkpointer.resumed_from:
            return []
        return self.call.world.run_on_main(lambda: settings.changed_arguments(self.call.run_folder.records.launches))

    def start_launch(self, training: Training) -> None:
        self.call.cleanup.callback(self._checkpointer.close)
        self.call.world.run_on_main(self._prepare_folder)

    def _prepare_folder(self) -> None:
        """On rank 0: set aside what the last launch wrote after its checkpoint, and record this launch."""
        call = self.call
        step = call.state.step
        with call.run_folder.explaining_errors():
            if self._starts_anew and (location := restart.set_aside(call.storage, call.run_folder.records)):
                call.progress.notice(f"Moved the earlier run to {location}.")
            # This comes before any writing, since a half-written checkpoint may be what fills the disk.
            self._checkpointer.clean_up()
            call.run_folder.delete_partial_files()
            self._open_metrics()
            while call.attributes.rows_before_restart:
                call.run_folder.metrics.append(call.attributes.rows_before_restart.pop(0))
            info = call.start_loggers(resumed_step=step)
            launch = {"run_id": info.run_id, "step": step, "world_size": call.world.size}
            launch |= {"device": device_name(call.world.device), "config": info.config}
            assert self.earlier is not None
            launch |= {"started": self._started, "earlier": dataclasses.asdict(self.earlier)}
            if isinstance(call.storage.address, Path):
                launch["run_dir"] = str(call.storage.address.resolve())
            if monitor := call.callbacks.describe_main_monitor():
                launch["monitor"] = monitor
            if self._job:
                launch["job"] = self._job
            for notice in call.run_folder.records.add_launch(launch, call.attributes.config_yaml):
                call.progress.notice(notice)

    def _open_metrics(self) -> None:
        call = self.call
        count = GoodputCount(call.run_folder.records.launches())

        def keep(row: Row) -> bool:
            count.add(row, is_kept := resume.keeps_row(row, call.state, call.config))
            return is_kept

        for notice in call.run_folder.metrics.open(keep):
            call.progress.notice(notice)
        self.earlier = count.resume_from(call.state.step)

    def after_last_step(self) -> None:
        _models_finished_here[self.call.storage.local_dir.resolve()] = weakref.ref(self.call.model)

    def describe_stop(self, cause: str) -> str:
        step = self.call.state.step
        saved = f"saved step {step} in {self.location}" if step else "had nothing to save"
        settings = 'this run_dir and resume="auto"' if self._job else "this run_dir"
        return f"Stopped by {cause}, and {saved}.\nRun again with {settings} to resume."

    def load_best_weights(self) -> None:
        best_weights.load_best_weights(self.call)
