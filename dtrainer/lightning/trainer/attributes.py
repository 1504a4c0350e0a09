"""The trainer's state, under the names that Lightning's trainer has."""

from __future__ import annotations

import functools
import importlib
import math
import os
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from dtrainer.lightning.proxy import Proxy
from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer.counters import Counters
from dtrainer.lightning.trainer.internals import Connectors, DefaultProgressBar, FitLoopProxy, PredictLoopProxy
from dtrainer.lightning.trainer.strategy import HostedStrategy
from dtrainer.parallel import FSDP
from dtrainer.trainer import Trainer as CoreTrainer


def _stage_flag(stage: str) -> Any:
    return property(lambda trainer: trainer.state.stage == stage)


def _callbacks_of(class_name: str) -> Any:
    return property(lambda trainer: [each for each in trainer.callbacks if base_class(each, class_name)])


def _first_callback_of(class_name: str) -> Any:
    return property(lambda trainer: next((each for each in trainer.callbacks if base_class(each, class_name)), None))


class LightningAttributes(Proxy, Connectors):
    """The base of `Trainer`. Lightning documents the public members, and the other files here use the private ones."""

    _path = "trainer"

    # `Trainer.__init__` sets these, from its arguments.
    callbacks: list[Any]
    loggers: list[Any]
    state: Any
    default_root_dir: str
    precision_plugin: Any
    _checkpoint_io: Any
    fast_dev_run: int
    max_epochs: int | None
    max_steps: int
    min_epochs: int | None
    min_steps: int | None
    accumulate_grad_batches: int
    val_check_interval: int | float
    check_val_every_n_epoch: int | None
    log_every_n_steps: int
    _core_arguments: dict[str, Any]
    _package: str
    _shows_progress: bool
    _requeue_signal: int | None
    profiler: Any
    _val_check_time_interval: float | None
    _trial_callbacks: Sequence[Any] = ()
    """In a finder's copy of the trainer: callbacks of dt.Trainer."""
    _call: Any = None
    """The `LightningCall` that is running."""

    def __init__(self) -> None:
        self.lightning_module: Any = None
        self.datamodule: Any = None
        self.optimizers: list[Any] = []
        self.lr_scheduler_configs: list[Any] = []
        self._callback_metrics: dict[str, Tensor] = {}
        self.logged_metrics: dict[str, Tensor] = {}
        self.should_stop = False
        self._ckpt_path: Any = None
        self._is_ckpt_path_assigned = False
        self.predict_loop = PredictLoopProxy()
        self._counters = Counters()
        self._own_resume_path: str | None = None
        """The path of dtrainer-resume.ckpt, once this trainer has written it."""
        self._bar_metrics: dict[str, Tensor] = {}
        self._is_bar_metric_evaluated: dict[str, bool] = {}
        """For each of those names: whether an evaluation has logged it last, and not training."""
        self._wrapped_optimizers: list[Any] = []
        self._loaders: dict[str, Any] = {}
        """By phase, as the user gave them."""
        self._lengths: dict[str, list[float]] = {}
        """By phase: the number of batches that a rank runs of each loader, at most."""
        self._batch_idx, self._batches_in_step, self._evaluated_batches = -1, 0, 0
        self._is_accumulating = self._has_validated = self._has_several_loaders = self._is_handling_exception = False
        self._is_ending_step = False
        """The loggers' step is still that of the last update, which `_counters` has counted."""
        self._batches_in_evaluation = 0
        self._is_epoch_cut = False
        """`on_train_batch_start` has returned -1 in this step."""
        self._skips_backward = False
        """`StochasticWeightAveraging` sets this for the epoch in which it updates BatchNorm's statistics."""
        self._is_resuming = False
        """From a checkpoint, until the first step has ended."""
        self._log_dir: str | None = None
        self._setup_state: Any = None
        """The state of the random generators with which the last `fit` set up its data."""
        self._saved_loader_states: list[Any] = []
        self._saved_by_fit: dict[str, Any] = {}
        """What a checkpoint has of that fit, under dtrainer's own key."""

    @functools.cached_property
    def _core(self) -> CoreTrainer:
        return CoreTrainer(self.default_root_dir if "://" not in self.default_root_dir else ".", **self._core_arguments)

    @property
    def _is_trial(self) -> bool:
        return self._core._attributes.is_trial

    @property
    def _lightning(self) -> Any:
        """`lightning.pytorch` or `pytorch_lightning`."""
        return importlib.import_module(self._package)

    @functools.cached_property
    def strategy(self) -> HostedStrategy:
        return HostedStrategy(self)

    def __getstate__(self) -> dict[str, Any]:
        """A loader's worker may get a copy, through the datamodule."""
        left_out = ("_core", "strategy")
        kept = {name: value for name, value in vars(self).items() if name not in left_out}
        return kept | {"_call": None, "_wrapped_optimizers": []}

    # Ranks

    world_size = property(lambda self: self._core.world.size)
    global_rank = property(lambda self: self._core.world.rank)
    local_rank = property(lambda self: self._core.world.local_rank)
    is_global_zero = property(lambda self: self._core.world.is_main)
    num_devices = property(lambda self: int(os.environ.get("LOCAL_WORLD_SIZE", self.world_size)))
    num_nodes = property(lambda self: self.world_size // self.num_devices)
    node_rank = property(lambda self: self.global_rank // self.num_devices)

    @property
    def device_ids(self) -> list[int]:
        return list(range(self.num_devices)) if self.world_size > 1 else [self._core.world.device.index or 0]

    @property
    def distributed_sampler_kwargs(self) -> dict[str, int] | None:
        return {"num_replicas": self.world_size, "rank": self.global_rank} if self.world_size > 1 else None

    @property
    def _is_sharded(self) -> bool:
        return isinstance(self._core.parallel, FSDP) and self._core.world.has_group

    def print(self, *args: Any, **kwargs: Any) -> None:
        if self.local_rank == 0:
            print(*args, **kwargs)

    # Objects

    model = property(lambda self: self.lightning_module, lambda self, module: self.strategy.connect(module))
    precision = property(lambda self: self.precision_plugin.precision)
    scaler = property(lambda self: getattr(self.precision_plugin, "scaler", None))
    fit_loop = property(FitLoopProxy)
    checkpoint_callbacks, checkpoint_callback = _callbacks_of("Checkpoint"), _first_callback_of("Checkpoint")
    _swa_callbacks = _callbacks_of("StochasticWeightAveraging")
    early_stopping_callbacks = _callbacks_of("EarlyStopping")
    early_stopping_callback = _first_callback_of("EarlyStopping")
    _own_progress_bar = _first_callback_of("ProgressBar")

    @property
    def progress_bar_callback(self) -> Any:
        return self._own_progress_bar or (DefaultProgressBar(self) if self._shows_progress else None)

    @property
    def ckpt_path(self) -> Any:
        return self._ckpt_path

    @ckpt_path.setter
    def ckpt_path(self, path: Any) -> None:
        """Each call that is given no other loads this one, until None is assigned."""
        self._ckpt_path = path
        self._is_ckpt_path_assigned = bool(path)

    # Stages and counters

    training, sanity_checking = _stage_flag("train"), _stage_flag("sanity_check")
    validating, testing, predicting = _stage_flag("validate"), _stage_flag("test"), _stage_flag("predict")
    evaluating = property(lambda self: self.state.stage in ("sanity_check", "validate", "test"))
    interrupted = property(lambda self: self.state.status == "interrupted")
    received_sigterm = property(lambda self: self._core.world.sync.signal is not None)
    current_epoch = property(lambda self: self._counters.epoch)
    global_step = property(lambda self: self._counters.global_step)
    is_last_batch = property(lambda self: self._counters.is_last_batch)

    # Data

    val_dataloaders = property(lambda self: self._loaders.get("val"))
    test_dataloaders = property(lambda self: self._loaders.get("test"))
    predict_dataloaders = property(lambda self: self._loaders.get("predict"))
    num_val_batches = property(lambda self: self._lengths.get("val", []))
    num_test_batches = property(lambda self: self._lengths.get("test", []))
    num_predict_batches = property(lambda self: self._lengths.get("predict", []))

    @property
    def enable_validation(self) -> bool:
        if self._call and "val" not in self._lengths:  # A `setup` hook asks, before there are loaders.
            return self._call.data.expects_validation()
        return bool(self.num_val_batches)

    @property
    def train_dataloader(self) -> Any:
        self._load_training_data()
        return self._loaders.get("train")

    @property
    def num_training_batches(self) -> float:
        self._load_training_data()
        return self._lengths.get("train", [math.inf])[0]

    @property
    def val_check_batch(self) -> float | None:
        """The number of training batches between two validations."""
        interval, batches = self.val_check_interval, self.num_training_batches
        if self._val_check_time_interval is not None:
            return None
        if isinstance(interval, int):
            return interval
        return batches if batches == math.inf else max(1, int(batches * interval))

    @property
    def num_sanity_val_batches(self) -> list[float]:
        """Every rank runs the same batches."""
        return list(self._core.num_sanity_val_batches)

    @property
    def estimated_stepping_batches(self) -> float:
        limit = math.inf if self.max_steps == -1 else self.max_steps
        if self.max_epochs in (None, -1):
            return limit
        if (batches := self.num_training_batches) == math.inf:
            return self.max_steps
        return min(limit, math.ceil(batches / self.accumulate_grad_batches) * max(self.max_epochs or 0, 1))

    def _load_training_data(self) -> None:
        """A `setup` hook may ask for it before the loop has."""
        if "train" not in self._loaders and self._call and self.state.fn == "fit":
            self._call.data.load_training_data_early()

    @property
    def _validates_in_this_epoch(self) -> bool:
        every = self.check_val_every_n_epoch
        return self.enable_validation and (every is None or (self.current_epoch + 1) % every == 0)

    # Logging

    @property
    def logger(self) -> Any:
        return self.loggers[0] if self.loggers else None

    @logger.setter
    def logger(self, logger: Any) -> None:
        self.loggers = [logger] if logger else []

    @property
    def log_dir(self) -> str | None:
        """During a call it is rank 0's, since each rank's logger would choose a version by itself."""
        if self._call and self._log_dir:
            return self._log_dir
        if self.logger is None:
            return self.default_root_dir
        has_version_folder = base_class(self.logger, "TensorBoardLogger") or base_class(self.logger, "CSVLogger")
        return self.logger.log_dir if has_version_folder else self.logger.save_dir

    @property
    def progress_bar_metrics(self) -> dict[str, float]:
        return {name: value.item() for name, value in self._bar_metrics.items()}

    @property
    def _logger_step(self) -> int:
        return self._counters.steps - self._is_ending_step

    @property
    def _should_log_step(self) -> bool:
        """Whether the loggers get the values of the step that is under way. All ranks must agree on that."""
        every = self.log_every_n_steps
        is_last = self.should_stop and self.world_size == 1
        return bool(every) and ((self._logger_step + 1) % every == 0 or is_last or bool(self.fast_dev_run))

    @property
    def _should_log_batch(self) -> bool:
        """Likewise for the batch of any stage, as monitors ask."""
        if not (self.evaluating or self.predicting):
            return self._should_log_step
        return bool(self.log_every_n_steps) and self._batches_in_evaluation % self.log_every_n_steps == 0

    def _log_metrics(self, metrics: Mapping[str, Any], step: int | None = None) -> None:
        if not (self.loggers and metrics):
            return
        row = {name: value.item() if isinstance(value, Tensor) else value for name, value in metrics.items()}
        if step is None and "step" in row:
            step = int(row.pop("step"))
        elif step is None:
            step = self._logger_step
            row.setdefault("epoch", self.current_epoch)
        for logger in self.loggers:
            logger.log_metrics(metrics=row, step=step)
            logger.save()

    @property
    def callback_metrics(self) -> dict[str, Tensor]:
        if results := getattr(self._call, "results", None):
            results.check_readable()
        return self._callback_metrics

    def _forget_metrics(self) -> None:
        self._callback_metrics, self.logged_metrics, self._bar_metrics = {}, {}, {}
