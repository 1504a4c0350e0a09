"""A trace of chosen steps, by the torch profiler."""

from __future__ import annotations

from pathlib import Path
from typing import Any

import torch

from dtrainer.callbacks.base import Callback, TrainerView
from dtrainer.settings import count


class Profiler(Callback):
    """Traces `steps` steps on rank 0, from `first_step` on, into `profile-step-<first>.json` in the run folder."""

    def __init__(self, first_step: int = 10, steps: int = 3, *, with_stack: bool = False) -> None:
        self.first_step, self.steps, self.with_stack = first_step, steps, with_stack
        count(self, "first_step", 1)
        count(self, "steps", 1)
        self._profile: Any = None
        self._began_at = 0

    def on_fit_start(self, trainer: TrainerView) -> None:
        self.on_step_end(trainer)

    def on_step_end(self, trainer: TrainerView) -> None:
        if not 0 <= trainer.step + 1 - self.first_step < self.steps:
            self.on_fit_end(trainer)
        elif self._profile is None and trainer.world.is_main:
            self._profile = torch.profiler.profile(record_shapes=True, with_stack=self.with_stack)
            self._began_at = trainer.step + 1
            self._profile.start()

    def on_fit_end(self, trainer: TrainerView) -> None:
        profile, self._profile = self._profile, None
        if profile is not None:
            profile.stop()
            if trainer.step >= self._began_at:
                path = Path(trainer.run_dir).expanduser() / f"profile-step-{self._began_at:08d}.json"
                profile.export_chrome_trace(str(path))

    def on_exception(self, trainer: TrainerView, error: BaseException) -> None:
        self.on_fit_end(trainer)
