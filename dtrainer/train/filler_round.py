"""An evaluation's round with `needs_all_ranks` in which some ranks have a batch, and the others run a filler.

A step may store results in its module's attributes. On a rank with a filler, the rank's own results must go, or they
would count twice. What was gathered must stay, since it has the other ranks' real samples. So after the round, the
ranks compare what they have stored:

    self.mine.append(x)                           differs from the other ranks': it is undone
    self.everyones.append(world.all_gather(x))    the same on all ranks, and has new rows: it stays
    self.count += len(world.all_gather(x))        the same on all ranks, and not what this batch added before: it stays
    self.count += 4                               the same on all ranks, whether it was gathered or not: an error

If the step has gathered nothing, the last kind is undone too. A count of steps stays if all totals beside it do.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import nn

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.train.filler_totals import Totals, added_since, is_dense, is_same_amount, read_totals
from dtrainer.train.filler_traces import Field, SavedAttributes, stored_values

Rows = dict[Field, list[int]]
"""A checksum of each number, text or tensor's row that a field has, in order."""

_MAX_DEPTH = 4


class _Change(NamedTuple):
    """The checksums of a whole field."""

    before: int
    after: int


class LastBatch(NamedTuple):
    """This rank's last batch, which its fillers repeat."""

    samples: int
    added: Totals


class FillerRound:
    """Every rank makes one before it calls the step method, and calls `finish` afterwards.

    Args:
        module: The user's own module.
        world: The ranks.
        is_filler: This rank runs a filler.
        own_batches: How many batches this rank has had. A filler repeats the last or, if there is none, another rank's.
        last_batch: None if this rank has had no batch.
    """

    def __init__(
        self, module: nn.Module, world: World, is_filler: bool, own_batches: int, last_batch: LastBatch | None
    ) -> None:
        self._last_batch = last_batch
        self._totals = read_totals(module)
        world.gathered = []
        self._module = module
        self._world = world
        self._own_batches = own_batches
        self._before = _read_rows(module)
        self._saved = SavedAttributes(module) if is_filler else None
        self._buffers = {name: each.clone() for name, each in module.named_buffers(recurse=False) if is_filler}

    def finish(self, error: Exception | None) -> None:
        """Undo what a filler has stored of its own. `error` is what has cut the filler's step short, if anything."""
        results = self._world.gathered
        self._world.gathered = None
        after = _read_rows(self._module)
        changes = {
            field: _Change(_checksum(self._before.get(field, [])), _checksum(rows))
            for field, rows in after.items()
            if rows != self._before.get(field)
        }
        with self._world.running_filler(self._saved is not None):
            real = self._world.gather(changes)

        def sort_out() -> None:
            if self._saved is None:
                return
            alike = dict(set.intersection(*(set(each.items()) for each in real)))
            common = {field for field in changes if changes[field] == alike.get(field)}
            if error:
                self._refuse_missed_results({field: alike[field] for field in alike.keys() - common}, error)
            gathered = {field for field in common if self._has_new_rows(field, after[field], len(real))}
            if results:
                gathered |= common & _fields_that_hold(results, self._module)
                gathered |= self._gathered_totals(set(changes), common)
            own = _names(changes.keys() - gathered)
            if results and (unclear := own & _names(common)):
                raise UsageError(
                    f"Rank {self._world.rank} had no batch left and ran a filler, whose own results must not count. "
                    f"The trainer cannot tell them from gathered ones in {listing(sorted(unclear))}. Log such results, "
                    'with reduce="sum" for a count, or return them from the step and take outputs in on_validation_end.'
                )
            self._saved.restore(keep=_names(after) - own)
            for name in own & self._buffers.keys():
                setattr(self._module, name, self._buffers[name])

        self._world.run_on_all(sort_out)

    def _has_new_rows(self, field: Field, after: list[int], real_ranks: int) -> bool:
        """Return whether the step has appended rows that cannot be the results of the repeated batch itself."""
        before = self._before.get(field, [])
        added = after[len(before) :]
        if not added or after != before + added:  # A counter or a running total.
            return False
        if not self._own_batches:  # If only one rank has a batch, its own results are all that is gathered.
            return real_ranks > 1 and len(set(added)) > 1
        if not before:  # The repeated batch stored nothing here the first time.
            return True
        repeats_last_batch = len(before) == self._own_batches * len(added) and before[-len(added) :] == added
        return len(set(after)) > 1 and not repeats_last_batch

    def _gathered_totals(self, changed: set[Field], common: set[Field]) -> set[Field]:
        """To a total of the rank's own, the repeated batch adds what it added the first time."""
        if self._last_batch is None:
            return set()
        added = {field: each for field, each in added_since(self._totals, self._module).items() if field in changed}
        first_time = {field: self._last_batch.added.get(field, torch.zeros_like(added[field])) for field in added}
        gathered = {field for field in common & added.keys() if not is_same_amount(added[field], first_time[field])}
        others = added.keys() - gathered
        count_steps = self._last_batch.samples > 1 and all(added[field].tolist() == 1 for field in others)
        return gathered | (others & common) if gathered and count_steps else gathered

    def _refuse_missed_results(self, missed: dict[Field, _Change], error: Exception) -> None:
        was_equal = [field for field in missed if missed[field].before == _checksum(self._before.get(field, []))]
        if was_equal:
            raise UsageError(
                f"Rank {self._world.rank} had no batch left and ran a filler, whose rows all_gather leaves out. Its "
                f"step raised {error!r} before it had updated {listing(sorted(_names(was_equal)))}, which the other "
                "ranks have done. Store gathered results right after the gather. Log the rank's own results, or return "
                "them from the step."
            ) from error


