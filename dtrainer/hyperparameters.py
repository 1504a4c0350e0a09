"""The hyperparameters of a module, a datamodule or a script, and the plain form in which a run records them."""

from __future__ import annotations

import argparse
import dataclasses
import enum
import inspect
import itertools
import os
from collections.abc import Mapping, Sequence
from types import FrameType, SimpleNamespace
from typing import Any

import numpy as np
import torch

from dtrainer.errors import UsageError, listing
from dtrainer.redaction import redact, remember

_MAX_ITEMS, _MAX_CHARACTERS, _MAX_DEPTH = 200, 1000, 6
"""Anything larger is data, such as a vocabulary, and is only described."""


class HParams(dict[str, Any]):
    """A dict whose items can be read and set as attributes too."""

    __setattr__ = dict.__setitem__

    def __getattr__(self, name: str) -> Any:
        try:
            return self[name]
        except KeyError:
            raise AttributeError(f"There is no hyperparameter {name!r}. There are: {listing(self)}.") from None


def save_arguments(owner: Any, names: Sequence[Any], ignore: str | Sequence[str]) -> None:
    """Do the work of `Module.save_hyperparameters`, whose caller's arguments are added to `owner.hparams`."""
    caller, *outer = (each.frame for each in inspect.stack(context=0)[2:])
    values: dict[str, Any] = {}
    # A subclass's `__init__` may have called this one. Where both have an argument, the inner one's is what was used.
    for frame in (caller, *itertools.takewhile(lambda frame: _is_init_of(frame, owner), outer)):
        declared = inspect.getargvalues(frame)
        named = {name: declared.locals[name] for name in declared.args[1:] if name in declared.locals}
        values = named | declared.locals.get(declared.keywords or "", {}) | values
    chosen = {} if names else values
    for name in names:
        if (items := as_mapping(name)) is not None:
            chosen |= items
        elif isinstance(name, str) and name in values:
            chosen[name] = values[name]
        else:
            raise UsageError(
                f"save_hyperparameters got {name!r}; expected a dict, a namespace, a dataclass or the name of an "
                f"argument of {caller.f_code.co_name}, which has {listing(values) or 'none'}."
            )
    ignored = [ignore] if isinstance(ignore, str) else ignore
    earlier = as_mapping(getattr(owner, "hparams", None)) or {}
    given = {**values, **earlier, **chosen}
    for name in ignored:
        # The value may be in the command line too, and in the script's own hyperparameters.
        if isinstance(value := given.get(name), str | os.PathLike):
            remember(value, name, is_ignored=True)
    owner.hparams = HParams({name: value for name, value in {**earlier, **chosen}.items() if name not in ignored})


def _is_init_of(frame: FrameType, owner: Any) -> bool:
    code = frame.f_code
    return code.co_name == "__init__" and frame.f_locals.get(code.co_varnames[0]) is owner


def as_mapping(value: Any) -> Mapping[Any, Any] | None:
    """Return the items of a mapping, a namespace or a dataclass, and None for anything else."""
    if isinstance(value, argparse.Namespace | SimpleNamespace):
        return vars(value)
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return value if isinstance(value, Mapping) else None


def flatten(prefix: str, hparams: Any) -> dict[str, Any]:
    """Return JSON values under dotted names, such as {"model.lr": 0.1}, with a placeholder for each secret.

    They are the same in every process.
    """
    flat = _flatten(prefix, hparams, 0)
    remember(flat)
    return redact(flat)


def _flatten(prefix: str, hparams: Any, depth: int) -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in (as_mapping(hparams) or {}).items():
        name, items = _text(f"{prefix}.{key}"), as_mapping(value)
        if items and len(items) <= _MAX_ITEMS and depth < _MAX_DEPTH:
            flat |= _flatten(name, items, depth + 1)
        else:
            flat[name] = _plain(redact(value, name) if isinstance(value, bytes) else value, depth)
    return flat


def _plain(value: Any, depth: int) -> Any:
    if isinstance(value, torch.Tensor | np.ndarray | np.generic):
        is_small = np.prod(value.shape) <= _MAX_ITEMS and not getattr(value, "is_meta", False)
        return _plain(value.tolist(), depth) if is_small else f"{type(value).__name__} of shape {tuple(value.shape)}"
    if isinstance(value, enum.Enum | str | os.PathLike | torch.dtype | torch.device | complex | range):
        return _text(str(value))
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, int | float):
        return int(value) if isinstance(value, int) else float(value)
    items = as_mapping(value)
    if items is None and not isinstance(value, Sequence | set | frozenset):
        # Not its repr, which may be huge, or contain an address that differs in each launch.
        return getattr(value, "__qualname__", type(value).__qualname__)
    if (length := len(value if items is None else items)) > _MAX_ITEMS or depth >= _MAX_DEPTH:
        return f"{type(value).__name__} of {length:,} items"
    if items is not None:
        return {_text(str(key)): _plain(item, depth + 1) for key, item in items.items()}
    plain = [_plain(item, depth + 1) for item in value]
    return plain if isinstance(value, Sequence) else sorted(plain, key=repr)


def _text(text: str) -> str:
    text = text.encode(errors="backslashreplace").decode()
    if len(text) <= _MAX_CHARACTERS:
        return text
    text = redact(text)  # A URL that is cut short would no longer show that it has a password.
    return f"{text[:_MAX_CHARACTERS]}... ({len(text):,} characters)"
