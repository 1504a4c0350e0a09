"""The length of an epoch and of the run, as far as the training loader tells them."""

from __future__ import annotations

import dataclasses
import math
import warnings

from dtrainer.config import INTERVALS, TrainerConfig
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.errors import UsageError
from dtrainer.state import TrainingState


def epoch_length(source: BatchSource, shard: EpochShard) -> int | None:
    """Return the epoch's length in batches. If the loader has none, `limit_train_batches` is the length."""
    length = source.epoch_length(shard)
    return shard.limit if length is None else length


def steps_left(source: BatchSource, shard: EpochShard) -> int | None:
    """Return the number of steps in the rest of the shard's epoch, or None if that is not known."""
    length = epoch_length(source, shard)
    if length is None:
        return None
    # With a sharded stream, the steps continue until the longest shard is used up.
    longest = source.longest_shard(shard)
    length = length if longest is None else longest * shard.world_size
    return math.ceil(max(0, length - shard.batches_done) / shard.batches_per_step)


def total_steps(config: TrainerConfig, state: TrainingState, per_epoch: int | None, left: int | None) -> int | None:
    """Return the step at which the run will finish, or None if that is not known.

    Args:
        config: Has the limits.
        state: Where the run is now.
        per_epoch: The steps in a whole epoch, if that is known.
        left: The steps that are left in the current epoch. After a resume with another batch size, they may differ.
    """
    max_epochs, max_steps = config.max_epochs, config.max_steps
    if max_epochs is None or per_epoch is None:
        return max_steps
    in_this_epoch = (left or 0) if state.epochs_trained < state.epoch <= max_epochs else 0
    total = state.step + in_this_epoch + per_epoch * max(0, max_epochs - state.epoch)
    return min(total, max_steps or total)


def steps_for_samples(samples: int, source: BatchSource, shard: EpochShard, state: TrainingState) -> int:
    """Return how many more steps it takes to train on this many samples. An epoch's last step may be short."""
    batch_size = source.batch_size or 1
    per_step = batch_size * shard.batches_per_step

    def rest_of_epoch(shard: EpochShard) -> int | None:
        if (length := epoch_length(source, shard)) is None:
            return None
        in_batches = max(0, length - shard.batches_done) * batch_size
        return min(in_batches, max(0, (source.sampled_length or length * batch_size) - shard.samples_done))

    per_epoch = rest_of_epoch(dataclasses.replace(shard, batches_done=0, samples_done=0))
    left = (rest_of_epoch(shard) or 0) if state.epochs_trained < state.epoch else 0
    if samples <= left or not per_epoch:
        return math.ceil(max(0, samples) / per_step)
    epochs, rest = divmod(samples - left, per_epoch)
    return math.ceil(left / per_step) + epochs * math.ceil(per_epoch / per_step) + math.ceil(rest / per_step)


def why_no_total_steps(config: TrainerConfig, source: BatchSource) -> str:
    """Complete the sentence "total_steps is not known, because ..."."""
    if config.max_epochs is None:
        return "only max_time limits the run. Set max_steps or max_epochs"
    return f"{source.name} has no length. Set max_steps"


def check_intervals_without_length(config: TrainerConfig, source: BatchSource, validates: bool, is_main: bool) -> None:
    """For epochs of unknown length: refuse fractions of an epoch, and warn of intervals that may never be due."""
    for name in INTERVALS:
        interval = getattr(config, name)
        if interval.has_epoch_fraction:
            raise UsageError(
                f"{name} is a fraction of an epoch, but {source.name} has no length. "
                'Use steps or time, such as "500 steps".'
            )
        is_used = name != "validate_every" or validates
        if interval.epochs and not (interval.steps or interval.seconds) and is_used and is_main:
            warnings.warn(
                f"{name} counts only epochs, but {source.name} has no length and may never end. "
                'Add steps or time, such as ["1 epoch", "500 steps"].',
                stacklevel=2,
            )
