"""A model's buffers: giving all ranks rank 0's, and lending a module copies for a pass that must leave no trace.

The sizes of buffers may depend on the batches that each rank has seen.
"""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer import _compat
from dtrainer.distributed import World

_BUCKET_BYTES = 2**28


def broadcast_tensors(tensors: Iterable[Tensor]) -> None:
    """Overwrite the tensors with rank 0's, which have the same shapes."""
    if dist.is_initialized() and (data := [tensor.data for tensor in tensors]):
        _compat.broadcast_coalesced(data, _BUCKET_BYTES)


def broadcast_persistent_buffers(model: nn.Module, world: World) -> None:
    """A buffer first gets rank 0's shape. A quantization observer's, for one, is empty until its first batch."""
    own = dict(_compat.persistent_buffers(model))
    shapes, sparse = _broadcast_shapes_and_sparse(own, world)
    _set_buffers(model, sparse)
    for name, (shape, dtype) in shapes.items():
        if name not in own or own[name].shape != shape:
            path, _, attribute = name.rpartition(".")
            own[name] = torch.empty(shape, dtype=dtype, device=world.device)
            model.get_submodule(path).register_buffer(attribute, own[name])
    broadcast_tensors(own[name] for name in shapes)


def broadcast_non_persistent_buffers(model: nn.Module, world: World) -> None:
    """These may be random constants, which must be equal. One whose shape differs between the ranks is a cache."""
    persistent = dict(_compat.persistent_buffers(model))
    own = {name: buffer for name, buffer in model.named_buffers() if name not in persistent}
    own_shapes = {name: (buffer.shape, buffer.dtype) for name, buffer in own.items()}
    shapes, sparse = _broadcast_shapes_and_sparse(own, world)
    _set_buffers(model, {name: each for name, each in sparse.items() if name in own and own[name].shape == each.shape})
    if shapes:
        mismatches = world.sync.point("comparing buffers", [own_shapes.get(name) != shapes[name] for name in shapes])
        broadcast_tensors(own[name] for name, count in zip(shapes, mismatches, strict=True) if not count)


def dense_persistent_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    """Yield the buffers that are broadcast in each step. A collective cannot carry a sparse one."""
    return ((name, buffer) for name, buffer in _compat.persistent_buffers(model) if buffer.layout == torch.strided)


def _broadcast_shapes_and_sparse(
    buffers: Mapping[str, Tensor], world: World
) -> tuple[dict[str, tuple[torch.Size, torch.dtype]], dict[str, Tensor]]:
    """Return the shapes and dtypes of rank 0's dense buffers, and its sparse buffers themselves."""
    shapes = {name: (buffer.shape, buffer.dtype) for name, buffer in buffers.items() if buffer.layout == torch.strided}
    sparse = {name: buffer for name, buffer in buffers.items() if name not in shapes and world.is_main}
    return world.broadcast((shapes, sparse))


class StepBroadcast:
    """Gives all ranks rank 0's persistent buffers after each step, for a reducer that does not use DDP's broadcast."""

    def __init__(self, model: nn.Module, world: World, is_on: bool) -> None:
        self.shapes_may_differ = True
        """Some buffers get their size from the first batch, which a rank may not have had."""
        self._model, self._world = model, world
        self._is_on = is_on and world.size > 1 and next(dense_persistent_buffers(model), None) is not None

    def after_step(self) -> None:
        if self._is_on and self.shapes_may_differ:
            self.shapes_may_differ = False
            broadcast_persistent_buffers(self._model, self._world)
        elif self._is_on:
            broadcast_tensors(buffer for _, buffer in dense_persistent_buffers(self._model))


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
