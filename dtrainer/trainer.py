"""`Trainer`, the public entry point. It checks its arguments, and hands each call to `calls/`."""

from __future__ import annotations

import copy
import dataclasses
import datetime
import os
import secrets
import time
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, Literal

from torch.optim import Optimizer

from dtrainer import _compat
from dtrainer.callbacks.base import Callback
from dtrainer.calls.attributes import TrainerAttributes
from dtrainer.calls.call import Call
from dtrainer.calls.determinism import deterministic_algorithms
from dtrainer.calls.estimate import Estimate, EstimateCall
from dtrainer.calls.evaluate import EvaluateCall
from dtrainer.calls.fit import fit
from dtrainer.calls.folder_record import FolderRecord
from dtrainer.calls.hosted import HostRecord
from dtrainer.calls.loaders import Loaders
from dtrainer.calls.record import NoRecord, RunRecord, scratch_dir
from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.late_checks import starting_over_after_damage
from dtrainer.config import TrainerConfig, check_choice
from dtrainer.distributed import World, own_ranks, slurm
from dtrainer.distributed.simulated import SimulatedWorld
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.finders import batch_size, lr
from dtrainer.finders.core_trials import CoreTrials
from dtrainer.finders.job import Job
from dtrainer.hosting import Host, hooks_of
from dtrainer.hyperparameters import as_mapping
from dtrainer.loggers.base import Logger
from dtrainer.loggers.progress import HostedProgress, Progress
from dtrainer.metrics.recorder import discarding_logs
from dtrainer.module import DataModule, Module, attached_to, sample_budget_of
from dtrainer.parallel import DDP, FSDP, layout_of
from dtrainer.seeding import fork_rng
from dtrainer.state import TrainingState
from dtrainer.storage import Storage, is_folder, open_storage, parse_location
from dtrainer.storage.url import find_variable, variable_error

_DEFAULT_PARALLEL = DDP()


