"""Checks that an object store can hold a run. Rank 0 makes the requests."""

from __future__ import annotations

import os
import secrets
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from dtrainer.cli.self_test.check import Context, Failed
from dtrainer.distributed import World
from dtrainer.storage import Url
from dtrainer.storage.s3 import transfers
from dtrainer.storage.s3.bucket import Bucket, ConditionError, require_boto3
from dtrainer.storage.s3.download import Download


@contextmanager
def temporary_prefix(url: Url, world: World) -> Iterator[Url]:
    """Yield a new folder in the bucket. Rank 0 deletes its objects afterwards."""
    require_boto3()
    folder = url / world.broadcast(f"dtrainer-self-test-{secrets.token_hex(8)}")
    try:
        yield folder
    finally:
        bucket = Bucket(folder, lambda: None)
        with suppress(OSError):  # The checks have said what is wrong with the store.
            for key in bucket.list("", is_deep=True) if world.is_main else ():
                bucket.delete(key)


def check_conditions(context: Context) -> str:
    with _on_main(context) as bucket:
        if bucket is None:
            return ""
        outdated = bucket.put("claim", b"first", IfNoneMatch="*")
        bucket.put("claim", b"second", IfMatch=outdated)
        for header, condition in (("If-None-Match", {"IfNoneMatch": "*"}), ("If-Match", {"IfMatch": outdated})):
            with suppress(ConditionError):
                bucket.put("claim", b"third", **condition)
                raise Failed(f"The store ignores {header}, so two jobs could write to one run. Use another store.")
        if bucket.get("claim")[0] != b"second" or "claim" not in bucket.list(""):
            raise Failed("The store does not show a write at once. Use another store, or turn off its cache.")
    return "the store refuses a write whose condition fails, and shows the others at once"


def check_large_files(context: Context) -> str:
    with _on_main(context) as bucket:
        if bucket is None:
            return ""
        data, start_s = os.urandom(2 * transfers.PART_BYTES + 1), time.monotonic()
        with transfers.uploading(bucket, "large") as upload:
            upload.write(data)
        uploaded_s = time.monotonic()
        with Download(bucket, "large", len(data), lambda: None) as download:
            download.expect([range(len(data))])
            if download.readall() != data:
                raise Failed("An object that was uploaded in parts came back with other bytes. Use another store.")
        up, down = len(data) / 1e6 / (uploaded_s - start_s), len(data) / 1e6 / (time.monotonic() - uploaded_s)
    return f"an object in three parts came back unchanged, at {up:,.0f} MB/s up and {down:,.0f} MB/s down"


@contextmanager
def _on_main(context: Context) -> Iterator[Bucket | None]:
    assert isinstance(context.folder, Url)
    world, failure = context.world, None
    with world.watch():
        try:
            yield Bucket(context.folder, world.heartbeat) if world.is_main else None
        except Failed as error:
            failure = str(error)
        except OSError as error:
            failure = f"{error}. {getattr(error, 'advice', 'Use another store')}."
        if failure := world.broadcast(failure):
            raise Failed(failure)
