"""Hands the training step its micro-batches, with their weights and on the device."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dtrainer.data.batch_weights import weigh
from dtrainer.data.micro_batch import MicroBatch, StepInfo
from dtrainer.data.transfer import DeviceTransfer


class Prefetcher:
    """A queue of micro-batches that reads ahead only as far as it has to.

    The backward pass of each micro-batch needs the total weight of its step over all ranks. If weights are numbers of
    indices, every rank knows that total. Otherwise the prefetcher loads a whole step ahead, so that the ranks can add
    up the next step's weights while they reduce this step's gradients.

    On a GPU it also loads one batch ahead, and copies that while the current one runs.

    Args:
        micro_batches: From a `BatchSource`.
        batch_weight: Returns a loaded batch's weight. With None, the weight is the number of indices.
        transfer: Moves batches to the device.
    """

    def __init__(
        self, micro_batches: Iterator[MicroBatch], batch_weight: Callable[[Any], Any] | None, transfer: DeviceTransfer
    ) -> None:
        self.loads_step_ahead = batch_weight is not None
        self._micro_batches, self._batch_weight, self._transfer = micro_batches, batch_weight, transfer
        self._queue: deque[MicroBatch] = deque()
        self._finish_copy: Callable[[], Any] | None = None
        """Returns the queue's first batch on the device, if its copy has been started."""
        self._load_ahead(whole_step=self.loads_step_ahead)

    def peek_step(self) -> StepInfo | None:
        """Return the step of the next micro-batch, or None at the end of the data."""
        return self._queue[0].step if self._queue or self._load() else None

    def next_step_weights(self) -> list[float]:
        """Return the weights of this rank's batches in the next step.

        The current step's last micro-batch must have been taken. Without `loads_step_ahead` this has only what has
        been loaded, which after `peek_step` is enough to tell whether any batch is left.
        """
        weights = []
        for micro_batch in self._queue:
            if micro_batch.batch_idx is not None:
                weights.append(micro_batch.weight)
            if micro_batch.is_last:
                break
        return weights

    def next_step_totals(self) -> tuple[float, float]:
        """Return the sum and the number of `next_step_weights`."""
        total, weights = 0.0, self.next_step_weights()
        for weight in weights:  # How `sum` rounds depends on Python's version.
            total += weight
        return total, float(len(weights))

    def take_step(self) -> Iterator[MicroBatch]:
        """Yield the micro-batches of the next step."""
        while True:
            if not self._queue:
                self._load()
            micro_batch = self._queue.popleft()
            finish_copy = self._finish_copy or self._transfer.start(micro_batch.batch)
            micro_batch.batch = finish_copy()
            if self.loads_step_ahead or self._transfer.is_async:
                self._load_ahead(whole_step=self.loads_step_ahead and micro_batch.is_last)
            yield micro_batch
            if micro_batch.is_last:
                return

    def _load_ahead(self, whole_step: bool) -> None:
        # Loading one batch for each one taken keeps the workers busy. The queue never needs more than two steps.
        if sum(micro_batch.is_last for micro_batch in self._queue) < 2:
            self._load()
        while whole_step and not any(micro_batch.is_last for micro_batch in self._queue) and self._load():
            pass
        self._finish_copy = None
        if self._queue and self._transfer.is_async:
            self._finish_copy = self._transfer.start(self._queue[0].batch)

    def _load(self) -> bool:
        """Add one micro-batch to the queue. Return False at the end of the data."""
        micro_batch = next(self._micro_batches, None)
        if micro_batch is None:
            return False
        if micro_batch.batch_idx is not None:
            micro_batch.weight = weigh(micro_batch, self._batch_weight)
        self._queue.append(micro_batch)
        return True
