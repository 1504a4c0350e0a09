"""Saving and resuming.

`checkpointer.py` decides what is saved and restored. It uses `snapshot.py` and `writer.py` to write in the background,
and `folder.py` for the files in `checkpoints/`. `loader.py` gives the ranks what was read. `format.py` is the interface
to the bytes of one checkpoint:

- `format1.py` is one file, with `torch_file.py` to write and `torch_reader.py` to read.
- `format2.py` is a folder with a `manifest.py` and a `shard_file.py` for each shard. Under FSDP, `sharded_save.py` has
  all ranks write it, and `shared_reading.py` has them verify it.

`weights.py` and `export.py` give the user a checkpoint's weights without a trainer.
"""
