"""Runs the set-up hooks, and turns what Lightning takes as loaders into what dt.Trainer takes."""

from __future__ import annotations

import math
import random
import warnings
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from dtrainer.data.source import length_of
from dtrainer.data.stream_states import StatefulBetweenEpochs, has_whole_state
from dtrainer.data.streams import Stream
from dtrainer.errors import UsageError
from dtrainer.lightning.support import base_class, defines
from dtrainer.lightning.trainer import setup_checks
from dtrainer.lightning.trainer.attributes import LightningAttributes
from dtrainer.lightning.trainer.internals import mode_of
from dtrainer.module import DataModule
from dtrainer.seeding import derive_seed, fork_rng, reseed

_MEMBERS = "states of the combined loaders"


class HostedData(DataModule):
    """The data of one call.

    Args:
        trainer: It has the module and the datamodule.
        given: The loaders that were passed to the call, by phase.
        random_state: What `setup` starts from. It is the caller's, so a `random_split` is the one Lightning would make.
        set_up: Calls the `setup` hooks and restores the model.
    """

    def __init__(
        self, trainer: LightningAttributes, given: Mapping[str, Any], random_state: Any, set_up: Callable[[], None]
    ) -> None:
        self._trainer, self._given, self._random_state, self._set_up = trainer, given, random_state, set_up
        self._owners = [each for each in (trainer.datamodule, trainer.lightning_module) if each is not None]
        self.loaded_epoch = trainer.current_epoch
        """The epoch for which the training loader was made."""
        self.val_loaded_epoch = self.loaded_epoch
        self.combined_loaders: dict[str, list[Any]] = {}
        """For each phase of evaluation whose batches come from several loaders at once: those."""

    def prepare_data(self) -> None:
        for owner in self._owners:
            if owner.prepare_data_per_node or self._trainer.is_global_zero:
                owner.prepare_data()

    def setup(self) -> None:
        set_random_state(self._random_state)
        self._set_up()
        self._random_state = get_random_state()

    def train_dataloader(self) -> Any:
        if "train" not in self._trainer._loaders:
            self._request("train")
        loaders = self._trainer._loaders["train"]
        if loaders is None or isinstance(loaders, Stream):
            return loaders
        combined = self._combine(loaders, "max_size_cycle")
        setup_checks.warn_of_unshuffled_loaders(self._trainer, combined.flattened)
        if combined.flattened == [loaders]:
            return self._for_ranks(loaders)
        is_stateful = any(map(_is_stateful_stream, combined.flattened))
        return self._for_ranks(_StatefulTogether(combined) if is_stateful else _Together(combined))

    def val_dataloader(self) -> Any:
        is_off = self._trainer.state.fn == "fit" and not self.expects_validation()
        loaders = None if is_off else self._evaluation_loaders("val")
        if loaders is None:
            self._trainer._lengths["val"] = []
        return loaders

    def expects_validation(self) -> bool:
        has_step = defines(self._trainer.lightning_module, "validation_step")
        return self.has_val_data() and has_step and bool(self._trainer.limit_val_batches)

    def has_val_data(self) -> bool:
        return self._given.get("val") is not None or any(defines(each, "val_dataloader") for each in self._owners)

    def test_dataloader(self) -> Any:
        return self._evaluation_loaders("test")

    def predict_dataloader(self) -> Any:
        return self._evaluation_loaders("predict")

    def load_training_data_early(self) -> None:
        """Until dt.Trainer has opened the loader, its length on each rank is worked out here."""
        trainer = self._trainer
        self._trainer._loaders["train"] = self._ask_owner("train")
        loader = self.train_dataloader()
        length = length_of(loader.loader if isinstance(loader, Stream) else loader)
        is_split = loader.sharded if isinstance(loader, Stream) else _splits_itself(loader)
        batches = math.inf if length is None else length if is_split else math.ceil(length / trainer.world_size)
        limit = trainer.limit_train_batches
        if isinstance(limit, int):
            batches = min(batches, limit)
        elif length is not None:
            batches = max(1, int(batches * limit))
        trainer._lengths["train"] = [batches]

    def reload_if_due(self) -> Any:
        """Return a new training loader, if `reload_dataloaders_every_n_epochs` asks for one."""
        every, epoch = self._trainer.reload_dataloaders_every_n_epochs, self._trainer.current_epoch
        if not every or epoch - self.loaded_epoch < every:
            return None
        self.loaded_epoch = epoch
        del self._trainer._loaders["train"]
        return self.train_dataloader()

    def is_val_reload_due(self) -> bool:
        """The epochs count from the last request that was for an epoch with a validation."""
        trainer = self._trainer
        every = trainer.reload_dataloaders_every_n_epochs
        was_for_validation = (self.val_loaded_epoch + 1) % (trainer.check_val_every_n_epoch or 1) == 0
        return bool(every) and trainer.current_epoch - self.val_loaded_epoch >= (every if was_for_validation else 1)

    def reload_val(self) -> Any:
        self.val_loaded_epoch = self._trainer.current_epoch
        with fork_rng(self._trainer._core.world.device):
            return self.val_dataloader()

    def _request(self, phase: str) -> Any:
        """A resumed run gets the loader that it had, by asking for it with the same epoch and random numbers."""
        with self._as_when_loaded(self.val_loaded_epoch if phase == "val" else self.loaded_epoch):
            self._trainer._loaders[phase] = self._ask_owner(phase)
        return self._trainer._loaders[phase]

    @contextmanager
    def _as_when_loaded(self, loaded_epoch: int) -> Iterator[None]:
        trainer = self._trainer
        counters, epoch = trainer._counters, trainer.current_epoch
        set_random_state(self._random_state)
        if trainer.state.fn == "fit" and trainer.reload_dataloaders_every_n_epochs:
            counters.epoch = loaded_epoch
            if loaded_epoch:
                reseed(derive_seed(trainer._core.seed or 0, "reload", loaded_epoch))
        try:
            yield
        finally:
            counters.epoch = epoch

    def _ask_owner(self, phase: str) -> Any:
        if self._given.get(phase) is not None:
            return self._given[phase]
        hook = f"{phase}_dataloader"
        # With loaders that were passed to the call, the datamodule is that of an earlier one.
        owners = self._owners[-1:] if any(each is not None for each in self._given.values()) else self._owners
        return next((getattr(owner, hook)() for owner in owners if defines(owner, hook)), None)

    def _evaluation_loaders(self, phase: str) -> Any:
        loaders = self._request(phase)
        if loaders is None:
            return None
        combined = self._combine(loaders, "sequential")
        is_empty = all(length_of(each) == 0 for each in combined.flattened)
        if self._trainer.state.fn == "fit" and self._trainer.strategy.reduce_boolean_decision(is_empty):
            if combined.flattened:
                warnings.warn("The validation data is empty, so there is no validation.", stacklevel=2)
            return None
        each = combined.flattened if mode_of(combined) == "sequential" else [_Together(combined)]
        self.combined_loaders[phase] = [] if mode_of(combined) == "sequential" else combined.flattened
        self._trainer._has_several_loaders = len(each) > 1
        return self._for_ranks(each[0]) if len(each) == 1 else dict(enumerate(map(self._for_ranks, each)))

    def _combine(self, loaders: Any, mode: str) -> Any:
        if base_class(loaders, "CombinedLoader"):
            return loaders
        return self._trainer._lightning.utilities.CombinedLoader(loaders, mode)

    def _for_ranks(self, loader: Any) -> Any:
        """Lightning splits a map-style loader between the ranks, and takes any other for one rank's own part."""
        if isinstance(loader, Stream) or self._trainer.world_size == 1:
            return loader
        members = loader.members if isinstance(loader, _Together) else [loader]
        are_whole = [self._trainer._use_distributed_sampler and _is_map_style(each) for each in members]
        if isinstance(loader, _Together):
            are_whole = [
                is_whole and not _splits_itself(each) for is_whole, each in zip(are_whole, members, strict=True)
            ]
            if len(set(are_whole)) > 1:
                raise UsageError(
                    "Some of the combined loaders have all the data, and others only this rank's part. Give each "
                    "map-style loader a DistributedSampler, or none."
                )
            return Stream(loader, sharded=not are_whole[0])
        return loader if are_whole[0] else Stream(loader, sharded=True)


