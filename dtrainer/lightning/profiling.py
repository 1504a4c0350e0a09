"""Tells one of Lightning's profilers what the trainer is doing, under the names that Lightning uses."""

from __future__ import annotations

from contextlib import AbstractContextManager, nullcontext
from typing import Any

from dtrainer.lightning.support import base_class

_NOTHING = nullcontext()


class Profiling:
    """With None for the profiler, each method does nothing."""

    def __init__(self, profiler: Any) -> None:
        self._profiler = profiler
        self._started: list[str] = []

    def action(self, name: str) -> AbstractContextManager[Any]:
        return _NOTHING if self._profiler is None else self._profiler.profile(name)

    def hook(self, owner: Any, name: str) -> AbstractContextManager[Any]:
        if self._profiler is None:
            return _NOTHING
        if base_class(owner, "Callback"):
            return self.action(f"[Callback]{owner.state_key}.{name}")
        return self.action(f"[LightningModule]{type(owner).__name__}.{name}")

    def start(self, name: str) -> None:
        """For an action that begins and ends in different hooks."""
        if self._profiler is not None and name not in self._started:
            self._started.append(name)
            self._profiler.start(name)

    def stop(self, *names: str) -> None:
        """Stop those that have been started, the latest first. Without names, stop all."""
        for name in [each for each in reversed(self._started) if each in names or not names]:
            self._started.remove(name)
            self._profiler.stop(name)
