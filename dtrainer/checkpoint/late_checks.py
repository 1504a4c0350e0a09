"""Verifies a checkpoint in a bucket while it is loaded, so that no byte is downloaded twice.

Damage then shows only when some of the checkpoint is in the model. So the work starts over, and verifies first, as it
always does on a disk. That second pass decides what is wrong, and whether an older checkpoint takes its place.
"""

from __future__ import annotations

import functools
import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from typing import ParamSpec, TypeVar

from dtrainer.checkpoint.format import LateDamageError
from dtrainer.storage import Storage, Url

P = ParamSpec("P")
T = TypeVar("T")

_can_start_over = ContextVar("can_start_over", default=False)


def verifies_first(storage: Storage) -> bool:
    return not (isinstance(storage.address, Url) and _can_start_over.get())


@contextmanager
def verifying_first(is_needed: bool) -> Iterator[None]:
    """If `is_needed`, a checkpoint that is opened in the `with` block is verified in full before any of it is loaded.

    That is needed where a half-finished load would leave changes that a second load does not overwrite.
    """
    token = _can_start_over.set(_can_start_over.get() and not is_needed)
    try:
        yield
    finally:
        _can_start_over.reset(token)


def starting_over_after_damage(function: Callable[P, T]) -> Callable[P, T]:
    """Decorate a function that loads a checkpoint, and that can be called again until it has done so."""

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> T:
        token = _can_start_over.set(True)
        try:
            with suppress(LateDamageError):
                return function(*args, **kwargs)
            # The error's frames have what the first attempt made, such as an optimizer's state on the GPU.
            gc.collect()
            _can_start_over.set(False)
            return function(*args, **kwargs)
        finally:
            _can_start_over.reset(token)

    return call
