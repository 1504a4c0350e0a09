"""Chooses the metric by which runs are compared, and finds each run's best value of it."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass

from dtrainer.metrics.modes import mode_of_name
from dtrainer.report.curves import Curve
from dtrainer.report.runs import RunHistory


@dataclass(frozen=True)
class Scores:
    metric: str
    mode: str
    best: list[float | None]
    """For each run. It is None if the run has no finite value of the metric."""

    def is_winner(self, index: int) -> bool:
        """Runs with equal scores all win. A run that has no rival does not."""
        scores = [each for each in self.best if each is not None]
        return len(scores) > 1 and self.best[index] == (min if self.mode == "min" else max)(scores)


def compare(runs: Sequence[RunHistory]) -> Scores | None:
    """Use the metric that most runs monitor, else val_loss, else the first well-known one of the validation."""
    monitored = Counter(name for run in runs if (name := _monitor(run).get("name")))
    validated = [name for run in runs for phase, name in run.curves if phase == "val" and not name.startswith("sys/")]
    for metric in dict.fromkeys([*(name for name, _ in monitored.most_common()), "val_loss", *validated]):
        mode = _mode(runs, metric)
        if mode and any(_curve(run, metric) for run in runs):
            return Scores(metric, mode, [_best(run, metric, mode) for run in runs])
    return None


def _monitor(run: RunHistory) -> dict[str, str | None]:
    return run.launches[-1].get("monitor", {}) if run.launches else {}


def _curve(run: RunHistory, metric: str) -> Curve | None:
    curve = run.curves.get(("val", metric)) or run.curves.get(("train", metric))
    return curve if curve and len(curve.values) else None


def _at_best_checkpoint(run: RunHistory, metric: str) -> float | None:
    curve = _curve(run, metric)
    if curve is None or _monitor(run).get("name") != metric:
        return None
    return next(map(float, curve.values[curve.steps == run.best_step]), None)


def _mode(runs: Sequence[RunHistory], metric: str) -> str | None:
    """A launch is recorded before torchmetrics tells the mode. The best checkpoint's score then shows it."""
    for run in runs:
        curve, kept = _curve(run, metric), _at_best_checkpoint(run, metric)
        if curve and (kept == curve.values.min()) != (kept == curve.values.max()):
            return "min" if kept == curve.values.min() else "max"
    recorded = [_monitor(run).get("mode") for run in runs if _monitor(run).get("name") == metric]
    return next(filter(None, recorded), None) or mode_of_name(metric)


def _best(run: RunHistory, metric: str, mode: str) -> float | None:
    """The best checkpoint's score comes first, since other rows may be of other data or of a later `validate`."""
    if (curve := _curve(run, metric)) is None:
        return None
    kept = _at_best_checkpoint(run, metric)
    if kept is not None:
        return kept
    return float(curve.values.min() if mode == "min" else curve.values.max())
