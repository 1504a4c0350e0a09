"""A run's objects, and where the run is kept: in a folder (`folder_record.py`), by a host (`hosted.py`) or nowhere."""

from __future__ import annotations

import atexit
import functools
import shutil
import tempfile
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass

from dtrainer.calls.call import Call
from dtrainer.calls.training_mode import PretrainedModes
from dtrainer.checkpoint.saver import Saver
from dtrainer.metrics.goodput import Goodput
from dtrainer.metrics.timer import StepTimer
from dtrainer.train.changes import Change, Notice
from dtrainer.train.data import TrainingData
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.finite import FiniteCheck
from dtrainer.train.fit import FitLoop
from dtrainer.train.objective import Objective
from dtrainer.train.optim.optimizers import Optimizers
from dtrainer.train.resume import SavedSettings
from dtrainer.train.spikes import SpikeCheck
from dtrainer.train.step import TrainStep


@dataclass(kw_only=True)
class StepParts:
    """The training step, with those of its parts that the loop uses too."""

    run: TrainStep
    objectives: list[Objective]
    optimizers: Optimizers
    finite: FiniteCheck
    spikes: SpikeCheck | None
    timer: StepTimer


@dataclass(kw_only=True)
class Training:
    """Everything that `FitLoop` needs."""

    saver: Saver
    settings: SavedSettings
    data: TrainingData
    validation: Evaluation | None
    step: StepParts
    pretrained_modes: PretrainedModes
    changes: list[Notice]
    """After a resume: notices of what differs from the checkpoint."""


class RunRecord:
    """What `fit` asks of the place that keeps its run, in this order. Every rank calls each method."""

    location: str
    """For the opening summary."""
    earlier: Goodput | None = None
    """On rank 0 after `start_launch`: the totals of the run's earlier launches, if the record keeps them."""

    def __init__(self, call: Call) -> None:
        self.call = call

    def saving_rows(self) -> AbstractContextManager[None]:
        """Return a context for all of `fit`, in which its rows are kept."""
        return nullcontext()

    def open(self) -> Saver:
        """Return what restores the run's objects, and later saves them."""
        raise NotImplementedError

    def check_can_continue(self, settings: SavedSettings) -> None:
        """Once the state and the settings are restored: raise an error if this launch must not go on from them."""

    def position_data(self, data: TrainingData) -> None:
        """Called with the training data, before its state is restored."""

    def changed_arguments(self, settings: SavedSettings) -> list[Change]:
        """Return notices of the command line's arguments that differ from the last launch's."""
        return []

    def start_launch(self, training: Training) -> None:
        """Called if the launch will train, before `on_fit_start`. Until then, nothing that is kept may change."""

    def before_loop(self, loop: FitLoop) -> None:
        """Called right before the loop runs."""

    def after_last_step(self) -> None:
        """Called if this launch has finished the run."""

    def describe_stop(self, cause: str) -> str:
        """Return the notice for a launch that a signal or `max_time` has stopped."""
        return f"Stopped by {cause}."

    def load_best_weights(self) -> None:
        """Do what `load_best_model_at_end` asks for."""


class NoRecord(RunRecord):
    """That of a trial with `fast_dev_run`. It keeps nothing."""

    location = "none: fast_dev_run writes nothing"

    def open(self) -> Saver:
        return Saver(self.call.world, self.call.strategy.is_sharded)


@functools.cache
def scratch_dir() -> str:
    """Return the folder that stands in for the run's, so that callbacks can write. It is deleted at the exit."""
    folder = tempfile.mkdtemp(prefix="dtrainer-fast-dev-run-")
    atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder
