"""`dtrainer download`: copies a run from a bucket to an ordinary run folder. The run may still be training."""

from __future__ import annotations

import contextlib
import json
import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path

from dtrainer.errors import UsageError, advice_for, listing
from dtrainer.storage import Location, Storage, Url, open_storage
from dtrainer.storage.names import CHECKPOINTS, EARLIER, PRETRAINED, RUN_ID

_RECORD = ".downloaded"
"""The second has the size and the time of each file as it was downloaded."""
_LARGE = (CHECKPOINTS, PRETRAINED, EARLIER)
_ATTEMPTS = 5


def download(source: Location, folder: Path, with_weights: bool) -> Path:
    if not isinstance(source, Url):
        raise UsageError(f"{source} is not in a bucket; expected a URL such as s3://bucket/runs/gpt.")
    run, copy = open_storage(source), open_storage(folder)
    try:
        if not (run_id := run.read_bytes(RUN_ID)):
            raise UsageError(f"{source} has no run. Give the run_dir of a trainer.")
        if copy.list("") and not (copy.read_bytes(RUN_ID) == run_id and copy.exists(_RECORD)):
            raise UsageError(f"{folder} has files, and is not an earlier download of this run. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        versions = json.loads(copy.read_bytes(_RECORD) or "{}")
        try:
            _copy_run(run, copy, with_weights, versions)
        finally:
            copy.write_bytes(_RECORD, json.dumps(versions).encode())
    except FileNotFoundError:
        raise UsageError(
            f"{source} replaces its checkpoints faster than they can be copied. Leave out --weights, or stop the run."
        ) from None
    except OSError as error:
        raise UsageError(f"Cannot copy {source} to {folder}: {error}. {advice_for(error)}, and run again.") from None
    return folder


def _copy_run(run: Storage, copy: Storage, with_weights: bool, versions: dict[str, list[int]]) -> None:
    """A live run may delete a checkpoint meanwhile. The next attempt then takes what is new."""
    done: set[str] = set()
    for attempts_left in reversed(range(_ATTEMPTS)):
        tops = [top for top in run.list("") if not top.startswith(".owner-") and (with_weights or top not in _LARGE)]
        # The checkpoints come before the rows, so that those reach at least as far.
        tops.sort(key=lambda top: (top != RUN_ID, top != CHECKPOINTS))
        names = [name for top in tops for name in _walk(run, top) if name not in done and _is_inside(name)]
        if changed := [name for name in names if _version(copy, name) not in (None, versions.get(name))]:
            raise UsageError(
                f"{copy.location()} has changes of its own, in {listing(changed, 3)}. Choose another folder."
            )
        try:
            for name in names:
                if _copy(run, copy, name):
                    done.add(name)
                versions[name] = _version(copy, name) or []
            return
        except FileNotFoundError:
            if not attempts_left:
                raise


def _walk(storage: Storage, name: str) -> Iterator[str]:
    """Yield the files at or below a name. The newest step comes first, a manifest after its shards, and links last."""
    entries = [] if storage.read_link(name) else storage.list(name)
    if not entries:
        yield name
    for entry in sorted(entries, key=lambda entry: (not storage.read_link(f"{name}/{entry}"), entry), reverse=True):
        yield from _walk(storage, f"{name}/{entry}")


def _is_inside(name: str) -> bool:
    """A key may have parts that would lead out of the folder."""
    return posixpath.normpath(name) == name and ".." not in name.split("/")


def _version(storage: Storage, name: str) -> list[int] | None:
    with contextlib.suppress(FileNotFoundError):
        status = (storage.local_dir / name).lstat()
        return [status.st_size, status.st_mtime_ns]
    return None


def _copy(source: Storage, target: Storage, name: str) -> bool:
    """Return False for a link."""
    if (link := source.read_link(name)) is not None:
        target.link(name, link)
        return False
    with source.read(name) as file, target.write(name) as copy:
        shutil.copyfileobj(file, copy, 2**20)
    return True
