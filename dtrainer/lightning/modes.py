"""Refuses a callback or a scheduler that would take its metric's worst value for the best."""

from __future__ import annotations

import re
from collections.abc import Container, Iterable, Iterator
from typing import Any

from torch.optim.lr_scheduler import ReduceLROnPlateau

from dtrainer.distributed import World
from dtrainer.lightning.support import base_class
from dtrainer.metrics.modes import refuse_wrong_mode

_SUFFIXES = re.compile(r"(_step|_epoch)?(/(dataloader_idx_)?\d+)?$")
"""What the trainer may add to a logged name."""


class ModeCheck:
    """`mode="min"` is the default of Lightning's callbacks and of `ReduceLROnPlateau`, so nobody may have chosen it.

    Another mode would change Lightning's results unasked. So where that one is wrong, the run ends with an error.
    """

    def __init__(self, world: World) -> None:
        self._world = world
        self._higher_is_better: dict[str, bool | None] = {}
        self._checked: set[tuple[str, str, str]] = set()

    def note(self, name: str, metric: Any) -> None:
        """Learn the direction of a logged torchmetrics object. A collection has no name."""
        for each, member in [(name, metric)] if name else metric.items(copy_state=False):
            self._higher_is_better[each] = getattr(member, "higher_is_better", None)

    def check(self, trainer: Any, logged: Container[str]) -> None:
        """Every rank must call this before a score is used. They communicate only until each has been logged."""
        unchecked = sorted(set(_monitors(trainer.callbacks, trainer.lr_scheduler_configs)) - self._checked)
        for owner, name, mode in unchecked:
            of_object = self._higher_is_better.get(name, self._higher_is_better.get(_SUFFIXES.sub("", name, count=1)))
            by_rank = self._world.gather((name in logged, of_object))
            if any(is_logged for is_logged, _ in by_rank):
                higher_is_better = next((each for _, each in by_rank if each is not None), None)
                refuse_wrong_mode(owner, name, mode, higher_is_better, may_be_default=True)
                self._checked.add((owner, name, mode))


def _monitors(callbacks: Iterable[Any], scheduler_configs: Iterable[Any]) -> Iterator[tuple[str, str, str]]:
    for callback in callbacks:
        ranks_files = base_class(callback, "ModelCheckpoint") and callback.save_top_k != 0
        if (ranks_files or base_class(callback, "EarlyStopping")) and callback.monitor:
            yield type(callback).__name__, callback.monitor, callback.mode
    for config in scheduler_configs:
        if isinstance(config.scheduler, ReduceLROnPlateau) and config.reduce_on_plateau:
            yield type(config.scheduler).__name__, config.monitor, config.scheduler.mode
