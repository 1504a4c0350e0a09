"""The trainer's settings, checked and parsed."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass, fields, replace
from numbers import Integral, Real
from typing import Any

import torch

from dtrainer.errors import UsageError
from dtrainer.intervals import Interval, parse_seconds
from dtrainer.redaction import redact
from dtrainer.state import TrainingState

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")
PRECISIONS = ("fp32", "tf32", "bf16", "fp16", "fp8")
AUTOCAST_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp8": torch.bfloat16}
INTERVALS = ("validate_every", "log_every", "checkpoint_every")


@dataclass(frozen=True)
class TrainerConfig:
    """The arguments of `Trainer` that must be equal on all ranks, under the same names. Times are in seconds.

    Early in each call, `calls/automatic.py` replaces every "auto" with a value.
    """

    max_epochs: int | None
    max_steps: int | None
    max_time: float | None
    accumulate_grad_batches: int
    global_batch_size: int | None
    validate_every: Interval
    log_every: Interval
    checkpoint_every: Interval
    keep_checkpoints: int
    num_sanity_val_steps: int
    limit_train_batches: int | float | None
    limit_val_batches: int | float | None
    precision: str
    master_weights: bool | str
    """True is for all weights, and "half" for those that arrive in half precision. See `parallel/master_weights.py`."""
    channels_last: bool | str
    cudnn_benchmark: bool
    cuda_graphs: bool | str
    gradient_clip_norm: float | None
    on_nonfinite: str
    on_spike: str
    seed: int | None
    deterministic: bool
    compile: bool | str
    timeout: float
    fast_dev_run: int
    """The number of steps and batches, or 0 in a real run."""
    overfit_batches: int | float
    load_best_model_at_end: bool
    data_version: str | None
    sample_budget: int | None = None
    """The datamodule's, which limits the run as `max_steps` does."""
    compiler: Callable[[Any], Any] | None = None
    """If the model came from `torch.compile`: compiles a function with the options that were given there."""

    @classmethod
    def from_attributes(cls, given: Any, sample_budget: Any = None) -> TrainerConfig:
        """Check and parse the attributes of a `Trainer`, which are its arguments as the user gave them."""
        config = cls(
            max_epochs=_check_optional_count("max_epochs", given.max_epochs, 0),
            max_steps=_check_optional_count("max_steps", given.max_steps, 0),
            max_time=None if given.max_time is None else parse_seconds("max_time", given.max_time),
            accumulate_grad_batches=check_count("accumulate_grad_batches", given.accumulate_grad_batches, 1),
            global_batch_size=_check_optional_count("global_batch_size", given.global_batch_size, 1),
            validate_every=Interval.parse("validate_every", given.validate_every),
            log_every=Interval.parse("log_every", given.log_every),
            checkpoint_every=Interval.parse("checkpoint_every", given.checkpoint_every),
            keep_checkpoints=check_count("keep_checkpoints", given.keep_checkpoints, 1),
            num_sanity_val_steps=check_count("num_sanity_val_steps", given.num_sanity_val_steps, -1),
            limit_train_batches=_check_limit("limit_train_batches", given.limit_train_batches),
            limit_val_batches=_check_limit("limit_val_batches", given.limit_val_batches),
            precision=check_choice("precision", given.precision, ("auto", *PRECISIONS)),
            master_weights=check_choice("master_weights", given.master_weights, ("auto", True, False)),
            channels_last=check_choice("channels_last", given.channels_last, ("auto", True, False)),
            cudnn_benchmark=bool(check_choice("cudnn_benchmark", given.cudnn_benchmark, (False, True))),
            cuda_graphs=check_choice("cuda_graphs", given.cuda_graphs, ("auto", True, False)),
            gradient_clip_norm=_check_clip_norm(given.gradient_clip_norm),
            on_nonfinite=check_choice("on_nonfinite", given.on_nonfinite, ("raise", "skip")),
            on_spike=check_choice("on_spike", given.on_spike, ("train", "skip")),
            seed=_check_optional_count("seed", given.seed, 0),
            deterministic=bool(check_choice("deterministic", given.deterministic, (False, True))),
            compile=check_choice("compile", given.compile, ("auto", False, True, "blocks", *COMPILE_MODES)),
            timeout=parse_seconds("timeout", given.timeout),
            fast_dev_run=_check_fast_dev_run(given.fast_dev_run),
            overfit_batches=_check_limit("overfit_batches", given.overfit_batches) or 0,
            load_best_model_at_end=bool(
                check_choice("load_best_model_at_end", given.load_best_model_at_end, (False, True))
            ),
            data_version=_check_data_version(given.data_version),
            sample_budget=_check_optional_count("The datamodule's sample_budget", sample_budget, 1),
        )
        if config.global_batch_size and config.accumulate_grad_batches > 1:
            raise UsageError(
                "Both global_batch_size and accumulate_grad_batches are set, and each would decide "
                "the size of a step. Keep one of them."
            )
        if config.cudnn_benchmark and config.deterministic:
            raise UsageError(
                "Both cudnn_benchmark and deterministic are set, but cuDNN would choose its kernels by their timings. "
                "Keep one of them."
            )
        if batches := config.overfit_batches:
            limit_val_batches = batches if config.limit_val_batches is None else config.limit_val_batches
            config = replace(config, limit_train_batches=batches, limit_val_batches=limit_val_batches)
        return config._for_fast_dev_run() if config.fast_dev_run else config

    def _for_fast_dev_run(self) -> TrainerConfig:
        """The run's own limits stay, so that its schedules are those of the real run. `limit_reached` ends it early."""
        count = self.fast_dev_run
        return replace(
            self,
            max_steps=self.max_steps if self.has_length else count,
            max_time=None,
            validate_every=Interval(steps=(count,) if self.validate_every else ()),
            checkpoint_every=Interval(),
            num_sanity_val_steps=0,
        )

    @property
    def autocast_dtype(self) -> torch.dtype | None:
        return AUTOCAST_DTYPES.get(self.precision)

    @property
    def has_length(self) -> bool:
        """Whether something other than time limits the run."""
        return (self.max_epochs, self.max_steps, self.sample_budget) != (None, None, None)

    def trial_batches(self, world_size: int) -> int | None:
        """Return how many batches an evaluation runs with `fast_dev_run`. Each rank gets some, as hooks may need."""
        return self.fast_dev_run * world_size or None

    def last_step(self, total_steps: int | None) -> int | None:
        """Return the step at which this launch would finish the run. With `fast_dev_run`, that comes earlier."""
        return min(self.fast_dev_run, total_steps or self.fast_dev_run) if self.fast_dev_run else total_steps

    def as_dict(self) -> dict[str, Any]:
        """Return the settings as values that JSON and a checkpoint can store."""
        values = {field.name: getattr(self, field.name) for field in fields(self) if field.name != "compiler"}
        return {name: str(value) if name in INTERVALS else value for name, value in values.items()}

    def limit_reached(self, state: TrainingState) -> bool:
        """Return whether the run has trained for `max_steps`, `max_epochs`, `sample_budget` or `fast_dev_run`."""
        if self.sample_budget is not None and state.samples_seen >= self.sample_budget:
            return True
        if (self.max_steps is not None and state.step >= self.max_steps) or 0 < self.fast_dev_run <= state.step:
            return True
        return self.max_epochs is not None and state.epochs_trained >= self.max_epochs


