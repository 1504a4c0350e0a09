"""Watches the Python functions that a rehearsal runs, through the interpreter's profiling hook.

The hook is called before a function's first line. So what the function names is saved before it can be changed, and a
call such as `print` is stopped before it has an effect.
"""

from __future__ import annotations

import collections
import dis
import functools
import io
import os
import random
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from types import CodeType, FrameType
from typing import Any

import torch

from dtrainer import _compat
from dtrainer.graphs.python_state import PythonState
from dtrainer.graphs.unsafe import COMMUNICATES, Line, Stopper, Unsafe, best_line, is_model_code, owner_of
from dtrainer.metrics.torchmetrics_state import is_metric

_COUNTERS = (
    *("step", "epoch", "completed_epochs", "samples_seen", "metrics"),
    *("global_step", "current_epoch", "is_last_batch", "callback_metrics"),
)
"""The properties of dt.Trainer, and then of Lightning's, that change as a run goes on."""
_BY_MODULE = {
    "time": "reads the clock",
    "posix": "calls the operating system",
    "_io": "opens a file",
    "io": "opens a file",
}
_HARMLESS = ("fspath", "getpid")
_COMPUTES_NAMES = {"getattr", "setattr", "attrgetter", "vars", "__dict__"}
_METRIC_COUNTERS = ("update_count", "update_called")
_VARIABLE_OPERATIONS = {*dis.haslocal, *dis.hasfree}


class BatchIndex(int):
    """Unlike a small int, it is an object of its own, and so can be followed from one function into the next."""


class PythonCalls:
    def __init__(self, state: PythonState, batch_idx: BatchIndex, stopper: Stopper) -> None:
        self.is_in_forward = True
        self._state = state
        self._batch_idx = batch_idx
        self._stopper = stopper
        self._codes: dict[CodeType, None] = {}
        self._index_names: dict[CodeType, set[str]] = collections.defaultdict(set)
        """For each function that got the batch's index: the arguments that had it."""
        self._passed_on_at: dict[CodeType, set[int]] = collections.defaultdict(set)
        """For each function: the instructions at which it gave the index to another."""

    @contextmanager
    def watching(self) -> Iterator[None]:
        before = sys.getprofile()
        sys.setprofile(self._on_event)
        try:
            yield
        finally:
            sys.setprofile(before if callable(before) else None)

    def line_naming(self, name: str) -> Line | None:
        """Return a line that has run, and that has this attribute or global. An assignment to it comes first."""
        found = [
            (not instruction.opname.startswith("STORE"), code.co_filename, line)
            for code in self._codes
            if name in code.co_names + code.co_freevars and is_model_code(code.co_filename)
            for instruction, line in _instructions(code)
            if instruction.argval == name and instruction.opname != "LOAD_CONST"
        ]
        return best_line((file, line) for _, file, line in sorted(found, key=lambda each: each[0]))

    def check_batch_index(self) -> None:
        """A function may pass the index on to one that ignores it. Any other mention counts, even in a dead branch."""
        for code, names in self._index_names.items():
            lines = [line for instruction, line in _instructions(code) if names & _variables_loaded_by(instruction)]
            if len(lines) > len(self._passed_on_at[code]):
                raise Unsafe("uses batch_idx", (code.co_filename, lines[0]))

    def _on_event(self, frame: FrameType, event: str, function: Any) -> None:
        if event in ("call", "c_call"):
            with self._stopper.stopping_on_errors():
                if event == "call":
                    self._on_call(frame)
                else:
                    self._on_built_in_call(frame, function)

    def _on_built_in_call(self, frame: FrameType, function: Any) -> None:
        if reason := _effect_of(function):
            caller: Any = frame
            while owner_of(caller.f_code.co_filename) == "python":
                caller = caller.f_back
            if is_model_code(caller.f_code.co_filename) or function.__name__ == "manual_seed":
                self._stopper.stop(reason, self._stopper.line_of(frame))

    def _on_call(self, frame: FrameType) -> None:
        code = frame.f_code
        is_models = is_model_code(code.co_filename)
        if is_models or code.co_name == _compat.MODULE_CALL_NAME:
            self._follow_batch_index(frame, is_models)
        if code is torch.autograd.backward.__code__ and self.is_in_forward:
            self._stopper.stop("runs a backward pass of its own", self._stopper.line_of(frame))
        if code in self._codes or _is_machinery(code.co_filename):
            return
        owner = owner_of(code.co_filename)
        # Of Python's own code, only the methods of the model's objects count, such as those of a `UserDict`.
        if owner == "python" and not (code.co_argcount and _first_argument(frame) in self._state):
            return
        self._codes[code] = None
        if owner == "dtrainer":
            self._check_use_of_trainer(frame)
        if code.co_name in _METRIC_COUNTERS and is_metric(_first_argument(frame)):
            self._stopper.stop("reads the state of a torchmetrics object", self._stopper.line_of(frame))
        try:
            self._state.add_names(code.co_names)
            if is_models:
                self._add_what_model_code_may_read(frame)
        except Unsafe as unsafe:
            name = str(unsafe).removeprefix("uses ").partition(",")[0].rpartition(".")[2]
            self._stopper.stop(str(unsafe), self.line_naming(name))

    def _add_what_model_code_may_read(self, frame: FrameType) -> None:
        code = frame.f_code
        self._state.add_globals(frame.f_globals, code.co_names)
        if _COMPUTES_NAMES.intersection(code.co_names) or "hasattr" in code.co_names:
            self._state.add_names(each for each in code.co_consts if isinstance(each, str) and each.isidentifier())
        if owner_of(code.co_filename) == "user":
            self._state.add_globals(sys.modules, _imported_by(frame))
            if {"environ", "getenv"}.intersection(code.co_names):
                self._state.add(os.environ, "os.environ")
            if _COMPUTES_NAMES.intersection(code.co_names):
                self._state.add_all_names()

    def _follow_batch_index(self, frame: FrameType, is_models: bool) -> None:
        names = {name for name, value in frame.f_locals.items() if self._has_batch_index(value)}
        names -= set(frame.f_code.co_freevars)
        if names and frame.f_back is not None:
            self._passed_on_at[frame.f_back.f_code].add(frame.f_back.f_lasti)
            if is_models:
                self._index_names[frame.f_code] |= names

    def _has_batch_index(self, value: Any) -> bool:
        """`*args` and `**kwargs` hold it too."""
        items = value if type(value) is tuple else value.values() if type(value) is dict else (value,)
        return len(items) < 16 and any(item is self._batch_idx for item in items)

    def _check_use_of_trainer(self, frame: FrameType) -> None:
        code = frame.f_code
        owner = _first_argument(frame)
        for name in _COUNTERS:
            getter = getattr(getattr(type(owner), name, None), "fget", None)
            if getattr(getter, "__code__", None) is code:
                self._stopper.stop(f"reads trainer.{name}", self._stopper.line_of(frame))
        is_property = isinstance(getattr(type(owner), code.co_name, None), property)
        if type(owner).__module__.startswith("dtrainer.distributed.") and not is_property:
            self._stopper.stop(COMMUNICATES, self._stopper.line_of(frame))


