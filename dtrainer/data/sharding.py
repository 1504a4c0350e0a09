"""Assigns one epoch's batches to ranks and groups them into steps.

A step takes the next `batches_per_step` batches of the loader. Rank r gets the step's batches r, r + world_size, and so
on, and these are its micro-batches. With 2 ranks, 4 batches per step and a loader of 5 batches:

    step 1: rank 0 runs batches 0 and 2; rank 1 runs batches 1 and 3
    step 2: rank 0 runs batch 4; rank 1 has no batch

Nothing is padded or repeated. An evaluation is sharded in the same way, with one batch per rank in each step.
"""

from __future__ import annotations

import warnings
from dataclasses import dataclass
from typing import Any

from dtrainer.seeding import derive_seed


@dataclass(frozen=True)
class EpochShard:
    """Which batches of one pass over a loader a rank is to run."""

    seed: int
    epoch: int
    """Counted from 1 in training. See `for_evaluation`."""
    rank: int
    world_size: int
    batches_per_step: int
    """Over all ranks."""
    limit: int | None = None
    """Use only this many of the loader's batches."""
    drop_uneven: bool = False
    """Drop the last batches if they cannot give every rank a full batch. Steps that run collectives need this."""
    repeats_first_epoch: bool = False
    """Load what epoch 1 loads, for `overfit_batches`. The step methods still get new random numbers in each epoch."""

    # Where a resumed epoch continues. See `TrainingState`.
    batches_done: int = 0
    samples_done: int = 0
    order_digest: int = 0
    stream_state: dict[str, Any] | None = None
    first_data_epoch: int = 1

    @classmethod
    def for_evaluation(cls, seed: int, rank: int, world_size: int, limit: int | None = None) -> EpochShard:
        """Every evaluation is epoch 0, so each one gets the same order and the same random numbers."""
        return cls(seed, epoch=0, rank=rank, world_size=world_size, batches_per_step=world_size, limit=limit)

    @property
    def is_training(self) -> bool:
        return self.epoch > 0

    @property
    def data_epoch(self) -> int:
        """The epoch whose data is loaded."""
        return min(self.epoch, 1) if self.repeats_first_epoch else self.epoch

    def seed_for(self, *purpose: int | str) -> int:
        """Return this epoch's seed for one part of loading, such as "order"."""
        return derive_seed(self.seed, self.data_epoch, *purpose)

    def batch_seeds(self) -> BatchSeeds:
        return BatchSeeds(self.seed_for("batch"), derive_seed(self.seed, self.epoch, "batch"))

    def end(self, length: int) -> int:
        """Return the `batch_idx` at which a loader of this length stops, after `limit` and `drop_uneven`."""
        end = length if self.limit is None else min(length, self.limit)
        return end - (end - self.batches_done) % self.world_size if self.drop_uneven else end

    def warn_of_dropped_batches(self) -> None:
        if self.rank == 0:
            warnings.warn(
                "The steps run collectives (needs_all_ranks or SyncBatchNorm), so training drops an "
                "epoch's last batches, which cannot give every rank a full batch.",
                stacklevel=2,
            )


@dataclass(frozen=True, slots=True)
class BatchSeeds:
    """The two seeds of each batch of an epoch. They do not depend on which rank runs the batch."""

    loading_base: int
    step_base: int

    def for_loading(self, batch_idx: int) -> int:
        return self.loading_base + 2 * batch_idx

    def for_step_method(self, batch_idx: int) -> int:
        return self.step_base + 2 * batch_idx + 1
