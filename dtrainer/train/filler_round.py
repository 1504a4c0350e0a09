"""An evaluation's round with `needs_all_ranks` in which some ranks have a batch, and the others run a filler.

A step may store results in its module's attributes. On a rank with a filler, what was gathered must stay, since it has
the other ranks' real samples. The rank's own results must go, or they would count twice. Gathered results are the same
on all ranks, so the ranks compare their attributes after the round:

    self.everyones.append(world.all_gather(x))    equal to the real ranks' list: it stays
    self.mine.append(x)                           different: it is undone

Equal values do not always tell. `self.count += len(batch)` is equal on all ranks too, and is known by what it added for
the rank's last batch. If nothing tells, the attribute stays as the step left it, with a warning.
"""

from __future__ import annotations

import warnings
from collections.abc import Collection
from typing import Any, NamedTuple

from torch import nn

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.train.filler_traces import Field, SavedAttributes, field_checksums, is_record


class _Checksums(NamedTuple):
    before: dict[Field, int]
    after: dict[Field, int]


class ResultOfAFillerBatch:
    """Stands for a filler's own result in a list's item that has gathered results too. Computing with it fails."""


class LastBatch(NamedTuple):
    """The last batch of this rank, which its fillers repeat."""

    samples: int | None
    added: dict[str, int]
    """What its step added to the module's counters."""


def counters(module: nn.Module) -> dict[str, int]:
    return {name: value for name, value in vars(module).items() if type(value) is int}


def added_since(before: dict[str, int], module: nn.Module) -> dict[str, int]:
    return {name: value - before.get(name, 0) for name, value in counters(module).items() if value != before.get(name)}


class FillerRound:
    """Every rank makes one before it calls the step method, and calls `finish` afterwards.

    Args:
        module: The user's own module.
        world: The ranks.
        is_filler: This rank runs a filler.
        last_batch: None if this rank has had no batch, so that its filler is a copy of another rank's.
    """

    def __init__(self, module: nn.Module, world: World, is_filler: bool, last_batch: LastBatch | None) -> None:
        self._module = module
        self._world = world
        self._last_batch = last_batch
        self._gather_count = world.gather_count
        self._before = field_checksums(module)
        self._counters = counters(module)
        self._lengths = {name: len(value) for name, value in vars(module).items() if type(value) is list}
        self._saved = SavedAttributes(module) if is_filler else None

    def finish(self, error: Exception | None) -> None:
        """Undo what a filler has stored of its own. `error` is what has cut the filler's step short, if anything."""
        has_gathered = self._world.gather_count > self._gather_count
        own = _Checksums(self._before, field_checksums(self._module))
        with self._world.running_filler(self._saved is not None):
            real = self._world.gather(own)
        if self._saved is None:
            return

        common = {field for field in real[0].after if _is_common(field, own, real)}
        changed = {field for field in {*own.before, *own.after} if own.after.get(field) != own.before.get(field)}
        if not has_gathered:
            # The step may have used torch.distributed. But equal counters, or a copied batch's results, show nothing.
            containers = {name for name, value in vars(self._module).items() if isinstance(value, list | dict)}
            wholly_common = containers - _names(changed - common)
            common = {field for field in common if field[0] in wholly_common and self._last_batch}
        common = {field for field in common if not self._counts_own_samples(field[0])}
        gathered = {field for field in common if own.after.get(field) == real[0].after[field]}
        unclear = {name for name in _names(common if error else gathered) if self._is_unclear(name, len(real))}
        if error and (missed := _names(common - gathered) - unclear):
            raise UsageError(
                f"Rank {self._world.rank} had no batch left and ran a filler, whose rows all_gather leaves out. Its "
                f"step failed before it had updated {listing(sorted(missed))}, which the other ranks have done. Store "
                "gathered results right after the gather. Log the rank's own results, or return them from the step."
            ) from error
        if unclear:
            warnings.warn(
                f"Rank {self._world.rank} had no batch left and ran a filler. The trainer cannot tell whether "
                f"{listing(sorted(unclear))} holds gathered results, so it stays as the filler left it. If it holds "
                "the rank's own results, log those or return them from the step, so that the filler does not count.",
                stacklevel=1,
            )
        for name in _names(gathered) & _names(changed - gathered):
            self._blank_own_results(name, changed - gathered)
        # Those that seem unchanged may be objects whose contents the checksums do not cover.
        self._saved.restore(keep=_names(gathered) | (_names(own.after) - _names(changed)))

    def _repeats_last_addition(self, name: str) -> bool:
        """A count of gathered samples would differ from the last one, since fewer ranks have a batch now."""
        if self._last_batch is None or name not in self._last_batch.added:
            return False
        return added_since(self._counters, self._module).get(name) in (None, self._last_batch.added[name])

    def _counts_own_samples(self, name: str) -> bool:
        last = self._last_batch
        return last is not None and self._repeats_last_addition(name) and last.added[name] == last.samples != 1

    def _is_unclear(self, name: str, real_ranks: int) -> bool:
        if self._last_batch is None:  # If only one rank has a batch, its own results are all that is gathered.
            return real_ranks == 1 or name in self._counters
        return self._repeats_last_addition(name)

    def _blank_own_results(self, name: str, own_fields: set[Field]) -> None:
        items, start = vars(self._module)[name], self._lengths.get(name, 0)
        if type(items) is not list:
            raise UsageError(
                f"Rank {self._world.rank} had no batch left and ran a filler, whose own results must not count. But "
                f"the attribute {name} has both those and gathered results. Store them in separate attributes."
            )
        items[start:] = _blanked(items[start:], (name,), own_fields)


def _blanked(value: Any, field: Field, own_fields: set[Field]) -> Any:
    if type(value) is list:
        return [_blanked(item, field, own_fields) for item in value]
    if field in own_fields:
        return ResultOfAFillerBatch()
    if not is_record(value):
        return value
    if isinstance(value, dict):
        return {key: _blanked(item, (*field, key), own_fields) for key, item in value.items()}
    return tuple(_blanked(item, (*field, str(index)), own_fields) for index, item in enumerate(value))


def _names(fields: Collection[Field]) -> set[str]:
    return {field[0] for field in fields}


def _is_common(field: Field, own: _Checksums, real: list[_Checksums]) -> bool:
    """Return whether all ranks had the same value, and those with a batch have changed it alike."""
    before = {each.before.get(field) for each in (own, *real)}
    after = {each.after.get(field) for each in real}
    return len(before) == len(after) == 1 and before != after
