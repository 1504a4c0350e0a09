"""How often something happens: "500 steps", "0.25 epoch", "30 min", or a list of those."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass
from fractions import Fraction

from dtrainer.errors import UsageError
from dtrainer.state import TrainingState

_AMOUNT_AND_UNIT = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]+)\s*")
_SECONDS_PER_UNIT = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


@dataclass(frozen=True)
class Interval:
    """Any number of periods in steps, epochs and seconds. It is due whenever one of them is; with none, never."""

    steps: tuple[int, ...] = ()
    epochs: tuple[Fraction, ...] = ()
    seconds: tuple[float, ...] = ()

    @classmethod
    def parse(cls, name: str, value: object) -> Interval:
        """Read the trainer's argument `name`, whose `value` is a text, a list of texts or None."""
        if value is None:
            return cls()
        steps, epochs, seconds = [], [], []
        for text in value if isinstance(value, list | tuple) else [value]:
            amount, unit = _split(text)
            if unit in ("step", "steps") and amount.denominator == 1:
                steps.append(int(amount))
            elif unit in ("epoch", "epochs"):
                epochs.append(amount)
            elif unit in _SECONDS_PER_UNIT:
                seconds.append(float(amount * _SECONDS_PER_UNIT[unit]))
            else:
                raise UsageError(
                    f"{name} is {text!r}; expected an amount above 0 with its unit, such as "
                    '"500 steps", "2 epochs", "0.25 epoch" or "30 min", a list of them, or None for never.'
                )
        return cls(tuple(steps), tuple(epochs), tuple(seconds))

    def __bool__(self) -> bool:
        return bool(self.steps or self.epochs or self.seconds)

    def __str__(self) -> str:
        """The form that checkpoints and `launches.jsonl` store, such as "1 epochs, 900 s". It must not change."""
        periods = {"steps": self.steps, "epochs": self.epochs, "s": self.seconds}
        return ", ".join(f"{float(amount):g} {unit}" for unit in periods for amount in periods[unit]) or "never"

    @functools.cached_property
    def has_epoch_fraction(self) -> bool:
        return any(period.denominator > 1 for period in self.epochs)

    def is_due(self, state: TrainingState, step_batches: int, epoch_length: int | None, waited_s: float) -> bool:
        """Return whether a period ends with the step that was just made.

        Args:
            state: The state after that step.
            step_batches: How many batches that step had, over all ranks.
            epoch_length: How many batches the epoch has, if that is known.
            waited_s: The time since the thing was last done.
        """
        # Plain loops, since this runs three times in every step and generators are slower.
        for period in self.steps:
            if state.step % period == 0:
                return True
        for period_s in self.seconds:
            if waited_s >= period_s:
                return True
        if not (state.data_exhausted or self.has_epoch_fraction):
            return False
        return any(_reached_multiple(epochs, state, step_batches, epoch_length or 1) for epochs in self.epochs)


def _reached_multiple(epochs: Fraction, state: TrainingState, step_batches: int, epoch_length: int) -> bool:
    """Return whether the step reached or passed a multiple of `epochs`, counting batches from the run's start."""
    if epochs.denominator == 1 and not state.data_exhausted:
        return False
    epoch_start = (state.epoch - 1) * epoch_length
    # A stream's len() may be wrong, so the count stays below the epoch's length until the data really ends.
    before = epoch_start + min(state.epoch_batches - step_batches, epoch_length - 1)
    after = epoch_start + (epoch_length if state.data_exhausted else min(state.epoch_batches, epoch_length - 1))
    scale, span = epochs.denominator, epochs.numerator * epoch_length
    return after * scale // span > before * scale // span


def parse_seconds(name: str, text: object) -> float:
    """Read the argument `name`, whose value is a time such as "10 min"."""
    amount, unit = _split(text)
    if unit not in _SECONDS_PER_UNIT:
        raise UsageError(f'{name} is {text!r}; expected a time with its unit: "90 s", "10 min" or "4 h".')
    return float(amount * _SECONDS_PER_UNIT[unit])


def _split(text: object) -> tuple[Fraction, str]:
    """Return the amount and the unit. The unit is empty unless the text is an amount above 0 with a unit."""
    match = _AMOUNT_AND_UNIT.fullmatch(text.lower()) if isinstance(text, str) else None
    amount = Fraction(match[1].replace("_", "")) if match else Fraction(0)
    return amount, match[2] if match and amount else ""


def as_typed(stored: str) -> str:
    """Turn the stored form of an interval into what a user would type: "1 epochs, 900 s" is ["1 epoch", "15 min"]."""
    if stored == "never":
        return "None"
    texts = []
    for period in stored.split(", "):
        number, unit = period.split()
        amount = float(number)
        if unit == "s":
            unit = next((larger for larger in ("h", "min") if amount % _SECONDS_PER_UNIT[larger] == 0), "s")
            amount /= _SECONDS_PER_UNIT[unit]
        elif amount <= 1:
            unit = unit.removesuffix("s")
        texts.append(f'"{amount:.12g} {unit}"')
    return texts[0] if len(texts) == 1 else f"[{', '.join(texts)}]"
