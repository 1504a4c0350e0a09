"""Warnings of mistakes in a model that would train without an error, only worse."""

from __future__ import annotations

import warnings
from collections.abc import Sequence

import torch
from torch import nn

from dtrainer.callbacks.base import Callback
from dtrainer.calls.summary import DTYPE_NAMES
from dtrainer.errors import listing
from dtrainer.parallel.master_weights import HALF_DTYPES

_IN_A_CALLBACK = {
    "on_train_start": "on_fit_start",
    "on_train_end": "on_fit_end",
    "on_train_epoch_start": "on_epoch_start",
    "on_train_epoch_end": "on_epoch_end",
    "on_train_batch_end": "on_step_end",
    "on_after_backward": "on_before_update",
    "on_before_optimizer_step": "on_before_update",
}
"""Lightning's hooks, each with the hook of `dt.Callback` that takes its place. `dt.Module` has none of either."""
_IN_BOTH = {
    "on_validation_epoch_start": "on_validation_start",
    "on_validation_epoch_end": "on_validation_end",
    "on_test_epoch_start": "on_validation_start",
    "on_test_epoch_end": "on_validation_end",
}
"""Likewise, for the hooks that both `dt.Module` and `dt.Callback` have."""


def warn_of_uncalled_hooks(model: nn.Module, callbacks: Sequence[Callback]) -> None:
    """Warn of Lightning's hooks, and of a callback's hooks in a module, since the trainer calls neither."""
    only_for_callbacks = {name: name for name in _IN_A_CALLBACK.values()}
    for_module = {name: f"{ours} in a dt.Callback" for name, ours in (_IN_A_CALLBACK | only_for_callbacks).items()}
    for owner, instead in [(model, for_module), *((each, _IN_A_CALLBACK) for each in callbacks)]:
        for name, ours in (instead | _IN_BOTH).items():
            method = getattr(type(owner), name, None)
            if callable(method) and not str(method.__module__).startswith("dtrainer."):
                warnings.warn(f"dt.Trainer itself never calls {type(owner).__name__}.{name}. Use {ours}.", stacklevel=2)


def warn_of_half_precision_weights(model: nn.Module) -> None:
    """For a run that an earlier release began, and that therefore has no master weights."""
    half = {name: each for name, each in model.named_parameters() if each.requires_grad and each.dtype in HALF_DTYPES}
    if half:
        dtype = next(iter(half.values())).dtype
        warnings.warn(
            f"These trainable weights are in {DTYPE_NAMES[dtype]}: {listing(half, 4)}. An update of less than about "
            f"1/{round(2 / torch.finfo(dtype).eps)} of a weight is rounded away. This run began without float32 "
            "master weights, and goes on so. Pass master_weights=True to add them, or False to hide this warning.",
            stacklevel=2,
        )
