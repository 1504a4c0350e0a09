"""Stand-ins for the parts of Lightning's trainer that its own classes and other people's callbacks reach into.

Many of these names are private, so a release of Lightning may change them. The tests run the classes that use them.
"""

from __future__ import annotations

import importlib
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from typing import Any

from tqdm import tqdm

from dtrainer.lightning.hyperparameters import without_secrets
from dtrainer.lightning.proxy import Proxy, UnsupportedAttributeError
from dtrainer.lightning.support import transfer_hook_owner


class _Part(Proxy):
    """Reads the trainer's state. An attribute named in `_SETTINGS` is the trainer's own, and only those can be set."""

    _SETTINGS: tuple[str, ...] = ()
    _trainer: Any

    def __init__(self, trainer: Any) -> None:
        vars(self)["_trainer"] = trainer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._trainer, name) if name in self._SETTINGS else super().__getattr__(name)

    def __setattr__(self, name: str, value: Any) -> None:
        if name not in self._SETTINGS:
            raise UnsupportedAttributeError(f"{self._path}.{name} cannot be set under dtrainer.")
        setattr(self._trainer, name, value)


class _Tracker(_Part):
    """Lightning counts how many epochs or batches have reached each of four stages."""

    _path = "A counter of trainer.fit_loop"

    def __init__(self, completed: int, is_under_way: bool) -> None:
        started = completed + is_under_way
        vars(self).update(ready=started, started=started, processed=completed, completed=completed)


class FitLoopProxy(_Part):
    _path = "trainer.fit_loop"
    _SETTINGS: tuple[str, ...] = ("max_epochs", "min_epochs", "max_steps", "min_steps")

    def __setattr__(self, name: str, value: Any) -> None:
        """`StochasticWeightAveraging` sets the first two. It raises `max_batches` only to keep the optimizer idle."""
        if name == "_skip_backward":
            self._trainer._skips_backward = value
        elif not (name == "max_batches" and abs(value - self.max_batches) == 1):
            super().__setattr__(name, value)

    @property
    def restarting(self) -> bool:
        return self._trainer._is_resuming

    @property
    def epoch_loop(self) -> EpochLoopProxy:
        return EpochLoopProxy(self._trainer)

    @property
    def epoch_progress(self) -> Any:
        epochs = _Tracker(self._trainer.current_epoch, self._trainer._call is not None)
        return SimpleNamespace(current=epochs, total=epochs)

    @property
    def max_batches(self) -> float:
        return self._trainer.num_training_batches

    @property
    def batch_idx(self) -> int:
        return self._trainer._batch_idx

    @property
    def total_batch_idx(self) -> int:
        counters = self._trainer._counters
        return counters.batches - counters.epoch_batches + self._trainer._batch_idx

    @property
    def _data_source(self) -> Any:
        return _source(self._trainer.train_dataloader)

    def setup_data(self) -> None:
        """`trainer.train_dataloader` and `num_training_batches` ask for the loader when they need it."""

    def _should_accumulate(self) -> bool:
        return self._trainer._is_accumulating


class EpochLoopProxy(FitLoopProxy):
    _path, _SETTINGS = "trainer.fit_loop.epoch_loop", ("max_steps", "min_steps", "global_step")

    @property
    def batch_progress(self) -> Any:
        current, total = _Tracker(self.batch_idx, True), _Tracker(self.total_batch_idx, True)
        return SimpleNamespace(current=current, total=total, is_last_batch=self._trainer.is_last_batch)

    @property
    def val_loop(self) -> Any:
        return SimpleNamespace(
            _has_run=self._trainer._has_validated, _data_source=_source(self._trainer.val_dataloaders)
        )

    @property
    def _batches_that_stepped(self) -> int:
        return self._trainer._logger_step

    def _should_check_val_epoch(self) -> bool:
        return self._trainer._validates_in_this_epoch


def _source(loaders: Any) -> Any:
    return SimpleNamespace(is_defined=lambda: loaders is not None, dataloader=lambda: loaders)


