"""Which checkpoints stay besides the newest: the best ones, and all that an earlier setting was keeping.

A changed setting deletes nothing. If `KeepBest("val_loss", k=3)` is resumed with `k=1` at step 900, its three
checkpoints become the ranking "KeepBest(val_loss) before step 900". No callback owns that, so it never changes. Every
later checkpoint records it, and so it holds in all later launches.
"""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence

from dtrainer.checkpoint.format import BestCheckpoints

_GIVEN_UP = " before step "


class Retention:
    """Joins the callbacks' rankings with those of earlier settings. Only rank 0 uses it.

    Args:
        get_current: Returns the callbacks' rankings.
        saved: The rankings of the checkpoint that the launch resumes from.
        saved_keep_newest: That checkpoint's `keep_checkpoints`.
    """

    def __init__(
        self, get_current: Callable[[], BestCheckpoints], saved: BestCheckpoints, saved_keep_newest: int = 0
    ) -> None:
        self._get_current = get_current
        self._earlier = dict(saved)
        self._saved_keep_newest = saved_keep_newest

    def start_launch(self, step: int, saved_steps: Sequence[int], keep_newest: int) -> None:
        """Compare this launch's settings with the checkpoint's, once the callbacks have been restored."""
        current = self._get_current()
        for name in reversed([each for each in self._earlier if not is_given_up(each)]):
            steps, k = self._earlier.pop(name)
            steps_now, k_now = current.get(name, ([], 0))
            kept = _kept(steps, k, saved_steps)
            if kept and (k_now < k or not set(kept) <= set(_kept(steps_now, k_now, saved_steps))):
                self.keep_for_good(name, step, (kept, len(kept)))
        newest = list(saved_steps[-self._saved_keep_newest :])
        if keep_newest < self._saved_keep_newest and newest:
            self.keep_for_good("keep_checkpoints", step, (newest, 0))

    def keep_for_good(self, owner: str, step: int, ranking: tuple[list[int], int]) -> None:
        """Keep the checkpoints of a ranking that its owner has given up at this step."""
        name = f"{owner}{_GIVEN_UP}{step}"
        while self._earlier.get(name, ranking) != ranking:
            name += "+"
        self._earlier = {name: ranking} | self._earlier

    def rankings(self) -> BestCheckpoints:
        """Return what a checkpoint records. The newest rankings come first, since `best.pt` follows the first."""
        current = {name: (steps, k) for name, (steps, k) in self._get_current().items() if k}
        return current | {name: ranking for name, ranking in self._earlier.items() if name not in current}


def is_given_up(name: str) -> bool:
    """Return whether this is the name of an earlier setting's ranking."""
    return _GIVEN_UP in name


def _kept(steps: list[int], k: int, saved_steps: Collection[int]) -> list[int]:
    return [step for step in steps if step in saved_steps][:k]
