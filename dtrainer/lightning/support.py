"""Which of Lightning's hooks an object defines, and whether the adapter supports them."""

from __future__ import annotations

import inspect
from typing import Any

from dtrainer.errors import UsageError

DATA_HOOKS = (
    *("prepare_data", "setup", "configure_model", "teardown"),
    *(f"{phase}_dataloader" for phase in ("train", "val", "test", "predict")),
)
STEPS = ("training_step", "validation_step", "test_step", "predict_step")

_NEED_LIGHTNINGS_TRAINER = (
    *("backward", "optimizer_step", "optimizer_zero_grad", "on_before_zero_grad", "configure_gradient_clipping"),
    *("configure_callbacks", "on_save_checkpoint", "on_load_checkpoint", "on_validation_model_zero_grad"),
)
_USE_LIGHTNINGS_TRAINER = "use dtrainer.lightning.Trainer in place of adapt"
_OUTDATED = {
    "training_epoch_end": "use on_train_epoch_end",
    "validation_epoch_end": "use on_validation_epoch_end",
    "test_epoch_end": "use on_test_epoch_end",
    "configure_sharded_model": "use configure_model",
}


def base_class(obj: Any, name: str) -> type | None:
    """Return the object's base class of this name from `lightning` or `pytorch_lightning`, or None."""
    for base in type(obj).__mro__:
        if base.__name__ == name and base.__module__.split(".")[0] in ("lightning", "pytorch_lightning"):
            return base
    return None


def is_users_own(obj: Any) -> bool:
    """Return whether the object's class is not one of Lightning's."""
    return base_class(obj, type(obj).__name__) is not type(obj)


def defines(obj: Any, hook: str) -> bool:
    """Return whether the object has its own version of this method, and not just Lightning's default."""
    own = inspect.getattr_static(obj, hook, None)
    return own is not None and own is not inspect.getattr_static(_base(obj), hook, None)


def transfer_hook_owner(hook: str, module: Any, datamodule: Any) -> Any:
    """A datamodule's batch transfer hook takes the place of the module's."""
    return datamodule if base_class(datamodule, "LightningDataModule") and defines(datamodule, hook) else module


def check_module(module: Any, is_for_adapt: bool) -> None:
    """Raise an error that names everything in the module that cannot work."""
    problems = [f"{hook} ({advice})" for hook, advice in _OUTDATED.items() if defines(module, hook)]
    for step in filter(lambda step: getattr(module, step) is not None, STEPS):
        parameters = inspect.signature(getattr(module, step)).parameters
        if "dataloader_iter" in parameters:
            problems.append(f"dataloader_iter in {step} (take a batch)")
        if "optimizer_idx" in parameters and parameters["optimizer_idx"].default is inspect.Parameter.empty:
            problems.append(f"optimizer_idx in {step} (Lightning 2 has removed it: use manual optimization)")
    if is_for_adapt:
        refused = [hook for hook in _NEED_LIGHTNINGS_TRAINER if defines(module, hook)]
        refused += ["automatic_optimization = False"] * (not module.automatic_optimization)
        problems += [f"{each} ({_USE_LIGHTNINGS_TRAINER})" for each in refused]
    if problems:
        raise UsageError(f"{type(module).__name__} uses what dtrainer does not support: {'; '.join(problems)}.")


def _base(obj: Any) -> type | None:
    return base_class(obj, "LightningModule") or base_class(obj, "LightningDataModule") or base_class(obj, "Callback")
