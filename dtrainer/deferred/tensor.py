"""The class of deferred tensors, and what happens to each operation on them."""

from __future__ import annotations

import copy
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, UntypedStorage, nn

from dtrainer import _compat
from dtrainer.deferred import constants, operations, recording
from dtrainer.deferred.history import Layout
from dtrainer.deferred.record import Record, deferred_bytes, record_of


def _with_memory(name: str) -> Callable[..., Any]:
    """Return a method that gives the tensor memory, because the method of this name hands that memory out."""

    def method(self: Tensor, *args: Any, **kwargs: Any) -> Any:
        real = real_twin(self)
        result = getattr(real, name)(*args, **kwargs)
        return self if result is real else result

    return method


class DeferredTensor(Tensor):
    """A CPU tensor whose storage has a `Record` in place of memory.

    It is not on the meta device, because `trunc_normal_` and other functions skip meta tensors. After an assignment
    such as `tensor.data = real`, its storage is an ordinary one, and it behaves like an ordinary tensor.
    """

    __torch_function__ = nn.Parameter.__torch_function__  # This turns it off.

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        return dispatch(func, args, kwargs or {}, in_block=False)

    numpy = _with_memory("numpy")
    data_ptr = _with_memory("data_ptr")
    untyped_storage = _with_memory("untyped_storage")
    share_memory_ = _with_memory("share_memory_")
    apply_ = _with_memory("apply_")
    as_subclass = _with_memory("as_subclass")
    __dlpack__ = _with_memory("__dlpack__")
    __reduce_ex__ = _with_memory("__reduce_ex__")

    def tolist(self) -> Any:
        return _real(self, Record.read).tolist()

    def __format__(self, format_spec: str) -> str:
        return format(self.item(), format_spec) if self.ndim == 0 else format(repr(self), format_spec)

    def __repr__(self) -> str:  # type: ignore[override]
        record = record_of(self)
        if record is None or record.step is None:
            return repr(real_twin(self))
        return f"DeferredTensor(size={tuple(self.shape)}, dtype={self.dtype}, requires_grad={self.requires_grad})"

    def __deepcopy__(self, memo: dict[Any, Any]) -> Tensor:
        if isinstance(self, nn.Parameter):
            # Like torch, this drops a parameter's attributes.
            return nn.Parameter(self.detach().clone(), self.requires_grad)
        record = record_of(self)
        if record is None or record.step is None:
            return copy.deepcopy(real_twin(self), memo)
        # Like torch, this makes copies of views share their storage.
        layout = Layout.of(self)
        storage_bytes = memo.setdefault(record, deferred_bytes(record.step, layout.storage_bytes))
        copied = _deferred(layout, storage_bytes).requires_grad_(self.requires_grad)
        vars(copied).update(copy.deepcopy(vars(self), memo))
        return copied


def user_attributes(parameter: Tensor) -> dict[str, Any]:
    """Return the attributes that were set on a parameter or another tensor, without those that deferring needs."""
    return {name: value for name, value in vars(parameter).items() if name != _compat.PARAMETER_FLAG}


def real_twin(tensor: Tensor) -> Tensor:
    """Give the tensor's storage memory, and return the ordinary tensor or parameter that the tensor stands for."""
    twin = _real(tensor, Record.make_real)
    with _compat.plain_dispatch():
        twin = _compat.as_subclass(twin, nn.Parameter if isinstance(tensor, nn.Parameter) else Tensor)
    vars(twin).update(user_attributes(tensor))
    return twin.requires_grad_(tensor.requires_grad)


def _deferred(layout: Layout, storage_bytes: Tensor) -> Tensor:
    with _compat.plain_dispatch():
        # `Layout.on` would look at the storage's address.
        elements = storage_bytes[:0].view(layout.dtype)
        return _compat.as_subclass(elements.as_strided(layout.shape, layout.strides, layout.offset), DeferredTensor)


def _real(tensor: Tensor, get_contents: Callable[[Record], UntypedStorage]) -> Tensor:
    """Return a tensor that torch's own kernels can use."""
    record = record_of(tensor)
    if record is None and not isinstance(tensor, DeferredTensor):
        return tensor
    with _compat.plain_dispatch():
        return Layout.of(tensor).on(get_contents(record)) if record else tensor.detach()


def dispatch(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], in_block: bool, draws: bool = True) -> Any:
    """Record an operation if that is possible and saves memory, and otherwise run it.

    Args:
        operation: An operation such as `aten.add.Tensor`.
        args: Its arguments.
        kwargs: Its keyword arguments.
        in_block: Whether a `defer_init` block is open.
        draws: Whether a recorded random operation advances its generator as far as the real one would.
    """
    if operations.is_in_place_view(operation) and isinstance(args[0], DeferredTensor):
        with _compat.plain_dispatch():
            return operation(*args, **kwargs)
    if operations.is_view(operation) and record_of(args[0]):
        return _view(operation, args, kwargs)

    written = _compat.written_tensors(operation, args, kwargs)
    with _compat.plain_dispatch():
        # Tensors that have memory by now are ordinary inputs.
        seen_args, seen_kwargs = _compat.map_tensors(_real_if_it_has_memory, (args, kwargs))
        if written:
            is_first_only = len(written) == 1 and args and written[0] is args[0]
            if is_first_only and recording.record_write(operation, seen_args, seen_kwargs, draws):
                return args[0]
        elif step := recording.record_result(operation, seen_args, seen_kwargs, in_block, draws):
            assert step.result is not None
            return _deferred(step.result, deferred_bytes(step, step.result.storage_bytes))
    return _run(operation, args, kwargs, written)


def _real_if_it_has_memory(tensor: Tensor) -> Tensor:
    record = record_of(tensor)
    return tensor if record and record.step else _real(tensor, Record.make_real)


def _view(operation: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
    # In inference mode, `to` and `reshape` arrive whole. They are declared as views, but may copy.
    if (result := operation.decompose(*args, **kwargs)) is not NotImplemented:
        return result
    with _compat.plain_dispatch():
        views = operation(*args, **kwargs)
        if all(constants.is_plain(view) for view in _compat.tensors_in(views)):
            return _compat.map_tensors(lambda view: _compat.as_subclass(view, DeferredTensor), views)
    return operation(_real(args[0], Record.make_real), *args[1:], **kwargs)


def _run(operation: Any, args: Sequence[Any], kwargs: dict[str, Any], written: list[Tensor]) -> Any:
    """Run an operation on real values. The tensors that it changes keep their memory afterwards."""
    lasting = _compat.tensors_in((args, kwargs)) if operations.needs_own_memory(operation) else written
    for tensor in lasting:
        constants.before_write(_real(tensor, Record.make_real))

    if args and isinstance(args[0], Tensor) and record_of(args[0]):
        name = operations.name_of(operation)
        is_to_meta = name == _compat.TO_OPERATION and kwargs.get("device") == torch.device("meta")
        if is_to_meta or name in operations.LIKE_FACTORIES:
            args = (Layout.of(args[0]).empty(), *args[1:])

    real = {id(tensor): _real(tensor, Record.read) for tensor in _compat.tensors_in((args, kwargs))}
    if all(real[id(tensor)] is tensor for tensor in _compat.tensors_in((args, kwargs))):
        return operation(*args, **kwargs)
    real_args, real_kwargs = _compat.map_tensors(lambda tensor: real[id(tensor)], (args, kwargs))
    result = operation(*real_args, **real_kwargs)

    for tensor in written:
        if (stand_in := real[id(tensor)]) is not tensor:
            # `resize_`, `set_` and `out=` may have changed the shape or the storage.
            with _compat.plain_dispatch():
                tensor.data = stand_in
    originals = {id(real[id(tensor)]): tensor for tensor in written}
    return _compat.map_tensors(lambda tensor: originals.get(id(tensor), tensor), result)
