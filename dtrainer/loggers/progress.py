"""What rank 0 shows on stderr: bars on a terminal or in a notebook, and plain lines in a file."""

from __future__ import annotations

import contextlib
import io
import math
import os
import re
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tqdm import tqdm

from dtrainer.loggers.notebook import NotebookBars, is_in_notebook
from dtrainer.metrics.rows import ROW_LABELS
from dtrainer.redaction import redact_message

_SECONDS_BETWEEN_LINES, _SECONDS_BETWEEN_DRAWS = 5.0, 0.25
_MAX_PRINTED = 40
_NOT_PRINTED = re.compile(r"sys/|lr/\d+/\d+$")
_WITH_TOTAL = "{desc} {percentage:3.0f}%|{bar}| {n_fmt}/{total_fmt} [{elapsed}<{remaining}{postfix}]"
_WITHOUT_TOTAL = "{desc} {n_fmt} [{elapsed}{postfix}]"


class _Bar(tqdm):
    # tqdm would otherwise leave a thread and a semaphore behind.
    monitor_interval = 0
    _lock = threading.RLock()


class _NotebookBar(_Bar):
    """tqdm counts and formats, and `NotebookBars` draws."""

    def __init__(self, bars: NotebookBars, **options: Any) -> None:
        self._bars = bars
        super().__init__(file=io.StringIO(), **options)

    def display(self, msg: str | None = None, pos: int | None = None) -> None:
        if msg == "":  # That is how tqdm erases a bar.
            self._bars.remove(id(self))
        else:
            self._bars.show(id(self), str(self), self.n, self.total)


class _Stderr:
    """`sys.stderr` without its errors, since a run whose terminal or pipe has closed must still save."""

    def write(self, text: str) -> None:
        with contextlib.suppress(OSError):
            sys.stderr.write(text)
            sys.stderr.flush()

    def flush(self) -> None:
        pass

    def __getattr__(self, name: str) -> Any:
        return getattr(sys.stderr, name)


class EvaluationProgress:
    """Counts the batches of one evaluation, over all its loaders and ranks."""

    def __init__(self, bar: _Bar | None, total: int | None) -> None:
        self.batches, self.total, self._bar = 0, total, bar

    def advance_to(self, count: int) -> None:
        if self._bar is not None:
            self._bar.update(min(count, self.total or count) - self._bar.n)
        self.batches = count


