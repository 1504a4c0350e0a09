"""Takes the module's `log` calls to their row."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Real
from typing import Any

import numpy as np
from torch import Tensor, nn

from dtrainer.devices import Number, to_number
from dtrainer.distributed import World
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.metrics import media, torchmetrics_state
from dtrainer.metrics.logged_torchmetrics import LoggedTorchmetrics
from dtrainer.metrics.modes import is_loss_name
from dtrainer.metrics.rows import check_name
from dtrainer.metrics.scalars import LoggedScalars
from dtrainer.module import LogEntry, Module

Receiver = Callable[[dict[str, tuple[media.Kind, bytes]], dict[str, bool]], None]
"""Gets what a row has besides numbers: its texts and images, and `higher_is_better`. Only rank 0's are filled in."""


class Recorder:
    """Collects the values of one row on this rank, and reduces them with those of the other ranks.

    Whatever the module logs inside `with recorder.recording():` belongs to this recorder's row. The blocks nest: the
    training row records during all of `fit`, and a validation records its own row in the middle of that.

    `Module.log` only appends to `entries`. Reducing or saving the row processes that list first, so no value is missed.

    Args:
        model: The module whose `log` calls are recorded.
        world: The ranks.
        receiver: Called by `reduce`. Without one, texts and images are only checked.
        with_epoch: Keep what is logged with `on_epoch` apart, in `epoch`. Otherwise that option changes nothing.
    """

    def __init__(self, model: Module, world: World, receiver: Receiver | None = None, with_epoch: bool = False) -> None:
        self.entries: list[LogEntry] = []
        self.epoch = Recorder(model, world, receiver) if with_epoch else None
        self.earlier_names: set[str] = set()
        """The names that this row or an earlier one has had, as of the last `reduce`."""
        self.media = media.LoggedMedia(world)
        self._model, self._world, self._receiver = model, world, receiver
        self.scalars, self.torchmetrics = LoggedScalars(world), LoggedTorchmetrics(model, world)
        self.add = self.scalars.add
        """Adds one of the trainer's own numbers, which need no checking: `add(name, value, weight, reduce)`."""

    def recording(self) -> AbstractContextManager[None]:
        """Send the module's `log` calls to this recorder during the `with` block."""
        return logging_into(self.entries, self._model)

    def flush(self) -> None:
        """Process `entries` now. Call this before a step method, so that earlier ones do not get its batch's weight."""
        if self.entries:
            if self._world.is_deterministic and self._model._log_entries is self.entries:
                self._warn_of_values_from_hooks()
            self.record(self.entries)

    def after_batch(self, batch_idx: int, batch_weight: Callable[[], float]) -> None:
        """Call this after a step method. `batch_weight` is called only if a mean was logged without a weight."""
        self.record(self.entries, batch_weight, batch_idx)

    def reduce(self, sync_point: str) -> dict[str, float]:
        """Return the row's values over all ranks. Every rank must call this. The values stay until `clear`."""
        values, has_media = self._reduce_numbers(sync_point)
        self.earlier_names.update(values, self.scalars.shared_names())
        if self._receiver:
            self._receiver(self.media.take() if has_media else {}, self.torchmetrics.higher_is_better)
        return values

    def _reduce_numbers(self, sync_point: str) -> tuple[dict[str, float], bool]:
        """Also return whether any rank has a text or an image."""
        self.flush()
        values, (has_torchmetrics, has_media) = self.scalars.reduce(
            sync_point, [bool(self.torchmetrics), bool(self.media)]
        )
        if has_torchmetrics:
            values |= self.torchmetrics.compute()
        return values, has_media

    def names(self, sync_point: str) -> set[str]:
        """Return the names that the row has so far, without affecting its values. Every rank must call this."""
        with torchmetrics_state.preserved(self._model):  # A MinMaxMetric remembers each result that it computes.
            names = set(self._reduce_numbers(sync_point)[0])
        return names | self.epoch.names(sync_point) if self.epoch else names

    def clear(self) -> None:
        """Start the next row. This resets the torchmetrics objects that were logged."""
        self.scalars.clear()
        self.torchmetrics.clear()

    def finish_row(self, sync_point: str) -> dict[str, float]:
        """Return the result of `reduce`, and `clear`."""
        values = self.reduce(sync_point)
        self.clear()
        return values

    @contextmanager
    def torchmetrics_set_aside(self) -> Iterator[None]:
        """In the `with` block, an evaluation may use this row's torchmetrics objects, without mixing results."""
        self.flush()
        with self.torchmetrics.set_aside(), self.epoch.torchmetrics.set_aside() if self.epoch else nullcontext():
            yield

    def record(
        self, entries: list[LogEntry], batch_weight: Callable[[], float] | None = None, batch_idx: int = -1
    ) -> None:
        """Check the entries, add them to the row, and empty the list. Outside a step method there is no batch."""
        for name, value, weight, reduce, on_epoch in entries:
            row = self.epoch if on_epoch and self.epoch else self
            if reduce in media.KINDS:
                self.media.add(name, reduce, value, batch_idx)
            elif isinstance(value, nn.Module) and torchmetrics_state.is_metric(value):
                row.torchmetrics.add(name, value)
                self._refuse_object_in_both_rows()
            elif weight is None and reduce == "mean" and batch_weight is None:
                row.scalars.add_from_hook(name, _checked(name, "value", value))
            else:
                if weight is None and batch_weight and reduce == "mean":
                    self._require_known_weight(name)
                    weight = batch_weight()
                elif weight is None:
                    weight = 1.0
                row.scalars.add(name, _checked(name, "value", value), _checked(name, "weight", weight), reduce)
        entries.clear()

    def _require_known_weight(self, name: str) -> None:
        """A module's own `batch_weight` says what its loss is a mean of. Another value may be a mean of other items."""
        is_default = getattr(self._model.batch_weight, "__func__", None) is Module.batch_weight
        if not is_default and not is_loss_name(check_name(name)):
            raise UsageError(
                f"{name!r} is logged without a weight. {type(self._model).__name__}.batch_weight says only what a loss "
                f"is a mean of, so pass the number of items in this mean, as in self.log({name!r}, value, "
                "weight=len(labels)) for samples. Pass weight=1 to count all batches equally."
            )

    def _refuse_object_in_both_rows(self) -> None:
        if self.epoch and (both := self.torchmetrics.paths() & self.epoch.torchmetrics.paths()):
            raise UsageError(
                f"The torchmetrics object {min(both)} is logged with on_epoch and without, so each row would reset the "
                "epoch's state. Use two objects."
            )

    def _warn_of_values_from_hooks(self) -> None:
        for name, _, weight, reduce, _ in self.entries:
            if reduce == "sum" or (reduce == "mean" and weight is not None):
                self._world.warn_of_rank_dependence(
                    f"the metric {name!r}",
                    'A hook logs it with reduce="sum" or with a weight, so it counts once for each rank.',
                )


