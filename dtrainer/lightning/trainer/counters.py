"""Where a run is, as Lightning counts: epochs from 0, and batches for each rank."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

_BATCHES = "epoch_loop.batch_progress"
_AUTOMATIC = "epoch_loop.automatic_optimization.optim_progress"
_MANUAL = "epoch_loop.manual_optimization.optim_step_progress"
_STAGES = ("ready", "started", "processed", "completed")


@dataclass
class Counters:
    """They are equal on all ranks. A .ckpt file has them under "loops", in the form that Lightning resumes from."""

    epoch: int = 0
    global_step: int = 0
    """The calls of any optimizer's `step`."""
    steps: int = 0
    """dtrainer's steps, which are the x axis of the loggers."""
    batches: int = 0
    """In those steps."""
    epoch_batches: int = 0
    """In those steps of the current epoch, or 0 between two epochs."""
    is_last_batch: bool = False

    def as_loops(self, has_ended_epoch: bool, loader_states: list[Any]) -> dict[str, Any]:
        """With `has_ended_epoch`, `on_train_epoch_end` has been called, and `epoch` has not yet been raised."""
        completed = self.epoch + has_ended_epoch
        in_epoch = 0 if has_ended_epoch else self.epoch_batches
        started = completed + bool(in_epoch)
        epochs = {"ready": started, "started": started, "processed": completed, "completed": completed}
        updates = {"ready": self.global_step, "completed": self.global_step}
        none = dict.fromkeys(updates, 0)
        zero_grads = dict.fromkeys(("total", "current"), none | {"started": 0})
        fit_loop = {
            "state_dict": {"combined_loader": loader_states} if loader_states else {},
            "epoch_progress": {"total": epochs, "current": dict(epochs)},
            "epoch_loop.state_dict": {"_batches_that_stepped": self.steps},
            _BATCHES: {
                "total": dict.fromkeys(_STAGES, self.batches),
                "current": dict.fromkeys(_STAGES, in_epoch),
                "is_last_batch": bool(in_epoch) and self.is_last_batch,
            },
            _AUTOMATIC: {"optimizer": {"step": {"total": updates, "current": none}, "zero_grad": zero_grads}},
            _MANUAL: {"total": updates, "current": none},
        }
        return {"fit_loop": fit_loop, "validate_loop": {}, "test_loop": {}, "predict_loop": {}}

    @classmethod
    def from_loops(cls, loops: Mapping[str, Any] | None, is_automatic: bool) -> Counters:
        """Read the "loops" that either trainer wrote. An epoch that has had its last batch counts as ended."""
        if not loops:
            return cls()
        fit_loop = loops["fit_loop"]
        epochs, batches = fit_loop["epoch_progress"]["current"], fit_loop[_BATCHES]
        updates = fit_loop[_AUTOMATIC]["optimizer"]["step"] if is_automatic else fit_loop[_MANUAL]
        in_epoch = batches["current"]["processed"] if epochs["started"] > epochs["processed"] else 0
        is_at_end = bool(in_epoch) and batches["is_last_batch"]
        global_step, total_batches = updates["total"]["completed"], batches["total"]["processed"]
        return cls(
            epoch=epochs["processed"] + is_at_end,
            global_step=global_step,
            steps=global_step if is_automatic else total_batches,
            batches=total_batches,
            epoch_batches=0 if is_at_end else in_epoch,
        )
