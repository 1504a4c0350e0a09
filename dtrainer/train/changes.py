"""Settings that differ from a checkpoint's, and which of them would have given other weights."""

from __future__ import annotations

import inspect
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from dtrainer import hyperparameters
from dtrainer.errors import change_notice

_OF_ANOTHER_PURPOSE = re.compile(
    r"[._](cache|checkpoint|device|eval|export|job|logging|mlflow|out|output|pin|port|predict|prefetch|progress|report"
    r"|resume|run|save|test|val|validation|verbose|wandb|workers|log_(dir|every|freq|interval|level|steps))([._]|$)"
    r"|\.(prompts?|local_rank|node_rank|world_size|master_addr)$"
)


@dataclass(frozen=True)
class Change:
    name: str
    saved: object
    new: object
    affects_weights: bool
    is_derived: bool = False
    """The trainer has found it in an optimizer or a loader, so it may follow from a default that has changed."""
    is_new_default: bool = False

    def __str__(self) -> str:
        return change_notice(self.name, self.saved, self.new)


Notice = Change | str


def may_affect_weights(argument: str) -> bool:
    """Judge a user's argument by its name. `data.num_workers` and `hparams.output_dir` do not, and unknown ones may."""
    return not _OF_ANOTHER_PURPOSE.search(argument.lower())


def made_by_user(notices: Sequence[Notice]) -> list[Change]:
    """Return the changes that affect the weights, and that do not come from a new default."""
    changes = [each for each in notices if isinstance(each, Change) and each.affects_weights]
    has_new_default = any(each.is_new_default for each in changes)
    return [each for each in changes if not (each.is_new_default or (each.is_derived and has_new_default))]


def left_at_default(values: Mapping[str, Any], owners: Mapping[str, object]) -> list[str]:
    """Return those of the dotted names whose values are the defaults of their owner's `__init__`.

    Args:
        values: Such as {"model.lr": 0.1}.
        owners: Such as {"model": model}.
    """
    defaults: dict[str, Any] = {}
    for prefix, owner in owners.items():
        for kind in reversed(type(owner).__mro__):
            if inspect.isfunction(init := vars(kind).get("__init__")):
                parameters = inspect.signature(init).parameters.values()
                own = {each.name: each.default for each in parameters if each.default is not each.empty}
                defaults |= hyperparameters.flatten(prefix, own)
    return sorted(name for name, value in values.items() if name in defaults and defaults[name] == value)
