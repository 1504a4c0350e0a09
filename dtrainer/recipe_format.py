"""The version of the rules by which the built-in recipes turn files into batches, and set up their models.

A run keeps the version that it began with, so a resume reads the same tokens, masks, split and order. The code for an
earlier version is part of the stored format. `docs/formats.md` lists the differences.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dtrainer.errors import UsageError

NEWEST = 2


def saved_in(settings: Mapping[str, Any]) -> int:
    """Return the version in a checkpoint's settings."""
    version = settings.get("recipe_format", 1)
    if version > NEWEST:
        raise UsageError(
            f"The checkpoint has recipe format {version}, and this release has {NEWEST}. Upgrade dtrainer."
        )
    return version


def of(datamodule: Any) -> int:
    """Return the version that applies to a datamodule. Outside a call of the trainer, it is the newest."""
    return NEWEST if datamodule.trainer is None else datamodule.trainer.recipe_format