class _Together:
    """The batches of a `CombinedLoader`, which itself yields them with two indices."""

    def __init__(self, combined: Any) -> None:
        if mode_of(combined) == "sequential":
            raise UsageError('A CombinedLoader for training cannot have mode="sequential". Use "max_size_cycle".')
        self._combined, self.members = combined, combined.flattened

    def set_epoch(self, epoch: int) -> None:
        for sampler in (
            getattr(loader, name, None) for loader in self.members for name in ("sampler", "batch_sampler")
        ):
            if hasattr(sampler, "set_epoch"):
                sampler.set_epoch(epoch)  # type: ignore[union-attr]

    def __iter__(self) -> Iterator[Any]:
        return (batch for batch, _, _ in self._combined)

    def __len__(self) -> int:
        return (min if mode_of(self._combined) == "min_size" else max)(map(len, self.members))


class _StatefulTogether(_Together, StatefulBetweenEpochs):
    """Its state does not say which members have ended or started again in this epoch."""

    def state_dict(self) -> dict[str, Any]:
        return {_MEMBERS: [each.state_dict() for each in filter(_is_stateful, self.members)]}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        stateful = list(filter(_is_stateful, self.members))
        states = state.get(_MEMBERS, [state])
        if len(states) != len(stateful):
            raise UsageError(f"The checkpoint has {len(states)} loaders' states, and there are {len(stateful)} such.")
        for loader, own in zip(stateful, states, strict=True):
            loader.load_state_dict(own)


def states_for_lightning(state: Any) -> list[Any]:
    """Turn the training loader's state into Lightning's list, with one for each stateful loader."""
    if state is None:
        return []
    return state[_MEMBERS] if isinstance(state, dict) and _MEMBERS in state else [state]


def state_from_lightning(states: list[Any]) -> Any:
    """The inverse of `states_for_lightning`."""
    return {_MEMBERS: states} if len(states) > 1 else next(iter(states), None)


def _is_stateful(loader: Any) -> bool:
    return hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")


def _is_stateful_stream(loader: Any) -> bool:
    return has_whole_state(loader) and not _is_map_style(loader)


def _is_map_style(loader: Any) -> bool:
    return isinstance(loader, DataLoader) and not isinstance(loader.dataset, IterableDataset)


def _splits_itself(loader: Any) -> bool:
    return any(isinstance(getattr(loader, name, None), DistributedSampler) for name in ("sampler", "batch_sampler"))


def get_random_state() -> dict[str, Any]:
    """Return the states of the global generators on the CPU, in a form that `weights_only` can load."""
    numpy: Any = np.random.get_state(legacy=False)
    numpy["state"]["key"] = numpy["state"]["key"].tolist()
    return {"torch": torch.get_rng_state(), "python": random.getstate(), "numpy": numpy}


def set_random_state(state: Mapping[str, Any]) -> None:
    torch.set_rng_state(state["torch"])
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
