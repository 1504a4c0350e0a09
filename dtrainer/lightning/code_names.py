"""Tells from the names in a hook's code what it does, where the trainer must know that before the hook runs."""

from __future__ import annotations

import dis
import inspect
from collections import Counter
from collections.abc import Iterable, Iterator
from types import CodeType
from typing import Any

from torch.autograd import Function

_METRIC_NAMES = {"callback_metrics", "logged_metrics"}
_RANK_NAMES = {"global_rank", "local_rank", "rank", "get_rank"}
_LIBRARIES = {"lightning", "pytorch_lightning", "torch", "torchmetrics", "dtrainer"}


def reads_metrics(owner: Any, hooks: Iterable[str]) -> bool:
    """Return whether these methods name `callback_metrics`, or call a method of `owner` or a function that does."""
    return bool(_names_reached(owner, hooks) & _METRIC_NAMES)


def gathers_in_training(module: Any) -> bool:
    """Return whether `training_step`, or a submodule such as a loss, names some kind of `all_gather`."""
    return any("all_gather" in name for name in _training_names(module))


def finds_own_rows(module: Any) -> bool:
    """Return whether that code names its rank too, as a contrastive loss does to make its targets."""
    return gathers_in_training(module) and bool(_training_names(module) & _RANK_NAMES)


def attributes_read(owner: Any, hooks: Iterable[str]) -> set[str]:
    """Return the attributes that these methods read, other than to update them as in `self.count += 1`."""
    uses = Counter((each.opname, each.argval) for code in _code_reached(owner, hooks) for each in _attribute_uses(code))
    return {name for _, name in uses if uses["LOAD_ATTR", name] > uses["STORE_ATTR", name]}


def _attribute_uses(code: CodeType) -> Iterator[dis.Instruction]:
    return (each for each in dis.get_instructions(code) if each.opname in ("LOAD_ATTR", "STORE_ATTR"))


def _training_names(module: Any) -> set[str]:
    one_of_each_class = {type(each): each for each in module.modules()}.values()
    return _names_reached(module, ["training_step"]).union(
        *(_names_reached(each, ["forward"]) for each in one_of_each_class)
    )


def _names_reached(owner: Any, hooks: Iterable[str]) -> set[str]:
    return {name for code in _code_reached(owner, hooks) for name in code.co_names}


def _code_reached(owner: Any, hooks: Iterable[str]) -> list[CodeType]:
    waiting = [each for hook in hooks for each in _members(owner, hook)]
    seen = set()
    found: list[CodeType] = []
    while waiting:
        function = _as_function(waiting.pop())
        if function is None or function in seen:
            continue
        seen.add(function)
        codes = list(_with_inner_code(function.__code__))
        found += codes
        names = {name for code in codes for name in code.co_names}
        waiting += [each for name in names for each in (*_members(owner, name), function.__globals__.get(name))]
    return found


def _members(owner: Any, name: str) -> list[Any]:
    """Those of the base classes too, which `super()` reaches."""
    return [vars(each)[name] for each in (owner, *type(owner).__mro__) if name in vars(each)]


def _as_function(member: Any) -> Any:
    """Return the user's function behind a method, a property or a decorator, or None."""
    if inspect.isclass(member) and issubclass(member, Function):
        member = member.forward
    if isinstance(member, property):
        member = member.fget
    if isinstance(member, staticmethod | classmethod) or inspect.ismethod(member):
        member = member.__func__
    if inspect.isfunction(member):
        member = inspect.unwrap(member)
    if inspect.isfunction(member) and str(member.__module__).partition(".")[0] not in _LIBRARIES:
        return member
    return None


def _with_inner_code(code: CodeType) -> Iterator[CodeType]:
    yield code
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _with_inner_code(constant)
