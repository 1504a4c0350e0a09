"""How much of a run's time went into steps that it has kept, over all its launches."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

TRAINING_ACTIVITIES = ("data", "compute", "ranks")


@dataclass
class Goodput:
    """A launch counts from the start of `fit` to its last training row. The time between launches does not count."""

    trained_s: float = 0.0
    wall_s: float = 0.0
    repeated_steps: int = 0
    """Those that a launch had made after its last checkpoint, as far as its rows tell."""

    def __str__(self) -> str:
        share = min(self.trained_s / max(self.wall_s, 1e-9), 1.0)
        steps = "1 step was" if self.repeated_steps == 1 else f"{self.repeated_steps:,} steps were"
        return f"{share:.0%} of the wall time trained, and {steps} repeated"


class GoodputCount:
    """Adds the rows of the last launch to the totals that it has recorded of the launches before it."""

    def __init__(self, launches: Sequence[Mapping[str, Any]]) -> None:
        last = launches[-1] if launches else {}
        self.total = Goodput(**last.get("earlier", {}))
        self._counted_until = last.get("started", last.get("time", float("inf")))
        self._last_step = 0

    def add(self, row: Mapping[str, Any], is_kept: bool = True) -> None:
        if row.get("phase") != "train" or (row.get("time") or 0) <= self._counted_until:
            return
        self.total.wall_s += row["time"] - self._counted_until
        self._counted_until, self._last_step = row["time"], row["step"]
        if is_kept:
            self.total.trained_s += sum(row.get(f"sys/{name}_s") or 0 for name in TRAINING_ACTIVITIES)

    def resume_from(self, step: int) -> Goodput:
        self.total.repeated_steps += max(self._last_step - step, 0)
        return self.total
