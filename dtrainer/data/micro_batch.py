"""What a `BatchSource` yields."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

from dtrainer.errors import listing

_MAX_INDICES_SHOWN = 256


@dataclass(slots=True)
class StepInfo:
    """One step's data, over all ranks."""

    batches: int | None = None
    """None for a stream, where no rank knows how many batches the others got. The training step fills it in."""
    samples: int = 0
    """The number of dataset indices. Streams have none."""
    ends_epoch: bool | None = None
    """None for a stream, like `batches`."""
    order_digest: int = 0
    """The checksum of a custom sampler's indices, up to and including this step."""
    stream_state: dict[str, Any] | None = None
    """The position of this rank's stream after this step."""
    weight: Any = 0.0
    """The sum of the batches' weights. The training step fills it in."""


@dataclass(slots=True)
class MicroBatch:
    """One of this rank's batches in a step.

    A rank without a batch in a step gets one empty micro-batch, so that it still takes part in reducing the gradients.
    """

    step: StepInfo
    is_last: bool
    """This is the rank's last micro-batch of the step."""
    batch_idx: int | None = None
    """The batch's position in the whole loader, or None for an empty micro-batch."""
    batch: Any = None
    num_samples: int | None = None
    """The number of dataset indices in the batch, if it was loaded by a list of them."""
    indices: Any = None
    """What the loader's sampler gave for it: a list or a tensor of indices, or a single one. A stream has none."""
    weight: float = 0.0
    """The module's `batch_weight` for it."""
    seed: int = 0
    """The seed for its `training_step`. The training step fills it in."""
    is_repeat: bool = False
    """It is here only so that all ranks have the same number of batches. See `train/idle_ranks.py`."""


def describe_batch(batch_idx: int | None, indices: Any) -> str:
    """Return, for example, "batch 3 (dataset indices 17, 5, 42)"."""
    if indices is None:
        return f"batch {batch_idx}"
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    if not isinstance(indices, list):
        return f"batch {batch_idx} (dataset index {indices})"
    return f"batch {batch_idx} (dataset indices {listing(indices, _MAX_INDICES_SHOWN)})"
