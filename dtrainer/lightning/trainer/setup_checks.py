"""The errors and warnings about a `fit`'s settings and module. Lightning gives most of them too."""

from __future__ import annotations

import math
import warnings
from collections.abc import Mapping
from typing import Any

from torch.utils.data import SequentialSampler

from dtrainer.errors import UsageError, listing
from dtrainer.lightning.support import defines
from dtrainer.lightning.trainer.attributes import LightningAttributes


def check_intervals(trainer: LightningAttributes) -> None:
    """Once the loaders are open."""
    interval, batches = trainer.val_check_interval, trainer.num_training_batches
    if (
        trainer.enable_validation
        and isinstance(interval, int)
        and interval > batches
        and trainer.check_val_every_n_epoch
    ):
        raise UsageError(
            f"val_check_interval is {interval}, but an epoch has {batches} batches on each rank. Lower it, or pass "
            "check_val_every_n_epoch=None to count the batches of all epochs."
        )
    if trainer.enable_validation and isinstance(interval, float) and interval < 1 and batches == math.inf:
        raise UsageError(f"val_check_interval is {interval}, but the training loader has no length. Give a count.")
    if trainer.loggers and batches < trainer.log_every_n_steps and not trainer.fast_dev_run:
        _warn(
            trainer,
            f"An epoch has {batches} batches, and log_every_n_steps is {trainer.log_every_n_steps}, so some epochs "
            "log no step. Lower it to see them.",
        )


def warn_of_missing_step(trainer: LightningAttributes, has_val_data: bool) -> None:
    module = trainer.lightning_module
    is_turned_off = module.validation_step is None or not trainer.limit_val_batches
    if has_val_data and not (is_turned_off or defines(module, "validation_step")):
        _warn(trainer, f"There is validation data, but {type(module).__name__} has no validation_step to run on it.")


def warn_of_unshuffled_loaders(trainer: LightningAttributes, loaders: list[Any]) -> None:
    """The `DistributedSampler` that Lightning gives a training loader always shuffles, and scripts count on that."""
    gets_sampler = trainer.world_size > 1 and trainer._use_distributed_sampler and not trainer.overfit_batches
    if gets_sampler and any(isinstance(getattr(each, "sampler", None), SequentialSampler) for each in loaders):
        _warn(
            trainer,
            "The training loader does not shuffle. On several ranks Lightning would shuffle it anyway, and dtrainer "
            "keeps its order. To shuffle it, pass shuffle=True to the DataLoader.",
        )


def warn_of_eval_mode(trainer: LightningAttributes) -> None:
    """A frozen part, such as a teacher, is meant to be in eval mode."""
    names = [
        name or type(module).__name__
        for name, module in trainer.lightning_module.named_modules()
        if not module.training and any(each.requires_grad for each in module.parameters())
    ]
    if names:
        _warn(trainer, f"These modules train in eval mode, without dropout: {listing(names, 3)}. Call train() on them.")


def warn_of_missing_callbacks(trainer: LightningAttributes, checkpoint: Mapping[str, Any]) -> None:
    own = {callback.state_key for callback in trainer.callbacks}
    if missing := [str(key) for key in checkpoint.get("callbacks", ()) if key not in own]:
        _warn(trainer, f"The checkpoint has the state of callbacks that this trainer lacks: {listing(missing)}.")


def _warn(trainer: LightningAttributes, text: str) -> None:
    if trainer.is_global_zero and not trainer._is_trial:
        warnings.warn(text, stacklevel=3)
