"""Wherever a step has read a value from, a change of it is noticed. These need no GPU, since they have no tensors."""

import collections
import contextvars
import dataclasses
import functools
import multiprocessing
import operator
import os
import queue
import sys
import threading
import types

import pytest
from torch import nn

from dtrainer.graphs.python_calls import BatchIndex, PythonCalls
from dtrainer.graphs.python_state import PythonState
from dtrainer.graphs.unsafe import Stopper, Unsafe


def watch(read, holder):
    model = nn.Module()
    model.holder = holder
    state = PythonState(model, read)

    def step():
        read(model.holder)

    with PythonCalls(state, BatchIndex(0), Stopper(sys._getframe())).watching():
        step()
    return state


@dataclasses.dataclass
class Weights:
    weight: float = 1.0


class Slots:
    __slots__ = ("weight",)


def with_weight(holder):
    holder.weight = 1.0
    return holder


def set_weight(holder):
    holder.weight = 2.0


def set_item(holder):
    holder["key"] = 2.0


def filled_cache(size):
    function = functools.lru_cache(size)(lambda: types.SimpleNamespace(weight=1.0))
    function()
    return function


# How to make the holder, how a step reads it, and how a callback changes it.
PLACES = {
    "a slot": (lambda: with_weight(Slots()), lambda each: each.weight, set_weight),
    "a thread's own": (lambda: with_weight(threading.local()), lambda each: each.weight, set_weight),
    "asdict": (Weights, dataclasses.asdict, set_weight),
    "attrgetter": (Weights, lambda each: operator.attrgetter("weight")(each), set_weight),
    "a UserDict": (lambda: collections.UserDict(key=1.0), lambda each: each["key"], set_item),
    "a ChainMap": (lambda: collections.ChainMap({}, {"key": 1.0}), lambda each: each["key"], set_item),
    "an event": (threading.Event, lambda each: each.is_set(), lambda each: each.set()),
    "a context variable": (lambda: contextvars.ContextVar("a"), lambda each: each.get(0), lambda each: each.set(2)),
    "a cached object": (lambda: filled_cache(4), lambda each: each().weight, lambda each: set_weight(each())),
    "a cleared cache": (lambda: filled_cache(None), lambda each: each().weight, lambda each: each.cache_clear()),
}


@pytest.mark.parametrize("place", PLACES)
def test_a_change_is_noticed(place):
    make, read, change = PLACES[place]
    state = watch(read, holder := make())
    assert state.first_change() is None
    change(holder)
    assert state.first_change().startswith("self.holder")


def test_a_change_behind_a_read_only_view_is_noticed():
    state = watch(lambda view: view["key"], types.MappingProxyType(items := {"key": 1.0}))
    set_item(items)
    assert state.first_change() == "self.holder['key']"


def test_a_change_of_the_environment_is_noticed(monkeypatch):
    state = watch(lambda _: os.getenv("LOSS_WEIGHT"), None)
    assert state.first_change() is None
    monkeypatch.setenv("LOSS_WEIGHT", "2")
    assert state.first_change().startswith("os.environ")


def test_a_change_in_a_module_that_the_step_imports_is_noticed(monkeypatch):
    def read(_):
        from run_settings import weight

        return weight

    monkeypatch.setitem(sys.modules, "run_settings", module := with_weight(types.ModuleType("run_settings")))
    module.__file__ = __file__
    state = watch(read, None)
    set_weight(module)
    assert state.first_change() == "run_settings.weight"


def test_a_deleted_slot_is_restored():
    state = watch(lambda each: delattr(each, "weight") or getattr(each, "weight", None), holder := with_weight(Slots()))
    state.restore()
    assert holder.weight == 1.0


@pytest.mark.parametrize("make", [queue.Queue, queue.SimpleQueue, functools.partial(multiprocessing.Value, "d")])
def test_what_cannot_be_watched_stops_the_step_before_it_begins(make):
    with pytest.raises(Unsafe, match=r"uses self\.holder, which is"):
        watch(pytest.fail, make())