class PredictLoopProxy:
    """What `BasePredictionWriter` and `ThroughputMonitor` read. It has this rank's batches."""

    def __init__(self, return_predictions: bool = True) -> None:
        self.return_predictions = return_predictions
        self.by_loader: list[list[Any]] = []
        self.epoch_batch_indices: list[list[list[int]]] = []
        self.current_batch_indices: list[int] = []
        self.batches = 0

    @property
    def batch_progress(self) -> Any:
        batches = _Tracker(self.batches - 1, True)
        return SimpleNamespace(current=batches, total=batches)

    @property
    def predictions(self) -> list[Any]:
        return self.by_loader[0] if len(self.by_loader) == 1 else self.by_loader


class DefaultProgressBar(_Part):
    """Stands for dtrainer's bar, which is no callback."""

    _path = "trainer.progress_bar_callback"
    is_enabled = True
    is_disabled = False

    def get_metrics(self, trainer: Any, pl_module: Any) -> dict[str, Any]:
        return trainer._lightning.callbacks.ProgressBar().get_metrics(trainer, pl_module)

    def print(self, *values: Any, sep: str = " ", **options: Any) -> None:
        tqdm.write(sep.join(map(str, values)), options.get("file"), options.get("end", "\n"))


class Connectors:
    """A base class of the trainer."""

    _results = None
    """Outside a call of the trainer, `LightningModule.log` then says that nothing can be logged."""

    @property
    def _logger_connector(self: Any) -> Any:
        return SimpleNamespace(should_update_logs=self._should_log_batch, log_metrics=self._log_metrics)

    @property
    def _evaluation_loop(self: Any) -> Any:
        batches = _Tracker(self._evaluated_batches - 1, True)
        return SimpleNamespace(batch_progress=SimpleNamespace(total=batches))

    @property
    def _accelerator_connector(self: Any) -> Any:
        return SimpleNamespace(is_distributed=self.world_size > 1, _parallel_devices=[self.strategy.root_device])

    @property
    def _data_connector(self: Any) -> Any:
        def get_instance(hook: str) -> Any:
            return transfer_hook_owner(hook, self.lightning_module, self.datamodule)

        return SimpleNamespace(_datahook_selector=SimpleNamespace(get_instance=get_instance))


def wrap_optimizer(lightning: Any, optimizer: Any, strategy: Any) -> Any:
    """Return what `LightningModule.optimizers()` gives for it, whose `step` calls `strategy.optimizer_step`."""
    return lightning.core.optimizer.LightningOptimizer._to_lightning_optimizer(optimizer, strategy)


def call_after_each_step(wrapped_optimizer: Any, function: Callable[[], None]) -> None:
    """Some GANs replace this in `training_step`, so that one optimizer does not count in `global_step`."""
    wrapped_optimizer._on_after_step = function


def trainer_of(module: Any) -> Any:
    """Unlike `module.trainer`, this raises no error if there is none. Some packages delete the attribute."""
    return getattr(module, "_trainer", None)


def set_device(module: Any, device: Any) -> None:
    """Give `module.device` its value before the weights are moved, as `setup` expects."""
    module._device = device


def mode_of(combined_loader: Any) -> str:
    return combined_loader._mode


def ddp_options(strategy: Any) -> dict[str, Any]:
    """Return a `DDPStrategy`'s options for `DistributedDataParallel`."""
    return strategy._ddp_kwargs


def own_ddp_arguments(strategy: Any) -> dict[str, Any]:
    """Return the other arguments that a `DDPStrategy` was given, except its timeout and its backend."""
    names = ("ddp_comm_hook", "ddp_comm_wrapper", "model_averaging_period", "accelerator", "parallel_devices")
    arguments = {name: getattr(strategy, f"_{name}") for name in (*names, "checkpoint_io", "precision_plugin")}
    return arguments | {"cluster_environment": strategy.cluster_environment}


def ddp_timeout(strategy: Any) -> timedelta | None:
    return strategy._timeout


