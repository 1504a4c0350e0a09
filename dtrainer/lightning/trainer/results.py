"""Turns `self.log` into `callback_metrics` and the rows of Lightning's loggers, under Lightning's names."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from numbers import Real
from typing import Any

import torch
from torch import Tensor

from dtrainer import _compat
from dtrainer.distributed.direct_collectives import announcing_collectives
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.lightning.log_calls import LogOptions, LogReceiver
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.metrics.accumulator import Accumulator
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.saved_state import gather_row, restore_row
from dtrainer.metrics.torchmetrics_state import is_metric
from dtrainer.module import LogEntry, Module


def _prefix(**options: bool) -> str:
    """Return the start of a value's key in a recorder, as in "logger+bar_val_loss". Its name follows the first "_".

    The options are in the key so that a rank that has had no batch still learns what to do with the value.
    """
    return "+".join(name for name, is_on in options.items() if is_on) or "plain"


class Results(LogReceiver):
    """Keeps the newest value of what is logged with `on_step`, and a mean or a sum of what is logged with `on_epoch`.

    A step's value is this rank's own until `reduce_step`. An epoch's is always that of all ranks' samples. Every rank
    must call each method that is not about a single batch.
    """

    def __init__(self, model: Module, trainer: LightningAttributes) -> None:
        super().__init__(model)
        self._trainer = trainer
        self._recorder = self.epoch
        """Where values with `on_epoch` go now."""
        self._in_end_hook = False
        self._step_values: dict[str, tuple[Tensor, Any, str]] = {}
        """By their keys, with weights and reductions: the values that the loggers have not had."""
        self._has_synced_step_values = False
        """Some of them were logged with `sync_dist`, and are still this rank's own."""
        self.has_batch_end_hook = False
        """Some rank has an `on_train_batch_end` that may read them."""
        self.has_batch_reader = False
        """Some rank's `training_step` or batch hooks are known to read them, so `log` reduces them at once."""
        self.step_method: tuple[str, int] | None = None
        """The name of the one that is running, and its loader's index."""
        self._first_options: dict[tuple[Any, str], LogOptions] = {}
        self._step_recorder = Recorder(model, self.world)
        self._logged_at: dict[str, tuple[int, Tensor]] = {}
        """For each name in `callback_metrics`: the step that its value belongs to, and that value."""
        self._finished: list[Recorder] = []
        """Their torchmetrics objects are reset after the last hook that may use them."""
        self._by_loader: list[dict[str, Tensor]] = []
        self._evaluated_batches: Counter[int] = Counter()
        self._unwritten_batches: list[dict[str, tuple[Tensor, Any, str]]] = []
        self._of_epoch_end: set[str] = set()
        """The names that `on_train_epoch_end` has logged."""

    def _take(self, name: str, value: Any, options: LogOptions) -> None:
        if self._trainer.predicting:
            raise UsageError(f"{name!r} is logged in predict, which has no metrics. Return it from predict_step.")
        if not isinstance(name, str):
            raise UsageTypeError(f"A value is logged under {name!r}; expected a name, such as 'val_loss'.")
        self._refuse_other_options(name, options)
        prefix = _prefix(
            logger=options.to_logger,
            bar=options.to_bar,
            both=options.on_step and options.on_epoch,
            indexed=options.add_dataloader_idx and self.batch is not None and not self.in_step,
        )
        is_synced_in_step = options.is_synced and options.on_step and self.in_step
        is_reduced_now = is_synced_in_step and self.world.sync.before_point is not None and not is_metric(value)
        self._has_synced_step_values |= is_synced_in_step and not is_reduced_now and self.world.size > 1
        if is_metric(value):
            self._take_metric(prefix, name, value, options)
            return
        key, tensor = f"{prefix}_{name}", _as_tensor(name, value)
        weight = self._weight(name, options) if options.on_epoch or self.world.size > 1 else 1
        if options.on_epoch:
            self._recorder.record(
                [LogEntry(key, tensor if isinstance(value, Tensor) else value, weight, options.reduce, False)]
            )
        if options.on_step:
            self._take_step_value(key, tensor, weight, options.reduce)
            if is_reduced_now:
                self._sync_hook_values([(key, tensor, weight, options.reduce, False)])
        elif self._in_end_hook and options.is_synced:
            self._sync_hook_values([(key, tensor, weight, options.reduce, False)])
        elif self._in_end_hook:  # The next hook may read it.
            self._publish(key, tensor, "_epoch")

    def _refuse_other_options(self, name: str, options: LogOptions) -> None:
        """The values would go into two separate means, and one would hide the other."""
        options = options._replace(batch_size=None, is_synced=False, to_bar=bool(options.to_bar))
        if name and self.step_method and self._first_options.setdefault((self.step_method, name), options) != options:
            raise UsageError(f"{self.step_method[0]} logs {name!r} twice with different arguments. Use two names.")

    def _sync_hook_values(self, entries: list[Any]) -> bool:
        """Show all ranks what some have just logged in a hook. Return False if none has."""
        sync = self.world.sync
        sync.before_point = None
        (count,) = sync.point("a log with sync_dist, on this rank or another", [len(entries)])
        if count:
            self._step_recorder.record(entries)
            kind = "_epoch" if self._in_end_hook else "_step"
            self._publish_all(self._step_recorder.finish_row("a log with sync_dist"), kind)
        sync.before_point = self._join_other_ranks_logs
        return bool(count)

    def _join_other_ranks_logs(self) -> None:
        """Other ranks may log more than this one, as when it has had no batch. They wait for it in `log`."""
        while self._sync_hook_values([]):
            pass

    @contextmanager
    def requiring_all_ranks(self) -> Iterator[None]:
        """In the `with` block, a sync point precedes each collective of torchmetrics or of the user's own."""
        point = self.world.sync.point
        with (
            _compat.announcing_metric_syncs(lambda: point("compute() of a torchmetrics object")),
            announcing_collectives(self.world, lambda: point("a call of torch.distributed")),
        ):
            yield

    def _take_metric(self, prefix: str, name: str, metric: Any, options: LogOptions) -> None:
        members = {name: metric} if name else dict(metric.items(copy_state=False))
        results = {member: _compat.metric_batch_value(each) for member, each in members.items()}
        if options.on_step:
            for member, result in results.items():
                if result is not None:
                    self._take_step_value(
                        f"{prefix}_{member}", _as_tensor(member, result), self._weight(member, options), "mean"
                    )
        if options.on_epoch or any(result is not None for result in results.values()):
            prefix = prefix if options.on_epoch else _prefix(hidden=True)  # It must still be reset.
            self._recorder.record([LogEntry(f"{prefix}_{name}" if name else prefix, metric, None, "mean", False)])

    def _weight(self, name: str, options: LogOptions) -> Any:
        if self.is_filler:
            return 0
        weight = options.batch_size if options.batch_size is not None else self._batch_weight(name)
        return 1 if weight is None or options.reduce != "mean" else weight

    def _take_step_value(self, key: str, value: Tensor, weight: Any, reduce: str) -> None:
        self._step_values[key] = value, weight, reduce
        self._publish(key, value, "_step")

    def _publish(self, key: str, value: Tensor, kind: str, is_new: bool = True) -> dict[str, Tensor]:
        """Show a value in the trainer's dicts, and return what the loggers get of it. `kind` is "_step" or "_epoch"."""
        trainer, (options, _, plain) = self._trainer, key.partition("_")
        if "hidden" in options:
            return {}
        has_suffix = "indexed" in options and trainer._has_several_loaders
        suffix = f"/dataloader_idx_{len(self._by_loader)}" if has_suffix else ""
        name = plain + (kind if "both" in options else "") + suffix
        if kind == "_epoch" or not trainer.evaluating:
            step = trainer._counters.steps + (self.in_step and not trainer._is_ending_step)
            for each in (plain + suffix, name):
                trainer._callback_metrics[each] = value
                if self._in_end_hook and trainer.training:
                    self._of_epoch_end.add(each)
                self._logged_at[each] = step if is_new else self._logged_at.get(each, (step,))[0], value
        if "bar" in options:
            trainer._bar_metrics[name] = value
            trainer._is_bar_metric_evaluated[name] = trainer.evaluating
        if "logger" not in options:
            return {}
        trainer.logged_metrics[name] = value
        return {name: value}

    def _publish_all(self, values: Mapping[str, float], kind: str, is_new: bool = True) -> dict[str, Tensor]:
        row: dict[str, Tensor] = {}
        for key, value in values.items():
            row |= self._publish(key, self._as_result(value), kind, is_new)
        return row

    def _as_result(self, value: float) -> Tensor:
        dtype = torch.float64 if self._trainer.lightning_module.dtype == torch.float64 else torch.float32
        return torch.tensor(value, dtype=dtype, device="cpu")

    def is_still_to_be_logged(self, name: str | None) -> bool:
        """Return whether `on_train_epoch_end` has logged this name in earlier epochs, but not yet in this one."""
        return name is not None and name in self._of_epoch_end and self.is_outdated(name)

    def is_outdated(self, name: str) -> bool:
        """Return whether this value in `callback_metrics` was logged before the last step."""
        step, value = self._logged_at.get(name, (0, None))
        return step < self._trainer._counters.steps and value is self._trainer.callback_metrics.get(name, 0)

    # Training

    def reduce_step(self) -> dict[str, Tensor]:
        """Replace this rank's newest `on_step` values by those of all ranks, and return what the loggers get."""
        if self.world.size == 1:
            return self._own_step_row()
        self._has_synced_step_values = False
        self._step_recorder.record([LogEntry(key, *entry, False) for key, entry in self._step_values.items()])
        return self._publish_all(self._step_recorder.finish_row("the values of a step"), "_step", is_new=False)

    def in_batch_hooks(self) -> AbstractContextManager[None]:
        """Return a context for a training batch's hooks. Every rank must enter it equally often."""
        return self._letting_ranks_log_unevenly() if self.has_batch_reader else nullcontext()

    def check_readable(self) -> None:
        """Refuse to show `training_step` this rank's own value of something that was logged with `sync_dist`."""
        if not (self.step_method == ("training_step", 0) and self._has_synced_step_values):
            return
        if self._trainer._is_sharded:
            raise UsageError(
                "callback_metrics is read during training_step, after a log with sync_dist. Under FSDP, that value is "
                "reduced only after the step. Read it in on_train_batch_end, or before the step logs."
            )
        if not self.has_batch_reader:
            raise UsageError(
                "callback_metrics is read during training_step, by code that the trainer did not find in the module. "
                "So the values that were logged with sync_dist have not been reduced. Read "
                "self.trainer.callback_metrics in training_step itself, and pass it on."
            )

    def sync_for_batch_end(self) -> None:
        """Reduce the step's values if a rank has logged one with `sync_dist`, and a hook may now read it.

        This is for a step's last batch only, since a rank may have none of the others.
        """
        sync = self.world.sync
        if self.has_batch_end_hook and sync.extra_point("the end of a step", [self._has_synced_step_values])[0]:
            self.reduce_step()

    def _own_step_row(self) -> dict[str, Tensor]:
        row: dict[str, Tensor] = {}
        for key, (value, _, _) in self._step_values.items():
            row |= self._publish(key, value, "_step", is_new=False)
        return row

    def write_step(self) -> None:
        self._trainer._log_metrics(self.reduce_step())
        self._step_values = {}

    def reduce_epoch(self) -> dict[str, Tensor]:
        self.reduce_step()
        self._step_values = {}
        self._finished.append(self.epoch)
        return self._publish_all(self.epoch.reduce("the end of an epoch"), "_epoch")

    @contextmanager
    def in_end_hooks(self, row: dict[str, Tensor]) -> Iterator[None]:
        """Add to `row` what the hooks at the end of an epoch or an evaluation log in the `with` block."""
        before, self._recorder, self._in_end_hook = self._recorder, Recorder(self._model, self.world), True
        self._finished.append(self._recorder)
        try:
            with self._letting_ranks_log_unevenly() if self.world.size > 1 else nullcontext():
                yield
            row |= self._publish_all(self._recorder.reduce("the end of the hooks"), "_epoch")
        finally:
            self._recorder, self._in_end_hook = before, False

    @contextmanager
    def _letting_ranks_log_unevenly(self) -> Iterator[None]:
        """This rank joins the others' logs with `sync_dist` before any other collective, and at the block's end."""
        self.world.sync.before_point = self._join_other_ranks_logs
        try:
            with self.requiring_all_ranks():
                yield
            self._join_other_ranks_logs()
        finally:
            self.world.sync.before_point = None

    def reset_finished(self) -> None:
        while self._finished:
            self._finished.pop().clear()

    # Evaluation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        self.reduce_step()
        training_values, self._step_values = self._step_values, {}
        self._recorder, self._by_loader = Recorder(self._model, self.world), []
        self._unwritten_batches.clear()
        try:
            yield
        finally:
            self._finished.append(self._recorder)
            self._recorder, self._step_values, self._by_loader = self.epoch, training_values, []
            self.reset_finished()

    def write_evaluated_batch(self, dataloader_idx: int) -> None:
        """Ranks run different numbers of batches. So on several, the values wait for the loader's end."""
        values, self._step_values = self._step_values, {}
        if self._trainer.sanity_checking:
            return
        if self.world.size == 1:
            self._write_batch_row({key: value for key, (value, _, _) in values.items()}, dataloader_idx)
        else:
            self._unwritten_batches.append(values)

    def _write_batch_row(self, values: Mapping[str, Tensor], dataloader_idx: int) -> None:
        row: dict[str, Tensor] = {}
        for key, value in values.items():
            row |= self._publish(key, value, "_step", is_new=False)
        self._trainer._log_metrics(row, step=self._evaluated_batches[dataloader_idx])
        self._evaluated_batches[dataloader_idx] += 1

    def _write_batches_of_all_ranks(self) -> None:
        """The loggers' row n has the values of each rank's batch n."""
        own = [
            {key: (float(value), float(weight), reduce) for key, (value, weight, reduce) in values.items()}
            for values in self._unwritten_batches
        ]
        self._unwritten_batches.clear()
        for by_rank in itertools.zip_longest(*self.world.gather(own), fillvalue={}):
            totals: dict[str, Accumulator] = {}
            for values in by_rank:
                for key, (value, weight, reduce) in values.items():
                    totals.setdefault(key, Accumulator(reduce)).add(value, weight)
            reduced = {key: self._as_result(total.result()) for key, total in totals.items() if total.weight}
            self._write_batch_row(reduced, len(self._by_loader))

    def end_loader(self) -> None:
        if self.world.size > 1:
            self._write_batches_of_all_ranks()
        self._by_loader.append(self._publish_all(self._recorder.reduce("the end of a loader"), "_epoch"))
        self._finished.append(self._recorder)
        self._recorder = Recorder(self._model, self.world)

    def rows_by_loader(self) -> list[dict[str, Tensor]]:
        return self._by_loader

    # Checkpoints

    def state_dict(self) -> dict[str, Any]:
        """Return, on rank 0, the state of all ranks."""
        trainer = self._trainer
        if self._in_end_hook and trainer.training:  # A resume may need what the hooks have logged so far.
            self._publish_all(self._recorder.reduce("a save from a hook"), "_epoch")
        shown = {name: value for name, value in trainer.callback_metrics.items() if isinstance(value, Tensor)}
        return {
            "epoch": gather_row(self.epoch, self.world),
            "step_values": self.world.gather_to_main(self._step_values),
            "callback_metrics": shown,
            "logged_at": {name: step for name, (step, value) in self._logged_at.items() if shown.get(name) is value},
            "of_epoch_end": sorted(self._of_epoch_end),
            "evaluated_batches": dict(self._evaluated_batches),
        }

    def load_state_dict(self, state: Mapping[str, Any], is_inside_epoch: bool) -> None:
        if is_inside_epoch:
            restore_row(self.epoch, state["epoch"], self.world)
            by_rank = state["step_values"]
            self._step_values = dict(by_rank[self.world.rank]) if self.world.rank < len(by_rank) else {}
        self._trainer.callback_metrics.update(state["callback_metrics"])
        self._logged_at = {name: (step, state["callback_metrics"][name]) for name, step in state["logged_at"].items()}
        self._evaluated_batches = Counter(state["evaluated_batches"])
        self._of_epoch_end = set(state.get("of_epoch_end", ()))


def _as_tensor(name: str, value: Any) -> Tensor:
    if isinstance(value, Real):
        return torch.tensor(float(value), device="cpu")
    if not isinstance(value, Tensor):
        raise UsageTypeError(
            f"The value logged as {name!r} is a {type(value).__name__}; expected a number, a one-element tensor or a "
            "torchmetrics object."
        )
    if value.numel() != 1:
        raise UsageError(
            f"The value logged as {name!r} has shape {tuple(value.shape)}; expected one number. Reduce it first, for "
            "example with .mean()."
        )
    value = value.detach().reshape(()) if value.ndim else value.detach()
    return value.clone() if value.dtype in (torch.float32, torch.float64) else value.float()
