"""An evaluation's round with `needs_all_ranks` in which some ranks have a batch, and the others run a filler.

A step may store results in its module's attributes. On a rank with a filler, the rank's own results must go, or they
would count twice. What was gathered must stay, since it has the other ranks' real samples. So after the round, the
ranks compare what they have stored:

    self.mine.append(x)                           differs from the other ranks': it is undone
    self.everyones.append(world.all_gather(x))    the same on all ranks, and has new rows: it stays
    self.count += 4                               the same on all ranks, whether it was gathered or not: an error

If the step has gathered nothing, the last kind is undone too.
"""

from __future__ import annotations

import zlib
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.train.filler_traces import SavedAttributes, users_attributes

Field = tuple[str, ...]
"""An attribute's name and the keys below it. A list's items share their fields: `("outputs", "loss")` is all losses."""
Rows = dict[Field, list[int]]
"""A checksum of each number, text or tensor's row that a field has, in order."""

_MAX_DEPTH = 4


class _Change(NamedTuple):
    """The checksums of a whole field."""

    before: int
    after: int


class FillerRound:
    """Every rank makes one before it calls the step method, and calls `finish` afterwards.

    Args:
        module: The user's own module.
        world: The ranks.
        is_filler: This rank runs a filler.
        own_batches: How many batches this rank has had. A filler repeats the last or, if there is none, another rank's.
    """

    def __init__(self, module: nn.Module, world: World, is_filler: bool, own_batches: int) -> None:
        self._module = module
        self._world = world
        self._own_batches = own_batches
        self._gather_count = world.gather_count
        self._before = _read_rows(module)
        self._saved = SavedAttributes(module) if is_filler else None
        self._buffers = {name: each.clone() for name, each in module.named_buffers(recurse=False) if is_filler}

    def finish(self, error: Exception | None) -> None:
        """Undo what a filler has stored of its own. `error` is what has cut the filler's step short, if anything."""
        has_gathered = self._world.gather_count > self._gather_count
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
            own = _names(changes.keys() - gathered)
            if has_gathered and (unclear := own & _names(common)):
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


def _read_rows(module: nn.Module) -> Rows:
    rows: Rows = {}
    for name, value in (*users_attributes(module).items(), *module.named_buffers(recurse=False)):
        for field, row in _rows_of(value, (name,), _MAX_DEPTH):
            rows.setdefault(field, []).append(zlib.crc32(row))
    return rows


def _rows_of(value: Any, field: Field, depth: int) -> Iterator[tuple[Field, bytes]]:
    """An object of an unknown kind is one empty row."""
    if depth and isinstance(value, list | set):
        for item in value if isinstance(value, list) else sorted(value, key=repr):
            yield from _rows_of(item, field, depth - 1)
    elif depth and isinstance(value, dict | tuple):
        for key, item in value.items() if isinstance(value, dict) else enumerate(value):
            yield from _rows_of(item, (*field, str(key)), depth - 1)
    elif type(value) is Tensor and value.layout == torch.strided and not (value.is_meta or value.is_quantized):
        copy = torch.empty(value.shape, dtype=value.dtype, device="cpu").copy_(value.detach())
        if copy.numel():
            row_count = len(copy) if copy.ndim else 1
            yield from _rows_of(copy.view(row_count, -1).view(torch.uint8).numpy(), field, depth)
    elif isinstance(value, np.ndarray | np.generic):
        yield from ((field, row.tobytes()) for row in np.atleast_1d(np.asarray(value))[:, None])
    else:
        yield field, repr(value).encode() if isinstance(value, int | float | str | bytes) else b""
