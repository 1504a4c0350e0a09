"""Lets the hook at the end of an evaluation call `compute()` on a torchmetrics object, with several loaders too.

The trainer resets a logged object after each loader, so that each gets its own result. Lightning does not, so the hook
expects the samples of all loaders in it.
"""

from __future__ import annotations

from typing import Any

from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.torchmetrics_state import States, metrics_in


class LoaderMetrics:
    """The states that an evaluation's logged torchmetrics objects had at the end of each loader."""

    def __init__(self) -> None:
        self._logged: dict[int, Any] = {}
        self._by_loader: list[list[tuple[Any, States]]] = []
        self._merged: list[Any] = []

    def note(self, metric: Any) -> None:
        self._logged[id(metric)] = metric

    def end_loader(self) -> None:
        # A collection's member may have been logged by itself too.
        parts = {id(part): part for each in self._logged.values() for part in metrics_in(each).values()}
        self._by_loader.append([(part, torchmetrics_state.capture(part, None)) for part in parts.values()])
        self._logged.clear()

    def merge(self) -> None:
        """Add the earlier loaders' states to those that the objects have now."""
        for loader in reversed(self._by_loader[:-1]):
            for metric, states in loader:
                torchmetrics_state.merge_before(metric, states[""])
                self._merged.append(metric)

    def clear(self) -> None:
        for metric in self._merged:
            metric.reset()
        self._logged.clear()
        self._by_loader.clear()
        self._merged.clear()
