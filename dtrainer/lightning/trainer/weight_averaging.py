"""Gives Lightning's `StochasticWeightAveraging` the hook calls that a resumed run would otherwise skip."""

from __future__ import annotations

from dtrainer.lightning.trainer.attributes import LightningAttributes


def resume_inside_epoch(trainer: LightningAttributes) -> None:
    """Call the callback's `on_train_epoch_start`, although the epoch has already started.

    In that hook it restores its scheduler and its count of averaged models, and sets up the extra epoch that updates
    BatchNorm. A second call does not average the weights again. It does reset BatchNorm's statistics, so the buffers
    are put back.
    """
    module = trainer.lightning_module
    for callback in trainer._swa_callbacks:
        before = {name: buffer.clone() for name, buffer in module.named_buffers()}
        callback.on_train_epoch_start(trainer, module)
        for name, buffer in module.named_buffers():
            buffer.detach().copy_(before[name])


def resume_after_last_epoch(trainer: LightningAttributes) -> None:
    """Call the callback's `on_train_end`, although no step was left. It copies the averaged weights into the module."""
    for callback in trainer._swa_callbacks:
        if trainer.current_epoch and trainer.current_epoch - 1 == callback.swa_end:
            callback.on_train_end(trainer, trainer.lightning_module)
