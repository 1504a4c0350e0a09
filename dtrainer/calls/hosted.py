"""The record of a run whose checkpoints and logs a host keeps. See `hosting.py`."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Mapping
from typing import Any

from dtrainer.calls.call import Call
from dtrainer.calls.loaders import Loaders
from dtrainer.calls.record import RunRecord, Training
from dtrainer.checkpoint.loader import LoadTargets
from dtrainer.checkpoint.saver import Saver, Stateful
from dtrainer.distributed import World
from dtrainer.hosting import Host, RoughPosition
from dtrainer.train.changes import Change, Notice
from dtrainer.train.checks import DriftCheck
from dtrainer.train.data import TrainingData
from dtrainer.train.fit import FitLoop

_POSITION = ("state", "data", "metrics")
"""The objects of a checkpoint that the host cannot save by itself."""


class _HostSaver(Saver):
    """Restores the objects in `_POSITION` from the host's position, and leaves the rest to the host."""

    def __init__(self, host: Host, world: World) -> None:
        super().__init__(world, is_sharded=False)
        self._host = host
        self._saved = _exact_position(host.position)

    def register_and_restore(
        self, name: str, obj: Stateful, targets: LoadTargets | None = None, keys: Collection[str] | None = None
    ) -> None:
        if name in _POSITION:
            super().register_and_restore(name, obj)
            if name in self._saved:
                obj.load_state_dict(self._saved[name])

    def check_saveable(self) -> None:
        """The host's files may hold any object."""

    def save(self) -> None:
        self._host.save()

    def save_and_wait(self) -> None:
        self._host.end_launch()


def _exact_position(position: Mapping[str, Any] | RoughPosition | None) -> Mapping[str, Any]:
    if not isinstance(position, RoughPosition):
        return position or {}
    is_inside = bool(position.epoch_batches)
    steps = dict.fromkeys(("step", "logged_step", "epoch_logged_step"), position.step)
    return {"state": {**steps, "epoch": position.completed_epochs + is_inside, "in_epoch": is_inside}}


def _as_hosted(notice: Notice) -> Notice:
    """The host restores its schedulers itself, and does not fit them to a new length."""
    if isinstance(notice, Change) and notice.name == "total_steps":
        return (
            f"The run's length changed from {notice.saved} to {notice.new} steps. Schedulers keep their saved length."
        )
    return notice


class HostRecord(RunRecord):
    """It is the host's `HostedRun` too."""

    location = ""
    _has_loop = False

    def __init__(self, call: Call, host: Host, loaders: Loaders) -> None:
        super().__init__(call)
        self.state = call.state
        self._host = host
        self._loaders = loaders

    def open(self) -> Saver:
        return _HostSaver(self._host, self.call.world)

    def position_data(self, data: TrainingData) -> None:
        position, source = self._host.position, data.source
        # Any other loader starts the epoch again, since it is not known how many samples those batches had.
        if isinstance(position, RoughPosition) and source.batch_size and not source.is_stream:
            self.state.epoch_batches = position.epoch_batches
            self.state.epoch_samples = position.epoch_batches * source.batch_size
            data.total_steps = data.count_total_steps()
        elif isinstance(position, RoughPosition) and position.loader_state is not None and source.is_stream:
            self.state.epoch_batches = position.epoch_batches
            data.continue_from_loader_state(position.loader_state)
        data.may_have_empty_epochs = True
        self._host.set_lengths("train", [data.whole_epoch_length()])

    def start_launch(self, training: Training) -> None:
        self._training = training
        training.settings.saved = self.call.config.as_dict()
        training.changes[:] = map(_as_hosted, training.changes)
        self._host.attach(self)

    def before_loop(self, loop: FitLoop) -> None:
        self._loop = loop
        self._has_loop = True
        loop.should_validate = self._host.should_validate

    def describe_stop(self, cause: str) -> str:
        return self._host.describe_stop(cause)

    # The members of `HostedRun`

    @property
    def scaler(self) -> Any:
        return self._training.step.optimizers.scaler

    def position(self, needs_validation: bool, has_ended_epoch: bool) -> dict[str, Any]:
        DriftCheck(self.call.strategy, self.call.world).raise_if_ranks_differ(self.state.step)
        self._training.step.finite.raise_if_weights_nonfinite(self.state.step)
        states = self._training.saver.collect_states()
        # The host decides anew whether the run is over, and what a change of the validation data means.
        states["state"] |= {"finished": False, "stopped": False, "validation_setup": None}
        states["state"]["validation_due"] |= needs_validation
        states["state"]["in_epoch"] &= not has_ended_epoch
        # So that each rank runs `accumulate_grad_batches` batches in a step, also on another number of ranks.
        states["data"]["accumulate_grad_batches"] = None
        return states

    def loader_state(self) -> Any:
        return (self._training.data.stream_state or {}).get("loader")

    def replace_train_loader(self, loader: Any) -> None:
        data = self._training.data
        data.replace_source(self._loaders.open_train(loader))
        self._host.set_lengths("train", [data.whole_epoch_length()])

    def replace_val_loaders(self, loaders: Any) -> None:
        sources = self._loaders.open_val(loaders)
        if self._loop.validation and sources:
            self._loop.validation.use_sources(sources)
        elif sources:  # The data was empty until now.
            self._loop.validation = self.call.make_evaluation("val", sources)

    def set_limits(self, max_epochs: int | None, max_steps: int | None) -> None:
        config = self.call.config
        if (config.max_epochs, config.max_steps) != (max_epochs, max_steps):
            self.call.config = dataclasses.replace(config, max_epochs=max_epochs, max_steps=max_steps)
            if self._has_loop:
                self._loop.config = self.call.config

    def set_accumulation(self, batches: int) -> None:
        self._training.data.batches_per_step = batches * self.call.world.size
