"""Notices the collectives that the user's code or a library calls through `torch.distributed` itself."""

from __future__ import annotations

import re
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch.distributed as dist

from dtrainer.distributed.world import World

_COLLECTIVE = re.compile(r"_?(all_?(reduce|gather|to_?all)|reduce|broadcast|gather|scatter|barrier)(_.*)?")
_METHODS = {name: method for name, method in vars(dist.ProcessGroup).items() if _COLLECTIVE.fullmatch(name)}
"""Each function such as `dist.all_reduce` calls one of these methods, however that function was imported."""


@contextmanager
def announcing_collectives(world: World, announce: Callable[[], Any]) -> Iterator[None]:
    """In the `with` block, this thread calls `announce` before each collective of all ranks, except sync points."""
    thread = threading.get_ident()

    def announced(method: Any) -> Callable[..., Any]:
        def call(group: dist.ProcessGroup, *args: Any, **kwargs: Any) -> Any:
            if group.size() == world.size and threading.get_ident() == thread:
                announce()
            return method(group, *args, **kwargs)

        return call

    before = {name: vars(dist.ProcessGroup)[name] for name in _METHODS}
    for name, method in _METHODS.items():
        setattr(dist.ProcessGroup, name, announced(method))
    try:
        yield
    finally:
        for name, method in before.items():
            setattr(dist.ProcessGroup, name, method)
