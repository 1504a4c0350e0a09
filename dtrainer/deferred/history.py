"""Recorded operations, and replaying them.

A `Step` stands for the contents of one storage after one operation. Steps never change: an in-place operation makes a
new step, so a tensor that was computed from the old contents keeps its values.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, UntypedStorage

from dtrainer import _compat
from dtrainer.deferred.constants import Constant
from dtrainer.deferred.heap import release_freed_memory


@dataclass(frozen=True)
class Layout:
    """Where a tensor's elements lie in its storage, and the size of that storage."""

    dtype: torch.dtype
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int
    storage_bytes: int

    @staticmethod
    def of(tensor: Tensor) -> Layout:
        nbytes = Tensor.untyped_storage(tensor).nbytes()
        return Layout(tensor.dtype, tuple(tensor.shape), tensor.stride(), int(tensor.storage_offset()), nbytes)

    def on(self, storage: UntypedStorage) -> Tensor:
        """Return a tensor with this layout on the storage."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        return tensor.set_(storage, self.offset, self.shape, self.strides)

    def empty(self, device: str = "cpu") -> Tensor:
        """Return an uninitialized tensor with this layout."""
        return self.on(UntypedStorage(self.storage_bytes, device=device))

    def covers_storage(self) -> bool:
        """Return whether every byte of the storage belongs to exactly one element."""
        count = 1
        for stride, size in sorted(zip(self.strides, self.shape, strict=True)):
            if size != 1 and stride != count:
                return False
            count *= size
        return count * self.dtype.itemsize == self.storage_bytes


@dataclass(frozen=True, eq=False)
class Input:
    """A deferred argument of an operation. Without a step, its values do not matter."""

    step: Step | None
    layout: Layout


@dataclass(frozen=True, eq=False, repr=False)
class Step:
    """One operation, with everything that its result depends on.

    Attributes:
        operation: An operation such as `aten.normal_.default`.
        args: Its arguments, with an `Input` or a `Constant` for each tensor.
        kwargs: Its keyword arguments, likewise.
        result: The layout of the new tensor, or None if the operation writes to its first argument.
        default_dtype: torch's default dtype at the time.
        generator_state: For a random operation, the state of its generator before it.
    """

    operation: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Layout | None
    default_dtype: torch.dtype
    generator_state: Tensor | None

    def needs(self) -> set[Step]:
        """Return the steps whose contents this one reads."""
        values = [*self.args, *self.kwargs.values()]
        values += [item for value in values if isinstance(value, list | tuple) for item in value]
        return {value.step for value in values if isinstance(value, Input) and value.step}

    def run(self, contents: dict[Step, UntypedStorage]) -> UntypedStorage:
        """Run the operation on the contents of the steps that it needs, and return the storage that it wrote."""

        def real(value: Any) -> Any:
            if isinstance(value, Input):
                return value.layout.on(contents[value.step]) if value.step else value.layout.empty()
            if isinstance(value, list | tuple):
                return [real(item) for item in value]
            return value.read() if isinstance(value, Constant) else value

        args, kwargs = real(self.args), {name: real(value) for name, value in self.kwargs.items()}
        # The user's own generator must stay as it is, and the default one can stand in for it.
        if "generator" in kwargs:
            kwargs["generator"] = None
        with _set(torch.get_default_dtype, torch.set_default_dtype, self.default_dtype):
            if self.generator_state is None:
                result = self.operation(*args, **kwargs)
            else:
                with _set(torch.get_rng_state, torch.set_rng_state, self.generator_state):
                    result = self.operation(*args, **kwargs)
        if self.result is None:
            return args[0].untyped_storage()
        if Layout.of(result) != self.result:
            # The layout came from the meta device, whose strides can differ from the CPU's.
            result = self.result.empty().copy_(result)
        return result.untyped_storage()


@contextmanager
def _set(getter: Callable[[], Any], setter: Callable[[Any], Any], value: Any) -> Iterator[None]:
    before = getter()
    setter(value)
    try:
        yield
    finally:
        setter(before)


def replay(last: Step) -> UntypedStorage:
    """Return a new storage with the contents of a step. The contents of earlier steps are freed at their last use."""
    release_freed_memory()  # Above all, that of the tensor that was computed before.
    order = in_order(last)
    readers = Counter(needed for step in order for needed in step.needs())
    contents: dict[Step, UntypedStorage] = {}
    with _compat.plain_dispatch(), torch.no_grad(), torch.autocast("cpu", enabled=False):
        for step in order:
            inputs = {needed: contents[needed] for needed in step.needs()}
            for needed in inputs:
                readers[needed] -= 1
                if readers[needed] == 0:
                    del contents[needed]
            if step.result is None and (written := step.args[0].step) in contents:
                inputs[written] = inputs[written].clone()
            contents[step] = step.run(inputs)
    return contents[last]


def in_order(last: Step) -> list[Step]:
    """Return each step after those that it needs. A loop over rows makes a chain that is too long for recursion."""
    order: dict[Step, None] = {}
    stack = [last]
    while stack:
        missing = [needed for needed in stack[-1].needs() if needed not in order]
        if missing:
            stack += missing
        else:
            order[stack.pop()] = None
    return list(order)
