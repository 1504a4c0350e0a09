"""The version of the rules by which the built-in recipes turn files into batches, and set up their models.

A run keeps the version that it began with, so a resume reads the same tokens, masks, split and order. The code for an
earlier version is part of the stored format. `docs/formats.md` lists the differences.
"""

from __future__ import annotations

import datetime
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from dtrainer.errors import UsageError

NEWEST = 2


@dataclass(frozen=True)
class Origin:
    """What a run keeps from its first launch for the recipes. Some chat templates put the date into their text."""

    recipe_format: int = NEWEST
    start_date: datetime.date = field(default_factory=datetime.date.today)

    def as_settings(self) -> dict[str, Any]:
        return {"recipe_format": self.recipe_format, "start_date": self.start_date.isoformat()}

    def kept_defaults(self, owners: Mapping[str, object]) -> dict[str, Any]:
        """Return the earlier defaults that the run still uses, such as {"data.max_length": 1024}.

        Args:
            owners: Such as {"data": datamodule}. A recipe lists those defaults in `defaults_of_format_1`.
        """
        if self.recipe_format != 1:
            return {}
        return {
            f"{prefix}.{name}": value
            for prefix, owner in owners.items()
            for name, value in getattr(owner, "defaults_of_format_1", {}).items()
        }


def origin_in(settings: Mapping[str, Any]) -> Origin:
    """Return the origin in a checkpoint's settings."""
    version = settings.get("recipe_format", 1)
    if version > NEWEST:
        raise UsageError(
            f"The checkpoint has recipe format {version}, and this release has {NEWEST}. Upgrade dtrainer."
        )
    if "start_date" not in settings:
        return Origin(version)
    return Origin(version, datetime.date.fromisoformat(settings["start_date"]))


def of(datamodule: Any) -> int:
    """Return the version that applies to a datamodule. Outside a call of the trainer, it is the newest."""
    return NEWEST if datamodule.trainer is None else datamodule.trainer.recipe_format
