"""Calls that a step makes for their effect in Python, and that are made after each replay instead.

Those are its logs, and its updates of torchmetrics objects. A metric counts its updates, replaces its state's tensors,
and often reads from the device, so none can be captured.
"""

from __future__ import annotations

import functools
import traceback
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, nullcontext
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor, nn

from dtrainer.graphs import trees
from dtrainer.graphs.unsafe import Unsafe, best_line
from dtrainer.hosting import Pending
from dtrainer.metrics.torchmetrics_state import is_metric


class LaterCall(NamedTuple):
    function: Callable[..., Any]
    arguments: tuple[Any, ...]
    keywords: dict[str, Any]
    autocast_dtype: torch.dtype | None = None


class LaterCalls:
    """Collects the calls of one run of a step."""

    def __init__(self, device: torch.device) -> None:
        self.calls: list[LaterCall] = []
        self._device_type = device.type

    def add(self, function: Callable[..., Any], *arguments: Any, **keywords: Any) -> Pending:
        """The tensors are copied, since the step may go on to change them in place."""
        arguments, keywords = trees.map_leaves((arguments, keywords), _copy)
        is_autocast = torch.is_autocast_enabled(self._device_type) and is_metric(getattr(function, "__self__", None))
        dtype = torch.get_autocast_dtype(self._device_type) if is_autocast else None
        self.calls.append(LaterCall(function, arguments, keywords, dtype))
        return Pending(len(self.calls) - 1)

    @contextmanager
    def taking_updates(self, metrics: list[nn.Module]) -> Iterator[None]:
        with ExitStack() as stack:
            for metric in metrics:
                for name in ("forward", "update"):
                    method = _Method(metric, name)
                    stack.enter_context(_replacing(metric, name, functools.partial(self.add, method)))
                for name in ("compute", "reset"):
                    stack.enter_context(_replacing(metric, name, functools.partial(_refuse, name)))
            yield


class _Method:
    """Looks the method up when it is called, by which time the metric has its own again."""

    def __init__(self, metric: nn.Module, name: str) -> None:
        self.__self__ = metric
        self.__name__ = name

    def __call__(self, *arguments: Any, **keywords: Any) -> Any:
        return getattr(self.__self__, self.__name__)(*arguments, **keywords)


def make_calls(calls: list[LaterCall], output: Any, device: torch.device) -> Any:
    """After a replay: make the calls, and return the step's output. Both get copies of the graph's tensors."""
    results: list[Any] = []

    def current(leaf: Any) -> Any:
        return results[leaf.index] if isinstance(leaf, Pending) else _copy(leaf)

    for function, arguments, keywords, autocast_dtype in calls:
        with torch.autocast(device.type, autocast_dtype) if autocast_dtype else nullcontext():
            results.append(function(*trees.map_leaves(arguments, current), **trees.map_leaves(keywords, current)))
    return trees.map_leaves(output, current)


def _copy(leaf: Any) -> Any:
    return leaf.detach().clone() if isinstance(leaf, Tensor) else leaf


def _refuse(name: str, *_: Any) -> NoReturn:
    lines = ((frame.f_code.co_filename, line) for frame, line in traceback.walk_stack(None))
    raise Unsafe(f"calls {name}() of a torchmetrics object", best_line(lines))


@contextmanager
def _replacing(metric: nn.Module, name: str, function: Callable[..., Any]) -> Iterator[None]:
    attributes = vars(metric)
    own = attributes.get(name)
    attributes[name] = function
    try:
        yield
    finally:
        if own is None:
            del attributes[name]
        else:
            attributes[name] = own
