"""Tells whether a stream's own `state_dict` has all that a resume needs."""

from __future__ import annotations

from typing import Any

from torch.utils.data import DataLoader


class StatefulBetweenEpochs:
    """The base of a loader whose `state_dict` lacks a part of its position inside an epoch."""

    def state_dict(self) -> Any:
        raise NotImplementedError


def has_whole_state(loader: Any) -> bool:
    """The state of a stream of Hugging Face `datasets` leaves out its shuffle buffer, whose samples would be lost."""
    is_stateful = hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")
    return is_stateful and not _has_shuffle_buffer(loader.dataset if isinstance(loader, DataLoader) else loader)


def _has_shuffle_buffer(stream: Any) -> bool:
    """Such a stream is a tree of iterables, with one for each call such as `map` or `shuffle`."""
    if type(stream).__module__ != "datasets.iterable_dataset":
        return False
    if type(stream).__name__ == "BufferShuffledExamplesIterable":
        return True
    values = getattr(stream, "__dict__", {}).values()
    parts = (part for value in values for part in (value if isinstance(value, list) else [value]))
    return any(map(_has_shuffle_buffer, parts))
