"""The position of a run."""

from __future__ import annotations

from dataclasses import dataclass, field


@dataclass
class Clock:
    """The one object that says where a run is. It is equal on all ranks, and is saved field by field."""

    step: int = 0
    epoch: int = 0
    in_epoch: bool = False
    """The epoch has started, and its end has not been handled."""
    exhausted: bool = False
    """The epoch's last batch has been trained on."""
    batches: int = 0
    """Batches trained on in this epoch, over all ranks."""
    samples: int = 0
    """Indices trained on in this epoch, over all ranks."""
    order_digest: int = 0
    """A checksum of those indices, where a sampler had to be walked for them."""
    logged_step: int = 0
    validated_step: int = 0
    validation_due: bool = False
    """This step's validation, and what comes after it, is still to be done."""
    elapsed_s: float = 0.0
    """Rank 0's time in `fit` over all launches, as of the last save."""
    last_done_s: dict[str, float] = field(default_factory=lambda: dict.fromkeys(("log", "validate", "save"), 0.0))
    """When, in that time, each thing with a cadence was last done."""
    stopped: bool = False
    finished: bool = False

    def start_epoch(self) -> None:
        self.epoch += 1
        self.in_epoch, self.exhausted = True, False
        self.batches = self.samples = self.order_digest = 0

    def advance(self, batches: int, samples: int, order_digest: int, exhausted: bool) -> None:
        self.step += 1
        self.batches += batches
        self.samples += samples
        self.order_digest, self.exhausted = order_digest, exhausted

    @property
    def epochs_done(self) -> int:
        return self.epoch - (self.in_epoch and not self.exhausted)
