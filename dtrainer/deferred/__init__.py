"""Builds a model without memory for its large tensors, and computes them later, one at a time.

A deferred tensor (`tensor.py`) is a CPU tensor whose storage has no memory, but a `Record` (`record.py`) of the
operations that give its values (`history.py`). `operations.py` says which operations can be recorded, and `block.py`
intercepts those that make new tensors. `materialize.py` gives a model's tensors their memory.
"""

from dtrainer.deferred.block import defer_init, defer_init_without_drawing
from dtrainer.deferred.digest import digest_of_replay
from dtrainer.deferred.heap import release_freed_memory
from dtrainer.deferred.materialize import materialize
from dtrainer.deferred.meta import initialize_meta_tensors
from dtrainer.deferred.record import address_of, compute, is_deferred
from dtrainer.deferred.tensor import user_attributes

__all__ = [
    "address_of",
    "compute",
    "defer_init",
    "defer_init_without_drawing",
    "digest_of_replay",
    "initialize_meta_tensors",
    "is_deferred",
    "materialize",
    "release_freed_memory",
    "user_attributes",
]
