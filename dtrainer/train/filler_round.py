"""An evaluation's round with `needs_all_ranks` in which some ranks have a batch, and the others run a filler.

A step may store results in its module's attributes. On a rank with a filler, what was gathered must stay, since it has
the other ranks' real samples. The rank's own results must go, or they would count twice. Gathered results are the same
on all ranks, so the ranks compare their attributes after the round:

    self.everyones.append(world.all_gather(x))    equal to the real ranks' list: it stays
    self.mine.append(x)                           different: it is undone
"""

from __future__ import annotations

from typing import NamedTuple

from torch import nn

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.train.filler_traces import SavedAttributes, attribute_checksums


class _Checksums(NamedTuple):
    before: dict[str, int]
    after: dict[str, int]


class FillerRound:
    """Every rank makes one before it calls the step method, and calls `finish` afterwards.

    Args:
        module: The user's own module.
        world: The ranks.
        is_filler: This rank runs a filler.
        is_first: It is the pass's first round, in which a filler is a copy of another rank's batch.
    """

    def __init__(self, module: nn.Module, world: World, is_filler: bool, is_first: bool) -> None:
        self._module = module
        self._world = world
        self._is_first = is_first
        self._gather_count = world.gather_count
        self._before = attribute_checksums(module)
        self._saved = SavedAttributes(module) if is_filler else None

    def finish(self, error: Exception | None) -> None:
        """Undo what a filler has stored of its own. `error` is what has cut the filler's step short, if anything."""
        has_gathered = self._world.gather_count > self._gather_count
        own = _Checksums(self._before, attribute_checksums(self._module))
        with self._world.running_filler(self._saved is not None):
            real = self._world.gather(own)
        if self._saved is None:
            return

        common = [name for name in real[0].after if _is_common(name, own, real)]
        if not has_gathered:
            # The step may have used torch.distributed. But equal counters, or a copied batch's results, show nothing.
            values = vars(self._module)
            common = [name for name in common if isinstance(values.get(name), list | dict) and not self._is_first]
        missed = [name for name in common if own.after.get(name) != real[0].after[name]]
        if error and missed:
            raise UsageError(
                f"Rank {self._world.rank} had no batch left and ran a filler, whose rows all_gather leaves out. Its "
                f"step failed before it had updated {listing(missed)}, which the other ranks have done. Store gathered "
                "results right after the gather. Log the rank's own results, or return them from the step."
            ) from error
        gathered = [name for name in common if name not in missed]
        # These may be objects whose contents the checksums do not cover.
        unchanged = [name for name in own.after if own.after[name] == own.before.get(name)]
        self._saved.restore(keep=gathered + unchanged)


def _is_common(name: str, own: _Checksums, real: list[_Checksums]) -> bool:
    """Return whether all ranks had the same value, and those with a batch have changed it alike."""
    before = {each.before.get(name) for each in (own, *real)}
    after = {each.after.get(name) for each in real}
    return len(before) == len(after) == 1 and before != after
