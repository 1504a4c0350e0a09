"""Lightning's `self.log`, with its arguments, brought to the trainer's rows."""

from __future__ import annotations

from contextlib import ExitStack
from typing import Any

from torch import Tensor

from dtrainer.batches import arrays
from dtrainer.errors import UsageError
from dtrainer.lightning.standin import TrainerStandIn
from dtrainer.metrics.objects import is_metric
from dtrainer.metrics.recorder import ROW_LABELS, Recorder
from dtrainer.module import Module

_TRAINERS_NAMES = (*ROW_LABELS, "train_loss")
_UNREPORTED = "unreported/"
_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}


class Logs:
    """Lives for one call of the trainer."""

    def __init__(self, model: Module, standin: TrainerStandIn) -> None:
        self._model, self._standin = model, standin
        self.in_step = False
        """A training step is under way, where `on_step` is the default. Elsewhere `on_epoch` is."""
        self.batch: Any = None
        self.epoch = Recorder(model, model.trainer.world)
        """What training has logged with `on_epoch`, under plain names."""
        self._entries: list[tuple[str, Any, Any, str]] = []
        self._aside = ExitStack()
        self.forked: set[str] = set()
        """The names that were logged with `on_step` too."""
        self._shared_names: set[str] = set()
        self._shared_values: dict[str, float] = {}
        """What was logged with `add_dataloader_idx=False`."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy or a pickle of the module leaves the trainer behind."""
        return type(None), ()

    def log(
        self,
        name: str,
        value: Any,
        prog_bar: bool = False,
        logger: bool | None = None,
        on_step: bool | None = None,
        on_epoch: bool | None = None,
        reduce_fx: Any = "mean",
        enable_graph: bool = False,
        sync_dist: bool = False,
        sync_dist_group: Any = None,
        add_dataloader_idx: bool = True,
        batch_size: int | None = None,
        metric_attribute: str | None = None,
        rank_zero_only: bool = False,
    ) -> None:
        """Every value is reduced over the ranks that log it, and goes to one row for the bar and all loggers.

        So prog_bar, logger, sync_dist, metric_attribute and rank_zero_only have nothing left to choose.
        """
        reduce: Any = _REDUCTIONS.get(getattr(reduce_fx, "__name__", str(reduce_fx)).lower())
        if reduce is None:
            raise UsageError(f"{name!r} is logged with reduce_fx={reduce_fx!r}; expected mean, sum, min or max.")
        if enable_graph or sync_dist_group is not None:
            option = "enable_graph" if enable_graph else "sync_dist_group"
            raise UsageError(f"{name!r} is logged with {option}, which dtrainer does not support. Leave it out.")
        on_step = self.in_step if on_step is None else on_step
        on_epoch = not self.in_step if on_epoch is None else on_epoch
        if not on_step and not on_epoch:
            raise UsageError(f"{name!r} is logged with neither on_step nor on_epoch. Set one of them to True.")

        if self._standin.training:
            self._log_training(name, value, on_step, on_epoch, batch_size, reduce)
        else:
            self._model.log(_row_name(name, "_epoch", False), value, weight=batch_size, reduce=reduce)
            if on_step and on_epoch and not is_metric(value):
                self._model.log(f"{name}_epoch", value, weight=batch_size, reduce=reduce)
            if not add_dataloader_idx:
                self._shared_names.add(name)

    def _log_training(
        self, name: str, value: Any, on_step: bool, on_epoch: bool, batch_size: int | None, reduce: Any
    ) -> None:
        weight = self._weigh() if batch_size is None else batch_size
        if on_epoch:
            self._entries.append((name, value.detach().clone() if isinstance(value, Tensor) else value, weight, reduce))
        # A row resets the objects in it, and Lightning's last for the epoch. So it gets the batch's result alone.
        if is_metric(value):
            result = getattr(value, "_forward_cache", None)
            if not on_epoch and result is not None:
                # First, so that a name under which the same object is logged with on_epoch holds.
                self._entries.insert(0, (_UNREPORTED + name, value, weight, reduce))
            value = result if on_epoch or result is not None else value
        if on_step and on_epoch:
            self.forked.add(name)
        if on_step and value is not None:
            self._model.log(_row_name(name, "_step", on_epoch), value, weight=weight, reduce=reduce)

    def take(self) -> None:
        self.epoch.take(self._entries)

    def reduce_epoch(self) -> dict[str, float]:
        """The epoch's values so far. They are in `callback_metrics` from now on, under their plain names."""
        self.take()
        reduced = self.epoch.reduce("the end of an epoch")
        values = {name: value for name, value in reduced.items() if not name.startswith(_UNREPORTED)}
        self._standin._epoch_metrics = self._standin._epoch_metrics | values
        return values

    def close_epoch(self) -> None:
        values = self.reduce_epoch()
        self.epoch.clear()
        if values:
            # A rank that has had no batch has not seen how the names were logged.
            self.forked = set().union(*self._model.trainer.world.gather(self.forked))
        for name, value in values.items():
            row_name = _row_name(name, "_epoch", name in self.forked)
            self._standin._epoch_metrics[row_name] = value
            self._model.log(row_name, value)

    def set_epoch_aside(self) -> None:
        """A validation may use the same torchmetrics objects."""
        self.take()
        self._aside.enter_context(self.epoch.set_aside())

    def bring_epoch_back(self) -> None:
        self._aside.close()

    def close_loader(self) -> None:
        metrics = self._model.trainer.metrics
        self._shared_values |= {name: metrics[name] for name in self._shared_names if name in metrics}
        self._shared_names.clear()

    def close_evaluation(self) -> None:
        self._model.log_dict(self._shared_values)
        self._shared_values.clear()

    def _weigh(self) -> float | Tensor:
        if self.batch is None:
            return 1
        if own := getattr(self._standin.lightning_module, "batch_weight", None):
            return own(self.batch)
        return next((len(array) for array in arrays(self.batch) if array.ndim), 1)


def _row_name(name: str, suffix: str, is_forked: bool) -> str:
    return name + suffix if name and (is_forked or name in _TRAINERS_NAMES) else name
