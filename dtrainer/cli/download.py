"""`dtrainer download`: copies a run from a bucket to an ordinary run folder. The run may still be training."""

from __future__ import annotations

import json
import os
import posixpath
import shutil
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.formats import step_of
from dtrainer.errors import UsageError, advice_for, listing
from dtrainer.storage import Location, Storage, Url, open_storage
from dtrainer.storage.names import CHECKPOINTS, EARLIER, PRETRAINED, RUN_ID

_RECORD = ".downloaded"
_LARGE = (CHECKPOINTS, PRETRAINED, EARLIER)
_ATTEMPTS = 5


def download(source: Location, folder: Path, with_weights: bool) -> Path:
    if not isinstance(source, Url):
        raise UsageError(f"{source} is not in a bucket; expected a URL such as s3://bucket/runs/gpt.")
    run = open_storage(source)
    try:
        if not (run_id := run.read_bytes(RUN_ID).strip()):
            raise UsageError(f"{source} has no run. Give the run_dir of a trainer.")
        _copy_run(run, _Copy(folder, run_id), with_weights)
    except FileNotFoundError:
        raise UsageError(
            f"{source} replaces its checkpoints faster than they can be copied. Leave out --weights, or stop the run."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot copy {source} to {folder}: {error}. {advice_for(error)}, and run again.") from None
    return folder


class _Copy:
    """The local folder. Its `.downloaded` has the run's id, and then a line for each version of a file that it got.

    A line is added before its file is there. So a download that is killed leaves nothing that looks like the user's.
    """

    def __init__(self, folder: Path, run_id: bytes) -> None:
        self.storage = storage = open_storage(folder)
        lines = storage.read_bytes(_RECORD).splitlines()
        if storage.list("") and lines[:1] != [run_id]:
            raise UsageError(f"{folder} has files, and is not an earlier download of this run. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        self._lines = {line for line in lines[1:] if not self._is_outdated(line)}
        storage.write_bytes(_RECORD, b"\n".join([run_id, *self._lines, b""]))

    def is_changed(self, name: str) -> bool:
        return os.path.lexists(self.storage.local_dir / name) and self._line_of(name) not in self._lines

    def delete_partial_files(self, names: list[str]) -> None:
        """Delete what a killed download has left of these files, or of a checkpoint that the run has dropped since."""
        entries = set(map(posixpath.basename, names))
        for folder in set(map(posixpath.dirname, names)):
            self.storage.delete_partial_files(folder, lambda name: name in entries or step_of(name) is not None)

    def add_link(self, name: str, target: str) -> None:
        self._record(_line(name, target))
        self.storage.link(name, target)

    def add_file(self, name: str, source: BinaryIO) -> None:
        with self.storage.write(name) as file:
            shutil.copyfileobj(source, file, 2**20)
            file.flush()
            self._record(_line(name, os.fstat(file.fileno())))
        self._record(self._line_of(name))  # A network file system may set the time again when the file is closed.

    def _is_outdated(self, line: bytes) -> bool:
        try:
            return line != self._line_of(json.loads(line)[0])
        except FileNotFoundError:  # It may be on a disk that is not mounted now.
            return False
        except ValueError:  # The line was cut short.
            return True

    def _line_of(self, name: str) -> bytes:
        return _line(name, self.storage.read_link(name) or (self.storage.local_dir / name).stat())

    def _record(self, line: bytes) -> None:
        if line not in self._lines:
            self.storage.append(_RECORD, line + b"\n")
            self._lines.add(line)


def _line(name: str, version: str | os.stat_result) -> bytes:
    """A link's version is its target."""
    return json.dumps([name, version if isinstance(version, str) else [version.st_size, version.st_mtime_ns]]).encode()


def _copy_run(run: Storage, copy: _Copy, with_weights: bool) -> None:
    """A live run may delete a checkpoint meanwhile. The next attempt then takes what is new."""
    done: set[str] = set()
    left_out = (_RECORD,) if with_weights else (_RECORD, *_LARGE)
    for attempts_left in reversed(range(_ATTEMPTS)):
        tops = [top for top in run.list("") if not top.startswith(".owner-") and top not in left_out]
        # The checkpoints come before the rows, so that those reach at least as far.
        tops.sort(key=lambda top: (top != RUN_ID, top != CHECKPOINTS))
        names = [name for top in tops for name in _walk(run, top) if name not in done and _is_inside(name)]
        _check_can_update(run, copy, names)
        copy.delete_partial_files(names)
        try:
            for name in names:
                if (target := run.read_link(name)) is not None:
                    copy.add_link(name, target)
                    continue
                with run.read(name) as file:
                    run.read_ahead(file, [range(sys.maxsize)])
                    copy.add_file(name, file)
                done.add(name)
            return
        except FileNotFoundError:
            if not attempts_left:
                raise


def _check_can_update(run: Storage, copy: _Copy, names: list[str]) -> None:
    folder = copy.storage.location()
    if changed := list(filter(copy.is_changed, names)):
        raise UsageError(f"{folder} has changes of its own, in {listing(changed, 3)}. Choose another folder.")
    own_step, runs_step = (max(CheckpointFolder(each).steps(), default=0) for each in (copy.storage, run))
    if own_step > runs_step > 0:
        raise UsageError(
            f"{folder} has the checkpoint of step {own_step}, but the run has gone back to step {runs_step}. Move the "
            "newer checkpoints out of the folder, or choose another folder."
        )


def _walk(storage: Storage, name: str) -> Iterator[str]:
    """Yield the files at or below a name. The newest step comes first, a manifest after its shards, and links last."""
    entries = [] if storage.read_link(name) else storage.list(name)
    if not entries and not _is_empty_folder(storage, name):
        yield name
    for entry in sorted(entries, key=lambda entry: (not storage.read_link(f"{name}/{entry}"), entry), reverse=True):
        yield from _walk(storage, f"{name}/{entry}")


def _is_empty_folder(storage: Storage, name: str) -> bool:
    """S3's console makes a key such as `notes/`. It has no contents, but unlike a deleted file it is still listed."""
    if storage.read_link(name) is not None or storage.size(name) is not None:
        return False
    folder, entry = posixpath.split(name)
    return entry in storage.list(folder)


def _is_inside(name: str) -> bool:
    """A key may have parts that would lead out of the folder."""
    return posixpath.normpath(name) == name and ".." not in name.split("/")
