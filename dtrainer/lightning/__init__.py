"""Runs Lightning modules as they are. Lightning is never imported here: whoever has a module has done that."""

from __future__ import annotations

from typing import Any

from dtrainer.errors import UsageTypeError
from dtrainer.lightning import support
from dtrainer.lightning.data import AdaptedData
from dtrainer.lightning.module import AdaptedModule

__all__ = ["adapt"]


def adapt(obj: Any) -> Any:
    """A `dt.Module` for a `LightningModule`, or a `dt.DataModule` for a `LightningDataModule`.

    The object itself is trained, not a copy. A hook that cannot be honoured is refused by name.
    """
    if support.base_class(obj, "LightningModule"):
        support.check_module(obj)
        return AdaptedModule(obj)
    if support.base_class(obj, "LightningDataModule"):
        support.check_datamodule(obj)
        return AdaptedData(obj)
    seen = f"the class {obj.__name__}" if isinstance(obj, type) else f"a {type(obj).__name__}"
    raise UsageTypeError(f"adapt got {seen}; expected an instance of LightningModule or LightningDataModule.")
