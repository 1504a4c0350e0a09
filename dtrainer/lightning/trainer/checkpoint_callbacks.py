"""Calls `ModelCheckpoint` and its kind during training."""

from __future__ import annotations

import functools
from typing import Any

from dtrainer.lightning.support import base_class
from dtrainer.lightning.trainer import internals
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.results import Results


class CheckpointCallbacks:
    """They come last in each event, so that a resume from their file has nothing of that event left to do.

    A `ModelCheckpoint` may find only a score of an earlier step. It then ranks nothing, and waits for the next score.

    Attributes:
        waiting: The `state_key` of each callback that is waiting.
    """

    def __init__(self, trainer: LightningAttributes, results: Results) -> None:
        self._trainer, self._results = trainer, results
        self.waiting: set[str] = set()
        self._known_callbacks: list[Any] = []
        self._callbacks: list[tuple[Any, bool]] = []

    def call(self, hook: str, *arguments: Any) -> None:
        trainer = self._trainer
        if trainer.callbacks != self._known_callbacks:
            self._known_callbacks = list(trainer.callbacks)
            self._callbacks = [(each, _ranks_steps(each)) for each in trainer.checkpoint_callbacks]
        for callback, ranks_steps in self._callbacks:
            if not ranks_steps:
                getattr(callback, hook)(trainer, trainer.lightning_module, *arguments)
                continue
            with internals.ranking_only_if(callback, functools.partial(self._may_rank, callback)):
                getattr(callback, hook)(trainer, trainer.lightning_module, *arguments)
            is_waiting = hook != "on_train_batch_end" and callback.state_key in self.waiting
            if is_waiting and self._may_rank(callback, {}):
                internals.rank_and_save(callback, trainer)

    def _may_rank(self, callback: Any, metrics: dict[str, Any]) -> bool:
        """This also gives `metrics` the same values on all ranks, so that all choose the same file name."""
        trainer = self._trainer
        self._results.reduce_step()
        self._results.modes.check(trainer, trainer.callback_metrics)
        own = {name: value for name, value in trainer.callback_metrics.items() if name not in ("epoch", "step")}
        is_outdated, shared = trainer.strategy.broadcast((self._results.is_outdated(callback.monitor), own))
        metrics.update(shared)
        (self.waiting.add if is_outdated else self.waiting.discard)(callback.state_key)
        return not is_outdated


def _ranks_steps(callback: Any) -> bool:
    return bool(base_class(callback, "ModelCheckpoint")) and callback.monitor is not None
