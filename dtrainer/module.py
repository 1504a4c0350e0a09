"""The classes that a user subclasses or returns: `Module`, `DataModule` and `Schedule`."""

from __future__ import annotations

import inspect
import io
import itertools
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, ClassVar, Literal, NamedTuple

import torch
from torch import Tensor, nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.hosting import hooks_of
from dtrainer.hyperparameters import save_arguments
from dtrainer.trainer_view import TrainerView

Reduce = Literal["mean", "sum", "min", "max"]


class LogEntry(NamedTuple):
    """The arguments of one call of `Module.log`."""

    name: str
    value: Any
    weight: Any
    reduce: str
    """`log_text` and `log_image` put "text" and "image" here."""
    on_epoch: bool


class Module(nn.Module):
    """An `nn.Module` that also says how it is trained and evaluated.

    Define the methods that your calls of the trainer need:

    - `training_step(batch)` returns the batch's mean loss, or None to skip the batch.
    - `configure_optimizers()` returns an optimizer, or a list of optimizers and `dt.Schedule` objects.
    - `validation_step(batch)` and `test_step(batch)` report their results with `self.log`.
    - `predict_step(batch)` returns the batch's output.

    A step method may also take `batch_idx`, the batch's position in the whole loader, and `dataloader_idx`. If
    `training_step` takes `optimizer_idx`, each step runs it once for each optimizer, and each loss updates only that
    optimizer's parameters.
    """

    needs_all_ranks: bool = False
    """Set this to True if the step methods run collectives. The trainer then never leaves a rank without a batch."""

    may_skip_parameters: bool = False
    """Set this to True if a step may leave out trainable parameters. DDP then uses `find_unused_parameters`."""

    save_frozen_weights: bool = True
    """Set this to False to keep frozen weights out of checkpoints. Each launch must then build the same ones."""

    preferred_precision: str = "fp32"
    """What `precision="auto"` means for this module on a GPU. "bf16" applies only if the GPU has that type."""

    prefers_master_weights: bool = False
    """Set this to True if the step methods may see half-precision weights when they run under autocast."""

    prefers_channels_last: bool = False
    """Set this to True if the model's convolutions should use that memory format on a GPU."""

    prefers_cuda_graphs: bool = False
    """Set this to True if the step methods are safe to replay as CUDA graphs. The trainer still checks that."""

    prefers_compile: bool = False
    """Set this to True if the model's blocks should be compiled on a GPU, in a run that is long enough to repay it."""

    splits_tokens: bool = False
    """Whether the step methods divide each batch's tokens among `world.context`, as `context_parallel` needs."""

    own_callbacks: Sequence[Any] = ()
    """`dt.Callback` objects that come with the model. They run before the trainer's, and their state is saved too."""

    own_datamodule: DataModule | None = None
    """Supplies the loaders that are not passed to the trainer."""

    _trainer: TrainerView | None = None
    """The trainer whose call is running."""
    _last_trainer: weakref.ref[TrainerView] | None = None
    """The trainer of the last call. A cycle with it would keep a finished model in memory until the next collection."""
    _log_entries: list[LogEntry] | None = None
    """Where `log` appends: the list of the `Recorder` that is recording. It is None outside the trainer's calls."""

    if TYPE_CHECKING:
        # The user chooses their arguments, so they are declared here and not defined.
        training_step: Callable[..., Tensor | None]
        validation_step: Callable[..., Any]
        test_step: Callable[..., Any]
        predict_step: Callable[..., Any]
        configure_optimizers: Callable[..., Any]
        hparams: Any

    def save_hyperparameters(self, *names: Any, ignore: str | Sequence[str] = ()) -> None:
        """Call this in `__init__`, to put its arguments into `self.hparams`, which the run records.

        Args:
            names: The names of the arguments to take, or dicts, namespaces or dataclasses. By default all arguments.
            ignore: The names to leave out, such as that of a password. The command line does not record them either.
        """
        save_arguments(self, names, ignore)

    def batch_weight(self, batch: Any) -> float | Tensor:
        """Return how many items the batch's loss averages over. By default these are its samples.

        A step's gradient and each logged loss weight the batches by this number. A language model returns the number
        of tokens that it predicts. If you override this, pass `weight` to `log` for any mean that is not a loss.

        Args:
            batch: The batch as it was loaded, before it moves to the device.
        """
        return hooks_of(self).count_samples(batch)

    def before_transfer(self, batch: Any) -> Any:
        """Return the batch that a step method of training, validation or a test gets. By default it is the loader's.

        This runs on the CPU after `batch_weight`, maybe a step early. So it must depend on nothing but the batch.
        """
        return batch

    def tensor_parallel_plan(self) -> Mapping[str, Any]:
        """Return how `tensor_parallel` splits the layers, as in {"blocks.*.up": "colwise", "blocks.*.down": "rowwise"}.

        A transformers model inside the module brings its own plan, to which this one is added.
        """
        return {}

    def choose_settings(self) -> dict[str, Any]:
        """Return the module's own choices that depend on the hardware or on `trainer.active_settings`, as JSON values.

        They are saved with the run and added to `trainer.active_settings`. A resume, or an evaluation of a checkpoint,
        takes the saved ones and does not call this. Apply them in `on_data_ready`, which comes next.
        """
        return {}

    def on_data_ready(self) -> None:
        """Called in each call of the trainer, after the datamodule's `setup`. Fit the layers to the data here.

        The model has not been moved, sharded or loaded from a checkpoint yet. Every rank has the same random seed.
        """

    def on_validation_start(self) -> None:
        """Called before each loader of a validation, a sanity check or a test."""

    def on_validation_end(self) -> None:
        """Called after each of those loaders. `self.trainer.metrics` has its results, and `log` adds to its row.

        If your override takes an argument `outputs`, every rank gets a list of what the step method returned for each
        batch of all ranks, on the CPU and in the loader's order.
        """

    def log(
        self,
        name: str,
        value: Any,
        *,
        weight: float | Tensor | None = None,
        reduce: Reduce = "mean",
        on_epoch: bool = False,
    ) -> None:
        """Record a value for the next row of metrics, which reduces it over batches and ranks.

        Args:
            name: The metric's name, such as "val_loss".
            value: A number, a one-element tensor, or a torchmetrics object that is an attribute of this module.
            weight: The value's weight in a mean. By default the `batch_weight` in a step method, and 1 elsewhere.
                With your own `batch_weight`, only a name with the word "loss" in it has that default.
            reduce: How the values that are logged under this name are combined.
            on_epoch: In training, reduce it over the whole epoch, and write it only in the epoch's last training row.
        """
        # This only appends, so that torch.compile can trace it. The recorder checks the entries later.
        if self._log_entries is not None:
            if isinstance(value, Tensor):
                value = (value.detach() if value.requires_grad else value).clone()
            self._log_entries.append(LogEntry(name, value, weight, reduce, on_epoch))

    def log_dict(
        self, values: Any, *, weight: float | Tensor | None = None, reduce: Reduce = "mean", on_epoch: bool = False
    ) -> None:
        """Record several values, as `log` does.

        Args:
            values: A mapping from names to values, or a torchmetrics object, whose results keep their own names.
            weight: As for `log`.
            reduce: As for `log`.
            on_epoch: As for `log`.
        """
        for name, value in values.items() if isinstance(values, Mapping) else [("", values)]:
            self.log(name, value, weight=weight, reduce=reduce, on_epoch=on_epoch)

    def log_text(self, name: str, text: str) -> None:
        """Send a text to the loggers and the report. If a name is logged twice for one row, the later text is kept.

        Args:
            name: Such as "sample".
            text: It is shown as it is, and not as Markdown or HTML.
        """
        if self._log_entries is not None:
            self._log_entries.append(LogEntry(name, text, None, "text", False))

    def log_image(self, name: str, image: Any) -> None:
        """Like `log_text`, for an image. It needs the package pillow.

        Args:
            name: Such as "reconstructions".
            image: A tensor or an array with 1, 3 or 4 channels, a PIL image, or a matplotlib figure. Floats go from 0
                to 1, and integers from 0 to 255.
        """
        if self._log_entries is not None:
            self._log_entries.append(LogEntry(name, _copy_of_image(image), None, "image", False))

    @property
    def trainer(self) -> TrainerView:
        """The `dt.Trainer` whose call is running or, while you keep that trainer, the one of the last call."""
        trainer = self._trainer
        if trainer is None and self._last_trainer is not None:
            trainer = self._last_trainer()
        if trainer is None:
            raise UsageError(
                f"{type(self).__name__} has no trainer. Use self.trainer in configure_optimizers, the step methods "
                "and the hooks. It is not there in __init__, or after the trainer has been deleted."
            )
        return trainer

    @property
    def device(self) -> torch.device:
        """This rank's device during a call of the trainer. At other times, the device of the first parameter."""
        if self._trainer is not None and self._log_entries is not None:
            return self._trainer.world.device
        tensor = next(itertools.chain(self.parameters(), self.buffers()), None)
        return torch.device("cpu") if tensor is None else tensor.device

    def __getstate__(self) -> dict[str, Any]:
        """Leave the trainer out of a copy or a pickle of the model."""
        return {**super().__getstate__(), "_trainer": None, "_last_trainer": None, "_log_entries": None}


