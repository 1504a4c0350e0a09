"""Runs a LightningModule with dtrainer's loop: `Trainer` takes the place of Lightning's, and `adapt` is for dt.Trainer.

Importing this package does not import Lightning. That is slow, and it may be `lightning` or `pytorch_lightning`.
"""

from __future__ import annotations

from typing import Any

from dtrainer.errors import UsageTypeError
from dtrainer.lightning import support
from dtrainer.lightning.adapter.data import AdaptedData
from dtrainer.lightning.adapter.module import AdaptedModule
from dtrainer.lightning.trainer import Trainer

__all__ = ["Trainer", "adapt"]


def adapt(obj: Any) -> Any:
    """Wrap a Lightning object, so that it can be passed to `dt.Trainer`. The object itself is trained, not a copy.

    Args:
        obj: A `LightningModule` or a `LightningDataModule`, from `lightning` or from `pytorch_lightning`.

    Returns:
        A `dt.Module` or a `dt.DataModule`.

    Raises:
        ValueError: The object defines hooks that dtrainer does not support. The message names them.
    """
    if support.base_class(obj, "LightningModule"):
        support.check_module(obj, is_for_adapt=True)
        return AdaptedModule(obj)
    if support.base_class(obj, "LightningDataModule"):
        return AdaptedData(obj)
    seen = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
    raise UsageTypeError(f"adapt got {seen}; expected an instance of LightningModule or LightningDataModule.")