def check_count(name: str, value: Any, minimum: int) -> int:
    """Return the argument as an int, or raise an error that names it."""
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < minimum:
        raise UsageError(f"{name} is {value!r}; expected a whole number of {minimum} or more.")
    return int(value)


def check_choice(name: str, value: Any, choices: tuple[Any, ...]) -> Any:
    """Return the argument if it is one of `choices`, or raise an error that names it."""
    if value not in choices:
        raise UsageError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def _check_optional_count(name: str, value: Any, minimum: int) -> int | None:
    return None if value is None else check_count(name, value, minimum)


def _check_data_version(value: Any) -> str | None:
    if value is not None and (isinstance(value, bool) or not isinstance(value, str | int)):
        raise UsageError(f'data_version is {value!r}; expected a name or a whole number, such as "v2" or 2.')
    return None if value is None else redact(str(value))  # It may be the data's URL.


def _check_fast_dev_run(value: Any) -> int:
    return int(value) if isinstance(value, bool) else check_count("fast_dev_run", value, 0)


def _check_limit(name: str, value: Any) -> int | float | None:
    if not isinstance(value, float):
        return _check_optional_count(name, value, 0)
    if not 0 <= value <= 1:
        raise UsageError(f"{name} is {value!r}; expected a fraction from 0.0 to 1.0, or a count of batches as an int.")
    return float(value)


def _check_clip_norm(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"gradient_clip_norm is {value!r}; expected a number above 0, or None for no clipping.")
    return float(value)