def log_hyperparameters(trainer: Any) -> None:
    """Lightning's function decides what is logged. It gets stand-ins for the loggers, which leave out the secrets."""

    def stand_in(logger: Any) -> SimpleNamespace:
        return SimpleNamespace(
            log_hyperparams=lambda hparams: logger.log_hyperparams(without_secrets(hparams)),
            log_graph=logger.log_graph,
            save=logger.save,
        )

    view = SimpleNamespace(
        loggers=list(map(stand_in, trainer.loggers)),
        lightning_module=trainer.lightning_module,
        datamodule=trainer.datamodule,
    )
    trainer._lightning.loggers.utilities._log_hyperparams(view)


def set_up_profiler(trainer: Any) -> None:
    trainer.profiler._lightning_module = weakref.proxy(trainer.lightning_module)
    local_rank = trainer.local_rank if trainer.world_size > 1 else None
    trainer.profiler.setup(stage=trainer.state.fn, local_rank=local_rank, log_dir=trainer.log_dir)


def installed_callbacks(lightning: Any) -> list[Any]:
    """Return those that other packages add to every trainer, through an entry point."""
    connector = lightning.trainer.connectors.callback_connector
    return connector._load_external_callbacks(f"{lightning.__name__}.callbacks_factory")


def finder_arguments(callback: Any) -> SimpleNamespace:
    """Return what a `LearningRateFinder` or a `BatchSizeFinder` was given. `Tuner` sets its `early_exit`."""
    return SimpleNamespace(**{name.removeprefix("_"): value for name, value in vars(callback).items()})


def lr_finder_result(lightning: Any, given: SimpleNamespace, lrs: list[float], losses: list[float]) -> Any:
    """Return the object with `plot` and `suggestion` that `Tuner.lr_find` returns."""
    finders = importlib.import_module(f"{lightning.__name__}.tuner.lr_finder")
    result = finders._LRFinder(given.mode, given.min_lr, given.max_lr, given.num_training_steps)
    result.results = {"lr": lrs, "loss": losses}
    return result


def has_started(csv_logger: Any) -> bool:
    return csv_logger._experiment is not None


def checkpoint_folder(callback: Any, trainer: Any) -> str:
    """Return a `ModelCheckpoint`'s folder, also before its `setup`."""
    return callback._ModelCheckpoint__resolve_ckpt_dir(trainer)


def hparams_entries(owner: Any) -> dict[str, Any]:
    """Return what a .ckpt file has of a module's or a datamodule's `hparams`, for `load_from_checkpoint`."""
    hparams, entries = without_secrets(owner.hparams, is_pickled=True), {}
    if hasattr(owner, "_hparams_name"):
        entries[owner.CHECKPOINT_HYPER_PARAMS_NAME] = owner._hparams_name
    if type(hparams).__module__.startswith("omegaconf"):
        return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: hparams, owner.CHECKPOINT_HYPER_PARAMS_TYPE: type(hparams)}
    return entries | {owner.CHECKPOINT_HYPER_PARAMS_KEY: dict(hparams)}


def find_last_checkpoints(callback: Any, trainer: Any) -> set[str]:
    return callback._find_last_checkpoints(trainer)


@contextmanager
def ranking_only_if(callback: Any, is_allowed: Callable[[dict[str, Any]], bool]) -> Iterator[None]:
    """In the `with` block, a `ModelCheckpoint` first shows the function the metrics by which it would rank a step."""
    save = callback._save_topk_checkpoint
    vars(callback)["_save_topk_checkpoint"] = lambda trainer, metrics: is_allowed(metrics) and save(trainer, metrics)
    try:
        yield
    finally:
        del vars(callback)["_save_topk_checkpoint"]


def rank_and_save(callback: Any, trainer: Any) -> None:
    """Have a `ModelCheckpoint` do now what it does at its interval."""
    metrics = callback._monitor_candidates(trainer)
    callback._save_topk_checkpoint(trainer, metrics)
    callback._save_last_checkpoint(trainer, metrics)
