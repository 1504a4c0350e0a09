"""A run folder in an S3 bucket. `docs/object-storage.md` describes its layout.

A bucket cannot rename, append or lock. So the run's checkpoints and records are objects with unique keys, and one
index gives them their names. A change counts once the index has been replaced, on the condition that nobody else has
replaced it. A job that has lost the folder therefore can change nothing.

- `bucket.py` makes the requests, and `transfers.py` has files that stream to and from an object.
- `index.py` has the index, and `lease.py` replaces it for the job that owns the folder.
- `records.py` uploads the files that grow, such as `metrics.jsonl`.
- `local_files.py` uploads what libraries and callbacks write to `local_dir`. Those are ordinary objects.
- `storage.py` makes a `Storage` of them all.
"""

from dtrainer.storage.s3.storage import BucketStorage

__all__ = ["BucketStorage"]
