"""The `checkpoints` folder of a run: which checkpoints it has, and which of them stay."""

from __future__ import annotations

import os
import posixpath
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import contextmanager, suppress

from dtrainer.checkpoint import formats
from dtrainer.checkpoint.format import (
    BestCheckpoints,
    Checkpoint,
    CheckpointFormat,
    DamagedError,
    MissingCheckpointError,
    VerifyFiles,
)
from dtrainer.checkpoint.formats import SHARDED, SINGLE_FILE
from dtrainer.checkpoint.links import BEST, LAST, Links, is_empty_folder
from dtrainer.checkpoint.retention import is_given_up
from dtrainer.checkpoint.retrying_file import retry
from dtrainer.checkpoint.sharded import checked_files
from dtrainer.checkpoint.sharded.format import MANIFEST
from dtrainer.checkpoint.sharded.manifest import DATA_FILE
from dtrainer.errors import UsageError
from dtrainer.storage import Storage, open_file, open_storage
from dtrainer.storage.names import CHECKPOINTS

_READ_ATTEMPTS = 5


def read_checkpoint(
    path: str | os.PathLike[str],
    heartbeat: Callable[[], None] = lambda: None,
    only: Collection[str] | None = None,
    verify_files: VerifyFiles = checked_files.verify_files,
) -> Checkpoint:
    """Read the checkpoint at a path that the user gave. `CheckpointFormat.read` explains the other arguments."""
    storage, name = _find_file(path, heartbeat)
    if name == MANIFEST or DATA_FILE.fullmatch(name):
        raise UsageError(
            f"{storage.location(name)} is only one file of a sharded checkpoint. Give the path of its folder."
        )
    return formats.format_at(storage, name).read(storage, name, heartbeat, only, verify_files)


def read_seed(path: str | os.PathLike[str]) -> int | None:
    """Return the seed of the checkpoint at a path that the user gave, or None if it is not a checkpoint."""
    summary = formats.read_summary(*_find_file(path))
    return summary.seed if summary else None


def _find_file(path: str | os.PathLike[str], heartbeat: Callable[[], None] = lambda: None) -> tuple[Storage, str]:
    """The path of a run's `last.pt` or `best.pt` also works if the run folder has no such link."""
    storage, name = open_file(path, heartbeat)
    link = f"{storage.address.name}/{name}"
    if link in (LAST, BEST) and _is_missing(storage, name):
        folder = CheckpointFolder(open_storage(storage.address.parent, heartbeat))
        step = folder.step_of_best_file() if link == BEST else max(folder.steps(), default=None)
        name = name if step is None else posixpath.basename(folder.name_of(step))
    return storage, name


def _is_missing(storage: Storage, name: str) -> bool:
    with suppress(OSError):  # Reading it says what is wrong.
        return not storage.exists(name) or is_empty_folder(storage, name)
    return False


