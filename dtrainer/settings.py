"""The trainer's arguments, checked and parsed."""

from __future__ import annotations

import math
from dataclasses import dataclass, fields
from numbers import Integral, Real
from typing import Any

from dtrainer.cadence import Cadence, parse_seconds
from dtrainer.errors import UsageError

COMPILE_MODES = ("default", "reduce-overhead", "max-autotune", "max-autotune-no-cudagraphs")


@dataclass(frozen=True)
class Settings:
    """What must be equal on all ranks. Times are in seconds."""

    max_epochs: int | None
    max_steps: int | None
    max_time: float | None
    accumulate_grad_batches: int
    global_batch_size: int | None
    validate_every: Cadence
    log_every: Cadence
    checkpoint_every: Cadence
    keep_checkpoints: int
    num_sanity_val_steps: int
    limit_train_batches: int | float | None
    limit_val_batches: int | float | None
    precision: str
    gradient_clip_norm: float | None
    on_nonfinite: str
    seed: int | None
    compile: bool | str
    timeout: float

    @classmethod
    def read(cls, given: Any) -> Settings:
        """Take each setting from the attribute of its name."""
        settings = cls(
            max_epochs=_optional_count(given, "max_epochs", 0),
            max_steps=_optional_count(given, "max_steps", 0),
            max_time=None if given.max_time is None else parse_seconds("max_time", given.max_time),
            accumulate_grad_batches=count(given, "accumulate_grad_batches", 1),
            global_batch_size=_optional_count(given, "global_batch_size", 1),
            validate_every=Cadence.parse("validate_every", given.validate_every),
            log_every=Cadence.parse("log_every", given.log_every),
            checkpoint_every=Cadence.parse("checkpoint_every", given.checkpoint_every),
            keep_checkpoints=count(given, "keep_checkpoints", 1),
            num_sanity_val_steps=count(given, "num_sanity_val_steps", -1),
            limit_train_batches=_limit(given, "limit_train_batches"),
            limit_val_batches=_limit(given, "limit_val_batches"),
            precision=choice(given, "precision", ("fp32", "bf16", "fp16")),
            gradient_clip_norm=_clip_norm(given.gradient_clip_norm),
            on_nonfinite=choice(given, "on_nonfinite", ("raise", "skip")),
            seed=_optional_count(given, "seed", 0),
            compile=choice(given, "compile", (False, True, *COMPILE_MODES)),
            timeout=parse_seconds("timeout", given.timeout),
        )
        if settings.global_batch_size and settings.accumulate_grad_batches > 1:
            raise UsageError(
                "Both global_batch_size and accumulate_grad_batches are set, and each would decide "
                "the size of a step. Keep one of them."
            )
        return settings

    def plain(self) -> dict[str, Any]:
        """The settings as values that JSON and a checkpoint can hold."""
        values = {field.name: getattr(self, field.name) for field in fields(self)}
        return {name: str(value) if isinstance(value, Cadence) else value for name, value in values.items()}


def count(given: Any, name: str, least: int) -> int:
    value = getattr(given, name)
    if isinstance(value, bool) or not isinstance(value, Integral) or int(value) < least:
        raise UsageError(f"{name} is {value!r}; expected a whole number of {least} or more.")
    return int(value)


def choice(given: Any, name: str, choices: tuple[Any, ...]) -> Any:
    value = getattr(given, name)
    if value not in choices:
        raise UsageError(f"{name} is {value!r}; expected one of {', '.join(map(repr, choices))}.")
    return value


def _optional_count(given: Any, name: str, least: int) -> int | None:
    return None if getattr(given, name) is None else count(given, name, least)


def _limit(given: Any, name: str) -> int | float | None:
    value = getattr(given, name)
    if not isinstance(value, float):
        return _optional_count(given, name, 0)
    if not 0 <= value <= 1:
        raise UsageError(f"{name} is {value!r}; expected a share from 0.0 to 1.0, or a count of batches as an int.")
    return float(value)


def _clip_norm(value: Any) -> float | None:
    if value is None:
        return None
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < float(value) < math.inf:
        raise UsageError(f"gradient_clip_norm is {value!r}; expected a number above 0, or None for no clipping.")
    return float(value)
