"""A run folder in an S3 bucket. `docs/formats.md` describes its layout.

A bucket cannot rename, append or lock. So the run's checkpoints and records are objects with unique keys, and one
index gives them their names. A change counts once the index has been replaced, on the condition that nobody else has
replaced it. A job that has lost the folder therefore can change nothing.

- `bucket.py` makes the requests, and `transfers.py` and `download.py` have files that stream to and from an object.
- `index.py` has the index, and `lease.py` replaces it for the job that owns the folder.
- `contents.py` finds the objects that the index lacks, and those that it has lost.
- `records.py` uploads the files that grow, such as `metrics.jsonl`.
- `objects.py` writes ordinary objects. `local_files.py` uses it for what libraries and callbacks write to `local_dir`,
  and `outputs.py` for the result of a command.
- `storage.py` makes a `Storage` of them all.
"""

from dtrainer.storage.s3.outputs import uploading_output
from dtrainer.storage.s3.storage import BucketStorage

__all__ = ["BucketStorage", "uploading_output"]
