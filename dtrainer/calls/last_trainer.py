"""Lets `model.trainer` and `trainer.model` both work after a call, without a reference cycle.

Python frees a cycle only when its garbage collector next runs. Until then, a loop over models would keep the earlier
ones in memory, with their optimizers.
"""

from __future__ import annotations

import weakref
from typing import Any

from dtrainer.module import Module
from dtrainer.trainer_view import TrainerView


class LastTrainer:
    """A model's reference to its trainer. It keeps the trainer's `__dict__` alive, but not the trainer's model."""

    def __init__(self, trainer: Any) -> None:
        self._trainer, self._class, self._dict = weakref.ref(trainer), type(trainer), vars(trainer)

    def __call__(self, model: Module) -> TrainerView:
        """Return the trainer. If nothing else has kept it, make it again from its `__dict__`."""
        trainer = self._trainer()
        if trainer is None:
            trainer = object.__new__(self._class)
            trainer.__dict__, trainer._model, trainer._datamodule = self._dict, model, None
            self._trainer = weakref.ref(trainer)
        return trainer