class Progress:
    """Every rank has one, and only rank 0's prints.

    Args:
        is_main: Whether this is rank 0.
        enabled: The trainer's `progress` argument.
    """

    def __init__(self, is_main: bool, enabled: bool) -> None:
        self._is_main, self._is_enabled = is_main, is_main and enabled
        self._out: Any = _Stderr()
        self._notebook = NotebookBars() if is_in_notebook() else None
        self._draws_bars = self._is_enabled and (self._notebook is not None or sys.stderr.isatty())
        self._bar: _Bar | None = None
        self._total: int | None = None
        self._first_step, self._start_s, self._line_s = 0, 0.0, -math.inf

    def notice(self, text: str) -> None:
        """Print something that the user must see, even with `progress=False`."""
        if self._is_main:
            _Bar.write(redact_message(text), file=self._out)

    def info(self, text: str) -> None:
        """Print something that `progress=False` hides."""
        if self._is_enabled:
            self.notice(text)

    @contextlib.contextmanager
    def training(self, step: int, total: int | None) -> Iterator[None]:
        """Show a bar that counts the run's steps, from `step` to `total`."""
        self._total, self._first_step, self._start_s = total, step, time.monotonic()
        self._bar = self._make_bar("Training", total, initial=step, leave=True)
        try:
            yield
        finally:
            bar, self._bar = self._bar, None
            if bar is not None:
                bar.close()

    def start_epoch(self, epoch: int, max_epochs: int | None) -> None:
        if self._bar is not None:
            self._bar.set_description_str(f"Epoch {epoch}" + (f"/{max_epochs}" if max_epochs else ""), refresh=False)

    def step(self) -> None:
        if self._bar is not None:
            self._bar.update()

    def complete(self) -> None:
        """Fill the bar when the run has reached its limit. The total was an estimate, if a stream's len() was wrong."""
        if self._bar is not None:
            self._bar.total = self._bar.n

    def show_row(self, row: Mapping[str, Any]) -> None:
        """Print a row. Regular training rows go into the bar or, without a bar, get a line every few seconds."""
        if not self._is_enabled:
            return
        step = row["step"]
        if "sys/samples_per_s" not in row:
            self.notice(f"{row['phase']:<5} step {step}  epoch {row['epoch']}  {_format_metrics(row)}".rstrip())
            return
        speed = f"{tqdm.format_sizeof(row['sys/samples_per_s'])} samples/s"
        if self._bar is not None:
            self._bar.set_postfix_str(", ".join(filter(None, (self._format_for_bar(row), speed))), refresh=False)
        elif time.monotonic() - self._line_s >= _SECONDS_BETWEEN_LINES or step == self._total:
            self._line_s = time.monotonic()
            count = f"{step}/{self._total}" if self._total else step
            self.notice(
                f"train step {count}  epoch {row['epoch']}  {_format_metrics(row)}  {speed}{self._time_left(step)}"
            )

    @contextlib.contextmanager
    def evaluation(self, label: str, total: int | None, leave: bool) -> Iterator[EvaluationProgress]:
        """Show a bar that counts an evaluation's batches. With `leave`, the bar or a line remains afterwards."""
        bar = self._make_bar(label, total, leave=leave)
        shown = EvaluationProgress(bar, total)
        try:
            yield shown
            if bar is not None:
                bar.n, bar.total = shown.batches, total and shown.batches
            elif leave:
                self.info(f"{label}: {shown.batches}" + (f"/{shown.batches}" if total else " batches"))
        finally:
            if bar is not None:
                bar.close()

    def _format_for_bar(self, row: Mapping[str, Any]) -> str:
        losses = "/".join(f"{value:.4g}" for name, value in row.items() if name.startswith("train_loss"))
        return losses and f"loss {losses}"

    def _time_left(self, step: int) -> str:
        if not self._total or not self._first_step < step < self._total:
            return ""
        step_s = (time.monotonic() - self._start_s) / (step - self._first_step)
        return f"  {tqdm.format_interval(step_s * (self._total - step))} left"

    def _make_bar(self, label: str, total: int | None, **options: Any) -> _Bar | None:
        if not self._draws_bars:
            return None
        layout = _WITH_TOTAL if total else _WITHOUT_TOTAL
        options |= {"desc": label, "total": total, "miniters": 1, "mininterval": _SECONDS_BETWEEN_DRAWS}
        if self._notebook:
            return _NotebookBar(self._notebook, bar_format=layout.replace("|{bar}|", ""), **options)
        # A pseudo-terminal may report a size of 0, in which tqdm would draw nothing.
        size = {"dynamic_ncols": True} if _has_size() else {"ncols": 79, "nrows": 24}
        return _Bar(file=self._out, bar_format=layout, **size, **options)


class HostedProgress(Progress):
    """Shows the values of a host, which has its own logs, in place of the rows' metrics.

    Args:
        values: Returns the host's newest values of evaluation if it is given True, and otherwise those of training.
    """

    def __init__(self, is_main: bool, enabled: bool, values: Callable[[bool], Mapping[str, float]]) -> None:
        super().__init__(is_main, enabled)
        self._values = values
        self._training_row: Mapping[str, Any] | None = None

    def show_row(self, row: Mapping[str, Any]) -> None:
        """A bar has the newest values of both phases. A line has only those of its own phase."""
        if "sys/samples_per_s" in row:
            self._training_row = row
        if not self._is_enabled or self._training_row is None:
            return
        if self._bar is not None:
            super().show_row({**self._newest_training_row(self._training_row), **self._values(True)})
        elif row["phase"] == "train":
            super().show_row(self._newest_training_row(self._training_row))
        elif scores := self._values(True):
            super().show_row({**scores, **{name: row[name] for name in ROW_LABELS}})

    def _newest_training_row(self, last: Mapping[str, Any]) -> dict[str, Any]:
        """Return that row's step and speed, with the host's newest training values or, if it has none, the loss."""
        losses = {name: value for name, value in last.items() if name.startswith("train_loss")}
        labels = {name: last[name] for name in (*ROW_LABELS, "sys/samples_per_s")}
        return {**(self._values(False) or losses), **labels}

    def _format_for_bar(self, row: Mapping[str, Any]) -> str:
        return _format_metrics(row)


def _has_size() -> bool:
    try:
        return all(os.get_terminal_size(sys.stderr.fileno()))
    except OSError:
        return False


def _format_metrics(row: Mapping[str, Any]) -> str:
    shown = {name: value for name, value in row.items() if name not in ROW_LABELS and not _NOT_PRINTED.match(name)}
    texts = [f"{name if name.isprintable() else ascii(name)} {value:.4g}" for name, value in shown.items()]
    more = len(texts) - _MAX_PRINTED
    return "  ".join([*texts[:_MAX_PRINTED], f"and {more:,} more"] if more > 0 else texts)