def _copy_of_image(image: Any) -> Any:
    """The caller may reuse the image, or clear the figure, before the recorder looks at it."""
    if isinstance(image, Tensor):
        return image.detach().clone()
    if hasattr(image, "savefig"):
        image.savefig(png := io.BytesIO(), format="png")
        return png
    return image.copy() if hasattr(image, "copy") else image


class _RunningTrainer:
    """The `dt.Trainer` whose call is using this datamodule, or else None."""

    # It is not a property, so a subclass may have an attribute of this name. And the trainers are kept outside the
    # datamodules, because a loader may pickle its datamodule for the workers.
    by_id: ClassVar[dict[int, TrainerView]] = {}

    def __get__(self, datamodule: DataModule | None, owner: type) -> Any:
        return self.by_id.get(id(datamodule))


@contextmanager
def attached_to(trainer: TrainerView, *datamodules: DataModule | None) -> Iterator[None]:
    """Make `trainer` the `trainer` of these datamodules during the `with` block."""
    before = _RunningTrainer.by_id
    _RunningTrainer.by_id = before | {id(each): trainer for each in datamodules if each is not None}
    try:
        yield
    finally:
        _RunningTrainer.by_id = before


class DataModule:
    """The data of a run. Define the `*_dataloader` methods that your calls of the trainer need."""

    trainer = _RunningTrainer()

    sample_budget: int | None = None
    """Set this in `__init__`, to finish the run with the step that brings `trainer.samples_seen` to this number."""

    if TYPE_CHECKING:
        hparams: Any

    def save_hyperparameters(self, *names: Any, ignore: str | Sequence[str] = ()) -> None:
        """Call this in `__init__`, like `Module.save_hyperparameters`."""
        save_arguments(self, names, ignore)

    def prepare_data(self) -> None:
        """Download or write files. The first rank of each machine calls this, and `timeout` does not limit it."""

    def setup(self) -> None:
        """Build the datasets. Every rank calls this after `prepare_data`, with the same random seed."""

    def train_dataloader(self) -> Any:
        """Return the loader for `fit`."""
        return None

    def val_dataloader(self) -> Any:
        """Return the loader for validation, a list or dict of loaders, or None for no validation."""
        return None

    def test_dataloader(self) -> Any:
        """Return the loader for `test`, or a list or dict of loaders."""
        return None

    def predict_dataloader(self) -> Any:
        """Return the loader for `predict`, or a list or dict of loaders."""
        return None


