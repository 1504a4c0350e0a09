"""Takes a repeated batch back out of the attributes of a LightningModule and its callbacks.

Every rank calls the batch hooks, so a rank without a batch repeats one. What the hooks collect of it must go. What they
count or anneal in each step must stay, or the ranks would no longer act alike. So the ranks compare their values:

    self.losses.append(loss)    differs between the ranks: it is undone
    self.steps += 1             is equal on all ranks: it stays
    self.seen += len(batch)     may be equal too, but grows by the batch's size: it is undone
"""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
from torch import Tensor, nn

from dtrainer import _compat, fingerprints
from dtrainer.data.micro_batch import MicroBatch, StepInfo
from dtrainer.distributed import World
from dtrainer.lightning.log_calls import batch_size_of

Field = tuple[str, ...]
"""The name of an object, that of its attribute and, in a dict, a key. It is the same on all ranks."""

_NOT_THE_USERS = {*vars(nn.Module()), "_hparams", "_hparams_initial"}
_MAX_ELEMENTS = 2**14
"""A larger tensor is taken to hold weights, and not a running total."""
_COMPARED_ITEMS = 32
"""Of a list's earlier items. Its new ones tell little, since the repeat may be a copy of another rank's batch."""


class _Saved(NamedTuple):
    """A list, a number or a small array of the user's, as it was before a batch."""

    holder: dict[Any, Any]
    key: Any
    value: Any
    before: Any
    """A list's length, or else a copy of the value."""

    @property
    def now(self) -> Any:
        return self.holder.get(self.key)

    def has_changed(self) -> bool:
        """A list that has been replaced or emptied has been used up, so nothing in it is left to undo."""
        if isinstance(self.value, list):
            return self.now is self.value and len(self.value) > self.before
        return self.key in self.holder and _checksum(self.now) != _checksum(self.before)

    def added(self) -> float | None:
        """Return by how much a single number has grown, or the one number that a list has got."""
        if not isinstance(self.value, list):
            before = _as_number(self.before)
            now = _as_number(self.now)
            return None if before is None or now is None else now - before
        return _as_number(self.value[-1]) if len(self.value) == self.before + 1 else None

    def undo(self) -> None:
        if isinstance(self.value, list):
            del self.value[self.before :]
        else:
            self.holder[self.key] = self.before


