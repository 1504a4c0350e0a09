"""`dt.defer_init`: the block inside which new large tensors are deferred."""

from __future__ import annotations

import os
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from dtrainer import _compat
from dtrainer.deferred.record import compute, is_deferred
from dtrainer.deferred.tensor import DeferredTensor, dispatch, real_twin

_HF_NO_THREADS = "HF_DEACTIVATE_ASYNC_LOAD"
_FROM_SEQUENCE = (torch.tensor, torch.as_tensor, torch.asarray)


def defer_init() -> AbstractContextManager[None]:
    """Build a model without memory for its weights, as in `with dt.defer_init(): model = MyModule()`.

    Large CPU tensors that are made in the block get no memory. Their operations are recorded, and the trainer replays
    them one tensor at a time, so under FSDP no rank holds the whole model. The weights and the state of the random
    generators are bit for bit those of ordinary construction. Weights from memory-mapped files, as `from_pretrained`
    loads them, are read only when they are needed.
    """
    return _deferring(draws=True)


def defer_init_without_drawing() -> AbstractContextManager[None]:
    """Like `defer_init`, but random operations take no time, and so give other values than ordinary construction."""
    return _deferring(draws=False)


@contextmanager
def _deferring(draws: bool) -> Iterator[None]:
    with _loading_in_this_thread(), _real_parameter_subclasses(), _DirectUses(), _Operations(draws):
        yield


class _Operations(_compat.DispatchMode):
    """Sees the operations that have no deferred argument yet, such as `torch.empty`."""

    def __init__(self, draws: bool) -> None:
        super().__init__()
        self._draws = draws

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        return dispatch(func, args, kwargs or {}, in_block=True, draws=self._draws)


class _DirectUses(TorchFunctionMode):
    """Sees `ordinary.data = deferred` and `torch.tensor([deferred])`, which use a tensor's memory with no operation."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func == Tensor.data.__set__ and not isinstance(args[0], DeferredTensor) and is_deferred(args[1]):  # type: ignore[attr-defined]
            tensor, values = args
            if _become_deferred(tensor, values):
                return None
            args = (tensor, real_twin(values))
        elif func in _FROM_SEQUENCE and args and isinstance(args[0], list | tuple):
            args = (_compat.map_tensors(lambda each: compute(each) if is_deferred(each) else each, args[0]), *args[1:])
        return func(*args, **(kwargs or {}))


def _become_deferred(tensor: Tensor, values: Tensor) -> bool:
    if type(tensor) not in (Tensor, nn.Parameter) or not tensor.is_cpu or tensor.grad is not None or not tensor.is_leaf:
        return False
    deferred = values.detach().requires_grad_(tensor.requires_grad)
    vars(deferred).update(vars(tensor), **{_compat.PARAMETER_FLAG: isinstance(tensor, nn.Parameter)})
    return _compat.turn_into(tensor, deferred)


@contextmanager
def _real_parameter_subclasses() -> Iterator[None]:
    """Give memory to instances of subclasses of `nn.Parameter`. For deferred data, torch would drop their class."""
    original = vars(nn.Parameter)["__new__"]

    def new(cls: type, data: Any = None, requires_grad: bool = True) -> Any:
        if cls is not nn.Parameter and isinstance(data, DeferredTensor):
            data = real_twin(data)
        return original(cls, data, requires_grad)

    nn.Parameter.__new__ = staticmethod(new)  # type: ignore[method-assign]
    try:
        yield
    finally:
        nn.Parameter.__new__ = original  # type: ignore[method-assign]


@contextmanager
def _loading_in_this_thread() -> Iterator[None]:
    """Keep transformers from converting weights in other threads, where the block has no effect."""
    before = os.environ.get(_HF_NO_THREADS)
    os.environ[_HF_NO_THREADS] = "1"
    try:
        yield
    finally:
        if before is None:
            os.environ.pop(_HF_NO_THREADS, None)
        else:
            os.environ[_HF_NO_THREADS] = before
