"""Saving the metrics of an unfinished row in a checkpoint, and restoring them on any number of ranks."""

from __future__ import annotations

from typing import Any

from torch import nn

from dtrainer.distributed import World
from dtrainer.distributed.exact_sums import Exact, from_stored, to_stored
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.accumulator import Accumulator
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.torchmetrics_attributes import ChangedAttributes

SavedRow = list[list[dict[str, Any]]]
"""A list for each rank: that rank's state, followed by those that it took over from removed ranks at a resume."""


class TrainingMetricsState:
    """The metrics that a checkpoint must save in the middle of training.

    These are the unfinished training row, what the epoch has logged with `on_epoch`, torchmetrics objects that have
    been updated but not yet logged, such as one that a callback logs at the end of each epoch, and the attributes of
    such objects that the run has changed.
    """

    def __init__(self, recorder: Recorder, model: nn.Module, world: World) -> None:
        assert recorder.epoch is not None
        self._recorder, self._epoch, self._model, self._world = recorder, recorder.epoch, model, world
        self._attributes = ChangedAttributes(torchmetrics_state.metrics_in(model))

    def state_dict(self) -> dict[str, Any]:
        changed = self._attributes.state_dict()
        updated = {
            path: state | {"attributes": changed[path]} if path in changed else state
            for path, state in torchmetrics_state.capture(self._model).items()
            if state["updates"] or path in changed
        }
        own = {"rows": _own_row(self._recorder), "epoch_rows": _own_row(self._epoch), "torchmetrics": updated}
        by_rank = self._world.data.gather_to_main(own)
        return {key: [each[key] for each in by_rank] for key in own}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        own, removed = _split_by_rank(state["torchmetrics"], self._world)
        in_row = {path for states in state["rows"] + state["epoch_rows"] for each in states for path in each["objects"]}
        self._world.run_on_all(lambda: torchmetrics_state.restore_merged(self._model, own + removed, skip=in_row))
        restore_row(self._recorder, state["rows"], self._world)
        if state["epoch_rows"]:
            restore_row(self._epoch, state["epoch_rows"], self._world)
        for states in own:
            self._attributes.load_state_dict({path: each.get("attributes", {}) for path, each in states.items()})


def gather_row(recorder: Recorder, world: World) -> SavedRow:
    """Return what all ranks' recorders contain, on rank 0. Every rank must call this."""
    return world.data.gather_to_main(_own_row(recorder))


def _own_row(recorder: Recorder) -> list[dict[str, Any]]:
    recorder.flush()
    own: dict[str, Any] = {"series": recorder.scalars.state_dict(), "objects": recorder.torchmetrics.state_dict()}
    if means := recorder.scalars.earlier_means:
        own["earlier_means"] = {name: (to_stored(total), to_stored(weight)) for name, (total, weight) in means.items()}
    if recorder.media:
        own["media"] = recorder.media.state_dict()
    removed = [{"series": {}, "objects": states} for states in recorder.torchmetrics.of_removed_ranks]
    return [own, *removed]


def restore_row(recorder: Recorder, saved: SavedRow, world: World) -> None:
    """Put the result of `gather_row` back into the ranks' recorders."""
    by_rank = [states[0] for states in saved] + saved[0][1:]
    hook_means = {} if len(saved) == world.data.size else _hook_means([state["series"] for state in by_rank])
    stored_means = by_rank[0].get("earlier_means", {})
    earlier_means = {name: (from_stored(total), from_stored(weight)) for name, (total, weight) in stored_means.items()}
    for name, (total, weight) in hook_means.items():
        earlier_total, earlier_weight = earlier_means.get(name, (0, 0))
        earlier_means[name] = earlier_total + total, earlier_weight + weight
    recorder.scalars.earlier_means = earlier_means

    own, removed = _split_by_rank(by_rank, world)
    for state in own + removed:
        recorder.scalars.merge(state["series"] | {name: Accumulator("mean").state_dict() for name in hook_means})
        recorder.media.merge(state.get("media", {}))
    recorder.torchmetrics.load([state["objects"] for state in own], [state["objects"] for state in removed])


def _hook_means(by_rank: list[dict[str, Any]]) -> dict[str, tuple[Exact, Exact]]:
    """For each mean that only hooks have logged, return its total and weight per rank that has logged it."""
    means = {}
    for name in dict.fromkeys(name for series in by_rank for name in series):
        parts = [series[name] for series in by_rank if name in series and from_stored(series[name]["weight"])]
        if parts and all(from_stored(part["weight"]) == part.get("hook_values") for part in parts):
            total, weight = (sum(from_stored(part[key]) for part in parts) / len(parts) for key in ("total", "weight"))
            means[name] = total, weight
    return means


def _split_by_rank(by_rank: list[Any], world: World) -> tuple[list[Any], list[Any]]:
    """Return this rank's saved state in a list, which is empty on a new rank, and on rank 0 those of ranks now gone.

    Each rank takes its own state back, so that the sums are made in the same order as without the interruption.
    """
    return by_rank[world.data.rank : world.data.rank + 1], by_rank[world.data.size :] if world.is_main else []
