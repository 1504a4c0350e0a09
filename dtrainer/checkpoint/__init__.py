"""Saving and resuming.

`saver.py` is the interface, and `checkpointer.py` saves to a run folder. It uses `snapshot.py` and `writer.py` to write
in the background, and `folder.py` for the files in `checkpoints/`. `loader.py` gives the ranks what was read.

`format.py` is the interface to the bytes of one checkpoint, which `single_file/` and `sharded/` implement. Under FSDP,
`sharded_save.py` has all ranks write a checkpoint, and `shared_reading.py` has them verify it.

`weights.py` and `export.py` give the user a checkpoint's weights without a trainer.
"""
