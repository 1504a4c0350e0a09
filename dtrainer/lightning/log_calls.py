"""Takes a LightningModule's calls of `self.log` away from Lightning."""

from __future__ import annotations

import functools
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple

from torch import Tensor

from dtrainer.batches import arrays
from dtrainer.errors import UsageError
from dtrainer.hosting import Pending, state_owner
from dtrainer.lightning.modes import ModeCheck
from dtrainer.lightning.support import base_class
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.modes import is_loss_name
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.rows import readable
from dtrainer.module import Module

_REDUCTIONS = {"mean": "mean", "avg": "mean", "sum": "sum", "min": "min", "max": "max"}
_logs_by_module: dict[int, Any] = {}
"""By the `id` of each LightningModule that is in a call: the function that gets what it logs."""
_own_methods: dict[Any, tuple[Any, Any]] = {}
"""For each `LightningModule` class whose `log` and `log_dict` are replaced now: those methods."""
_lock = threading.Lock()


class LogOptions(NamedTuple):
    """The arguments of one call of `log`, with the defaults filled in."""

    on_step: bool
    on_epoch: bool
    reduce: Any
    batch_size: int | None
    add_dataloader_idx: bool
    to_logger: bool
    to_bar: bool
    is_synced: bool
    """The user's hooks count on finding the value of all ranks in `callback_metrics`."""


class LogReceiver(ABC):
    """Gets the `log` calls of one call of a trainer. `logs.py` has dt.Trainer's, and `trainer/results.py` the other."""

    def __init__(self, model: Module) -> None:
        self._model, self.world = model, model.trainer.world
        self.in_step = False
        """A training step is under way, where `on_step` is the default. Elsewhere `on_epoch` is."""
        self.batch: Any = None
        """The batch of the step method or the hook that is running."""
        self.is_filler = False
        """That batch has been run before, or by another rank, so its values must not count."""
        self.epoch = Recorder(model, self.world)
        """What training has logged with `on_epoch`."""
        self.modes = ModeCheck(self.world)
        self.put_off: Callable[..., Any] | None = None
        """While a CUDA graph is captured: takes the calls that are to be made after each replay."""
        self._aside = ExitStack()

    def receive(self, name: str, value: Any, *arguments: Any, **options: Any) -> None:
        if self.put_off:
            self.put_off(self.receive, name, value, *arguments, **options)
        elif name == "" and isinstance(value, dict):  # `log_dict` has got what a `MetricCollection` returns.
            for member, result in value.items():
                self.log(member, result, *arguments, **options)
        else:
            self.log(name, value, *arguments, **options)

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
        """Take the arguments of `LightningModule.log`.

        metric_attribute is not needed. A value in a row is always reduced over the ranks that log it.
        """
        name = readable(name) if isinstance(name, str) else name
        reduce = _REDUCTIONS.get(getattr(reduce_fx, "__name__", str(reduce_fx)).lower())
        if reduce is None:
            raise UsageError(f"{name!r} is logged with reduce_fx={reduce_fx!r}; expected mean, sum, min or max.")
        if enable_graph or sync_dist_group is not None:
            option = "enable_graph" if enable_graph else "sync_dist_group"
            raise UsageError(f"{name!r} is logged with {option}, which dtrainer does not support. Leave it out.")
        on_step = self.in_step if on_step is None else on_step
        on_epoch = not self.in_step if on_epoch is None else on_epoch
        if not on_step and not on_epoch:
            raise UsageError(f"{name!r} is logged with neither on_step nor on_epoch. Set one of them to True.")
        to_logger = logger is None or bool(logger)
        is_synced = sync_dist and not rank_zero_only and self.world.size > 1
        options = LogOptions(on_step, on_epoch, reduce, batch_size, add_dataloader_idx, to_logger, prog_bar, is_synced)
        if torchmetrics_state.is_metric(value):
            self.modes.note(name, value)
        self._take(name, value, options)

    @abstractmethod
    def _take(self, name: str, value: Any, options: LogOptions) -> None:
        """The name is empty for a `MetricCollection`, whose members keep their own names."""

    @abstractmethod
    def end_loader(self) -> None:
        """Called after each loader of a validation or a test."""

    @contextmanager
    def discarding(self) -> Iterator[None]:
        """Nothing that the `with` block logs counts, and neither do its updates of torchmetrics objects."""
        with torchmetrics_state.preserved(self._model):
            self.is_filler = True
            try:
                yield
            finally:
                self.is_filler = False

    def set_epoch_aside(self) -> None:
        """Keep the epoch's torchmetrics states safe from a validation that uses the same objects."""
        self._aside.enter_context(self.epoch.torchmetrics_set_aside())

    def bring_epoch_back(self) -> None:
        self._aside.close()

    def _batch_weight(self, name: str) -> float | Tensor | None:
        """The module's `batch_weight` is that of its losses. As in Lightning, other values are means over samples."""
        if self.batch is None:
            return None
        own = self._own_batch_weight()
        if own and is_loss_name(str(name)):
            return own(self.batch)
        return batch_size_of(self.batch)

    def _own_batch_weight(self) -> Any:
        return getattr(state_owner(self._model), "batch_weight", None)


def batch_size_of(batch: Any) -> int:
    """Return what Lightning takes for the batch size: the length of the first tensor."""
    return next((len(array) for array in arrays(batch) if array.ndim), 1)


@contextmanager
def redirecting_logs(modules: Collection[Any], log: Any) -> Iterator[None]:
    """During the `with` block, `log` gets what these LightningModules log. Others, such as copies, stay as they are.

    The methods of Lightning's base class are replaced, so that an override of `log` which calls `super()` works too.
    """
    base: Any = base_class(next(iter(modules)), "LightningModule")
    with _lock:  # Optuna, for one, runs trainers in threads.
        # A hook may pass a module that is training to another trainer, as a part of a probe.
        outer_logs = {id(module): _logs_by_module[id(module)] for module in modules if id(module) in _logs_by_module}
        _logs_by_module.update(dict.fromkeys(map(id, modules), log))
        if base not in _own_methods:
            _own_methods[base] = base.log, base.log_dict
            base.log, base.log_dict = _redirected(base.log, base.log_dict)
    try:
        yield
    finally:
        with _lock:
            for module in modules:
                _logs_by_module.pop(id(module), None)
            _logs_by_module.update(outer_logs)
            while _own_methods and not _logs_by_module:
                base, methods = _own_methods.popitem()
                base.log, base.log_dict = methods


def _redirected(own_log: Any, own_log_dict: Any) -> tuple[Any, Any]:
    @functools.wraps(own_log)
    def log(module: Any, *args: Any, **kwargs: Any) -> None:
        if id(module) in _logs_by_module:
            _logs_by_module[id(module)](*args, **kwargs)
        else:
            own_log(module, *args, **kwargs)

    @functools.wraps(own_log_dict)
    def log_dict(module: Any, dictionary: Any, *args: Any, **kwargs: Any) -> None:
        # A MetricCollection is logged as one object, since its members may share their state.
        if id(module) in _logs_by_module and (torchmetrics_state.is_metric(dictionary) or type(dictionary) is Pending):
            _logs_by_module[id(module)]("", dictionary, *args, **kwargs)
        else:
            own_log_dict(module, dictionary, *args, **kwargs)

    return log, log_dict
