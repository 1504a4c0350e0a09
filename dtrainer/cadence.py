"""How often something happens: "500 steps", "0.25 epoch", "30 min", or a list of those."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fractions import Fraction

from dtrainer.clock import Clock
from dtrainer.errors import UsageError

_AMOUNT = re.compile(r"\s*((?:\d+(?:_\d+)*\.?\d*|\.\d+)(?:e[+-]?\d{1,2})?)\s*([a-z]+)\s*")
_SECONDS = {
    **dict.fromkeys(("s", "sec", "secs", "second", "seconds"), 1),
    **dict.fromkeys(("m", "min", "mins", "minute", "minutes"), 60),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours"), 3600),
    **dict.fromkeys(("d", "day", "days"), 86400),
}


def _split(text: object) -> tuple[Fraction, str]:
    """The amount and its unit, which is empty if the text is no positive amount."""
    match = _AMOUNT.fullmatch(text.lower()) if isinstance(text, str) else None
    amount = Fraction(match[1].replace("_", "")) if match else Fraction(0)
    return amount, match[2] if match and amount else ""


def parse_seconds(name: str, text: object) -> float:
    amount, unit = _split(text)
    if unit not in _SECONDS:
        raise UsageError(f'{name} is {text!r}; expected a time with its unit: "90 s", "10 min" or "4 h".')
    return float(amount * _SECONDS[unit])


@dataclass(frozen=True)
class Cadence:
    steps: tuple[int, ...] = ()
    epochs: tuple[Fraction, ...] = ()
    seconds: tuple[float, ...] = ()

    @classmethod
    def parse(cls, name: str, value: object) -> Cadence:
        texts = [] if value is None else value if isinstance(value, list | tuple) else [value]
        steps, epochs, seconds = [], [], []
        for text in texts:
            amount, unit = _split(text)
            if unit in ("step", "steps") and amount.denominator == 1:
                steps.append(int(amount))
            elif unit in ("epoch", "epochs"):
                epochs.append(amount)
            elif unit in _SECONDS:
                seconds.append(float(amount * _SECONDS[unit]))
            else:
                raise UsageError(
                    f"{name} is {text!r}; expected an amount above 0 with its unit, such as "
                    '"500 steps", "2 epochs", "0.25 epoch" or "30 min", a list of them, or None for never.'
                )
        return cls(tuple(steps), tuple(epochs), tuple(seconds))

    def __bool__(self) -> bool:
        return bool(self.steps or self.epochs or self.seconds)

    def __str__(self) -> str:
        units = {"steps": self.steps, "epochs": self.epochs, "s": self.seconds}
        return ", ".join(f"{float(n):g} {unit}" for unit in units for n in units[unit]) or "never"

    @property
    def splits_epochs(self) -> bool:
        return any(period.denominator > 1 for period in self.epochs)

    def due(self, clock: Clock, stride: int, epoch_batches: int | None, waited_s: float) -> bool:
        """Whether it falls on the step just made, which took `stride` batches."""
        for period in self.steps:
            if clock.step % period == 0:
                return True
        for period_s in self.seconds:
            if waited_s >= period_s:
                return True
        for share in self.epochs:  # noqa: SIM110 (a generator would cost more, at every step)
            if _crossed(share, clock, stride, epoch_batches or 1):
                return True
        return False


def _crossed(period: Fraction, clock: Clock, stride: int, length: int) -> bool:
    # A stated length may be wrong, so only the real end of the data completes an epoch.
    start = (clock.epoch - 1) * length
    before = start + min(clock.batches - stride, length - 1)
    after = start + (length if clock.exhausted else min(clock.batches, length - 1))
    scale, span = period.denominator, period.numerator * length
    return after * scale // span > before * scale // span
