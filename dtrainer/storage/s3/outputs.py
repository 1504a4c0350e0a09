"""What a command such as `export` writes to a URL. It is written to the local disk, and then uploaded."""

from __future__ import annotations

import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import quote

from dtrainer.errors import UsageError, advice_for
from dtrainer.storage.names import CHECKSUM_FILE
from dtrainer.storage.s3 import index as indexes
from dtrainer.storage.s3 import objects
from dtrainer.storage.s3.bucket import Bucket, require_boto3
from dtrainer.storage.url import Url


@contextmanager
def uploading_output(url: Url, command: str) -> Iterator[Path]:
    """See `storage.output_at`."""
    require_boto3()
    bucket, writer = Bucket(url.parent, lambda: None), f"dtrainer {command} {quote(url.name)}"
    earlier = _earlier_output(bucket, url, command, writer)
    folder = Path(tempfile.mkdtemp(prefix="dtrainer-"))
    try:
        yield folder / url.name
    except BaseException as error:
        shutil.rmtree(folder)
        if isinstance(error, UsageError):
            raise UsageError(str(error).replace(str(folder), url.parent)) from None
        raise
    paths = {path.relative_to(folder).as_posix(): path for path in folder.rglob("*") if path.is_file()}
    try:
        # One file replaces another atomically. Of several, the old ones are deleted first, so that they never mix.
        outdated = earlier - paths.keys() if len(paths) == 1 else earlier
        for name in sorted(outdated if paths else (), key=_upload_order, reverse=True):
            bucket.delete(name)
        for name in sorted(paths, key=_upload_order):
            with paths[name].open("rb") as file:
                objects.replace(bucket, name, writer, file, paths[name].stat().st_size)
    except OSError as error:
        raise UsageError(f"Cannot upload {url}: {error}. {advice_for(error)}. The files are in {folder}.") from None
    shutil.rmtree(folder)


def _upload_order(name: str) -> tuple[bool, bool, str]:
    """Weights come first, then indexes and configs, and a folder's checksum last. Files are deleted in reverse."""
    return name.endswith(CHECKSUM_FILE), name.endswith(".json"), name


def _earlier_output(bucket: Bucket, url: Url, command: str, writer: str) -> set[str]:
    """Return the names of the objects that the command wrote the last time. Refuse a URL that has anything else."""
    stem = url.name.removesuffix(url.suffix)
    names = [name for name in bucket.list("") if name.startswith(stem)]
    names += [f"{url.name}/{name}" for name in bucket.list(url.name, is_deep=True)]
    heads = {name: head for name in names if (head := bucket.head(name))}
    earlier = {name for name, head in heads.items() if objects.writer_of(head) == writer}
    is_taken = any(name.partition("/")[0] == url.name for name in heads.keys() - earlier)
    if is_taken or (indexes.is_indexed(url.name) and indexes.read(bucket)):
        raise UsageError(
            f"{url} exists, and dtrainer {command} did not write it. Move it, or choose another with --output."
        )
    return earlier
