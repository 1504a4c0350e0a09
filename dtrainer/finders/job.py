"""What a finder was given, and the copies of it that its trials use up."""

from __future__ import annotations

import copy
import io
import random
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.utils.data import BatchSampler, DataLoader, Dataset

from dtrainer.data.streams import Stream
from dtrainer.errors import UsageError

_GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DATA_METHODS = ("__getitem__", "__iter__", "train_dataloader")
_MAX_SEARCHED_ITEMS = 1000
"""A longer list or dict is taken to hold samples."""


@dataclass
class Job:
    """The model and the datamodule are dtrainer's or Lightning's. `loaders` has the call's own, by phase."""

    model: Any
    datamodule: Any
    loaders: dict[str, Any]

    def copy(self) -> Job:
        """Return a job that can be trained without changing this one. The two share the samples."""
        copier = _DataCopier()
        try:
            for module in (self.model, _unwrapped(self.model)):
                for value in vars(module).values():
                    if isinstance(value, Dataset | DataLoader):
                        copier.copy(value)
            model = copy.deepcopy(self.model, copier.memo)
            return Job(model, copier.copy(self.datamodule), copier.copy(self.loaders))
        except (TypeError, RuntimeError, AssertionError) as error:
            raise UsageError(
                f"The finders train a copy of the model and its loaders, and making one failed: {error}. Pass a model "
                "that copy.deepcopy accepts and that FSDP has not sharded yet, and loaders that can be read again."
            ) from error

    def batch_size(self, name: str) -> int:
        """Return the training loader's batch size, or else the attribute of this name from which the loader gets it."""
        if loaders := self._given_loaders():
            return int(loaders[0].batch_size or 1)
        return int(self._settings_with(name)[0][name] or 1)

    def set_batch_size(self, name: str, size: int) -> None:
        if not (loaders := self._given_loaders()):
            for settings in self._settings_with(name):
                settings[name] = size
        for loader in loaders:  # DataLoader forbids a plain assignment.
            vars(loader).update(batch_size=size, batch_sampler=BatchSampler(loader.sampler, size, loader.drop_last))

    def _given_loaders(self) -> list[DataLoader[Any]]:
        """Return the first loader, and those of the others that have its batch size."""
        given = [each.loader if isinstance(each, Stream) else each for each in self.loaders.values()]
        first = given[0]
        if first is None:
            return []
        if not (isinstance(first, DataLoader) and first.batch_size):
            raise UsageError(
                f"The batch size of this {type(first).__name__} cannot be changed. Pass a DataLoader that was built "
                "with a batch_size, or a datamodule that has such an attribute."
            )
        return [each for each in given if isinstance(each, DataLoader) and each.batch_size == first.batch_size]

    def _settings_with(self, name: str) -> list[Any]:
        """Return each `vars` and `hparams` that has the name, those of the datamodule first."""
        own_datamodule = getattr(self.model, "own_datamodule", None)
        owners = [_unwrapped(each) for each in (self.datamodule, own_datamodule, self.model) if each is not None]
        found = []
        for owner in owners:
            if isinstance(getattr(type(owner), name, None), int):
                vars(owner).setdefault(name, getattr(owner, name))
            hparams = getattr(owner, "hparams", None)
            as_mapping = hparams if isinstance(hparams, Mapping) else getattr(hparams, "__dict__", {})
            found += [settings for settings in (vars(owner), as_mapping) if name in settings]
        if not found:
            raise UsageError(
                f"Neither the datamodule nor the model has {name!r} as an attribute or in hparams. Keep the batch size "
                "there, and read it in train_dataloader. If it has another name, pass that."
            )
        return found


def _unwrapped(owner: Any) -> Any:
    """Return the Lightning object in what `adapt` has returned."""
    return vars(owner).get("_original", owner)


class _DataCopier:
    """Copies what reading may change, such as generators, positions and orders, and shares everything else.

    Attributes:
        memo: As in `copy.deepcopy`.
    """

    def __init__(self) -> None:
        self.memo: dict[int, Any] = {}

    def copy(self, value: Any) -> Any:
        if id(value) in self.memo:
            return self.memo[id(value)]
        if isinstance(value, (*_GENERATORS, Iterator)) and not isinstance(value, io.IOBase):
            return copy.deepcopy(value, self.memo)
        if isinstance(value, torch.Tensor | np.ndarray):
            return copy.deepcopy(value, self.memo) if _may_be_an_order(value) else value
        if isinstance(value, list | dict):
            return self._copy_container(value)
        if type(value) is tuple:
            return tuple(map(self.copy, value))
        return self._copy_object(value) if _is_data(value) else value

    def _copy_container(self, container: Any) -> Any:
        twin = self.memo[id(container)] = copy.copy(container)
        if len(container) <= _MAX_SEARCHED_ITEMS:
            for key, item in container.items() if isinstance(container, dict) else enumerate(container):
                if (item_copy := self.copy(item)) is not item:
                    twin[key] = item_copy
        return twin

    def _copy_object(self, value: Any) -> Any:
        try:
            twin = self.memo[id(value)] = copy.copy(value)
        except TypeError:  # Such as an open HDF5 file.
            return value
        members = vars(twin)
        if isinstance(twin, DataLoader):
            members["_iterator"] = None  # Its persistent workers.
        for name, member in list(members.items()):
            is_config = name in ("hparams", "_hparams") and not isinstance(member, dict)
            members[name] = copy.deepcopy(member, self.memo) if is_config else self.copy(member)
        return twin


def _may_be_an_order(array: Any) -> bool:
    return array.ndim == 1 and "int64" in str(array.dtype) and not isinstance(array, np.memmap)


def _is_data(value: Any) -> bool:
    """A copy of an object with `__del__` might close what the original still uses."""
    kind = type(value)
    if isinstance(value, nn.Module | type) or not hasattr(value, "__dict__") or hasattr(kind, "__del__"):
        return False
    has_generator = any(isinstance(each, _GENERATORS) for each in vars(value).values())
    return has_generator or isinstance(value, Stream) or any(hasattr(kind, name) for name in _DATA_METHODS)
