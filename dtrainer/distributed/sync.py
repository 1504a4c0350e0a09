"""Sync points: where the ranks check that they are in step, and agree on stopping and saving.

A sync point is one all-reduce of 64 numbers in the control group, which never waits for a GPU. Its size is always the
same. Ranks that reach different sync points therefore still complete the all-reduce, and get an error that says how
they differ, where unmatched collectives would hang. Every other collective of the control group follows one.
"""

from __future__ import annotations

import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch

from dtrainer.distributed import exact_sums
from dtrainer.distributed.exact_sums import Exact
from dtrainer.distributed.group import Groups
from dtrainer.distributed.signals import STOP_SIGNALS, Signals
from dtrainer.errors import UsageError, name_ranks
from dtrainer.state import TrainingState
from dtrainer.stopwatch import Stopwatch

_PERIOD_S = 0.25
"""The time to aim for between two sync points during training."""
_MAX_STEPS_APART = 64
_MAX_SUMS = 54
"""How many of the caller's numbers fit beside the 10 of the header. More take a second all-reduce."""
_SAME_BLOCKS = (
    "FSDP needs every rank to run and use the same blocks in the same order. Decide alike on all ranks, for example "
    "by trainer.step, or wrap only a module that contains the choice."
)
_ADVICE = {
    "the next operation": "Every rank must make the same calls of the trainer and of trainer.world, in the same order.",
    "the blocks that ran": _SAME_BLOCKS,
    "the blocks of the backward pass": _SAME_BLOCKS,
    "the checksum of requires_grad": "Freeze and unfreeze the same parameters on all ranks.",
    "data order": (
        "A sampler must give every rank the same complete order, which the trainer then shards. If each "
        "rank's loader yields only its own part, wrap it in dt.Stream(loader, sharded=True)."
    ),
}


