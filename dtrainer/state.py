"""The training state: where a run is."""

from __future__ import annotations

import dataclasses
from dataclasses import dataclass, field
from typing import Any


@dataclass
class TrainingState:
    """A run's position, its seed and its newest metrics. All ranks have the same state.

    Checkpoints save it under these fields' names. `checkpoint/single_file/format.py` translates those that changed.
    """

    step: int = 0
    """Optimizer steps finished, over all epochs."""
    samples_seen: int = 0
    """Dataset indices trained on, over all epochs and ranks."""
    epoch: int = 0
    """The current epoch, counted from 1. It is 0 before the first one starts."""
    in_epoch: bool = False
    """The epoch has started, and `on_epoch_end` has not yet been called for it."""
    data_exhausted: bool = False
    """The epoch's last batch has been trained on."""
    epoch_batches: int = 0
    """Batches trained on in this epoch, over all ranks."""
    epoch_samples: int = 0
    """Dataset indices trained on in this epoch, over all ranks. Streams have no indices, and leave it at 0."""
    order_digest: int = 0
    """With a custom sampler, a checksum of those indices. It shows whether ranks, or a resume, get another order."""
    first_data_epoch: int = 1
    """The epoch in which the present `data_version` was first read."""

    logged_step: int = 0
    """The step of the last training row."""
    epoch_logged_step: int = 0
    """The step at which what was logged with `on_epoch` was last written."""
    validated_step: int = 0
    """The step of the last complete validation."""
    validation_setup: dict[str, dict[str, Any]] | None = None
    """Which data that validation used. See `train/validation_setup.py`."""
    validation_due: bool = False
    """This step needs a validation that is not complete. It is saved as True if a signal interrupted that."""

    elapsed_s: float = 0.0
    """Rank 0's time in `fit`, summed over all launches of the run."""
    last_done_s: dict[str, float] = field(default_factory=lambda: {"log": 0.0, "validate": 0.0, "save": 0.0})
    """The `elapsed_s` of the last row, validation and save, for intervals such as "30 min"."""

    stopped: bool = False
    """`trainer.stop()` was called. A signal does not set this."""
    finished: bool = False
    """The run has reached its limit or was stopped, and its last validation is done."""

    spikes: dict[str, Any] = field(default_factory=dict)
    """What `on_spike="skip"` remembers. See `train/spikes.py`."""

    seed: int = 0
    metrics: dict[str, float] = field(default_factory=dict)
    """The newest value of each metric."""

    def move_to(self, step: int, epoch: int) -> None:
        """Forget the position, and take that of a checkpoint that is only evaluated."""
        vars(self).update(vars(TrainingState(step=step, epoch=epoch, seed=self.seed, metrics=self.metrics)))

    def start_epoch(self) -> None:
        self.epoch += 1
        self.in_epoch, self.data_exhausted = True, False
        self.epoch_batches = self.epoch_samples = self.order_digest = 0

    def start_data_afresh(self) -> None:
        """Forget the position in the data. An epoch that is under way starts again, with the same number."""
        self.first_data_epoch = self.epochs_trained + 1
        if self.epochs_trained < self.epoch:
            self.epoch_batches = self.epoch_samples = self.order_digest = 0

    def advance(self, batches: int, samples: int, order_digest: int, data_exhausted: bool) -> None:
        """Count one step, which trained on `batches` and `samples` over all ranks."""
        self.step += 1
        self.samples_seen += samples
        self.epoch_batches += batches
        self.epoch_samples += samples
        self.order_digest, self.data_exhausted = order_digest, data_exhausted

    @property
    def epochs_trained(self) -> int:
        """Epochs whose batches have all been trained on. The last one may still need its validation."""
        return self.epoch - 1 if self.in_epoch and not self.data_exhausted else self.epoch

    @property
    def completed_epochs(self) -> int:
        """Epochs for which `on_epoch_end` has returned."""
        return self.epoch - 1 if self.in_epoch else self.epoch

    def state_dict(self) -> dict[str, Any]:
        return {name: value for name, value in dataclasses.asdict(self).items() if value or name != "spikes"}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        vars(self).update(state)
