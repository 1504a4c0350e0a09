"""Stand-ins for the run folder, with which a last checkpoint that a bucket has not taken is saved on the local disk."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

from dtrainer.storage.local import LocalStorage


class RescueStorage(LocalStorage):
    """The same path on each machine, whose disks need not be shared."""

    @contextmanager
    def write(self, name: str) -> Iterator[BinaryIO]:
        self.local_dir.mkdir(mode=0o700, parents=True, exist_ok=True)
        with super().write(name) as file:
            yield file

    def confirm(self, name: str, size: int) -> bool:
        """Rank 0 cannot see another machine's shards. A resume verifies them."""
        return True


class NoRunFolder:
    """See `checkpointer.RunFolder`."""

    def needs_save(self) -> bool:
        return False

    def prepare_for_save(self, is_last: bool) -> None:
        pass

    def sync(self) -> None:
        pass