class Trainer:
    """Trains, evaluates and predicts, in one process or on every rank of a torchrun job.

    A step is one optimizer update over the batches of all ranks. A row is one line of metrics.jsonl. An interval is a
    text such as "500 steps", "2 epochs", "0.25 epoch" or "30 min", a list of those, or None for never.

    Args:
        run_dir: The folder for metrics and checkpoints, which may be an s3:// URL. By default a new one under runs/.
        max_epochs: Finish the run after this many epochs.
        max_steps: Finish the run after this many steps.
        max_time: Save and return after this long, such as "4 h". Calling fit again resumes the run.
        accumulate_grad_batches: The number of batches that each rank runs in a step.
        global_batch_size: The number of samples in a step over all ranks, in place of accumulate_grad_batches. It must
            be a multiple of the loader's batch size.
        validate_every: The interval between validations.
        log_every: The interval between training rows.
        checkpoint_every: The interval between checkpoints. The trainer also saves whenever fit stops or finishes.
        keep_checkpoints: How many of the newest checkpoints to keep, besides the best ones.
        num_sanity_val_steps: How many batches of each validation loader to try before training. -1 is all of them.
        limit_train_batches: Use only this number (an int) or fraction (a float) of the batches, over all ranks.
        limit_val_batches: The same, for each validation loader.
        precision: "bf16" and "fp16" run the step methods under autocast. "fp32" uses the model's own dtype, and "tf32"
            also allows TensorFloat-32 in a GPU's matrix products. "auto" is "fp32", unless the module prefers another.
            "fp8" is "bf16" with float8 products in the blocks' large linear layers, and needs torchao.
        master_weights: With True, the step methods see weights in the half precision, and the optimizers update
            float32 ones. "auto" does that if the module prefers it, and for weights that are in half precision
            already. False trains each weight in the dtype that it has.
        channels_last: Give the weights of convolutions that memory format. "auto" does so on a GPU, if the module
            prefers it. FSDP ignores this.
        cudnn_benchmark: Let cuDNN choose its kernels by timing them. It is faster, but runs may round differently.
        cuda_graphs: On a GPU, replay the step methods and the backward pass as CUDA graphs, wherever that gives the
            same results. "auto" does so if the module prefers it.
        gradient_clip_norm: Clip each step's gradient to this norm.
        on_nonfinite: Whether a NaN or infinite loss or gradient raises an error or skips the update.
        on_spike: "skip" leaves out an update whose loss or gradient norm is far above those of the recent steps.
        seed: Seeds the data order and all random numbers in training. By default that of seed_everything, else 0.
        deterministic: Give the same weights and logged numbers, bit for bit, on any number of ranks. It is slower.
        resume: "auto" resumes from the newest checkpoint in run_dir, "never" refuses a folder that contains a run,
            "restart" moves that run into a subfolder and starts anew, and a checkpoint's path starts a new run_dir from
            that checkpoint.
        device: "auto" uses a GPU if there is one.
        devices: The number of ranks on this machine, a list of GPUs, or "auto" for all. Under plain python, the script
            is started again once for each. By default there is one, or those that torchrun or srun has started.
        parallel: dt.DDP gives each rank the whole model, and dt.FSDP shards it over the ranks.
        compile: "blocks" compiles each repeated block, and a mode of torch.compile the whole step methods. True is
            "blocks" for a transformers model and under FSDP, and else compiles the step methods. "auto" is "blocks" on
            a GPU, if the module prefers it and the run is long enough.
        timeout: Under torchrun, how long a rank may make no progress before the job ends with an error.
        callbacks: Code to run at fixed points, such as dt.KeepBest.
        loggers: Where rows go besides metrics.jsonl and metrics.csv.
        progress: Show progress on stderr, as bars on a terminal and as plain lines in a file.
        fast_dev_run: Make a quick trial of one step (True) or this many steps. Each evaluation runs as many batches on
            each rank. It needs no limit, never resumes, and writes nothing.
        overfit_batches: Train on the same batches in every epoch: this number (an int) or fraction (a float) of them.
        load_best_model_at_end: Leave the weights of the best checkpoint in the model after fit. It needs dt.KeepBest.
        hparams: The script's own hyperparameters, such as vars(args). They are recorded with the run.
        data_version: A name for the training data. A resume with another name than the checkpoint's keeps the weights,
            the optimizers and the step, and reads the data from its start.
    """

    _host: Host | None = None

    def __init__(
        self,
        run_dir: str | os.PathLike[str] | None = None,
        *,
        max_epochs: int | None = None,
        max_steps: int | None = None,
        max_time: str | None = None,
        accumulate_grad_batches: int = 1,
        global_batch_size: int | None = None,
        validate_every: str | Sequence[str] | None = "1 epoch",
        log_every: str | Sequence[str] | None = "50 steps",
        checkpoint_every: str | Sequence[str] | None = ("1 epoch", "15 min"),
        keep_checkpoints: int = 2,
        num_sanity_val_steps: int = 2,
        limit_train_batches: int | float | None = None,
        limit_val_batches: int | float | None = None,
        precision: Literal["auto", "fp32", "tf32", "bf16", "fp16", "fp8"] = "auto",
        master_weights: bool | Literal["auto"] = "auto",
        channels_last: bool | Literal["auto"] = "auto",
        cudnn_benchmark: bool = False,
        cuda_graphs: bool | Literal["auto"] = "auto",
        gradient_clip_norm: float | None = None,
        on_nonfinite: Literal["raise", "skip"] = "raise",
        on_spike: Literal["train", "skip"] = "train",
        seed: int | None = None,
        deterministic: bool = False,
        resume: str | os.PathLike[str] = "auto",
        device: Literal["auto", "cpu", "cuda"] = "auto",
        devices: int | list[int] | Literal["auto"] | None = None,
        parallel: DDP | FSDP = _DEFAULT_PARALLEL,
        compile: bool | str = "auto",
        timeout: str = "10 min",
        callbacks: Sequence[Callback] = (),
        loggers: Sequence[Logger] = (),
        progress: bool = True,
        fast_dev_run: bool | int = False,
        overfit_batches: int | float = 0,
        load_best_model_at_end: bool = False,
        hparams: Mapping[str, Any] | None = None,
        data_version: str | int | None = None,
    ) -> None:
        self.max_epochs = max_epochs
        self.max_steps = max_steps
        self.max_time = max_time
        self.accumulate_grad_batches = accumulate_grad_batches
        self.global_batch_size = global_batch_size
        self.validate_every = validate_every
        self.log_every = log_every
        self.checkpoint_every = checkpoint_every
        self.keep_checkpoints = keep_checkpoints
        self.num_sanity_val_steps = num_sanity_val_steps
        self.limit_train_batches = limit_train_batches
        self.limit_val_batches = limit_val_batches
        self.precision = precision
        self.master_weights = master_weights
        self.channels_last = channels_last
        self.cudnn_benchmark = cudnn_benchmark
        self.cuda_graphs = cuda_graphs
        self.gradient_clip_norm = gradient_clip_norm
        self.on_nonfinite = on_nonfinite
        self.on_spike = on_spike
        self.seed = seed
        self.deterministic = deterministic
        self.resume = resume
        self.device = device
        self.devices = own_ranks.check_devices(devices)
        self.parallel = parallel
        self.compile = compile
        self.timeout = timeout
        self.callbacks = callbacks
        self.loggers = loggers
        self.progress = progress
        self.fast_dev_run = fast_dev_run
        self.overfit_batches = overfit_batches
        self.load_best_model_at_end = load_best_model_at_end
        self.hparams = hparams
        self.data_version = data_version
        self._attributes = TrainerAttributes()
        self._model: Module | None = None
        self._datamodule: DataModule | None = None

        if run_dir is not None:
            _check_path("run_dir", run_dir, "a folder's path")
            open_storage(run_dir)  # Refuses a URL that cannot work.
            if find_variable(run_dir) and not is_folder(parse_location(run_dir)):
                raise variable_error(run_dir)
        self._opened: tuple[str | os.PathLike[str], Storage] | None = None
        timeout_s = self._check_settings().timeout
        slurm.set_rank_variables()
        own_ranks.start_if_needed(self.devices, check_choice("device", device, ("auto", "cpu", "cuda")))
        self.world = World(device, timeout_s, self.devices if isinstance(self.devices, list) else None)
        """This rank's place in the job, and collectives. See `World`."""
        own_ranks.check_job(self.devices, self.world)
        self.world.arrange(layout_of(self.parallel))
        self._has_generated_run_dir = run_dir is None
        if run_dir is None:
            name = f"{time.strftime('%Y%m%d-%H%M%S')}-{secrets.token_hex(3)}"
            run_dir = Path(self.world.keep_across_restarts(os.path.join("runs", name)))
        self.run_dir: str | os.PathLike[str] = run_dir

    @starting_over_after_damage
    def fit(
        self,
        model: Module,
        train_dataloader: Any = None,
        val_dataloaders: Any = None,
        *,
        datamodule: DataModule | None = None,
    ) -> None:
        """Train the model. If `run_dir` has a checkpoint, resume from the newest one.

        After a signal such as SIGTERM, this saves a checkpoint and raises `SystemExit`, or `KeyboardInterrupt` for
        Ctrl-C.

        Args:
            model: It is trained in place, and stays on the device.
            train_dataloader: A `DataLoader`, a list of batches or a `dt.Stream`. The trainer shards it.
            val_dataloaders: One such loader, or a list or dict of them.
            datamodule: Supplies the loaders, in place of the two arguments before it.
        """
        with self._call("fit", model, datamodule) as call:
            if self._has_generated_run_dir and 0 not in (self.max_epochs, self.max_steps) and not self.fast_dev_run:
                call.progress.notice(f"To resume, pass run_dir={str(self.run_dir)!r} (--trainer.run_dir).")
            if unused_gpus := own_ranks.describe_unused_gpus(self.devices, self.world):
                call.progress.notice(unused_gpus)
            loaders = Loaders(call, train_dataloader, val_dataloaders)
            fit(call, loaders, self._choose_record(call, loaders))

    @starting_over_after_damage
    def validate(
        self,
        model: Module,
        dataloaders: Any = None,
        *,
        datamodule: DataModule | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> dict[str, float]:
        """Run `validation_step` on each batch, and add a row to the run folder.

        Args:
            model: The module to evaluate.
            dataloaders: A loader, or a list or dict of them. With several, each metric gets a suffix such as "/0".
            datamodule: Supplies the loaders, in place of `dataloaders`.
            checkpoint: "best", "last" or a path. Its weights are loaded into the model first, and stay there.

        Returns:
            The metrics, which are the same on every rank.
        """
        with self._call("validate", model, datamodule) as call:
            return EvaluateCall(call).evaluate("val", dataloaders, _check_checkpoint(checkpoint))

    @starting_over_after_damage
    def test(
        self,
        model: Module,
        dataloaders: Any = None,
        *,
        datamodule: DataModule | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
    ) -> dict[str, float]:
        """Run `test_step` on each batch. The arguments and the result are those of `validate`."""
        with self._call("test", model, datamodule) as call:
            return EvaluateCall(call).evaluate("test", dataloaders, _check_checkpoint(checkpoint))

    @starting_over_after_damage
    def predict(
        self,
        model: Module,
        dataloaders: Any = None,
        *,
        datamodule: DataModule | None = None,
        checkpoint: str | os.PathLike[str] | None = None,
        on_output: Callable[[Any, int], None] | None = None,
    ) -> list[Any] | None:
        """Run `predict_step` on each batch, and bring the outputs to rank 0, on the CPU and in the loader's order.

        Args:
            model: The module to run.
            dataloaders: A loader, or a list or dict of them.
            datamodule: Supplies the loaders, in place of `dataloaders`.
            checkpoint: "best", "last" or a path. Its weights are loaded into the model first, and stay there.
            on_output: Rank 0 calls `on_output(output, dataloader_idx)` for each batch, and keeps no outputs in memory.

        Returns:
            On rank 0, a list with each batch's output, or one such list for each of several loaders. On the other
            ranks, and with `on_output`, None.
        """
        with self._call("predict", model, datamodule) as call:
            return EvaluateCall(call).predict(dataloaders, _check_checkpoint(checkpoint), on_output)

    def find_lr(
        self,
        model: Module,
        train_dataloader: Any = None,
        *,
        datamodule: DataModule | None = None,
        min_lr: float = lr.MIN_LR,
        max_lr: float = lr.MAX_LR,
        steps: int = lr.STEPS,
    ) -> lr.LrResult:
        """Train a copy of the model with a rising learning rate, until the loss diverges. Every rank must call this.

        Args:
            model: It is not changed, and neither are the data and the run folder.
            train_dataloader: As for `fit`.
            datamodule: Supplies the loader, in place of `train_dataloader`.
            min_lr: The first step's rate.
            max_lr: The last step's.
            steps: The number of steps.

        Returns:
            An object with `suggestion`, `plot(path)`, `lrs` and `losses`.
        """
        job = _job(model, datamodule, train=train_dataloader)
        return lr.find_lr(CoreTrials(self), job, min_lr, max_lr, steps)

    def find_batch_size(
        self,
        model: Module,
        train_dataloader: Any = None,
        val_dataloaders: Any = None,
        *,
        datamodule: DataModule | None = None,
        name: str = "batch_size",
        max_size: int = batch_size.MAX_SIZE,
        memory_gib: float | None = None,
    ) -> batch_size.BatchSizeResult:
        """Find the largest batch whose steps take at most 90% of a rank's memory. Every rank must call this.

        Args:
            model: It is not changed, and neither are the data and the run folder.
            train_dataloader: A `DataLoader` with a `batch_size`.
            val_dataloaders: As for `fit`. One that has the same batch size changes with it.
            datamodule: Supplies the loaders, in place of the two arguments before it.
            name: The datamodule's attribute, or the entry of its `hparams`, that has the batch size.
            max_size: The largest size to try.
            memory_gib: Each rank's memory. By default that of its GPU, or its share of the machine's free memory.

        Returns:
            An object with `largest`, and with the `batch_size` that keeps the `global_batch_size`.
        """
        job = _job(model, datamodule, train=train_dataloader, val=val_dataloaders)
        return batch_size.find_batch_size(CoreTrials(self), job, name, max_size, memory_gib)

    def stop(self) -> None:
        """Finish the run after the current step, with a last row, validation and checkpoint.

        It is enough for one rank to call it. With several ranks, a few more steps may run first, because ranks exchange
        requests about four times a second. Called from `on_metrics`, a validation's hooks or `on_epoch_end`, it is
        always immediate.
        """
        self.world.sync.stop_requested = True

    def request_save(self) -> None:
        """Ask for a checkpoint. It is enough for one rank to call it, and it takes effect when `stop` would."""
        self.world.sync.save_requested = True

    def find_checkpoint(self, which: Literal["best", "last"] = "last") -> str | None:
        """Return the path or the URL of the run folder's best or last checkpoint, or None. One rank may call this."""
        folder = CheckpointFolder(self._storage())
        is_best = check_choice("which", which, ("best", "last")) == "best"
        steps = folder.steps()
        step = folder.best_step() if is_best else max(steps, default=None)
        return str(folder.storage.address / folder.name_of(step)) if step is not None and step in steps else None

    @property
    def local_dir(self) -> Path:
        """The run folder's absolute path on this machine, for files that a callback writes itself.

        It is a temporary folder with `fast_dev_run`, and for a run in a bucket. Rank 0 uploads its files to the bucket.
        """
        return Path(scratch_dir()) if self.fast_dev_run else self._storage().local_dir

    @property
    def step(self) -> int:
        """The number of steps that the run has finished, over all epochs and launches."""
        return self._attributes.state.step

    @property
    def samples_seen(self) -> int:
        """The number of samples in those steps, over all ranks. It counts only those of a map-style `DataLoader`."""
        return self._attributes.state.samples_seen

    @property
    def epoch(self) -> int:
        """The current epoch, counted from 1. It is 0 before training."""
        return self._attributes.state.epoch

    @property
    def completed_epochs(self) -> int:
        """The number of epochs that have ended. During `on_epoch_end` it does not yet include the current one."""
        return self._attributes.state.completed_epochs

    @property
    def total_steps(self) -> int:
        """The step at which the run will finish, from `configure_optimizers` on. If it is not known, this raises."""
        if self._attributes.total_steps is None:
            raise UsageError(f"total_steps is not known, because {self._attributes.why_no_total_steps}.")
        return self._attributes.total_steps

    @property
    def finished(self) -> bool:
        """Whether the run has reached its limit or was stopped by `stop`. It is False after `max_time` or a signal."""
        return self._attributes.state.finished

    @property
    def fitting(self) -> bool:
        """Whether `fit` is running."""
        return self._attributes.call == "fit"

    @property
    def metrics(self) -> dict[str, float]:
        """The newest value of each metric, the same on every rank."""
        return self._attributes.state.metrics

    @property
    def active_settings(self) -> dict[str, Any]:
        """The values that the current or last call uses for the settings that can be "auto", such as `precision`."""
        return self._attributes.active_settings

    @property
    def optimizers(self) -> list[Optimizer]:
        """The optimizers of the current or last `fit`."""
        return self._attributes.optimizers

    @property
    def model(self) -> Module:
        """The module of the current or last call, without any wrapper."""
        if self._model is None:
            raise UsageError("The trainer has no model yet. Call fit, validate, test or predict first.")
        return self._model

    @property
    def datamodule(self) -> DataModule | None:
        """The datamodule of the current or last call, else the model's `own_datamodule`, else None."""
        own = None if self._model is None else self._model.own_datamodule
        return own if self._datamodule is None else self._datamodule

    @datamodule.setter
    def datamodule(self, datamodule: DataModule | None) -> None:
        self._datamodule = datamodule

    @property
    def recipe_format(self) -> int:
        """The version of the built-in recipes' data format that the run began with."""
        return self._attributes.origin.recipe_format

    @property
    def start_date(self) -> datetime.date:
        """The day of the run's first launch."""
        return self._attributes.origin.start_date

    @property
    def sanity_checking(self) -> bool:
        """Whether the sanity check is running."""
        return self._attributes.sanity_checking

    @property
    def num_sanity_val_batches(self) -> list[int]:
        """How many batches of each validation loader the sanity check runs."""
        return self._attributes.num_sanity_val_batches

    def _storage(self) -> Storage:
        """A relative `run_dir` is looked up when it is first used, and stays that folder after `os.chdir`."""
        if self._opened is None or self._opened[0] != self.run_dir:
            self._opened = self.run_dir, open_storage(self.run_dir)
        return copy.copy(self._opened[1])  # Each call attaches its own check of the folder's owner.

    def _check_settings(self, sample_budget: Any = None) -> TrainerConfig:
        """Each call does this again, since the user may have changed any of the attributes but the devices."""
        _check_path("resume", self.resume, '"auto", "never", "restart" or a checkpoint\'s path')
        _check_type("parallel", self.parallel, DDP, FSDP)
        for name, item_type in (("callbacks", Callback), ("loggers", Logger)):
            items = getattr(self, name)
            if not isinstance(items, list | tuple):
                raise UsageTypeError(f"{name} is a {type(items).__name__}; expected a list, as in {name}=[...].")
            for item in items:
                _check_type(f"An item of {name}", item, item_type)
        check_choice("progress", self.progress, (True, False))
        if self.hparams is not None and as_mapping(self.hparams) is None:
            raise UsageTypeError(f"hparams is a {type(self.hparams).__name__}; expected a dict, such as vars(args).")
        config = TrainerConfig.from_attributes(self, sample_budget)
        if self._attributes.is_trial:
            config = dataclasses.replace(config, max_epochs=None)
        if config.deterministic and isinstance(self.parallel, FSDP):
            raise UsageError(
                "deterministic=True does not work with dt.FSDP, where some optimizers, such as fused AdamW, round an "
                "element according to where its shard ends. Use dt.DDP, or leave deterministic out."
            )
        if config.cuda_graphs is True and isinstance(self.parallel, FSDP):
            raise UsageError(
                "cuda_graphs=True does not work with FSDP, which communicates inside the passes. Use DDP, or leave "
                "cuda_graphs out."
            )
        return config

    def _estimate(
        self, model: Module, loader: Any, datamodule: DataModule | None, ranks: int, is_for_gpu: bool
    ) -> Estimate:
        """The process must have no process group. The trainer and the model cannot be used afterwards."""
        self.callbacks = [callback for callback in self.callbacks if callback._runs_in_trials]
        model.own_callbacks = [callback for callback in model.own_callbacks if callback._runs_in_trials]
        world = self.world = SimulatedWorld(self.world.timeout_s)
        is_deterministic = self.deterministic
        self.deterministic = False
        with world.fake_group(ranks), self._call("fit", model, datamodule) as call:
            return EstimateCall(call, Loaders(call, loader, None), is_deterministic).estimate(is_for_gpu)

    def _choose_record(self, call: Call, loaders: Loaders) -> RunRecord:
        if self._host:
            return HostRecord(call, self._host, loaders)
        return NoRecord(call) if self.fast_dev_run else FolderRecord(call, self.resume)

    @contextmanager
    def _call(self, name: str, model: Module, datamodule: DataModule | None) -> Iterator[Call]:
        """Attach the model, and yield what the call needs. Afterwards, restore the random generators."""
        attributes, world = self._attributes, self.world
        model, compiler, uses_cuda_graphs = _compat.unwrap_compiled(model)
        _check_type("model", model, Module)
        if datamodule is not None:
            _check_type("datamodule", datamodule, DataModule)
        config = self._check_settings(sample_budget_of(model, datamodule))
        if compiler:
            mode = "reduce-overhead" if uses_cuda_graphs else True
            config = dataclasses.replace(config, compile=mode, compiler=compiler)
        if attributes.call:
            raise UsageError("The trainer was called from inside one of its own calls. Wait until that returns.")
        own_ranks.note_work()
        progress = Progress(world.is_main, self.progress)
        if self._host:
            progress = HostedProgress(world.is_main, self.progress, self._host.progress_values)
        world.arrange(layout_of(self.parallel))
        world.timeout_s, world.is_deterministic = config.timeout, config.deterministic
        if model is not self._model:
            attributes.automatic = {}
        outer_trainer = model._trainer  # A callback of another trainer may be making this call.
        self._model, self._datamodule, attributes.call, model._trainer = model, datamodule, name, self
        try:
            # What is logged goes nowhere, except while a recorder is recording.
            with discarding_logs(model), fork_rng(world.device), ExitStack() as cleanup:
                if config.deterministic:
                    cleanup.enter_context(deterministic_algorithms())
                cleanup.enter_context(attached_to(self, datamodule, model.own_datamodule))
                cleanup.enter_context(hooks_of(model).around_call(self, name, datamodule))
                cleanup.enter_context(hooks_of(datamodule).around_call(self, name, datamodule))
                yield Call(
                    trainer=self,
                    attributes=attributes,
                    state=TrainingState() if name == "fit" else dataclasses.replace(attributes.state),
                    model=model,
                    datamodule=datamodule,
                    config=config,
                    world=world,
                    parallel=self.parallel,
                    storage=self._storage(),
                    script_hparams=self.hparams,
                    will_restart=self.resume == "restart" and attributes.fit_seed is None,
                    callback_list=[*model.own_callbacks, *self.callbacks],
                    loggers=self.loggers,
                    progress=progress,
                    cleanup=cleanup,
                    host=self._host,
                )
        finally:
            attributes.call = None
            model._trainer = outer_trainer
            model._last_trainer = weakref.ref(self)


def _job(model: Module, datamodule: DataModule | None, **loaders: Any) -> Job:
    model, _, _ = _compat.unwrap_compiled(model)
    _check_type("model", model, Module)
    if datamodule is not None:
        _check_type("datamodule", datamodule, DataModule)
    return Job(model, datamodule, loaders)


def _check_type(name: str, value: Any, *expected: type) -> None:
    if not isinstance(value, expected):
        seen = f"the class {value.__name__}" if isinstance(value, type) else f"a {type(value).__name__}"
        from_lightning = any("lightning" in base.__module__ for base in type(value).__mro__)
        fix = " Wrap it in dtrainer.lightning.adapt." if from_lightning and expected[0] in (Module, DataModule) else ""
        classes = " or ".join(f"dt.{each.__name__}" for each in expected)
        raise UsageTypeError(f"{name} is {seen}; expected an instance of {classes}.{fix}")


def _check_path(name: str, value: Any, expected: str) -> None:
    if not isinstance(value, str | os.PathLike) or value == "":
        raise UsageTypeError(f"{name} is {value!r}; expected {expected}.")


def _check_checkpoint(value: str | os.PathLike[str] | None) -> str | os.PathLike[str] | None:
    if value is not None:
        _check_path("checkpoint", value, '"best", "last" or a path')
    return value
