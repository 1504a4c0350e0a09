"""What `fit`, `validate`, `test` and `predict` have in common."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Mapping, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from dtrainer import _compat, deferred, devices, hyperparameters
from dtrainer.callbacks.base import Callback
from dtrainer.callbacks.runner import CallbackRunner
from dtrainer.calls import automatic, determinism
from dtrainer.calls.attributes import LoaderSize, TrainerAttributes
from dtrainer.calls.graphs import CallGraphs
from dtrainer.calls.run_folder import RunFolder
from dtrainer.checkpoint.averages import use_averages
from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.format import Checkpoint
from dtrainer.checkpoint.late_checks import verifying_first
from dtrainer.checkpoint.loader import CheckpointLoader
from dtrainer.config import TrainerConfig
from dtrainer.data.loaders import open_sources
from dtrainer.data.sharding import EpochShard
from dtrainer.data.source import BatchSource
from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.hosting import Host
from dtrainer.loggers.base import Logger, RunInfo
from dtrainer.loggers.progress import Progress
from dtrainer.loggers.row_writer import RowWriter
from dtrainer.module import DataModule, Module
from dtrainer.parallel import DDP, FSDP, make_strategy
from dtrainer.parallel.prepare import prepare_model
from dtrainer.parallel.saved_weights import FrozenWeights, SavedWeights
from dtrainer.seeding import default_seed, derive_seed, fork_rng, reseed
from dtrainer.state import TrainingState
from dtrainer.storage import Storage
from dtrainer.train import lazy_modules, run_length
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.step_method import EVALUATION_METHODS
from dtrainer.trainer_view import TrainerView


@dataclass(kw_only=True)
class Call:
    """What one call of the trainer was given, and the steps of the set-up that all kinds of call share."""

    trainer: TrainerView
    """Only for the callbacks."""
    attributes: TrainerAttributes
    state: TrainingState
    model: Module
    datamodule: DataModule | None
    config: TrainerConfig
    world: World
    parallel: DDP | FSDP
    storage: Storage
    callback_list: Sequence[Callback]
    loggers: Sequence[Logger]
    progress: Progress
    cleanup: ExitStack
    """Closed when the call ends."""
    host: Host | None = None
    script_hparams: Any = None
    will_restart: bool = False
    """The trainer has resume="restart", and its `fit` is still to come."""

    def __post_init__(self) -> None:
        self.storage.heartbeat = self.world.heartbeat
        self.strategy = make_strategy(self.parallel, self.model, self.world, self.config)
        self.cleanup.callback(self.strategy.close)
        self.make_shard = self.strategy.empty_like_parameter if self.strategy.is_sharded else None
        self.callbacks = CallbackRunner(self.callback_list, self.trainer, self.state, self.world)
        self.checkpoints = CheckpointFolder(self.storage, self.world.heartbeat)
        self.run_folder = RunFolder(self.storage, self.world.heartbeat)
        self.row_writer = RowWriter(self.state, self.world, self.progress)
        self.graphs: CallGraphs | None = None
        self._last_compiled: tuple[int, bool] | None = None

    def check_ranks_agree(self, call: str) -> None:
        """The call's first sync point. Ranks with different settings or models would make different collectives."""
        tensors = {
            f"the model's {name}": (tuple(value.shape), value.dtype, "trainable" if value.requires_grad else "fixed")
            for name, value in self.model.state_dict(keep_vars=True).items()
            if isinstance(value, Tensor) and not nn.parameter.is_lazy(value)
        }
        must_match = {
            **self.config.as_dict(),
            "the device's type": self.world.device.type,
            "the options of parallel": self.parallel.options,
            "needs_all_ranks": self.model.needs_all_ranks,
            "save_frozen_weights": self.model.save_frozen_weights,
            **tensors,
        }
        self.world.sync.point(f"the start of {call}", must_match=must_match)
        if self.config.deterministic:
            determinism.warn_of_any_call(self.model, self.config, self.world)

    def choose_seed(self, earlier_seed: int | None) -> None:
        """Use a checkpoint's or an earlier fit's seed, else the trainer's, else rank 0's `seed_everything`."""
        seeds = (earlier_seed, self.config.seed, default_seed())
        self.state.seed = self.world.broadcast(next(seed for seed in seeds if seed is not None))

    def choose_settings(self, earlier: Mapping[str, Any], as_on_gpu: bool = False) -> None:
        """Replace each automatic setting in `config` with its `earlier` choice or a new one, and apply the GPU's."""
        device = self.world.device
        is_gpu = devices.is_gpu(device)
        (ranks_without_bf16,) = self.world.sync.point("choosing settings", [is_gpu and not devices.has_bf16()])
        self._situation = automatic.Situation(
            model=self.model,
            config=self.config,
            is_gpu=is_gpu or as_on_gpu,
            has_bf16=not ranks_without_bf16,
            is_fsdp=isinstance(self.parallel, FSDP),
            wrap=self.parallel.wrap if isinstance(self.parallel, FSDP) else None,
        )
        self.attributes.automatic = self.world.broadcast(automatic.choose(self._situation, earlier))
        self._follow_choices()
        self._choose("module", earlier["module"] if "module" in earlier else self.model.choose_settings())
        if self.config.precision == "tf32":
            self.cleanup.enter_context(devices.allowing_tf32())
        if self.config.cudnn_benchmark:
            self.cleanup.enter_context(devices.autotuning_cudnn())

    def choose_default_compile(self, total_steps: int | None, batches_per_step: int) -> None:
        """In a new run, after `choose_settings` and before `prepare_model`."""
        if automatic.DEFAULT_COMPILE in self.attributes.automatic:
            steps = self.config.last_step(total_steps)
            batches = None if steps is None else steps * batches_per_step / self.world.data.size
            self._choose(automatic.DEFAULT_COMPILE, automatic.choose_default_compile(self._situation, batches))

    def _choose(self, name: str, value: Any) -> None:
        self.attributes.automatic[name] = self.world.broadcast(value)
        self._follow_choices()

    def _follow_choices(self) -> None:
        self.config = automatic.apply(self.attributes.automatic, self.config)
        self.attributes.active_settings = automatic.active_settings(self.attributes.automatic, self.config)

    def start_graphs(self) -> None:
        """After `choose_settings`. A run that began with graphs may go on under FSDP, which has none."""
        if self.config.cuda_graphs and devices.is_gpu(self.world.device) and not isinstance(self.parallel, FSDP):
            is_default = "cuda_graphs" in self.attributes.automatic
            say = self.progress.info if is_default else self.progress.notice
            self.graphs = CallGraphs(
                self.model,
                self.config,
                self.parallel,
                self.strategy,
                self.world,
                self.cleanup,
                is_default,
                say,
            )

    def reseed(self, purpose: str) -> None:
        """Seed a piece of the user's set-up code, so that it does the same on every rank and in every launch."""
        reseed(derive_seed(self.state.seed, purpose), self.world.device)

    def set_up_data(self, **given: Any) -> list[Any]:
        """Set up the datamodules, and return a loader for each argument, which is named after a datamodule's method.

        An argument that is None is replaced from the call's datamodule or, failing that, from the model's own.
        """
        if self.datamodule is not None and any(loader is not None for loader in given.values()):
            raise UsageError("Both loaders and a datamodule were given. Pass one or the other.")
        datamodules = [each for each in (self.datamodule, self.model.own_datamodule) if each is not None]
        self._prepare_datamodules(datamodules)
        self.reseed("on_data_ready")
        self.model.on_data_ready()
        for datamodule in datamodules:
            for method in given:
                if given[method] is None:
                    self.reseed(method)
                    given[method] = getattr(datamodule, method)()
        return list(given.values())

    def _prepare_datamodules(self, datamodules: list[DataModule]) -> None:
        """Call `prepare_data` on one rank of each machine, and then `setup` on every rank."""
        if datamodules and self.world.is_first_on_machine():
            self.reseed("prepare_data")
            with self.world.heartbeat.no_timeout("in prepare_data"):
                for datamodule in datamodules:
                    datamodule.prepare_data()
        self.world.barrier()
        self.world.heartbeat("in the datamodule's setup")
        self.reseed("setup")
        for datamodule in datamodules:
            datamodule.setup()

    def open_sources(self, phase: str, loaders: Mapping[str, Any], cleanup: ExitStack) -> dict[str, BatchSource]:
        """Open the loaders of "val", "test" or "predict", which are given by the suffix of their metrics."""
        sources = open_sources(f"{phase}_dataloader", loaders, self.world, cleanup)
        if self.host:
            self.host.set_lengths(phase, [self._length_of(source, phase) for source in sources.values()])
        if sources and self.attributes.call != "fit":
            self.note_loader(next(iter(sources.values())))
        return sources

    def note_loader(self, source: BatchSource) -> None:
        self.attributes.loader_size = LoaderSize(source.batch_size, source.sampled_length or source.dataset_length)

    def _length_of(self, source: BatchSource, phase: str) -> int | None:
        limit = source.resolve_limit(f"limit_{phase}_batches", self.limit_for(phase))
        shard = EpochShard.for_evaluation(self.state.seed, self.world.data.rank, self.world.data.size, limit)
        return run_length.epoch_length(source, shard)

    def limit_for(self, phase: str) -> int | float | None:
        """Return the number or the fraction of each loader's batches that "val", "test" or "predict" uses."""
        if trial_batches := self.config.trial_batches(self.world.data.size):
            return trial_batches
        # A host sets `limit_val_batches` to the limit of each call's phase.
        return self.config.limit_val_batches if phase == "val" or self.host else None

    def initialize_lazy_modules(self, method: str, source: BatchSource, shard: EpochShard | None = None) -> None:
        """Run a step method on the first batch, if the model has lazy modules. `shard` is given only for training."""
        if self.strategy.is_sharded:
            return
        with torch.set_grad_enabled(shard is not None):
            shard = shard or EpochShard.for_evaluation(self.state.seed, self.world.data.rank, self.world.data.size)
            lazy_modules.initialize(self.model, method, source, shard, self.config, self.world)

    def prepare_model(self, trains: bool, peek: Callable[[str], Any] = lambda name: None) -> None:
        """`peek` gives the states of the checkpoint that will be loaded, if there is one."""
        with fork_rng(self.world.device):
            self.reseed("init_weights")
            deferred.initialize_meta_tensors(self.model, loaded=peek("model") or {})
        prepare_model(
            self.model,
            self.strategy,
            self.parallel,
            self.config,
            self.world,
            self.cleanup,
            trains=trains,
            saved=peek("model"),
            is_saved_whole=not peek("left_out"),
            must_compile=automatic.DEFAULT_COMPILE not in self.attributes.automatic,
        )
        if self.config.compile:
            self.cleanup.enter_context(_compat.calling_before_compiling(self._announce_compiling))

    def _announce_compiling(self) -> None:
        """Print one line for all that is compiled for a step's training, or for its evaluation."""
        occasion = self.state.step, self.model.training
        if occasion != self._last_compiled:
            self._last_compiled = occasion
            what = "the model's blocks" if self.config.compile == "blocks" else "the model"
            purpose = f"training step {self.state.step + 1}" if self.model.training else "evaluation"
            self.progress.info(f"Compiling {what} for {purpose}. This can take a minute.")

    def make_evaluation(self, phase: str, sources: Mapping[str, BatchSource]) -> Evaluation:
        return Evaluation(
            phase=phase,
            sources=sources,
            limit=self.limit_for(phase),
            model=self.model,
            strategy=self.strategy,
            callbacks=self.callbacks,
            writer=self.row_writer,
            progress=self.progress,
            config=self.config,
            state=self.state,
            world=self.world,
            graphs=self.graphs.for_evaluation(EVALUATION_METHODS[phase]) if self.graphs else None,
            warns_of_empty_row=self.host is None,
        )

    def open_checkpoint(self, which: str | os.PathLike[str] | None, also: Sequence[str] = ()) -> CheckpointLoader:
        """Read "best", "last" or a path for `load_weights`. With None, the loader has no checkpoint.

        `also` names more states, which the caller takes itself.
        """

        def read() -> Checkpoint | None:
            if which is None:
                return None
            checkpoint = self.checkpoints.read(which, only=("settings", "left_out", "model", "callbacks", *also))
            self.progress.info(f"Using {checkpoint.location}, of step {checkpoint.step}.")
            return checkpoint

        with verifying_first(not self.model.save_frozen_weights):
            return CheckpointLoader(self.world, read, self.cleanup, self.make_shard, self.checkpoints)

    def load_weights(self, loader: CheckpointLoader) -> None:
        """Load the weights that were validated, and the state of the callbacks that set `load_for_evaluation`."""
        assert loader.checkpoint is not None
        use_averages(loader.checkpoint)
        loader.take("settings")  # The file is closed once every state is taken.
        targets = functools.partial(self.strategy.callback_load_targets, among=loader.checkpoint.sharded_tensors())
        frozen = FrozenWeights(self.model, self.world)
        frozen.load_state_dict(loader.take("left_out"))
        weights = SavedWeights(self.model, self.strategy, frozen)
        weights.load_state_dict(loader.take("model", weights.load_targets))
        self.callbacks.load_for_evaluation(loader.take("callbacks", targets, self.callbacks.names(for_evaluation=True)))

    def hyperparameters(self) -> dict[str, Any]:
        """Return those of the model, the datamodule and the script, as JSON values under dotted names."""
        return {
            **hyperparameters.flatten("model", getattr(self.model, "hparams", None)),
            **hyperparameters.flatten("data", getattr(self.datamodule, "hparams", None)),
            **hyperparameters.flatten("hparams", self.script_hparams),
        }

    def start_loggers(self, resumed_step: int | None) -> RunInfo:
        """Only rank 0 calls this."""
        settings = {f"trainer.{name}": value for name, value in self.config.as_dict().items()}
        settings |= {
            "model": type(self.model).__name__,
            **self.hyperparameters(),
            **self.attributes.cli_settings,
            "trainer.seed": self.state.seed,
        }
        info = RunInfo(self.storage.local_dir, self.run_folder.records.run_id(), resumed_step, settings)
        self.row_writer.start_loggers(self.loggers, info, self.cleanup)
        return info
