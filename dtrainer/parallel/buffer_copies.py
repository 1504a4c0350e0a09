"""Lets a forward pass that must leave no trace work on copies of a module's buffers."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from torch import Tensor, nn

from dtrainer import _compat


def copy_buffers(module: nn.Module) -> dict[str, Tensor]:
    return {
        name: buffer.clone() for name, buffer in _compat.persistent_buffers(module) if not nn.parameter.is_lazy(buffer)
    }


@contextmanager
def using_buffers(module: nn.Module, buffers: Mapping[str, Tensor]) -> Iterator[None]:
    """Give the module these buffers during the `with` block. Its own are not written to, as autograd may need them."""
    own = {name: module.get_buffer(name) for name in buffers}
    _set_buffers(module, buffers)
    try:
        yield
    finally:
        _set_buffers(module, own)


def _set_buffers(module: nn.Module, buffers: Mapping[str, Tensor]) -> None:
    for name, buffer in buffers.items():
        path, _, attribute = name.rpartition(".")
        setattr(module.get_submodule(path), attribute, buffer)