def discarding_logs(model: Module) -> AbstractContextManager[None]:
    """Drop what the module logs during the `with` block."""
    return logging_into([], model)


@contextmanager
def logging_into(entries: list[LogEntry], model: Module) -> Iterator[None]:
    """Append what the module logs during the `with` block to `entries`."""
    outer, model._log_entries = model._log_entries, entries
    try:
        yield
    finally:
        model._log_entries = outer


def _checked(name: str, role: str, value: Any) -> Number:
    """Return a logged value or weight as a number, or raise an error that names it."""
    if type(value) in (float, int):
        return float(value)
    if isinstance(value, Tensor) and value.numel() == 1:
        return to_number(value)
    if isinstance(value, Real) or (isinstance(value, np.ndarray | np.generic) and value.size == 1):
        return float(np.asarray(value).item())
    if isinstance(value, Tensor | np.ndarray):
        raise UsageError(
            f"The {role} logged as {name!r} has shape {tuple(value.shape)}; expected one number. "
            "Reduce it first, for example with .mean(). For a column for each class, log a torchmetrics object with "
            "average=None, or pass a dict to log_dict."
        )
    raise UsageTypeError(
        f"The {role} logged as {name!r} is a {type(value).__name__}; expected a number, a one-element "
        "tensor or, as a value, a torchmetrics object."
    )
