"""The base class of the TensorBoard, MLflow and Weights & Biases loggers."""

from __future__ import annotations

import importlib
import importlib.util
import io
import re
import threading
import warnings
from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any

from dtrainer.loggers.base import Logger, RunInfo, Status
from dtrainer.metrics.media import Media
from dtrainer.metrics.rows import ROW_LABELS

START_TIMEOUT_S = 120.0


class LibraryLogger(Logger, ABC):
    """A logger that writes through an optional third-party library.

    This class imports the library only when it is needed, names the metrics, and exposes the library's own object as
    `native`. A subclass implements `_open`, `_write`, `_write_text`, `_write_image` and `_finish`.

    Args:
        extra: The name of the library's package, which is also the name of the dtrainer extra that installs it.
        module: The module that `prepare` imports.
    """

    def __init__(self, extra: str, module: str) -> None:
        if importlib.util.find_spec(extra) is None:
            raise ModuleNotFoundError(
                f"{type(self).__name__} needs the package {extra}, which is not installed. "
                f"Install dtrainer's {extra} extra: in its source folder, run pip install '.[{extra}]'.",
                name=extra,
            )
        self._module = module
        self._native: Any = None
        self._status: Status = "finished"
        self._start_finished: threading.Event | None = None  # Not None between `prepare` and the end of `start`.

    @property
    def native(self) -> Any:
        """The library's own object, for logging images, tables and the like.

        Reading it waits until the logger has started, for 120 s at most. It is None on ranks other than 0, outside
        `fit`, `validate` and `test`, and if the logger failed to start.
        """
        start_finished = self._start_finished
        if start_finished is not None and not start_finished.wait(START_TIMEOUT_S):
            start_finished.set()  # Later uses of `native` do not wait again.
            warnings.warn(
                f"{type(self).__name__} has not started after {START_TIMEOUT_S:g} s, so its `native` is "
                "None until it does. Check the connection and the login.",
                stacklevel=2,
            )
        return self._native

    def prepare(self) -> None:
        # An import on the logger's thread could draw from the global random generators in the middle of a step,
        # or hold an import lock at the moment when a DataLoader forks its workers.
        importlib.import_module(self._module)
        self._start_finished = threading.Event()

    def start(self, run: RunInfo) -> None:
        try:
            self._native = self._open(run)
        finally:
            if self._start_finished is not None:
                self._start_finished.set()
                self._start_finished = None

    def log_row(self, row: Mapping[str, Any]) -> None:
        values = {_series_name(name, row["phase"]): value for name, value in row.items() if name not in ROW_LABELS}
        if row["phase"] == "train":
            values["epoch"] = row["epoch"]
        self._write(values, row["step"], row["time"])

    def log_media(self, item: Media) -> None:
        name = _series_name(item.name, item.phase)
        if item.kind == "text":
            self._write_text(name, item.data.decode(), item.step)
        else:
            from PIL import Image

            self._write_image(name, Image.open(io.BytesIO(item.data)), item.step)

    def log_status(self, status: Status) -> None:
        self._status = status

    def close(self) -> None:
        native, self._native = self._native, None
        if native is not None:
            self._finish(native)

    @abstractmethod
    def _open(self, run: RunInfo) -> Any:
        """Create or reopen the library's run, and return the object for `native`."""

    @abstractmethod
    def _write(self, values: dict[str, float], step: int, time_s: float) -> None:
        """Log the metrics of one row. `time_s` is the Unix time at which the row was made."""

    @abstractmethod
    def _write_text(self, name: str, text: str, step: int) -> None:
        """Log a text so that it is shown as it is."""

    @abstractmethod
    def _write_image(self, name: str, image: Any, step: int) -> None:
        """Log a PIL image."""

    @abstractmethod
    def _finish(self, native: Any) -> None:
        """Flush and close the object that `_open` returned. `self._status` says how the call ended."""


def _series_name(name: str, phase: str) -> str:
    """Prefix a validation or test metric with its phase, unless its name already has that word in it.

    The libraries have no phases, so `loss` in a validation row would otherwise be drawn into the training curve.
    It becomes `val/loss`, while `val_loss` stays as it is.
    """
    if phase == "train" or phase in re.split("[^a-z]", name.lower()):
        return name
    return f"{phase}/{name}"
