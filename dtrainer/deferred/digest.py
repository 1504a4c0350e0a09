"""Tells whether another process would replay a deferred tensor to the same bits, without replaying it."""

from __future__ import annotations

import hashlib
from typing import Any

import torch
from torch import Tensor

from dtrainer.deferred.constants import Constant
from dtrainer.deferred.history import Input, Layout, Step, in_order
from dtrainer.deferred.record import record_of


class _ReadsFileError(Exception):
    pass


def digest_of_replay(tensor: Tensor) -> bytes | None:
    """Return a digest of all that the tensor's values depend on, or None if it has memory or reads a file."""
    record = record_of(tensor)
    if record is None or record.step is None:
        return None
    digests: dict[Step | None, bytes] = {None: b""}

    def describe(value: Any) -> Any:
        if isinstance(value, Input):
            return digests[value.step], value.layout
        if isinstance(value, Constant) and value.is_in_file:
            raise _ReadsFileError
        if isinstance(value, Constant | Tensor):
            values = value.read() if isinstance(value, Constant) else value
            # One element counts as contiguous with any stride, and only a stride of 1 can be viewed as bytes.
            data = values.contiguous().as_strided([values.numel()], [1]).view(torch.uint8).numpy().data
            return values.dtype, values.shape, hashlib.sha256(data).digest()
        if isinstance(value, list | tuple):
            return list(map(describe, value))
        return None if isinstance(value, torch.Generator) else value

    try:
        for step in in_order(record.step):
            arguments = [step.args, list(step.kwargs.items()), step.generator_state]
            digests[step] = _digest(str(step.operation), describe(arguments), step.result, step.default_dtype)
    except _ReadsFileError:
        return None
    arithmetic = torch.__version__, torch.backends.cpu.get_cpu_capability(), torch.get_num_threads()
    return _digest(digests[record.step], Layout.of(tensor), arithmetic)


def _digest(*values: Any) -> bytes:
    return hashlib.sha256(repr(values).encode()).digest()
