"""Data parallelism in which each rank has a shard of every parameter.

Only `options.py` is imported with dtrainer, because importing `torch.distributed.fsdp` takes a second.
"""