class Synchronizer:
    """Runs the sync points of one call of the trainer, and remembers what the ranks agreed on at them.

    A rank makes a request by setting `stop_requested` or `save_requested`. The next sync point turns that into
    `stop_agreed` or `save_agreed` on all ranks at once. Only those agreed values may steer the loop.
    With `every_step`, a sync point follows each step, so a request takes effect as soon as it does on one rank.
    """

    def __init__(self, groups: Groups | None, signals: Signals, state: TrainingState, every_step: bool = False) -> None:
        self.stop_requested = self.save_requested = False
        self.stop_agreed = self.save_agreed = False
        self.signal: int | None = None
        """The first stop signal that any rank received."""
        self.elapsed_s = 0.0
        """Rank 0's time since the call began. All ranks use it, so that they agree on intervals such as "30 min"."""
        self.stopwatch: Stopwatch | None = None
        """If it is set, it gets this rank's time in all-reduces."""
        self.before_point: Callable[[], None] | None = None
        """Called at the start of each sync point. A function that runs sync points itself must unset this meanwhile."""
        self._group = groups.control if groups and groups.control.size > 1 else None
        self._signals, self._state = signals, state
        self._is_every_step = every_step or self._group is None
        self._start_s = time.monotonic()
        self._next_step, self._steps_apart = 0, 1
        self._last_step, self._last_elapsed_s = 0, 0.0

    def point_if_due(self) -> None:
        """Call this after each step. It runs a sync point about four times a second, since one per step is slow."""
        if self._is_every_step or self._state.step >= self._next_step:
            self.point("a sync point between steps")

    def point_in_step(self, name: str, sums: Sequence[float], must_match: Mapping[str, Any]) -> list[float]:
        """Like `point`, for a strategy that needs one in every step. It takes the place of the one after the step."""
        totals = self.point(name, sums, must_match)
        self._next_step = self._state.step + 2
        return totals

    def extra_point(self, name: str, sums: Sequence[float]) -> list[float]:
        """Like `point`, but it does not postpone the next `point_if_due`, which would delay a request to stop."""
        schedule = self._next_step, self._steps_apart, self._last_step, self._last_elapsed_s
        totals = self.point(name, sums)
        self._next_step, self._steps_apart, self._last_step, self._last_elapsed_s = schedule
        return totals

    def point(self, name: str, sums: Sequence[float] = (), must_match: Mapping[str, Any] | None = None) -> list[float]:
        """Wait for all ranks, and exchange requests and signals with them.

        Args:
            name: What the caller is doing. All ranks must give the same name, and be at the same step.
            sums: Numbers to add up over the ranks.
            must_match: Further values that must be equal on all ranks, by their names for the error message.

        Returns:
            The totals of `sums`.
        """
        if self.before_point:
            self.before_point()
        save_requested, self.save_requested = self.save_requested, False
        elapsed_s = time.monotonic() - self._start_s
        if self._group is None:
            self.stop_agreed, self.save_agreed = self.stop_requested, self.save_agreed or save_requested
            self.signal, self.elapsed_s = self._signals.received, elapsed_s
            return list(sums)

        must_match = {
            "the next operation": name,
            "step": self._state.step,
            "epoch": self._state.epoch,
            "data order": self._state.order_digest,
            **(must_match or {}),
            "message size": len(sums),
        }
        checksum = zlib.crc32(repr(must_match).encode()) % 2**18
        header: list[float] = [checksum, checksum**2, self.stop_requested, save_requested]
        # The other ranks add zeros, so these two sums broadcast rank 0's values.
        header += [elapsed_s, self._choose_next_step(elapsed_s)] if self._group.rank == 0 else [0, 0]
        header += [self._signals.received == number for number in STOP_SIGNALS]
        padding = [0] * (_MAX_SUMS - len(sums))
        totals = self._all_reduce([*header, *sums[:_MAX_SUMS], *padding], torch.add)

        checksums, squares, stops, saves, self.elapsed_s, next_step, *signals = totals[: len(header)]
        # For n numbers, the square of their sum is n times the sum of their squares only if all are equal.
        if int(checksums) ** 2 != int(squares) * self._group.size:
            raise self._describe_mismatch(must_match)
        self.stop_agreed, self.save_agreed = bool(stops), self.save_agreed or bool(saves)
        self._next_step = int(next_step)
        received = (number for number, count in zip(STOP_SIGNALS, signals, strict=True) if count)
        self.signal = self.signal or next(received, None)
        return totals[len(header) :][: len(sums)] + self._all_reduce(sums[_MAX_SUMS:], torch.add)

    def maxima(self, values: Sequence[float]) -> list[float]:
        """Return the maximum of each value over the ranks. Call it only right after a sync point."""
        return self._all_reduce(values, torch.maximum)

    def exact_sums(self, values: Sequence[Exact]) -> list[Exact]:
        """Return the sum of each value over the ranks, without rounding. Call it only right after a sync point."""
        if self._group is None:
            return list(values)
        sums = self._all_reduce([each for value in values for each in exact_sums.encode(value)], torch.add)
        length = exact_sums.ENCODED_LENGTH
        return [exact_sums.decode(sums[start : start + length]) for start in range(0, len(sums), length)]

    def _all_reduce(self, values: Sequence[float], combine: Callable[..., torch.Tensor]) -> list[float]:
        if self._group is None or not values:
            return list(values)
        tensor = torch.tensor(values, dtype=torch.float64, device="cpu")
        if self.stopwatch:
            self.stopwatch.start()
        tensor = self._group.all_reduce(tensor, combine)
        if self.stopwatch:
            self.stopwatch.stop()
        return tensor.tolist()

    def _choose_next_step(self, elapsed_s: float) -> int:
        """On rank 0: choose the step of the next sync point, from the speed of the steps since the last one."""
        step = self._state.step
        if step > self._last_step:
            steps_per_s = (step - self._last_step) / max(elapsed_s - self._last_elapsed_s, 1e-9)
            self._steps_apart = max(1, min(int(steps_per_s * _PERIOD_S), 2 * self._steps_apart, _MAX_STEPS_APART))
        self._last_step, self._last_elapsed_s = step, elapsed_s
        return step + self._steps_apart

    def _describe_mismatch(self, must_match: Mapping[str, Any]) -> UsageError:
        """Gather all ranks' values, and return an error about the first one that differs."""
        assert self._group is not None
        by_rank = self._group.gather(must_match)
        return UsageError(self._group.broadcast(_first_difference(by_rank, self._state.step) if by_rank else ""))


def _first_difference(by_rank: list[Mapping[str, Any]], step: int) -> str:
    for name in dict.fromkeys(name for values in by_rank for name in values):
        ranks_by_value: dict[str, list[int]] = {}
        for rank, values in enumerate(by_rank):
            ranks_by_value.setdefault(str(values.get(name, "nothing")), []).append(rank)
        if len(ranks_by_value) > 1:
            break
    seen = "; ".join(f"{value} on {name_ranks(ranks)}" for value, ranks in ranks_by_value.items())
    advice = _ADVICE.get(name, "Give every rank the same settings, model and data.")
    return f"The ranks disagree on {name} at step {step}: {seen}. {advice}"
