"""`on_spike="skip"`: leaves out an update whose loss or gradient norm is far above those of the recent ones."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer.data.micro_batch import describe_batch
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.metrics.recorder import Recorder
from dtrainer.state import TrainingState
from dtrainer.train.finite import BatchLoss

WINDOW, MIN_HISTORY, DEVIATIONS = 128, 64, 6.0
MAX_IN_A_ROW = 32
_MAX_UNREAD = 4096


class _Verdict(NamedTuple):
    objective: str
    step: int
    epoch: int
    is_spike: Tensor
    own: list[BatchLoss]


class SpikeCheck:
    """Its inputs are equal on all ranks, so they decide alike. Every rank must call each method.

    The verdicts stay on the device until `read_verdicts`, which brings `state.spikes` up to date. That has each
    objective's recent losses and norms, its number of skips in a row, and the skips that no row has named yet.
    """

    def __init__(self, state: TrainingState, world: World, notice: Callable[[str], None]) -> None:
        self._state, self._world, self._notice = state, world, notice
        self._recent: dict[str, Tensor] = {}
        """For each objective, the loss and the norm of its last updates, with NaN in the place of missing ones."""
        self._unread: list[_Verdict] = []

    def judge(self, objective: str, loss: Number, norm: Number, own: list[BatchLoss]) -> Tensor:
        """Return whether this update is a spike. One that is does not count among the recent updates."""
        device = norm.device if isinstance(norm, Tensor) else torch.device("cpu")
        values = torch.stack([torch.zeros((), dtype=torch.float64, device=device) + each for each in (loss, norm)])
        if objective not in self._recent:
            saved = self._saved("recent", {}).get(objective, [[math.nan] * 2] * WINDOW)
            self._recent[objective] = torch.tensor(saved, dtype=torch.float64, device=device)
        recent = self._recent[objective]
        count, mean = recent.isfinite().sum(0), recent.nanmean(0)
        deviation = ((recent - mean).square().nansum(0) / (count - 1)).sqrt()
        is_spike = ((values > mean + DEVIATIONS * deviation) & (count >= MIN_HISTORY)).any()
        self._recent[objective] = torch.where(is_spike, recent, torch.cat([recent[1:], values[None]]))
        self._unread.append(_Verdict(objective, self._state.step + 1, self._state.epoch, is_spike, own))
        if len(self._unread) >= _MAX_UNREAD:
            self.read_verdicts()
        return is_spike

    def read_verdicts(self) -> None:
        """Call this before a save. It waits for the GPU, and raises an error after a long series of skips."""
        verdicts, self._unread = self._unread, []
        if not verdicts:
            return
        self._saved("recent", {}).update({name: recent.tolist() for name, recent in self._recent.items()})
        in_a_row, skipped = self._saved("in_a_row", {}), []
        for verdict, is_spike in zip(verdicts, torch.stack([each.is_spike for each in verdicts]).tolist(), strict=True):
            in_a_row[verdict.objective] = in_a_row.get(verdict.objective, 0) + 1 if is_spike else 0
            if in_a_row[verdict.objective] >= MAX_IN_A_ROW:
                raise UsageError(
                    f'on_spike="skip" has left out {MAX_IN_A_ROW} steps in a row, up to step {verdict.step}. The run '
                    'has diverged, or its data has changed. Lower the learning rate, or resume with on_spike="train".'
                )
            if is_spike:
                skipped.append(verdict)
        if skipped:
            self._name_batches(skipped)

    def add_to_row(self, recorder: Recorder) -> None:
        self.read_verdicts()
        lines, self._state.spikes["unnamed"] = self._saved("unnamed", []), []
        if self._world.is_main:
            recorder.add("skipped_steps", len(lines), reduce="sum")
            if lines:
                recorder.media.add("skipped_batches", "text", "\n".join(lines), batch_idx=-1)

    def _name_batches(self, skipped: list[_Verdict]) -> None:
        own = {
            number: {loss.batch_idx: describe_batch(loss.batch_idx, loss.indices) for loss in verdict.own}
            for number, verdict in enumerate(skipped)
        }
        batches = self._world.broadcast(self._world.data.reduce_to_main(own, lambda _, first, second: first | second))
        for number, verdict in enumerate(skipped):
            named = [text for _, text in sorted(batches[number].items())]
            self._saved("unnamed", []).append(f"Step {verdict.step}, epoch {verdict.epoch}: {'; '.join(named)}")
            self._notice(
                f"Skipped step {verdict.step}, whose loss or gradient was a spike. It had {listing(named, 4)}."
            )

    def _saved(self, name: str, default: Any) -> Any:
        return self._state.spikes.setdefault(name, default)
