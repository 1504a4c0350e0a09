"""Copying, restoring and merging the states of torchmetrics objects.

The trainer does not use torchmetrics' own sync, which hangs or fails when a rank has had no batch. It gathers the
states as plain values, and computes the result on rank 0. torchmetrics is never imported here: that is slow, and a user
who logs one of its objects has already done it.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.errors import UsageError
from dtrainer.metrics.torchmetrics_attributes import copy_attributes

_MAX_CLASSES = 10_000

States = dict[str, dict[str, Any]]
"""For each `Metric` inside a module, by its path there: its number of "updates" and its state's "values"."""


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def capture(owner: nn.Module, device: torch.device | str | None = "cpu") -> States:
    """Return a copy of the state of each metric inside `owner`. With `device=None`, tensors stay where they are."""
    return {
        path: {"updates": metric.update_count, "values": _copy(metric.metric_state, device)}
        for path, metric in metrics_in(owner).items()
    }


def restore(owner: nn.Module, states: States) -> None:
    """Give the metrics inside `owner` the states that `capture` returned."""
    for path, metric in metrics_in(owner).items():
        if path in states:
            _compat.set_metric_update_count(metric, states[path]["updates"])
            for name, value in states[path]["values"].items():
                stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
                setattr(metric, name, _copy(value, "cpu" if stays_on_cpu else metric.device))


def restore_merged(model: nn.Module, by_rank: list[States], skip: set[str]) -> None:
    """Give each metric the merged states of several ranks, except the metrics at or below the paths in `skip`."""
    for path, metric in metrics_in(model).items():
        states = _with_data([each[path] for each in by_rank if path in each])
        if not states or any(f"{path}.".startswith(f"{skipped}.") for skipped in skip):
            continue
        # A tensor state without a reduction is stacked by merging, and the metric could not update that further.
        reductions = _compat.metric_reductions(metric).items()
        if len(states) > 1 and any(how is None and torch.is_tensor(getattr(metric, name)) for name, how in reductions):
            raise UsageError(
                f"The checkpoint has unlogged states of the metric {path} from more ranks than this launch has, and a "
                f"{type(metric).__name__} cannot go on from merged states. Resume on as many ranks as before, or "
                "rename that attribute to start the metric afresh. A metric that training_step logs, also with "
                "on_epoch=True, resumes on any number of ranks."
            )
        restore(metric, {"": _merge(metric, states)})


def merge_before(metric: Any, earlier: dict[str, Any]) -> None:
    """Add a state that `capture` returned for this metric to the one that it has now."""
    restore(metric, {"": _merge(metric, [earlier, capture(metric, None)[""]])})


@contextmanager
def preserved(owner: nn.Module) -> Iterator[None]:
    """Undo whatever the `with` block does to the metrics inside `owner`."""
    undo = snapshot(owner)
    try:
        yield
    finally:
        undo()


def snapshot(owner: nn.Module) -> Callable[[], None]:
    """Return a function that gives the metrics inside `owner` the states and attributes that they have now."""
    states = capture(owner, None)
    attributes = [(metric, copy_attributes(metric)) for metric in metrics_in(owner).values()]

    def undo() -> None:
        for metric, values in attributes:
            vars(metric).update(values)
        restore(owner, states)

    return undo


def compute(name: str, metric: Any, by_rank: list[States]) -> Iterator[tuple[str, float, bool | None]]:
    """Yield each result of a metric or a collection over all ranks: its column, value and `higher_is_better`."""
    parts = metrics_in(metric)
    with warnings.catch_warnings(), ExitStack() as stack:
        # A wrapper's inner metrics are updated directly, and the wrapper then warns that it had no updates.
        warnings.filterwarnings("ignore", "The ``compute`` method of metric")
        stack.callback(restore, metric, capture(metric, None))
        restore(metric, {path: _merge(part, [each[path] for each in by_rank]) for path, part in parts.items()})
        for part in parts.values():
            stack.enter_context(_compat.metric_sync_disabled(part))
        result = metric.compute()
    if not isinstance(result, dict):
        yield from _columns(name or type(metric).__name__, result, metric)
        return
    # A collection's results have its members' names. Those of one metric, such as precision and a count, may differ.
    members = dict(metric.items(copy_state=False)) if not _compat.has_metric_state(metric) else {}
    for key, value in result.items():
        yield from _columns(f"{name}_{key}" if name else key, value, members.get(key))


def metrics_in(owner: nn.Module) -> dict[str, Any]:
    """Return each `Metric` inside `owner`, by its path there."""
    modules = owner.named_modules()
    return {path: module for path, module in modules if is_metric(module) and _compat.has_metric_state(module)}


def added_up(metric: Any, by_rank: list[States]) -> list[States]:
    """Return these ranks' states as one if they are sums, minima and maxima. Others can only be merged all at once."""
    parts = metrics_in(metric)
    reductions = (how for part in parts.values() for how in _compat.metric_reductions(part).values())
    if any(getattr(how, "__name__", "") not in ("dim_zero_sum", "dim_zero_min", "dim_zero_max") for how in reductions):
        return by_rank
    return [{path: _merge(part, [each[path] for each in by_rank]) for path, part in parts.items()}]


def merges_exactly(metric: Any) -> bool:
    """Return whether the metric's states are sums of integers, minima or maxima, in which order does not matter."""
    for name, reduction in _compat.metric_reductions(metric).items():
        how, state = getattr(reduction, "__name__", ""), getattr(metric, name)
        is_count = how == "dim_zero_sum" and isinstance(state, Tensor) and not state.is_floating_point()
        if not is_count and how not in ("dim_zero_min", "dim_zero_max"):
            return False
    return True


def _merge(metric: Any, states: list[dict[str, Any]]) -> dict[str, Any]:
    """Combine several ranks' states of one metric, as its own sync would."""
    states = _with_data(states)
    if len(states) == 1:
        return states[0]
    merged: dict[str, Any] = {}
    for name, reduction in _compat.metric_reductions(metric).items():
        values = [state["values"][name] for state in states]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif reduction is None:
            merged[name] = torch.stack(values)
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            merged[name] = reduction(values)
        else:
            merged[name] = reduction(torch.stack(values))
    return {"updates": sum(state["updates"] for state in states), "values": merged}


def _with_data(states: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Leave out the ranks that had no update. A wrapper such as `Running` counts none, so then all ranks stay."""
    return [state for state in states if state["updates"]] or states


def _copy(values: Any, device: torch.device | str | None) -> Any:
    return _compat.map_tensors(lambda tensor: tensor.detach().to(device, copy=True), values)


def _columns(name: str, value: Any, metric: Any) -> Iterator[tuple[str, float, bool | None]]:
    """A result with a value for each class gets the columns name_0, name_1 and so on."""
    higher_is_better = getattr(metric, "higher_is_better", None)
    if not isinstance(value, tuple | list | Tensor) or (isinstance(value, Tensor) and value.numel() == 1):
        yield name, float(value), higher_is_better
    elif isinstance(value, Tensor) and value.ndim == 1 and len(value) <= _MAX_CLASSES:
        yield from ((f"{name}_{index}", float(each), higher_is_better) for index, each in enumerate(value.tolist()))
    else:
        seen = f"a tensor of shape {tuple(value.shape)}" if isinstance(value, Tensor) else f"a {type(value).__name__}"
        raise UsageError(
            f"The metric logged as {name!r} computes {seen}; expected one number, or one for each of at most "
            f"{_MAX_CLASSES:,} classes. Give it an average, or use the outputs in on_validation_end."
        )
