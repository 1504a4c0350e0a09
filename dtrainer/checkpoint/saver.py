"""What a run needs from whatever saves it."""

from __future__ import annotations

from collections.abc import Collection, Container
from contextlib import AbstractContextManager, nullcontext
from typing import Any, Protocol

from dtrainer.checkpoint.loader import LoadTargets
from dtrainer.checkpoint.sharded.state import check_ranks_match
from dtrainer.checkpoint.snapshot import check_saveable
from dtrainer.distributed import World


class Stateful(Protocol):
    """An object that is saved in checkpoints."""

    def state_dict(self) -> dict[str, Any]:
        """Called on every rank, so it may run collectives. Rank 0's result is saved, with all ranks' shards."""

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Called on every rank with that result."""


class Saver:
    """Knows a run's objects by name. This base class restores and saves nothing, which is what a trial run needs.

    A launch calls `register_and_restore` for each of its objects as it builds them. Every rank calls each method.

    Args:
        world: The ranks.
        is_sharded: Whether the states may have sharded tensors.
    """

    resumed_from: str | None = None
    """The location of the checkpoint that this launch resumes from."""
    sharded_tensors: Container[Any] | None = None
    """That checkpoint's `sharded_tensors()`."""

    def __init__(self, world: World, is_sharded: bool) -> None:
        self._world = world
        self._is_sharded = is_sharded
        self._objects: dict[str, Stateful] = {}

    def peek(self, name: str) -> Any:
        """Return a saved state that has not been restored yet, or None. Its tensors may have no values."""
        return None

    def register_and_restore(
        self, name: str, obj: Stateful, targets: LoadTargets | None = None, keys: Collection[str] | None = None
    ) -> None:
        """Save `obj` in every checkpoint from now on. On a resume, restore it now. See `CheckpointLoader.take`."""
        self._objects[name] = obj

    def collect_states(self) -> dict[str, Any]:
        return {name: obj.state_dict() for name, obj in self._objects.items()}

    def check_saveable(self) -> None:
        """Raise an error now, and not at the first save, if some state could not be loaded again."""
        states = self.collect_states()
        self._world.run_on_main(lambda: check_saveable(states))
        if self._is_sharded:
            check_ranks_match(states, self._world)

    def saved_steps(self) -> list[int]:
        """Return the steps of the run's checkpoints."""
        return []

    def reserve_memory(self, *names: str) -> None:
        """Allocate the snapshot's memory for these objects in the background, so that the first save is not slower."""

    def request_save_if_needed(self) -> None:
        """After each step: request a save if the last one has failed. This does not communicate."""

    def save(self) -> None:
        """Save all registered objects. The writing may go on in the background."""

    def save_and_wait(self) -> None:
        """Make the launch's last save."""

    def keeping_best(self) -> AbstractContextManager[None]:
        """If a callback forgets its best checkpoints in the `with` block, they stay for the rest of the run."""
        return nullcontext()
