"""Format 2: a folder with a `manifest.py`, and a `shard_file.py` for each shard."""
