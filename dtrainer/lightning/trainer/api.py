"""`Trainer`, with the arguments and the methods of Lightning's."""

from __future__ import annotations

import math
import os
import warnings
from collections.abc import Iterable, Mapping
from contextlib import AbstractContextManager
from datetime import timedelta
from pathlib import Path
from typing import Any

from dtrainer import _compat
from dtrainer.config import check_choice, check_count
from dtrainer.distributed import own_ranks, slurm
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.finders import batch_size, lr
from dtrainer.finders.job import Job
from dtrainer.lightning import support
from dtrainer.lightning.proxy import UnsupportedAttributeError
from dtrainer.lightning.trainer import arguments, checkpoints, cli, cli_types, internals, resuming, tuner
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.call import LightningCall
from dtrainer.lightning.trainer.fit_call import LightningFitCall
from dtrainer.lightning.trainer.trials import LightningTrials

_STAGES = {"fit": "train", "validate": "validate", "test": "test", "predict": "predict"}
_FIXED_DURING_FIT = {"overfit_batches", "num_sanity_val_steps", "limit_train_batches", "limit_val_batches"}
"""dt.Trainer has read these when the first hook is called."""


class Trainer(LightningAttributes):
    """Takes the place of Lightning's `Trainer`, and trains with dtrainer's loop.

    The arguments, methods and attributes are Lightning's, and the page "Coming from Lightning" lists the differences.

    Args:
        timeout: As for `dt.Trainer`, like the next three. Lightning does not have these four. The default is a
            `DDPStrategy`'s timeout, or 30 minutes.
        on_nonfinite: Whether a NaN or infinite loss or gradient raises an error or skips the update.
        data_version: Change it to resume inside an epoch with other training data.
        cuda_graphs: Replay the step methods and the backward pass as CUDA graphs, wherever that gives the same results.
    """

    @arguments.with_defaults_from_environment
    def __init__(
        self,
        *,
        accelerator: str | cli_types.Accelerator = "auto",
        strategy: str | cli_types.Strategy = "auto",
        devices: list[int] | str | int = "auto",
        num_nodes: int = 1,
        precision: str | int | None = None,
        logger: cli_types.Logger | Iterable[cli_types.Logger] | bool | None = None,
        callbacks: list[cli_types.Callback] | cli_types.Callback | None = None,
        fast_dev_run: int | bool = False,
        max_epochs: int | None = None,
        min_epochs: int | None = None,
        max_steps: int = -1,
        min_steps: int | None = None,
        max_time: str | timedelta | dict[str, int] | None = None,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        limit_test_batches: int | float | None = None,
        limit_predict_batches: int | float | None = None,
        overfit_batches: int | float = 0.0,
        val_check_interval: int | float | str | timedelta | dict[str, int] | None = None,
        check_val_every_n_epoch: int | None = 1,
        num_sanity_val_steps: int | None = None,
        log_every_n_steps: int | None = None,
        enable_checkpointing: bool | None = None,
        enable_progress_bar: bool | None = None,
        enable_model_summary: bool | None = None,
        accumulate_grad_batches: int = 1,
        gradient_clip_val: int | float | None = None,
        gradient_clip_algorithm: str | None = None,
        deterministic: bool | str | None = None,
        benchmark: bool | None = None,
        inference_mode: bool = True,
        use_distributed_sampler: bool = True,
        profiler: cli_types.Profiler | str | None = None,
        detect_anomaly: bool = False,
        barebones: bool = False,
        plugins: cli_types.Plugin | list[cli_types.Plugin] | None = None,
        sync_batchnorm: bool = False,
        reload_dataloaders_every_n_epochs: int = 0,
        default_root_dir: str | Path | None = None,
        enable_autolog_hparams: bool = True,
        model_registry: str | None = None,
        timeout: str | None = None,
        on_nonfinite: str = "raise",
        data_version: str | int | None = None,
        cuda_graphs: bool | str = "auto",
    ) -> None:
        super().__init__()
        arguments.refuse(model_registry=model_registry)

        def or_default(value: Any, default: Any) -> Any:
            if value is not None:
                return value
            return 0 if barebones else default

        callbacks, logger = arguments.as_list(callbacks), or_default(logger, True)
        lightning = arguments.find_lightning(*callbacks, *arguments.as_list(logger), strategy)
        self._package, self.state = lightning.__name__, lightning.trainer.states.TrainerState()
        self._checkpoint_io = arguments.choose_checkpoint_io(lightning, plugins)
        self._requeue_signal = arguments.choose_requeue_signal(plugins)
        self.profiler = arguments.make_profiler(lightning, profiler)
        cli.save_only_lightnings_arguments(callbacks, Trainer)
        root_dir = os.fspath(default_root_dir or os.getcwd())
        self.default_root_dir = (
            root_dir if checkpoints.is_url(root_dir) else os.path.normpath(os.path.expanduser(root_dir))
        )

        self._core_arguments = {
            "device": arguments.choose_device(accelerator),
            "devices": arguments.choose_devices(devices),
            "parallel": arguments.choose_parallel(strategy),
            "timeout": arguments.choose_timeout(timeout, strategy),
            "on_nonfinite": on_nonfinite,
            "data_version": data_version,
            "cuda_graphs": cuda_graphs,
        }
        slurm.set_rank_variables()
        wanted = self._core_arguments["devices"]
        own_ranks.start_if_needed(wanted, self._core_arguments["device"], check_count("num_nodes", num_nodes, 1))
        world = self._core.world
        own_ranks.check_job(wanted, world, num_nodes)
        arguments.check_backend(strategy, world.device)
        arguments.set_torch_flags(deterministic, benchmark)
        self.accelerator = arguments.make_accelerator(lightning, world.device)
        self.precision_plugin = arguments.make_precision_plugin(lightning, precision, world.device)
        self._sync_batchnorm, self._use_distributed_sampler = sync_batchnorm, use_distributed_sampler
        self._detect_anomaly, self.barebones = detect_anomaly, barebones

        self.max_epochs = None if max_epochs is None else check_count("max_epochs", max_epochs, -1)
        self.max_steps = check_count("max_steps", max_steps, -1)
        self.min_epochs, self.min_steps = min_epochs, min_steps
        self.accumulate_grad_batches = check_count("accumulate_grad_batches", accumulate_grad_batches, 1)
        self.gradient_clip_val = gradient_clip_val
        algorithm = gradient_clip_algorithm and check_choice(
            "gradient_clip_algorithm", gradient_clip_algorithm.lower(), ("norm", "value")
        )
        self.gradient_clip_algorithm = algorithm and lightning.utilities.GradClipAlgorithmType(algorithm)

        self.overfit_batches = arguments.parse_batches("overfit_batches", overfit_batches)
        self.limit_train_batches = self.overfit_batches or arguments.parse_batches(
            "limit_train_batches", limit_train_batches
        )
        self.limit_val_batches = self.overfit_batches or arguments.parse_batches("limit_val_batches", limit_val_batches)
        self.limit_test_batches = arguments.parse_batches("limit_test_batches", limit_test_batches)
        self.limit_predict_batches = arguments.parse_batches("limit_predict_batches", limit_predict_batches)
        self._val_check_time_interval = arguments.parse_duration_s("val_check_interval", val_check_interval)
        in_batches = val_check_interval if self._val_check_time_interval is None else None
        self.val_check_interval = arguments.parse_batches("val_check_interval", in_batches)
        self.check_val_every_n_epoch = check_val_every_n_epoch
        if check_val_every_n_epoch is not None:
            check_count("check_val_every_n_epoch", check_val_every_n_epoch, 1)
        sanity_batches = check_count("num_sanity_val_steps", or_default(num_sanity_val_steps, 2), -1)
        self.num_sanity_val_steps = math.inf if sanity_batches == -1 else sanity_batches
        self.reload_dataloaders_every_n_epochs = check_count(
            "reload_dataloaders_every_n_epochs", int(reload_dataloaders_every_n_epochs), 0
        )

        self.loggers = arguments.make_loggers(lightning, logger, self.default_root_dir)
        self.log_every_n_steps = check_count("log_every_n_steps", or_default(log_every_n_steps, 50), 0)
        self.enable_autolog_hparams, self._shows_progress = (
            enable_autolog_hparams,
            bool(or_default(enable_progress_bar, True)),
        )
        self.callbacks = arguments.complete_callbacks(
            lightning,
            callbacks,
            max_time,
            checkpointing=or_default(enable_checkpointing, True),
            progress_bar=self._shows_progress,
            model_summary=or_default(enable_model_summary, True),
        )
        self.fast_dev_run = fast_dev_run
        if fast_dev_run:
            self._limit_to_trial(check_count("fast_dev_run", int(fast_dev_run), 1))

    def _limit_to_trial(self, batches: int) -> None:
        self.limit_train_batches = self.limit_val_batches = self.limit_test_batches = batches
        self.limit_predict_batches, self.max_steps, self.max_epochs, self.num_sanity_val_steps = batches, batches, 1, 0
        self.val_check_interval, self._val_check_time_interval, self.check_val_every_n_epoch = 1.0, None, 1
        self.loggers = [self._lightning.loggers.logger.DummyLogger()] if self.loggers else []

    def __setattr__(self, name: str, value: Any) -> None:
        if name in _FIXED_DURING_FIT and self._call and self.state.fn == "fit" and value != getattr(self, name):
            raise UnsupportedAttributeError(
                f"trainer.{name} cannot change during fit under dtrainer. Pass the value to the Trainer, and remove "
                "the callback or the hook that sets it."
            )
        is_inside_epoch = self._call and self._call.fit_hooks.is_inside_epoch
        if name == "accumulate_grad_batches" and is_inside_epoch and value != self.accumulate_grad_batches:
            raise UnsupportedAttributeError(
                "trainer.accumulate_grad_batches cannot change inside an epoch under dtrainer. Set it in "
                "on_train_epoch_start."
            )
        object.__setattr__(self, name, value)

    def fit(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> None:
        """Train the model, from `ckpt_path` if that is given. After a signal, save, and raise `SystemExit`."""
        loaders = {"train": train_dataloaders, "val": val_dataloaders}
        compiler = self._attach("fit", model, loaders, datamodule)
        self._check_fit_settings()
        if tuner.run_finder_callbacks(self, loaders):
            return
        self.should_stop = False
        restarts = resuming.Restarts(self)
        earlier_attempt = restarts.find()
        ckpt_path = self._given_or_assigned(ckpt_path)
        if ckpt_path is None and any(support.base_class(each, "OnExceptionCheckpoint") for each in self.callbacks):
            ckpt_path = "last"
        # The earlier attempt's file is this job's own, so it may have any object that the job put there.
        checkpoint = self._read(earlier_attempt, False) if earlier_attempt else self._read(ckpt_path, weights_only)
        call = LightningFitCall(self, loaders, checkpoint, compiler, restarts, is_restart=bool(earlier_attempt))
        del checkpoint
        call.run()

    def validate(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Run `validation_step` on each batch, and return the metrics of each loader. All ranks get the same."""
        return self._evaluate("validate", "val", model, dataloaders, datamodule, ckpt_path, weights_only, verbose)

    def test(
        self,
        model: Any = None,
        dataloaders: Any = None,
        ckpt_path: str | Path | None = None,
        verbose: bool = True,
        datamodule: Any = None,
        weights_only: bool | None = None,
    ) -> list[dict[str, float]]:
        """Like `validate`, with `test_step`."""
        return self._evaluate("test", "test", model, dataloaders, datamodule, ckpt_path, weights_only, verbose)

    def predict(
        self,
        model: Any = None,
        dataloaders: Any = None,
        datamodule: Any = None,
        return_predictions: bool | None = None,
        ckpt_path: str | Path | None = None,
        weights_only: bool | None = None,
    ) -> list[Any] | None:
        """Run `predict_step` on each batch, and return the outputs of this rank's batches."""
        self.predict_loop = loop = internals.PredictLoopProxy(return_predictions is not False)
        self._evaluate("predict", "predict", model, dataloaders, datamodule, ckpt_path, weights_only, verbose=False)
        self.predict_loop = internals.PredictLoopProxy()
        return loop.predictions if loop.return_predictions else None

    def save_checkpoint(self, filepath: Any, weights_only: bool | None = None, storage_options: Any = None) -> None:
        """Write a .ckpt file. Every rank must call this."""
        if self._is_trial:
            return
        if self.lightning_module is None:
            raise UsageError("The trainer has no model to save yet. Call fit, validate, test or predict first.")
        # With `weights_only` too, since this refuses weights that are not finite, or that differ between the ranks.
        exact = self._call.exact_state() if isinstance(self._call, LightningFitCall) else None
        self._save(filepath, bool(weights_only), exact, storage_options)

    def find_lr(
        self,
        model: Any,
        train_dataloaders: Any = None,
        datamodule: Any = None,
        *,
        min_lr: float = lr.MIN_LR,
        max_lr: float = lr.MAX_LR,
        steps: int = lr.STEPS,
    ) -> lr.LrResult:
        """Suggest a learning rate, as `dt.Trainer.find_lr` does. Unlike `Tuner`, this changes nothing."""
        job = _job(model, {"train": train_dataloaders}, datamodule)
        return lr.find_lr(LightningTrials(self), job, min_lr, max_lr, steps)

    def find_batch_size(
        self,
        model: Any,
        train_dataloaders: Any = None,
        val_dataloaders: Any = None,
        datamodule: Any = None,
        *,
        name: str = "batch_size",
        max_size: int = batch_size.MAX_SIZE,
        memory_gib: float | None = None,
    ) -> batch_size.BatchSizeResult:
        """Find the largest batch that fits, as `dt.Trainer.find_batch_size` does. This changes nothing."""
        job = _job(model, {"train": train_dataloaders, "val": val_dataloaders}, datamodule)
        return batch_size.find_batch_size(LightningTrials(self), job, name, max_size, memory_gib)

    def init_module(self, empty_init: bool | None = None) -> AbstractContextManager[Any]:
        """Return a context in which new tensors have the dtype of `precision`. They are initialised, on the CPU."""
        return self.precision_plugin.tensor_init_context()

    def _attach(self, name: str, model: Any, loaders: dict[str, Any], datamodule: Any) -> Any:
        """Connect the objects of a call to the trainer. Return what compiles a step, if the model was compiled."""
        _, compiler, _ = _compat.unwrap_compiled(model)
        job = _job(model, loaders, datamodule)
        module, datamodule = job.model, job.datamodule
        for trainer in (self, internals.trainer_of(module)):
            if isinstance(trainer, Trainer) and trainer._call is not None:
                raise UsageError(
                    f"trainer.{name} was called from a hook of {trainer._call.name}. Use a second Trainer, and give it "
                    "copy.deepcopy(module)."
                )
        support.check_module(module, is_for_adapt=False)
        if datamodule is not None:
            self.datamodule, datamodule.trainer = datamodule, self
        self.lightning_module, module.trainer = module, self
        for phase in loaders:
            self._loaders.pop(phase, None)
            self._lengths.pop(phase, None)

        lightning = arguments.find_lightning(module)
        if lightning.__name__ != self._package:  # Its plugin works only with its own modules.
            self._package = lightning.__name__
            self.precision_plugin = arguments.make_precision_plugin(lightning, self.precision, self._core.world.device)
        lightning.utilities.parsing.clean_namespace(module.hparams)
        own_callbacks = arguments.as_list(module.configure_callbacks())
        self.callbacks = arguments.merge_callbacks(self.callbacks, own_callbacks, replaces=True)
        states = lightning.trainer.states
        self.state = states.TrainerState(
            states.TrainerStatus.RUNNING, states.TrainerFn(name), states.RunningStage(_STAGES[name])
        )
        return compiler

    def _check_fit_settings(self) -> None:
        if not self.lightning_module.automatic_optimization:
            arguments.refuse_for_manual_optimization(self.gradient_clip_val, self.accumulate_grad_batches)
        if self.max_epochs is None:
            has_limit = self.max_steps != -1 or any(support.base_class(each, "Timer") for each in self.callbacks)
            self.max_epochs = -1 if has_limit else 1000
            if not has_limit:
                warnings.warn("max_epochs is not set, so it is 1000. Pass -1 for no limit.", stacklevel=3)
        if self.min_epochs is None:
            self.min_epochs = int(self.min_steps is not None)

    def _given_or_assigned(self, ckpt_path: Any) -> Any:
        if ckpt_path and self._is_ckpt_path_assigned:
            warnings.warn(f"trainer.ckpt_path was set, and the call's own {ckpt_path!r} replaces it.", stacklevel=3)
            self._is_ckpt_path_assigned = False
        return self.ckpt_path if self._is_ckpt_path_assigned else ckpt_path

    def _read(self, ckpt_path: Any, weights_only: bool | None) -> dict[str, Any] | None:
        self._ckpt_path = resuming.choose_path(self, ckpt_path)
        return None if self.ckpt_path is None else checkpoints.read(self, self.ckpt_path, weights_only)

    def _evaluate(
        self,
        name: str,
        phase: str,
        model: Any,
        dataloaders: Any,
        datamodule: Any,
        ckpt_path: Any,
        weights_only: bool | None,
        verbose: bool,
    ) -> list[dict[str, float]]:
        if model is None and self.lightning_module is None:
            raise UsageTypeError(f"trainer.{name} has no model. Pass one, or call fit first.")
        ckpt_path = self._given_or_assigned(ckpt_path)
        if model is None and ckpt_path is None and not self.fast_dev_run:
            ckpt_path = "best"
        loaders = {phase: dataloaders}
        compiler = self._attach(name, self.lightning_module if model is None else model, loaders, datamodule)
        if not getattr(self, f"limit_{phase}_batches") or tuner.run_finder_callbacks(self, loaders):
            return []
        call = LightningCall(self, loaders, self._read(ckpt_path, weights_only), compiler)
        call.run()
        if verbose and self.is_global_zero:
            _print_results(name, call.model.evaluation_results)
        return call.model.evaluation_results

    def _save(self, path: Any, weights_only: bool, exact: dict[str, Any] | None, storage_options: Any = None) -> None:
        world, call = self._core.world, self._call if isinstance(self._call, LightningFitCall) else None
        if self._is_handling_exception and self._is_sharded:
            warnings.warn(f"{path} is not saved, since FSDP's other ranks may be gone after an error.", stacklevel=2)
            return
        if self._is_sharded:
            world.barrier()  # A rank that waits elsewhere, as in `log`, would never join the gathering of the shards.
        own = {} if weights_only else {**self._saved_by_fit, **({"exact": exact} if exact else {})}
        loader_states = (call and call.loader_states()) or self._saved_loader_states
        loops = self._counters.as_loops(call is not None and call.fit_hooks.has_ended_epoch, loader_states)
        checkpoint = checkpoints.dump(self, loops, own, weights_only)

        def write() -> None:
            checkpoints.write(self, checkpoint, path, storage_options)
            if call is not None and call.restarts and not weights_only:
                call.restarts.remember(path, is_for_signal=self.received_sigterm)

        if not self._is_handling_exception:
            world.run_on_main(write)
        elif world.is_main:
            write()


def _job(model: Any, loaders: dict[str, Any], datamodule: Any) -> Job:
    """Check a call's arguments. A datamodule that was passed as the first loader is taken out of `loaders`."""
    module, _, _ = _compat.unwrap_compiled(model)
    if not support.base_class(module, "LightningModule"):
        raise UsageTypeError(f"model is a {type(module).__name__}; expected an instance of LightningModule.")
    first = next(iter(loaders))
    if support.base_class(loaders[first], "LightningDataModule"):
        datamodule, loaders[first] = loaders[first], None
    if datamodule is not None and any(each is not None for each in loaders.values()):
        raise UsageError("Both loaders and a datamodule were given. Pass one or the other.")
    return Job(module, datamodule, loaders)


def _print_results(name: str, results: list[dict[str, float]]) -> None:
    values: Mapping[str, float] = {metric: value for of_loader in results for metric, value in of_loader.items()}
    width = max(map(len, values), default=0)
    lines = [f"  {metric:<{width}}  {value:.8g}" for metric, value in sorted(values.items())]
    if lines:
        print(f"{name.capitalize()} metrics", *lines, sep="\n")


cli.accept(Trainer)
