"""Hands the training loop its turns, weighed and on the device."""

from __future__ import annotations

import math
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from dtrainer.data.dealing import StepFacts, Turn
from dtrainer.data.transfer import Transfer
from dtrainer.errors import UsageError


def check_weight(weight: Any) -> float:
    try:
        number = float(weight)
    except (TypeError, ValueError, RuntimeError):
        number = math.nan
    if not 0 <= number < math.inf:
        raise UsageError(f"batch_weight returned {weight!r}; expected one finite number of 0 or more.")
    return number


class Feed:
    """A queue of turns that reads no further ahead than it must.

    With `weigh`, no rank knows a step's total weight by itself. The feed then keeps a whole step
    ahead, so that the next step's total can travel with this step's gradients.
    """

    def __init__(self, turns: Iterator[Turn], weigh: Callable[[Any], Any] | None, transfer: Transfer) -> None:
        self.needs_tally = weigh is not None
        self._turns, self._weigh, self._transfer = turns, weigh, transfer
        self._queue: deque[Turn] = deque()
        self._arriving: Callable[[], Any] | None = None
        self._read_ahead(whole_step=self.needs_tally)

    def next_step(self) -> StepFacts | None:
        return self._queue[0].step if self._queue or self._read() else None

    def next_tally(self) -> list[float]:
        """This rank's weight and batches in the next step. Right only between two steps' turns."""
        weight = batches = 0.0
        for turn in self._queue:
            weight, batches = weight + turn.weight, batches + (turn.position is not None)
            if turn.closes_step:
                break
        return [weight, batches]

    def take(self) -> Turn:
        if not self._queue:
            self._read()
        turn = self._queue.popleft()
        turn.batch = (self._arriving or self._transfer.begin(turn.batch))()
        if self.needs_tally or self._transfer.overlaps:
            self._read_ahead(whole_step=self.needs_tally and turn.closes_step)
        return turn

    def _read_ahead(self, whole_step: bool) -> None:
        # One turn for each one taken keeps the workers busy; the rest of a step is read only when due.
        if sum(turn.closes_step for turn in self._queue) < 2:
            self._read()
        while whole_step and not any(turn.closes_step for turn in self._queue) and self._read():
            pass
        self._arriving = None
        if self._queue and self._transfer.overlaps:
            self._arriving = self._transfer.begin(self._queue[0].batch)

    def _read(self) -> bool:
        turn = next(self._turns, None)
        if turn is None:
            return False
        if turn.position is not None:
            turn.weight = check_weight(self._weigh(turn.batch)) if self._weigh else turn.indices or 0
        self._queue.append(turn)
        return True
