"""The number of batches in a step, over all ranks.

In both functions the result must be a multiple of `multiple`. That is the number of ranks if every rank needs a batch
in every step, and 1 otherwise.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

from dtrainer.config import TrainerConfig
from dtrainer.data.source import BatchSource
from dtrainer.errors import UsageError


def from_config(config: TrainerConfig, source: BatchSource, world_size: int, multiple: int, at_least: int) -> int:
    """Return the number that `global_batch_size` asks for, or else `accumulate_grad_batches` and `at_least`."""
    wanted, batch_size = config.global_batch_size, source.batch_size
    if wanted is None:
        return world_size * max(config.accumulate_grad_batches, math.ceil(at_least / world_size))
    if not batch_size:
        raise UsageError(
            f"global_batch_size needs a loader with a batch_size, and {source.name} has none. "
            "Use accumulate_grad_batches instead."
        )
    if wanted % batch_size:
        raise UsageError(
            f"global_batch_size is {wanted}; expected a multiple of the loader's batch size, {batch_size}."
        )
    if wanted % (batch_size * multiple):
        raise UsageError(
            f"global_batch_size is {wanted}; expected a multiple of {batch_size * world_size} ({world_size} ranks "
            f"times {batch_size}), since sharded streams and steps that run collectives need a batch on every rank."
        )
    return wanted // batch_size


def from_checkpoint(
    saved: Mapping[str, Any], config: TrainerConfig, source: BatchSource, world_size: int, multiple: int
) -> int | None:
    """Return the number that keeps the saved global batch on any number of ranks.

    Return None if `from_config` applies: because the user has set or changed the size, or the saved one does not fit.
    """
    if config.global_batch_size or saved["global_batch_size"]:
        return None
    if config.accumulate_grad_batches != saved["accumulate_grad_batches"]:
        return None
    batches, rest = saved["batches_per_step"], 0
    if saved["world_size"] != world_size and saved["batch_size"] and source.batch_size:
        batches, rest = divmod(batches * saved["batch_size"], source.batch_size)
    return None if rest or batches % multiple else batches
