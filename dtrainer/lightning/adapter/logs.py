"""Translates Lightning's `self.log`, with `on_step` and `on_epoch`, into the trainer's rows."""

from __future__ import annotations

from typing import Any

from torch import Tensor

from dtrainer import _compat
from dtrainer.lightning.adapter.loader_metrics import LoaderMetrics
from dtrainer.lightning.log_calls import LogOptions, LogReceiver
from dtrainer.lightning.proxy import TrainerProxy
from dtrainer.metrics.rows import ROW_LABELS
from dtrainer.metrics.torchmetrics_state import is_metric
from dtrainer.module import LogEntry, Module

_TRAINERS_NAMES = (*ROW_LABELS, "train_loss")
_UNREPORTED = "unreported/"
"""Marks a torchmetrics object that is in the epoch's recorder only to be reset at the epoch's end."""


class Logs(LogReceiver):
    """Takes the `log` calls of one call of the trainer.

    A value with `on_step` goes to the trainer's next row. One with `on_epoch` goes to the recorder `epoch`, whose
    result is logged at the epoch's end.
    """

    def __init__(self, model: Module, proxy: TrainerProxy) -> None:
        super().__init__(model)
        self._proxy = proxy
        self.forked: set[str] = set()
        """The names that were logged with both options. As in Lightning, they get the suffixes _step and _epoch."""
        self._shared_names: set[str] = set()
        self._shared_values: dict[str, float] = {}
        """What was logged with `add_dataloader_idx=False`."""
        self.loader_metrics = LoaderMetrics()

    def _take(self, name: str, value: Any, options: LogOptions) -> None:
        """The bar and all loggers get the same rows, whatever the options say."""
        on_step, on_epoch, reduce, batch_size = options.on_step, options.on_epoch, options.reduce, options.batch_size
        if self.is_filler:
            return
        if self._proxy.training:
            self._log_training(name, value, on_step, on_epoch, batch_size, reduce)
        else:
            weight: Any = batch_size
            if weight is None and self._own_batch_weight():
                weight = self._batch_weight(name)
            self._model.log(_row_name(name, "_epoch", False), value, weight=weight, reduce=reduce)
            if on_step and on_epoch and not is_metric(value):
                self._model.log(f"{name}_epoch", value, weight=weight, reduce=reduce)
            if not options.add_dataloader_idx:
                self._shared_names.add(name)
            if is_metric(value) and self.batch is not None:
                self.loader_metrics.note(value)

    def _log_training(
        self, name: str, value: Any, on_step: bool, on_epoch: bool, batch_size: int | None, reduce: Any
    ) -> None:
        weight = self._batch_weight(name) if batch_size is None else batch_size
        if on_epoch:
            copied = value.detach().clone() if isinstance(value, Tensor) else value
            self.epoch.entries.append(LogEntry(name, copied, weight, reduce, False))
        # Each row resets its torchmetrics objects, but Lightning keeps their state for the whole epoch. So the row
        # gets only the batch's result.
        if is_metric(value):
            result = _compat.metric_batch_value(value)
            if not on_epoch and result is not None:
                # At the front, so that it comes before any name under which the object is logged with on_epoch.
                self.epoch.entries.insert(0, LogEntry(_UNREPORTED + name, value, weight, reduce, False))
            value = result if on_epoch or result is not None else value
        if on_step and on_epoch:
            self.forked.add(name)
        if on_step and value is not None:
            self._model.log(_row_name(name, "_step", on_epoch), value, weight=weight, reduce=reduce)

    def reduce_epoch(self) -> dict[str, float]:
        """Return the epoch's values so far, and add them to `callback_metrics` under their plain names."""
        reduced = self.epoch.reduce("the end of an epoch")
        values = {name: value for name, value in reduced.items() if not name.startswith(_UNREPORTED)}
        self._proxy._epoch_metrics = self._proxy._epoch_metrics | values
        return values

    def end_epoch(self) -> None:
        """Log the epoch's values to the trainer, and start the next epoch's."""
        values = self.reduce_epoch()
        self.epoch.clear()
        if values:
            # A rank that has had no batch has not seen how the names were logged.
            self.forked = set().union(*self.world.gather(self.forked))
        for name, value in values.items():
            row_name = _row_name(name, "_epoch", name in self.forked)
            self._proxy._epoch_metrics[row_name] = value
            self._model.log(row_name, value)

    def end_loader(self) -> None:
        """Remember this loader's values that were logged with `add_dataloader_idx=False`."""
        metrics = self._model.trainer.metrics
        self._shared_values |= {name: metrics[name] for name in self._shared_names if name in metrics}
        self._shared_names.clear()
        self.loader_metrics.end_loader()

    def end_evaluation(self) -> None:
        """Log those values again, now that names get no suffix."""
        self._model.log_dict(self._shared_values)
        self._shared_values.clear()
        self.loader_metrics.merge()


def _row_name(name: str, suffix: str, is_forked: bool) -> str:
    return name + suffix if name and (is_forked or name in _TRAINERS_NAMES) else name