class CheckpointFolder:
    """Reads and writes a run's checkpoints in one process. Reading changes nothing in the folder.

    It deletes or replaces a checkpoint only if that is under its own step's name, and either was there at
    `start_writing` or was written since. The checkpoints may have different formats, and one step may have both.
    """

    def __init__(self, storage: Storage, heartbeat: Callable[[], None] = lambda: None) -> None:
        self.storage, self.location = storage, storage.location(CHECKPOINTS)
        self._heartbeat, self._links = heartbeat, Links(storage, heartbeat)
        self._verify_files: VerifyFiles = checked_files.verify_files
        self._damaged: list[str] = []
        self._own: dict[str, object] = {}
        """The names of this run's checkpoints, with the fingerprint of each one that this launch wrote."""

    # Reading

    def steps(self) -> list[int]:
        """Return the steps that have a checkpoint, in order, without those that `read_newest` found to be damaged."""
        return list(_by_step(self._names()))

    def name_of(self, step: int) -> str:
        """Return the name of this step's checkpoint in the run folder, or that of format 1 if it has none."""
        return _by_step(self._names()).get(step, _name(step, SINGLE_FILE))

    @contextmanager
    def verifying_with(self, verify_files: VerifyFiles) -> Iterator[None]:
        """In the `with` block, use this function to verify the files of a sharded checkpoint."""
        before, self._verify_files = self._verify_files, verify_files
        try:
            yield
        finally:
            self._verify_files = before

    def best_step(self) -> int | None:
        """Return the step that "best" stands for.

        That is the step of `best.pt`, unless only a callback that was since removed or changed has ranked it. Later
        training may have long overtaken such a checkpoint.
        """
        step = self.step_of_best_file()
        newest = None if step is None else self._newest_summary()
        owners = [name for name, (steps, k) in newest.best.items() if k and step in steps] if newest else []
        return None if owners and all(map(is_given_up, owners)) else step

    def ranked_best_step(self) -> int | None:
        """Return the step that the callbacks ranked first when the newest checkpoint was saved."""
        newest = self._newest_summary()
        rankings = {name: each for name, each in newest.best.items() if not is_given_up(name)} if newest else {}
        return next(iter(_best_steps(rankings, self.steps())), None)

    def step_of_best_file(self) -> int | None:
        """Return the step that `best.pt` points to or, without that link, the best one that the checkpoints record."""
        steps, linked = self.steps(), self._links.step_of(BEST)
        if linked in steps:
            return linked
        # A copy may have turned the link into a file, and left out the file that it pointed to.
        copied = self._links.copied_step(BEST)
        if copied is not None and copied > max(steps, default=-1):
            return copied
        return next(iter(self._recorded_best_steps(steps if copied is None else [*steps, copied])), copied)

    def linked_best_step(self) -> int | None:
        """Return the step that `best.pt` points to, even if that checkpoint is not there."""
        return self._links.step_of(BEST)

    def has_best(self) -> bool:
        return self.best_step() is not None

    def read_newest(self, only: Collection[str] | None = None) -> Checkpoint | None:
        """Return the newest checkpoint that is not damaged, or None if the folder has no checkpoints."""
        for name in reversed(self._names()):
            try:
                return self._read_step(name, only)
            except DamagedError as error:
                self._damaged.append(name)
                warnings.warn(f"{error} Trying the checkpoint before it.", stacklevel=2)
        if self._damaged:
            raise UsageError(
                f"Every checkpoint in {self.location} is damaged. Restore one from a copy, or choose a new "
                "run_dir to start again."
            )
        return None

    def read(self, which: str | os.PathLike[str], only: Collection[str] | None = None) -> Checkpoint:
        """Read the checkpoint that the user named with "best", "last" or a path."""
        if which not in ("best", "last"):
            return self.read_path(which, only)
        read = self._read_best if which == "best" else self._read_last
        for _ in range(_READ_ATTEMPTS - 1):
            try:
                return read(only)
            except MissingCheckpointError:
                continue  # A live run has just replaced it with a newer one.
        return read(only)

    def read_path(self, path: str | os.PathLike[str], only: Collection[str] | None = None) -> Checkpoint:
        """Read a checkpoint that need not be in this folder."""
        return read_checkpoint(path, self._heartbeat, only, self._verify_files)

    def read_seed(self) -> int | None:
        """Return the run's seed, or None if it has no checkpoint."""
        copies = (formats.read_summary(self.storage, link) for link in (LAST, BEST))
        summary = self._newest_summary() or next(filter(None, copies), None)
        return summary.seed if summary else None

    def _names(self) -> list[str]:
        """Return the checkpoints' names in the order of their steps. Of two at one step, the sharded one is later."""

        def list_saved() -> list[str]:
            names = [
                f"{CHECKPOINTS}/{name}" for name in self.storage.list(CHECKPOINTS) if formats.step_of(name) is not None
            ]
            return [name for name in names if _format(name).is_saved(self.storage, name)]

        names = (name for name in retry(list_saved, self._heartbeat) if name not in self._damaged)
        return sorted(names, key=lambda name: (_step(name), _format(name) is SHARDED))

    def _read_name(self, name: str, only: Collection[str] | None) -> Checkpoint:
        checkpoint_format = formats.format_at(self.storage, name) if name in (LAST, BEST) else _format(name)
        return checkpoint_format.read(self.storage, name, self._heartbeat, only, self._verify_files)

    def _read_step(self, name: str, only: Collection[str] | None) -> Checkpoint:
        checkpoint = self._read_name(name, only)
        if checkpoint.step == _step(name):
            return checkpoint
        if checkpoint.reader:
            checkpoint.reader.close()
        raise UsageError(
            f"{checkpoint.location} is the checkpoint of step {checkpoint.step}, so it is not clear which step is the "
            "newest. Give that file a name that does not start with step-, such as kept.pt, and run again."
        )

    def _read_last(self, only: Collection[str] | None) -> Checkpoint:
        copied = self._links.copied_step(LAST)
        if copied is not None and copied > max(self.steps(), default=-1):
            return self._read_name(LAST, only)
        if newest := self.read_newest(only):
            return newest
        raise UsageError(f"{self.location} has no checkpoint. Check run_dir, or run fit first.")

    def _read_best(self, only: Collection[str] | None) -> Checkpoint:
        step = self.best_step()
        if step is None and (earlier := self.step_of_best_file()) is not None:
            raise UsageError(
                f"The run has no best checkpoint now. Step {earlier} was the best for a callback that has since been "
                'removed or changed, and training has gone on. Use checkpoint="last", or pass that step\'s path, '
                f"{self.storage.location(self.name_of(earlier))}."
            )
        if step is None:
            raise MissingCheckpointError(
                f"{self.storage.location(BEST)} does not exist. Fit with a dt.KeepBest callback, or use "
                'checkpoint="last".'
            )
        name = self.name_of(step) if step in self.steps() or self._links.copied_step(BEST) != step else BEST
        return self._read_name(name, only)

    def _recorded_best_steps(self, among: Collection[int]) -> list[int]:
        newest = self._newest_summary()
        return _best_steps(newest.best, among) if newest else []

    def _newest_summary(self) -> Checkpoint | None:
        summaries = (_format(name).read_summary(self.storage, name) for name in reversed(self._names()))
        return next(filter(None, summaries), None)

    # Writing

    def check_can_fit(self) -> None:
        """Raise an error if the folder has saved work that `fit` would not find."""
        if (target := self.storage.read_link(CHECKPOINTS)) is not None and not self.storage.exists(CHECKPOINTS):
            raise UsageError(
                f"{self.location} is a link to {target}, which does not exist. Mount or create that folder, or remove "
                "the link to start from step 0."
            )
        steps = self.steps()
        copied = [step for step in map(self._links.copied_step, (LAST, BEST)) if step is not None]
        self._links.refuse_only_copies(steps, self._recorded_best_steps([*steps, *copied]) if copied else [])

    def start_writing(self) -> None:
        """Rename the checkpoints that were found to be damaged, and delete what killed writes left behind."""
        for name in self._damaged:
            self.storage.set_aside(name, ".damaged")
        self._damaged = []
        self._own = dict.fromkeys(self._names())
        self.storage.delete_partial_files(
            CHECKPOINTS,
            is_ours=lambda name: f"{CHECKPOINTS}/{name}" in (LAST, BEST) or SINGLE_FILE.step_of(name) is not None,
        )
        for entry in self.storage.list(CHECKPOINTS):
            name = f"{CHECKPOINTS}/{entry}"
            is_copy = name in (LAST, BEST) and SHARDED.has_own_files(self.storage, name)
            if is_copy or SHARDED.step_of(entry) is not None:
                SHARDED.clean_up_after_kill(self.storage, name)

    def forget_lost(self) -> list[int] | None:
        """If some of the run's checkpoints have vanished since the last call, return the steps that are left."""
        present = set(self._names())
        if self._own.keys() <= present:
            return None
        self._own = {name: fingerprint for name, fingerprint in self._own.items() if name in present}
        return sorted(_by_step(self._own))

    def write(self, checkpoint: Checkpoint) -> None:
        """Write format 1. `sharded_save.py` writes format 4, with the next two methods."""
        name = self.make_room(checkpoint.step, SINGLE_FILE)
        SINGLE_FILE.write(checkpoint, self.storage, name, self._heartbeat)
        self.remember_written(name)

    def make_room(self, step: int, checkpoint_format: CheckpointFormat) -> str:
        """Return the name for this step's checkpoint, after renaming anything of the user's that has it."""
        name = _name(step, checkpoint_format)
        if name in self._names():
            is_in_the_way = not self._is_own(name)
        else:
            # A real folder without a checkpoint can stay, since the user's files in it are never deleted.
            is_file = self.storage.exists(name) and not self.storage.is_folder(name)
            is_in_the_way = is_file or self.storage.read_link(name) is not None
        if is_in_the_way:
            new_name = self.storage.set_aside(name, f".old{posixpath.splitext(name)[1]}")
            warnings.warn(f"Renamed {self.storage.location(name)} to {new_name} to save this step.", stacklevel=2)
        return name

    def remember_written(self, name: str) -> None:
        self._own[name] = _format(name).fingerprint(self.storage, name)

    def update(self, keep_newest: int, best: BestCheckpoints) -> None:
        """Move the two links, and then delete the checkpoints that are neither among the newest nor among the best."""
        names = [name for name in self._names() if name in self._own]
        # A checkpoint that this launch wrote replaces one of the other format at the same step.
        written = _by_step(name for name in names if self._own[name] is not None)
        current = _by_step(names) | written
        steps = list(current)
        best_steps = _best_steps(best, steps)
        self._links.point(LAST, current[steps[-1]] if steps else None)
        self._links.point(BEST, current[best_steps[0]] if best_steps else None)
        # In a run that ranks no checkpoints, the user may have linked one as the best.
        linked_step = self._links.step_of(BEST)
        if linked_step in written and not best_steps:
            self._links.point(BEST, written[linked_step])
        unranked = [step for listed, keep in best.values() if not keep for step in listed]
        unneeded = set(steps[:-keep_newest]) - {*best_steps, *unranked, linked_step}
        for name in names:
            is_replaced = _step(name) in written and written[_step(name)] != name
            if _step(name) in unneeded or is_replaced:
                if self._is_own(name):
                    _format(name).delete(self.storage, name)
                del self._own[name]
        self.storage.commit()

    def _is_own(self, name: str) -> bool:
        if name not in self._own or self.storage.read_link(name) is not None:
            return False
        if self._own[name] is not None and self._own[name] == _format(name).fingerprint(self.storage, name):
            return True
        summary = _format(name).read_summary(self.storage, name)
        return summary is not None and summary.step == _step(name)


def _best_steps(best: BestCheckpoints, saved: Collection[int]) -> list[int]:
    """A ranked step has no checkpoint if its save failed. The next best then takes its place."""
    return [step for ranked, keep in best.values() for step in [each for each in ranked if each in saved][:keep]]


def _name(step: int, checkpoint_format: CheckpointFormat) -> str:
    return f"{CHECKPOINTS}/{checkpoint_format.name_for(step)}"


def _step(name: str) -> int:
    step = formats.step_of(posixpath.basename(name))
    assert step is not None
    return step


def _format(name: str) -> CheckpointFormat:
    return SINGLE_FILE if SHARDED.step_of(posixpath.basename(name)) is None else SHARDED


def _by_step(names: Iterable[str]) -> dict[int, str]:
    """Of two names at one step, this keeps the later."""
    return {_step(name): name for name in names}