def _first_argument(frame: FrameType) -> Any:
    return frame.f_locals.get(frame.f_code.co_varnames[0]) if frame.f_code.co_argcount else None


def _imported_by(frame: FrameType) -> list[str]:
    """Return the modules that a function's own imports may mean. A relative one begins with a part of its package."""
    names = [each.argval for each in dis.get_instructions(frame.f_code) if each.opname == "IMPORT_NAME"]
    parts = (frame.f_globals.get("__package__") or "").split(".")
    return [".".join([*parts[:depth], name]).strip(".") for name in names for depth in range(len(parts) + 1)]


def _effect_of(function: Any) -> str | None:
    """Say what a built-in function does that a replay would not do again."""
    owner = getattr(function, "__self__", None)
    if isinstance(owner, random.Random):
        return "uses Python's random numbers"
    if function.__name__ == "manual_seed":
        return "sets a seed"
    if function is print or isinstance(owner, io.IOBase):
        return "prints, or writes to a file"
    if function.__name__ in ("now", "today"):
        return "reads the clock"
    return None if function.__name__ in _HARMLESS else _BY_MODULE.get(getattr(function, "__module__", ""))


@functools.cache
def _is_machinery(file: str) -> bool:
    """The names in these files are those of no model's attributes. A signal's handler may run inside any step."""
    parts = ("torch/_dynamo/", "_python_dispatch.py", "dtrainer/graphs/", "dtrainer/distributed/signals.py")
    return not is_model_code(file) and any(part in file for part in parts)


def _instructions(code: CodeType) -> Iterator[tuple[dis.Instruction, int]]:
    starts = dict(dis.findlinestarts(code))
    line = code.co_firstlineno
    for instruction in dis.get_instructions(code):
        line = starts.get(instruction.offset) or line
        yield instruction, line


def _variables_loaded_by(instruction: dis.Instruction) -> set[str]:
    if instruction.opcode not in _VARIABLE_OPERATIONS or "LOAD" not in instruction.opname:
        return set()
    return set(instruction.argval) if isinstance(instruction.argval, tuple) else {instruction.argval}
