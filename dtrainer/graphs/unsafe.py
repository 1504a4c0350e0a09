"""Why a step cannot be replayed, and which line of the user's code causes that."""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from types import FrameType
from typing import Literal

import numpy as np
import torch

from dtrainer import _compat, devices

Line = tuple[str, int]
"""A file, and the number of a line in it."""
Owner = Literal["python", "torch", "dtrainer", "library", "user"]

COMMUNICATES = "communicates with other ranks"
"""The other ranks do not rehearse at the same time, so this must never go ahead."""
_PACKAGE = os.path.dirname(os.path.dirname(__file__))
_OWN_MODELS = tuple(os.path.join(_PACKAGE, name) for name in ("recipes", "cli"))


class Unsafe(BaseException):
    """It is raised through the user's code, so it is no `Exception`, which that code might catch.

    Args:
        reason: Continues a sentence that begins with the step method's name.
    """

    def __init__(self, reason: str, line: Line | None = None) -> None:
        super().__init__(reason if line is None else f"{reason} ({os.path.basename(line[0])}, line {line[1]})")


def describe_error(error: BaseException) -> str:
    if isinstance(error, torch.OutOfMemoryError):
        return "the GPU has too little free memory"
    return f"{type(error).__name__}: {error!s:.200}"


@functools.cache
def owner_of(file: str) -> Owner:
    def is_in(*folders: str) -> bool:
        return file.startswith(tuple(folder + os.sep for folder in folders))

    if is_in(*torch.__path__, *np.__path__) or file == devices.gpu_module_file():
        return "torch"
    if is_in(_PACKAGE):
        return "library" if is_in(*_OWN_MODELS) else "dtrainer"
    if "site-packages" in file or "dist-packages" in file:
        return "library"
    return "python" if file.startswith("<frozen") or is_in(sysconfig.get_path("stdlib")) else "user"


def is_model_code(file: str) -> bool:
    return owner_of(file) in ("library", "user")


def best_line(lines: Iterable[Line]) -> Line | None:
    """Return the first that is the user's own or, without one, the first that is a library's."""
    lines = [line for line in lines if is_model_code(line[0])]
    return next((line for line in lines if owner_of(line[0]) == "user"), lines[0] if lines else None)


class Stopper:
    """Ends a rehearsal from inside the step. `outermost` is the frame that runs the rehearsal."""

    def __init__(self, outermost: FrameType) -> None:
        # A frame or an exception would keep its callers' tensors and graphs alive, in a cycle with this object.
        self._outermost_id = id(outermost)
        self._waiting: tuple[str, Line | None] | None = None

    def line_of(self, frame: FrameType | None) -> Line | None:
        """Return the line of the step that has led to `frame`."""
        lines = []
        while frame is not None and id(frame) != self._outermost_id:
            lines.append((frame.f_code.co_filename, frame.f_lineno))
            frame = frame.f_back
        return best_line(lines)

    def stop(self, reason: str, line: Line | None) -> None:
        """A backward pass is left to finish, since not every device survives an exception in the autograd engine."""
        self._waiting = self._waiting or (reason, line)
        if reason == COMMUNICATES or not _compat.is_in_backward():
            self.raise_if_stopped()

    @contextmanager
    def stopping_on_errors(self) -> Iterator[None]:
        """For the code that watches the step. The step might catch its errors, and go on unwatched."""
        try:
            yield
        except Exception as error:
            self.stop(f"could not be watched: {describe_error(error)}", None)

    def raise_if_stopped(self) -> None:
        if self._waiting:
            raise Unsafe(*self._waiting)
