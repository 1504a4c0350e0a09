"""The calls of a trainer that has a host, which keeps the checkpoints and the logs. See `hosting.py`."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dtrainer.calls.base import Call
from dtrainer.calls.evaluate import EvaluateCall
from dtrainer.calls.fit import FitCall
from dtrainer.checkpoint.checkpointer import Checkpointer, Stateful
from dtrainer.checkpoint.loader import LoadTargets
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.hosting import Host, RoughPosition
from dtrainer.train import run_length
from dtrainer.train.data import TrainingData
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.fit import FitLoop

_POSITION = ("state", "data", "metrics")
"""The objects of a checkpoint that the host cannot save by itself."""


class _HostCheckpointer(Checkpointer):
    """Restores the objects in `_POSITION` from `saved`, and leaves the rest to the host."""

    host: Host
    saved: Mapping[str, Any]

    def load_for_resume(self, *_: Any, **__: Any) -> None:
        pass

    def register_and_restore(
        self, name: str, obj: Stateful, targets: LoadTargets | None = None, keys: Collection[str] | None = None
    ) -> None:
        if name in _POSITION:
            self._objects[name] = obj
            if name in self.saved:
                obj.load_state_dict(self.saved[name])

    @property
    def resumes_from_shards(self) -> bool:
        return False

    def saved_steps(self) -> list[int]:
        return []

    def check_saveable(self) -> None:
        pass

    def reserve_memory(self, *names: str) -> None:
        pass

    def request_save_if_needed(self) -> None:
        pass

    def save(self) -> None:
        self.host.save()

    def save_and_wait(self) -> None:
        self.host.end_launch()


class _HostedCall(Call):
    host: Host

    def _limit_for(self, phase: str) -> int | float | None:
        """The host sets `limit_val_batches` to the limit of each call's phase."""
        return self.config.limit_val_batches

    def _make_evaluation(self, phase: str, sources: Mapping[str, BatchSource]) -> Evaluation:
        evaluation = super()._make_evaluation(phase, sources)
        evaluation.warns_of_empty_row = False
        return evaluation

    def _report_lengths(self, phase: str, sources: Mapping[str, BatchSource]) -> None:
        lengths = []
        for source in sources.values():
            limit = source.resolve_limit(f"limit_{phase}_batches", self._limit_for(phase))
            shard = EpochShard.for_evaluation(self.state.seed, self.world.rank, self.world.size, limit)
            lengths.append(run_length.epoch_length(source, shard))
        self.host.set_lengths(phase, lengths)


class HostedEvaluateCall(_HostedCall, EvaluateCall):
    """`validate`, `test` or `predict`, with the host's seed and without a row."""

    def _choose_seed(self, earlier_seed: int | None) -> None:
        super()._choose_seed(None)

    def _open_sources(self, phase: str, loaders: Any) -> dict[str, BatchSource]:
        sources = super()._open_sources(phase, loaders)
        self._report_lengths(phase, sources)
        return sources

    def _saving_rows(self, is_of_new_run: bool) -> AbstractContextManager[None]:
        return nullcontext()


class HostedFitCall(_HostedCall, FitCall):
    """It is the host's `HostedRun` too."""

    _checkpointer: _HostCheckpointer

    @property
    def scaler(self) -> Any:
        return self._optimizers.scaler

    def position(self, needs_validation: bool, has_ended_epoch: bool) -> dict[str, Any]:
        self._finite.raise_if_weights_nonfinite(self.state.step)
        states = self._checkpointer.collect_states()
        # The host decides anew whether the run is over, and what a change of the validation data means.
        states["state"] |= {"finished": False, "stopped": False, "validation_setup": None}
        states["state"]["validation_due"] |= needs_validation
        states["state"]["in_epoch"] &= not has_ended_epoch
        # So that each rank runs `accumulate_grad_batches` batches in a step, also on another number of ranks.
        states["data"]["accumulate_grad_batches"] = None
        return states

    def replace_loaders(self, train_loader: Any, val_loaders: Any) -> None:
        self._loaders_cleanup.close()
        self._data.replace_source(self._open_train_source(train_loader))
        self.host.set_lengths("train", [self._data.whole_epoch_length()])
        sources = self._open_val_sources(val_loaders)
        if self._validation:
            self._validation.use_sources(sources)
        elif sources:  # The data was empty until now.
            self._validation = self._loop.validation = self._make_evaluation("val", sources)

    def _check_has_limit(self) -> None:
        """The host may end the run with `stop`."""

    def _saving_rows(self) -> AbstractContextManager[None]:
        return nullcontext()

    def _open_run_folder(self, resume: str | os.PathLike[str]) -> None:
        pass

    def _make_checkpointer(self) -> Checkpointer:
        checkpointer = _HostCheckpointer(self.checkpoints, self.world, self.state, 1, self.callbacks, self.run_folder)
        checkpointer.host, position = self.host, self.host.position
        if isinstance(position, RoughPosition):
            is_inside = bool(position.epoch_batches)
            steps = dict.fromkeys(("step", "logged_step", "epoch_logged_step"), position.step)
            position = {"state": {**steps, "epoch": position.completed_epochs + is_inside, "in_epoch": is_inside}}
        checkpointer.saved = position or {}
        return checkpointer

    def _open_data(self, train_loader: Any, val_loaders: Any) -> tuple[TrainingData, dict[str, BatchSource]]:
        data, val_sources = super()._open_data(train_loader, val_loaders)
        position, source = self.host.position, data.source
        # Any other loader starts the epoch again, since it is not known how many samples those batches had.
        if isinstance(position, RoughPosition) and source.batch_size and not source.is_stream:
            self.state.epoch_batches = position.epoch_batches
            self.state.epoch_samples = position.epoch_batches * source.batch_size
            data.total_steps = data.count_total_steps()
        self.host.set_lengths("train", [data.whole_epoch_length()])
        return data, val_sources

    def _open_val_sources(self, val_loaders: Any) -> dict[str, BatchSource]:
        sources = super()._open_val_sources(val_loaders)
        self._report_lengths("val", sources)
        return sources

    def _train(self) -> None:
        self._settings.saved = self.config.as_dict()
        self.host.attach(self)
        super()._train()

    def _build_loop(self, sanity_names: set[str] | None) -> FitLoop:
        self._loop = super()._build_loop(sanity_names)
        self._loop.should_validate = self.host.should_validate
        return self._loop

    def _prepare_run_folder(self) -> None:
        pass

    def _remember_finished(self) -> None:
        pass

    def _describe_run_folder(self) -> str:
        return ""

    def _describe_stop(self, cause: str) -> str:
        return self.host.describe_stop(cause)