def sample_budget_of(model: Module, datamodule: DataModule | None) -> int | None:
    """Return the budget of the call's datamodule or, without that, of the model's own."""
    return getattr(model.own_datamodule if datamodule is None else datamodule, "sample_budget", None)


def needs_closure(optimizer: torch.optim.Optimizer) -> bool:
    """Return whether the optimizer's `step` has no default for its closure, like that of LBFGS."""
    closure = inspect.signature(type(optimizer).step).parameters.get("closure")
    return closure is not None and closure.default is inspect.Parameter.empty


@dataclass(frozen=True)
class Schedule:
    """A learning rate scheduler, and when the trainer steps it. Return it from `configure_optimizers`.

    Args:
        scheduler: Such as a `LambdaLR`.
        every: Step it after every optimizer step, which is the default, or after every epoch.
        monitor: For a `ReduceLROnPlateau`, in place of `every`: step it at each row that has this metric.
        strict: Raise an error early in the run if `monitor` is not logged. Pass False if it appears only later.
    """

    scheduler: Any
    every: Literal["step", "epoch"] | None = None
    monitor: str | None = None
    strict: bool = True

    def __post_init__(self) -> None:
        name = type(self.scheduler).__name__
        if not all(hasattr(self.scheduler, member) for member in ("optimizer", "step", "state_dict")):
            raise UsageTypeError(f"Schedule got a {name}; expected a scheduler, such as LambdaLR.")
        if isinstance(self.scheduler, ReduceLROnPlateau) and not self.monitor:
            raise UsageError(f'{name} needs a metric to monitor. Write dt.Schedule(scheduler, monitor="val_loss").')
        if self.monitor and (self.every or not isinstance(self.scheduler, ReduceLROnPlateau)):
            raise UsageError(
                f"Schedule got monitor with {'every' if self.every else name}. A ReduceLROnPlateau takes "
                'only monitor; other schedulers take every="step" or every="epoch".'
            )
        if not self.monitor and self.every is None:
            object.__setattr__(self, "every", "step")  # The class is frozen.
        if not self.monitor and self.every not in ("step", "epoch"):
            raise UsageError(f'Schedule got every={self.every!r}; expected every="step" or every="epoch".')
