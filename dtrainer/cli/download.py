"""`dtrainer download`: copies a run from a bucket to an ordinary run folder. The run may still be training."""

from __future__ import annotations

import posixpath
import shutil
from collections.abc import Iterator
from pathlib import Path

from dtrainer.checkpoint.links import FOLDER as CHECKPOINTS
from dtrainer.errors import UsageError, advice_for
from dtrainer.storage import Location, Storage, Url, open_storage

_RUN_ID = ".run_id"
_LARGE = (CHECKPOINTS, "pretrained", "earlier")


def download(source: Location, folder: Path, with_weights: bool) -> Path:
    if not isinstance(source, Url):
        raise UsageError(f"{source} is not in a bucket; expected a URL such as s3://bucket/runs/gpt.")
    run, copy = open_storage(source), open_storage(folder)
    try:
        if not (run_id := run.read_bytes(_RUN_ID)):
            raise UsageError(f"{source} has no run. Give the run_dir of a trainer.")
        if copy.list("") and not (copy.read_bytes(_RUN_ID) == run_id and copy.exists(".downloaded")):
            raise UsageError(f"{folder} has files, and is not an earlier download of this run. Choose another folder.")
        folder.mkdir(parents=True, exist_ok=True)
        copy.write_bytes(_RUN_ID, run_id)
        copy.write_bytes(".downloaded", b"")
        tops = [
            name for name in run.list("") if not name.startswith(".owner-") and (with_weights or name not in _LARGE)
        ]
        # The checkpoints come first, so that the rows of a live run reach at least as far.
        for name in (name for top in sorted(tops, key=lambda top: top != CHECKPOINTS) for name in _walk(run, top)):
            _copy(run, copy, name)
    except OSError as error:
        raise UsageError(f"Cannot copy {source} to {folder}: {error}. {advice_for(error)}, and run again.") from None
    return folder


def _walk(storage: Storage, name: str) -> Iterator[str]:
    """Yield the files and then the links at or below a name."""
    entries = [] if storage.read_link(name) else storage.list(name)
    if not entries:
        yield name
    for entry in sorted(entries, key=lambda entry: storage.read_link(f"{name}/{entry}") is not None):
        yield from _walk(storage, f"{name}/{entry}")


def _copy(source: Storage, target: Storage, name: str) -> None:
    if posixpath.normpath(name) != name or ".." in name.split("/"):
        return  # Such a key would lead out of the folder.
    if (link := source.read_link(name)) is not None:
        target.link(name, link)
    else:
        with source.read(name) as file, target.write(name) as copy:
            shutil.copyfileobj(file, copy, 2**20)
