"""What may be recorded of a LightningModule's or a datamodule's `hparams`.

Lightning's `load_from_checkpoint` builds a model from that record, and dtrainer has no part in it. So the record has no
placeholder, which the model would take for the real value.
"""

from __future__ import annotations

import copy
import enum
import inspect
import os
import pickle
from argparse import Namespace
from collections.abc import Mapping, MutableSequence
from types import SimpleNamespace
from typing import Any

import numpy as np
from torch import Tensor

from dtrainer.redaction import REDACTED, named_items, redact

_LEFT_OUT: Any = object()
_WITHOUT_SETTINGS = (int, float, bytes, bytearray, type(None), type, enum.Enum, os.PathLike, Tensor, np.ndarray)


def without_secrets(hparams: Any) -> Any:
    """Return `hparams` or, if they have secrets, a copy of the same type without those.

    A secret is left out of a dict or a namespace, is None in a list or another object, and is cut out of a text.
    """
    cleaner = _Cleaner()
    cleaned = cleaner.clean(hparams, "")
    return cleaned if cleaner.has_found_secret else hparams


def required_arguments_with_secrets(owner: Any) -> list[str]:
    """Return the names of the hyperparameters that have a secret in them, and no default in `owner`'s constructor."""
    parameters = inspect.signature(type(owner).__init__).parameters
    required = [name for name, each in parameters.items() if each.default is each.empty and name in owner.hparams]
    arguments = [{name: owner.hparams[name]} for name in required]
    return [name for argument in arguments if without_secrets(argument) is not argument for name in argument]


class _Cleaner:
    """Copies only the objects that lead to a secret, or to themselves. The user's objects are never changed."""

    def __init__(self) -> None:
        self.has_found_secret = False
        self._results: dict[int, tuple[Any, Any]] = {}
        """By the id of each object that is done: that object, so that its id stays in use, and its result."""
        self._open: dict[int, Any] = {}
        """By the id of each object that is being cleaned: its copy, if something inside it refers back to it."""

    def clean(self, value: Any, name: str) -> Any:
        if isinstance(value, str | int) and redact(value, name) is REDACTED:
            self.has_found_secret = True
            return _LEFT_OUT
        if isinstance(value, str):
            return self._cut(value)
        if isinstance(value, _WITHOUT_SETTINGS) or inspect.isroutine(value):
            return value
        if isinstance(value, tuple | set | frozenset):  # It cannot be changed, so it cannot hold itself directly.
            return self._clean_sequence(value, name)
        if id(value) in self._open:
            if isinstance(value, Mapping | MutableSequence) and not isinstance(value, dict | list):
                return value  # Its copy can be made only from its finished items.
            if self._open[id(value)] is None:
                self._open[id(value)] = _new_like(value)
            return self._open[id(value)]
        if id(value) not in self._results:
            self._open[id(value)] = None
            self._results[id(value)] = value, self._clean_object(value, name)
            del self._open[id(value)]
        return self._results[id(value)][1]

    def _clean_object(self, value: Any, name: str) -> Any:
        if isinstance(value, Mapping):
            return self._clean_mapping(value, name)
        if isinstance(value, MutableSequence):
            return self._clean_sequence(value, name)
        return self._clean_attributes(value, name)

    def _cut(self, text: str) -> str:
        """Return "https://me@host" for "https://me:X@host"."""
        if (redacted := redact(text)) is text:
            return text
        self.has_found_secret = True
        return redacted.replace(f":{REDACTED}@", "@").replace(f"{REDACTED}@", "").replace(REDACTED, "")

    def _clean_mapping(self, mapping: Any, name: str) -> Any:
        given = list(mapping.items())
        keys = [self._cut(key) if isinstance(key, str) else key for key, _ in given]
        items = [self.clean(item, f"{name}.{key}") for key, item in given]
        if all(key is old[0] and item is old[1] for key, item, old in zip(keys, items, given, strict=True)):
            return mapping
        kept = {key: item for key, item in zip(keys, items, strict=True) if item is not _LEFT_OUT}
        if not isinstance(mapping, dict):
            return type(mapping)(kept)
        result = self._copy_to_fill(mapping)
        result.update(kept)
        return result

    def _clean_sequence(self, sequence: Any, name: str) -> Any:
        fields = getattr(sequence, "_fields", None)  # A named tuple has them.
        given = list(sequence)
        names = [f"{name}.{field}" for field in fields] if fields else [each for each, _ in named_items(given, name)]
        items = [self.clean(item, item_name) for item, item_name in zip(given, names, strict=True)]
        if all(new is old for new, old in zip(items, given, strict=True)):
            return sequence
        if not fields and all(item is _LEFT_OUT for item in items):
            return _LEFT_OUT
        kept = [None if item is _LEFT_OUT else item for item in items]
        if not isinstance(sequence, list):
            return type(sequence)(*kept) if fields else type(sequence)(kept)
        result = self._copy_to_fill(sequence)
        result.extend(kept)
        return result

    def _clean_attributes(self, value: Any, name: str) -> Any:
        """Clean the state that pickle would write of an object."""
        try:
            recipe = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
        except Exception:  # No file can hold it, and each class says so in its own way.
            return value
        state = recipe[2] if isinstance(recipe, tuple) and len(recipe) > 2 else None
        cleaned = self.clean(state, name)
        if cleaned is state:
            return value
        if cleaned is _LEFT_OUT:
            return _LEFT_OUT
        result = self._copy_to_fill(value)
        if isinstance(result, Namespace | SimpleNamespace):
            vars(result).update(cleaned)
            return result
        if hasattr(type(result), "__setstate__"):
            result.__setstate__(_with_none_for_secrets(state, cleaned))
            return result
        # With `__slots__`, the state is a pair of dicts.
        for before, after in zip(state, cleaned, strict=True) if isinstance(state, tuple) else [(state, cleaned)]:
            for key, item in (_with_none_for_secrets(before, after) or {}).items():
                object.__setattr__(result, key, item)  # It may be frozen.
        return result

    def _copy_to_fill(self, value: Any) -> Any:
        made = self._open[id(value)]
        return _new_like(value) if made is None else made


def _with_none_for_secrets(state: Any, cleaned: Any) -> Any:
    """A missing attribute would get its class's default, or break the object's `repr`."""
    return dict.fromkeys(state) | cleaned if isinstance(state, dict) else cleaned


def _new_like(value: Any) -> Any:
    """Return an object of the same class that is still to get its items or its state."""
    if isinstance(value, dict | list):
        empty = copy.copy(value)
        empty.clear()
        return empty
    constructor, arguments, *_ = value.__reduce_ex__(pickle.DEFAULT_PROTOCOL)
    return constructor(*arguments)