def _names(fields: Collection[Field]) -> set[str]:
    return {field[0] for field in fields}


def _checksum(rows: list[int]) -> int:
    return zlib.crc32(np.array(rows, np.uint32).tobytes())


def _fields_that_hold(results: list[Any], module: nn.Module) -> set[Field]:
    """Return the fields whose last value is one of the objects in `results`, or a view of one."""
    identities = {_identity(leaf) for _, leaf in _leaves(results, (), 2 * _MAX_DEPTH)} - {None}
    return {field for field, leaf in dict(_stored_leaves(module)).items() if _identity(leaf) in identities}


def _identity(leaf: Any) -> int | None:
    """Equal integers or texts may be one object, wherever they come from."""
    if is_dense(leaf):
        return leaf.untyped_storage().data_ptr() or None
    return id(leaf) if isinstance(leaf, float | np.ndarray) or (isinstance(leaf, str) and len(leaf) > 1) else None


def _read_rows(module: nn.Module) -> Rows:
    rows: Rows = {}
    for field, leaf in _stored_leaves(module):
        for row in _rows_of(leaf):
            rows.setdefault(field, []).append(zlib.crc32(row))
    return rows


def _stored_leaves(module: nn.Module) -> Iterator[tuple[Field, Any]]:
    for name, value in stored_values(module).items():
        yield from _leaves(value, (name,), _MAX_DEPTH)


def _leaves(value: Any, field: Field, depth: int) -> Iterator[tuple[Field, Any]]:
    if depth and isinstance(value, list | set):
        for item in value if isinstance(value, list) else sorted(value, key=repr):
            yield from _leaves(item, field, depth - 1)
    elif depth and isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _leaves(item, (*field, str(key)), depth - 1)
    else:
        yield field, value


def _rows_of(leaf: Any) -> Iterator[bytes]:
    """An object of an unknown kind is one empty row."""
    if is_dense(leaf):
        copy = torch.empty(leaf.shape, dtype=leaf.dtype, device="cpu").copy_(leaf.detach())
        if copy.numel():
            row_count = len(copy) if copy.ndim else 1
            yield from _rows_of(copy.view(row_count, -1).view(torch.uint8).numpy())
    elif isinstance(leaf, np.ndarray | np.generic):
        yield from (row.tobytes() for row in np.atleast_1d(np.asarray(leaf))[:, None])
    else:
        yield repr(leaf).encode() if isinstance(leaf, int | float | str | bytes) else b""