class Repeats:
    """Watches the training batches of one `fit` on several ranks. Only a step with a repeat has collectives.

    Args:
        world: The ranks.
        owners: Returns the module and the callbacks.
    """

    def __init__(self, world: World, owners: Callable[[], list[Any]]) -> None:
        self._world = world
        self._owners = owners
        self._sample_counters: set[Field] | None = None
        """What the first batch with several samples has increased by their number."""
        self._first_batch: tuple[dict[Field, _Saved], int] | None = None
        self._step = StepInfo()
        self._start_step()

    def _start_step(self) -> None:
        self._batches = self._repeats = self._repeated_samples = self._gather_count = 0
        self._saved: dict[Field, _Saved] = {}
        self._step_outputs: set[Field] = set()

    def before_batch(self, batch: Any, micro_batch: MicroBatch) -> None:
        self._step = micro_batch.step
        self._batches += 1
        if self._sample_counters is None and (samples := batch_size_of(batch)) > 1:
            self._first_batch = self._save(), samples
        if micro_batch.is_repeat:
            if not self._repeats:
                self._saved = self._save()
                self._gather_count = self._world.gather_count
            self._repeats += 1
            self._repeated_samples += batch_size_of(batch)

    @contextmanager
    def in_repeated_step(self) -> Iterator[None]:
        """What `training_step` appends to a list is the batch's own, unless the step has gathered something."""
        lengths = {field: len(saved.value) for field, saved in self._saved.items() if isinstance(saved.value, list)}
        gather_count = self._world.gather_count
        yield
        if self._world.gather_count == gather_count:
            self._step_outputs |= {field for field, length in lengths.items() if len(self._saved[field].value) > length}

    def after_batch(self) -> None:
        if self._first_batch:
            saved, samples = self._first_batch
            self._sample_counters = {field for field, each in saved.items() if each.added() == samples}
            self._first_batch = None

    def after_step(self) -> None:
        """Every rank must call this, after the step's last `on_train_batch_end`."""
        if self._batches * self._world.size > (self._step.batches or 0):
            changed = {field: saved for field, saved in self._saved.items() if saved.has_changed()}
            has_gathered = self._world.gather_count > self._gather_count
            equal = self._equal_on_all_ranks(changed)
            for owner in {field[0] for field in changed}:
                of_owner = {field: saved for field, saved in changed.items() if field[0] == owner}
                for field in self._choose_own(of_owner, equal, has_gathered):
                    changed[field].undo()
        self._start_step()

    def _choose_own(self, changed: dict[Field, _Saved], equal: set[Field], has_gathered: bool) -> set[Field]:
        """Return those of one object's changed fields that hold results of this rank's batches."""
        lists = {field for field, saved in changed.items() if isinstance(saved.value, list)}
        numbers = changed.keys() - lists
        sample_counters = changed.keys() & (self._sample_counters or ())
        own = (changed.keys() - equal) | sample_counters | (lists & self._step_outputs)
        if not has_gathered:
            own |= {field for field in lists if not changed[field].before}
        if sample_counters and not has_gathered:  # A count of some samples, such as the right ones, is often equal.
            own |= {
                field for field in numbers if self._repeats < (changed[field].added() or 0) <= self._repeated_samples
            }
        counts_batches = any(changed[field].added() == self._repeats for field in numbers - own)
        # A sum is divided by the count beside it. So if that count stays, the sum must too.
        return own & lists if counts_batches and not sample_counters else own

    def _equal_on_all_ranks(self, changed: dict[Field, _Saved]) -> set[Field]:
        starts = {
            field: max(0, saved.before - _COMPARED_ITEMS) if isinstance(saved.value, list) else 0
            for field, saved in changed.items()
        }
        wanted = {field: start for of_rank in self._world.gather(starts) for field, start in of_rank.items()}
        if not wanted:
            return set()
        values = {field: holder[key] for field, holder, key in self._fields() if field in wanted}
        checksums = {
            field: _checksum((len(value), value[wanted[field] :]) if isinstance(value, list) else value)
            for field, value in values.items()
        }
        by_rank = self._world.gather(checksums)
        return {field for field in checksums if all(each.get(field) == checksums[field] for each in by_rank)}

    def _save(self) -> dict[Field, _Saved]:
        saved = {}
        for field, holder, key in self._fields():
            value = holder[key]
            if type(value) is list:
                saved[field] = _Saved(holder, key, value, len(value))
            elif type(value) in (int, float) or isinstance(value, np.number):
                saved[field] = _Saved(holder, key, value, value)
            elif type(value) is Tensor and value.numel() <= _MAX_ELEMENTS and not value.requires_grad:
                saved[field] = _Saved(holder, key, value, value.clone())
            elif type(value) is np.ndarray and value.size <= _MAX_ELEMENTS:
                saved[field] = _Saved(holder, key, value, value.copy())
        return saved

    def _fields(self) -> Iterator[tuple[Field, dict[Any, Any], Any]]:
        """Yield each attribute and each item of a dict among those, with the dict that holds it and its key there."""
        seen: Counter[str] = Counter()
        for owner in self._owners():
            kind = type(owner).__qualname__
            seen[kind] += 1
            for name in vars(owner).keys() - _NOT_THE_USERS:
                field = f"{kind} {seen[kind]}", name
                if isinstance(value := vars(owner)[name], dict):
                    yield from (((*field, repr(key)), value, key) for key in value)
                else:
                    yield field, vars(owner), name


def _as_number(value: Any) -> float | None:
    is_single = isinstance(value, Tensor) and value.ndim == 0 and fingerprints.has_fingerprint(value)
    return float(value) if is_single or isinstance(value, int | float | np.integer | np.floating) else None


def _checksum(value: Any) -> int:
    def describe(tensor: Tensor) -> Any:
        return fingerprints.own_part(tensor) if fingerprints.has_fingerprint(tensor) else None

    text = repr(value.tolist() if isinstance(value, np.ndarray) else _compat.map_tensors(describe, value))
    return zlib.crc32(text.encode(errors="backslashreplace"))
