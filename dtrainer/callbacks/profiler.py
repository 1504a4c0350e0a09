"""A trace of chosen steps, made by the PyTorch profiler."""

from __future__ import annotations

import os
from typing import Any

import torch

from dtrainer.callbacks.base import Callback
from dtrainer.config import check_count
from dtrainer.storage.unused_names import unused_name
from dtrainer.trainer_view import TrainerView


class Profiler(Callback):
    """Traces some steps on rank 0, and writes `profile-step-<first step>.json` to the run folder. Perfetto opens it.

    Args:
        first_step: The first step to trace, counted from 1.
        steps: How many steps to trace.
        with_stack: Also record the Python stack of each operation.
    """

    def __init__(self, first_step: int = 10, steps: int = 3, *, with_stack: bool = False) -> None:
        self.first_step, self.steps = check_count("first_step", first_step, 1), check_count("steps", steps, 1)
        self.with_stack = with_stack
        self._profile: Any = None
        self._first_traced = 0
        """Later than `first_step` if the run resumed in the middle of the chosen steps."""

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._before_next_step(trainer)

    def on_step_end(self, trainer: TrainerView) -> None:
        self._before_next_step(trainer)

    def on_fit_end(self, trainer: TrainerView) -> None:
        self._stop(trainer)

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        self._stop(trainer)

    def _before_next_step(self, trainer: TrainerView) -> None:
        next_step = trainer.step + 1
        if not self.first_step <= next_step < self.first_step + self.steps:
            self._stop(trainer)
        elif self._profile is None and trainer.world.is_main:
            self._profile = torch.profiler.profile(record_shapes=True, with_stack=self.with_stack)
            self._first_traced = next_step
            self._profile.start()

    def _stop(self, trainer: TrainerView) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            if trainer.step >= self._first_traced:
                # A launch that repeats the steps keeps the earlier trace.
                stem = trainer.local_dir / f"profile-step-{self._first_traced:08d}"
                profile.export_chrome_trace(unused_name(str(stem), ".json", os.path.exists))
