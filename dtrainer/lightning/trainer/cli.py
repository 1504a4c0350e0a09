"""Lets `LightningCLI(trainer_class=Trainer)` work.

It takes only subclasses of Lightning's trainer. There are two packages of Lightning, and importing one takes seconds.
So dtrainer's class gets such a base only once a package's `cli` is imported, before or after this module. It inherits
nothing from that base.
"""

from __future__ import annotations

import inspect
import sys
from collections.abc import Iterable
from typing import Any

from dtrainer.lightning.support import base_class

_PACKAGES_BY_CLI = {"lightning.pytorch.cli": "lightning.pytorch", "pytorch_lightning.cli": "pytorch_lightning"}
_OWN_ARGUMENTS = ("timeout", "on_nonfinite", "data_version", "cuda_graphs")


def accept(trainer_class: type) -> None:
    watcher = _ImportWatcher(trainer_class)
    sys.meta_path.insert(0, watcher)
    for name in _PACKAGES_BY_CLI.keys() & sys.modules.keys():
        watcher.find_spec(name)


def save_only_lightnings_arguments(callbacks: Iterable[Any], trainer_class: type) -> None:
    """Leave dtrainer's own arguments out of the saved config while they have their defaults, so Lightning reads it."""
    defaults = inspect.signature(trainer_class).parameters
    for callback in filter(lambda each: base_class(each, "SaveConfigCallback"), callbacks):
        callback.config = callback.config.clone()
        for name in _OWN_ARGUMENTS:
            if callback.config.get(f"trainer.{name}") == defaults[name].default:
                callback.config.pop(f"trainer.{name}", None)


class _ImportWatcher:
    """A finder of modules that finds none."""

    def __init__(self, trainer_class: type) -> None:
        self._trainer_class = trainer_class

    def find_spec(self, name: str, *_: Any) -> None:
        base = getattr(sys.modules.get(_PACKAGES_BY_CLI.get(name, "")), "Trainer", None)
        if base and not issubclass(self._trainer_class, base):
            hidden = {member: _Missing() for member in vars(base) if not member.startswith("__")}
            self._trainer_class.__bases__ += (type("HiddenTrainer", (base,), hidden),)


class _Missing:
    def __get__(self, instance: Any, owner: Any = None) -> Any:
        raise AttributeError
