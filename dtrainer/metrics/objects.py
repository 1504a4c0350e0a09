"""torchmetrics objects, synced by the trainer.

Their own sync is a collective that hangs or fails when a rank has had no batch, so their states
are gathered as plain values and computed on rank 0. The library is never imported here: it is
slow to import, and a user who logs one of its objects has imported it.
"""

from __future__ import annotations

import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from dtrainer.errors import UsageError

State = dict[str, dict[str, Any]]
"""For each `Metric` inside a module, by its path: its number of updates and its state values."""


def is_metric(value: Any) -> bool:
    library = sys.modules.get("torchmetrics")
    return library is not None and isinstance(value, library.Metric | library.MetricCollection)


def _leaves(owner: nn.Module) -> dict[str, Any]:
    return {path: module for path, module in owner.named_modules() if is_metric(module) and _has_state(module)}


def _has_state(metric: Any) -> bool:
    return "_defaults" in vars(metric)


def capture(owner: nn.Module, device: torch.device | str | None = "cpu") -> State:
    return {
        path: {"updates": metric.update_count, "values": _copy(metric.metric_state, device)}
        for path, metric in _leaves(owner).items()
    }


def restore(owner: nn.Module, state: State) -> None:
    for path, metric in _leaves(owner).items():
        if path in state:
            metric._update_count, metric._computed = state[path]["updates"], None
            for name, value in state[path]["values"].items():
                stays_on_cpu = metric.compute_on_cpu and isinstance(value, list)
                setattr(metric, name, _copy(value, "cpu" if stays_on_cpu else metric.device))


def restore_merged(model: nn.Module, parts: list[State], but: set[str]) -> None:
    """Give each metric, but for those at or below the paths in `but`, the states that several ranks had."""
    for path, leaf in _leaves(model).items():
        states = [part[path] for part in parts if path in part]
        if not states or any(f"{path}.".startswith(f"{skipped}.") for skipped in but):
            continue
        if len(states) > 1 and any(
            how is None and torch.is_tensor(getattr(leaf, name)) for name, how in leaf._reductions.items()
        ):
            warnings.warn(
                f"The metric {path} cannot take over other ranks' states, and goes on without them.", stacklevel=2
            )
            states = states[:1]
        restore(leaf, {"": _merge(leaf, states)})


@contextmanager
def preserved(owner: nn.Module) -> Iterator[None]:
    """Undo what happens here to the metrics inside `owner`."""
    state = capture(owner, None)
    # A wrapper such as MinMaxMetric keeps its record in plain attributes.
    records = [
        (leaf, {name: value.clone() for name, value in vars(leaf).items() if isinstance(value, Tensor)})
        for leaf in _leaves(owner).values()
    ]
    try:
        yield
    finally:
        for leaf, record in records:
            vars(leaf).update(record)
        restore(owner, state)


def compute(name: str, metric: Any, parts: list[State]) -> dict[str, float]:
    """The metric's results over the states of all ranks."""
    leaves = _leaves(metric)
    syncing = {path: leaf._to_sync for path, leaf in leaves.items()}
    own = capture(metric, None)
    with warnings.catch_warnings():
        # A wrapper's inner metrics are updated without it, and it then warns of no updates.
        warnings.filterwarnings("ignore", "The ``compute`` method of metric")
        restore(metric, {path: _merge(leaf, [part[path] for part in parts]) for path, leaf in leaves.items()})
        try:
            for leaf in leaves.values():
                leaf._to_sync = False
            result = metric.compute()
        finally:
            restore(metric, own)
            for path, leaf in leaves.items():
                leaf._to_sync = syncing[path]
    if not isinstance(result, dict):
        return {name or type(metric).__name__: _scalar(name, result)}
    names = {key: f"{name}_{key}" if name else key for key in result}
    return {names[key]: _scalar(names[key], value) for key, value in result.items()}


def _merge(metric: Any, parts: list[dict[str, Any]]) -> dict[str, Any]:
    parts = [part for part in parts if part["updates"]] or parts[:1]
    if len(parts) == 1:
        return parts[0]
    merged: dict[str, Any] = {}
    for name, reduction in metric._reductions.items():
        values = [part["values"][name] for part in parts]
        if isinstance(values[0], list):
            merged[name] = [item for value in values for item in value]
        elif getattr(reduction, "__name__", "") == "dim_zero_cat":
            merged[name] = reduction(values)
        else:
            merged[name] = reduction(torch.stack(values)) if reduction else torch.stack(values)
    return {"updates": sum(part["updates"] for part in parts), "values": merged}


def _copy(values: Any, device: torch.device | str | None) -> Any:
    return tree_map_only(Tensor, lambda tensor: tensor.detach().to(device, copy=True), values)


def _scalar(name: str, value: Any) -> float:
    if isinstance(value, tuple | list) or (isinstance(value, Tensor) and value.numel() != 1):
        raise UsageError(
            f"The metric logged as {name!r} computes several numbers; expected one. Give it an average, "
            "or wrap it in torchmetrics.ClasswiseWrapper to log a number for each class."
        )
    return float(value)
