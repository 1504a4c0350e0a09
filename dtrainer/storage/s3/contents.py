"""What the bucket really has of a run, which may differ from its index after a broken upload or a user's deletion."""

from __future__ import annotations

from contextlib import suppress

from dtrainer.errors import StoreError
from dtrainer.storage.names import CHECKPOINTS, PRETRAINED, TENSORBOARD
from dtrainer.storage.s3 import index as indexes
from dtrainer.storage.s3.bucket import Bucket
from dtrainer.storage.s3.index import PIECES, Index, is_unique_key


def without_deleted_checkpoints(bucket: Bucket, index: Index) -> Index:
    """For a reader: leave out what the user has deleted, as the folder's next owner will."""
    present = {f"{CHECKPOINTS}/{name}" for name in bucket.list(CHECKPOINTS, is_deep=True)}
    if deleted := {key for key in index.keys() - present if key.startswith(f"{CHECKPOINTS}/")}:
        # A live run may have just replaced them. Its index then has the newer ones.
        index, _ = indexes.read(bucket) or (index, "")
        index.forget(deleted)
    return index


class Contents:
    """A listing of the objects with this run's kind of key, and of its unfinished uploads.

    Nothing else in the folder is ever deleted. That may be the user's, or another run's whose folder is in this one.
    """

    def __init__(self, bucket: Bucket) -> None:
        self._bucket = bucket
        listed = (f"{folder}/{name}" for folder in (CHECKPOINTS, PIECES) for name in bucket.list(folder, is_deep=True))
        self.keys = set(filter(is_unique_key, listed))
        self._uploads: dict[str, str] = {}
        with suppress(StoreError):  # That needs a permission of its own.
            self._uploads = bucket.unfinished_uploads()

    def lost_keys(self, index: Index) -> set[str]:
        """Return the index's keys that have no object."""
        return {key for key in index.keys() - self.keys if self._bucket.head(key) is None}

    def delete_remains(self, keys_in_use: set[str]) -> None:
        for key in self.keys - keys_in_use:
            self._bucket.delete(key)
        for upload_id, key in self._uploads.items():
            if is_unique_key(key) or key.startswith((f"{PRETRAINED}/", f"{TENSORBOARD}/")):
                with suppress(FileNotFoundError):
                    self._bucket.request("abort_multipart_upload", key, UploadId=upload_id)
