"""What the built-in loggers share: a library that is imported late, and its object."""

from __future__ import annotations

import importlib
import importlib.util
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from dtrainer.loggers.base import Logger, RunInfo
from dtrainer.metrics.recorder import ROW_LABELS

START_TIMEOUT_S = 120.0


class LibraryLogger(Logger, ABC):
    """A logger that writes through one object of an optional library."""

    def __init__(self, extra: str, module: str) -> None:
        """`extra` is also the name of the library's package; `module` is what rank 0 imports."""
        if importlib.util.find_spec(extra) is None:
            raise ModuleNotFoundError(
                f"{type(self).__name__} needs the package {extra}, which is not installed. "
                f"Install dtrainer's {extra} extra: in its source folder, run pip install '.[{extra}]'.",
                name=extra,
            )
        self._module = module
        self._native: Any = None
        self._starting: threading.Event | None = None

    @property
    def native(self) -> Any:
        """The library's own object, on rank 0 while `fit`, `validate` or `test` runs.

        Waits until the logger has started. `None` on other ranks, between calls, and if the start failed.
        """
        starting = self._starting
        if starting is not None and not starting.wait(START_TIMEOUT_S):
            starting.set()  # Training waits once, not at every use.
            warnings.warn(
                f"{type(self).__name__} has not started after {START_TIMEOUT_S:g} s, so its `native` is "
                "None until it does. Check the connection and the login.",
                stacklevel=2,
            )
        return self._native

    def prepare(self) -> None:
        # An import on the logger's thread could draw from the seeded generators in the middle of a step,
        # or hold an import lock just as a loader forks its workers.
        importlib.import_module(self._module)
        self._starting = threading.Event()

    def start(self, run: RunInfo) -> None:
        try:
            self._native = self._open(run)
        finally:
            if self._starting is not None:
                self._starting.set()
                self._starting = None

    def log_row(self, row: Mapping[str, Any]) -> None:
        values = {_series_name(name, row["phase"]): value for name, value in row.items() if name not in ROW_LABELS}
        if row["phase"] == "train":
            values["epoch"] = row["epoch"]
        self._write(values, row["step"], row["time"])

    def close(self) -> None:
        native, self._native = self._native, None
        if native is not None:
            self._finish(native)

    @abstractmethod
    def _open(self, run: RunInfo) -> Any:
        """Open or go on with the library's run, and return the object that `native` gives."""

    @abstractmethod
    def _write(self, values: dict[str, float], step: int, time_s: float) -> None: ...

    @abstractmethod
    def _finish(self, native: Any) -> None: ...


def _series_name(name: str, phase: str) -> str:
    """The libraries know no phases, so `loss` in a validation row must not join the training's `loss`."""
    if phase == "train" or phase in re.split("[^a-z]", name.lower()):
        return name
    return f"{phase}/{name}"
