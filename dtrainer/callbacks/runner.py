"""Calls all of a trainer's callbacks."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from typing import Any

from dtrainer.callbacks.base import Callback
from dtrainer.checkpoint.format import LateDamageError
from dtrainer.distributed import World
from dtrainer.errors import change_notice
from dtrainer.seeding import derive_seed, reseed
from dtrainer.state import TrainingState
from dtrainer.trainer_view import TrainerView

_HOOKS = [name for name in vars(Callback) if name.startswith("on_")]
# The update seeds on_before_update itself, together with the optimizers. After an error, nothing depends on a seed.
_UNSEEDED_HOOKS = ("on_before_update", "on_exception")


class CallbackRunner:
    """Calls the callbacks in order, and saves their states by name. `Callback` documents the methods."""

    def __init__(self, callbacks: Sequence[Callback], trainer: TrainerView, state: TrainingState, world: World) -> None:
        self._trainer, self._state, self._world = trainer, state, world
        self._by_name = _by_name(callbacks)
        self._overrides = {hook: _find_overrides(callbacks, hook) for hook in _HOOKS}
        self.changes: list[str] = []
        """After a resume: a notice if callbacks were added or removed."""

    def has(self, hook: str) -> bool:
        """Return whether any callback overrides this hook."""
        return bool(self._overrides[hook])

    def call(self, hook: str, *arguments: Any) -> None:
        """Call an `on_*` hook. Its random numbers are equal on all ranks, and depend only on the hook and step."""
        methods = self._overrides[hook]
        if methods and hook not in _UNSEEDED_HOOKS:
            reseed(derive_seed(self._state.seed, hook) + self._state.step, self._world.device)
        for method in methods:
            self._world.heartbeat(f"in a callback's {hook}")
            method(self._trainer, *arguments)

    @contextmanager
    def reporting_exceptions(self) -> Iterator[None]:
        """Call `on_exception` if the `with` block raises."""
        try:
            yield
        except LateDamageError:
            raise  # The call starts over.
        except BaseException as error:
            self.call("on_exception", error)
            raise

    @contextmanager
    def wrap_evaluation(self) -> Iterator[None]:
        with ExitStack() as stack:
            for callback in self._by_name.values():
                stack.enter_context(callback.wrap_evaluation(self._trainer))
            yield

    def get_training_columns(self, values: Mapping[str, float]) -> dict[str, Any]:
        found = (callback.get_training_columns(self._trainer, values) for callback in self._by_name.values())
        return {name: value for columns in found for name, value in columns.items()}

    def get_monitored_metrics(self) -> dict[str, str]:
        """Return the class name of a callback that needs the metric, for each metric."""
        callbacks = self._by_name.values()
        return {
            metric: type(callback).__name__ for callback in callbacks for metric in callback.get_monitored_metrics()
        }

    def get_monitors(self) -> list[str]:
        """Return the `monitor` of each callback that has one, as `KeepBest` does."""
        return [monitor for monitor in map(_monitor_of, self._by_name.values()) if monitor]

    def describe_main_monitor(self) -> dict[str, str | None]:
        """Return the `name` and the `mode` of the metric that ranks the checkpoints, or else of the first monitor."""
        monitors = [callback for callback in self._by_name.values() if _monitor_of(callback)]
        monitors.sort(key=lambda callback: not callback.get_checkpoint_ranking()[1])
        return {"name": _monitor_of(monitors[0]), "mode": _mode_of(monitors[0])} if monitors else {}

    def get_monitor_modes(self) -> list[tuple[str, str, str]]:
        """Return the class name, `monitor` and `mode` of each callback that has those."""
        return [
            (type(callback).__name__, monitor, mode)
            for callback in self._by_name.values()
            if (monitor := _monitor_of(callback)) and (mode := _mode_of(callback))
        ]

    def choose_mode(self, metric: str, higher_is_better: bool | None) -> None:
        for callback in self._by_name.values():
            if _monitor_of(callback) == metric:
                callback.choose_mode(metric, higher_is_better)

    def get_checkpoint_ranking(self) -> dict[str, tuple[list[int], int]]:
        rankings = {}
        for name, callback in self._by_name.items():
            steps, k = callback.get_checkpoint_ranking()
            rankings[name] = [int(step) for step in steps], int(k)
        return rankings

    def set_final_weights(self) -> None:
        for callback in self._by_name.values():
            callback.set_final_weights(self._trainer)

    def forget_missing_checkpoints(self, saved_steps: Sequence[int]) -> None:
        for callback in self._by_name.values():
            callback.forget_missing_checkpoints(saved_steps)

    def forget_scores(self, metrics: Collection[str]) -> None:
        for callback in self._by_name.values():
            callback.forget_scores(metrics)

    def names(self, for_evaluation: bool = False) -> list[str]:
        """Return the names of the states that `load_state_dict`, or else `load_for_evaluation`, uses."""
        return [name for name, callback in self._by_name.items() if callback.load_for_evaluation or not for_evaluation]

    def state_dict(self) -> dict[str, Any]:
        return {name: callback.state_dict() for name, callback in self._by_name.items()}

    def reset_state_dict(self) -> None:
        for callback in self._by_name.values():
            callback.reset_state_dict()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        for name, callback in self._by_name.items():
            if name in state:
                callback.load_state_dict(state[name])
        # A release may give a module another callback of its own, which the user has not changed.
        own = self._trainer.model.own_callbacks
        expected = state.keys() | {name for name, callback in self._by_name.items() if callback in own}
        if expected != self._by_name.keys():
            self.changes = [change_notice("The set of callbacks", sorted(state), sorted(self._by_name))]

    def load_for_evaluation(self, state: Mapping[str, Any]) -> None:
        """Give a checkpoint's state to the callbacks that set `load_for_evaluation`."""
        for name, callback in self._by_name.items():
            if callback.load_for_evaluation:
                callback.reset_state_dict()
                if name in state:
                    callback.load_state_dict(state[name])


def _by_name(callbacks: Sequence[Callback]) -> dict[str, Callback]:
    """Name each callback's state in checkpoints: "EMA", "KeepBest(val_loss)", and "EMA#2" for a second of one name.

    Unlike positions in the list, these names stay the same when other callbacks are added or removed.
    """
    seen: Counter[str] = Counter()
    by_name = {}
    for callback in callbacks:
        monitor = _monitor_of(callback)
        name = type(callback).__name__ + ("" if monitor is None else f"({monitor})")
        seen[name] += 1
        by_name[name if seen[name] == 1 else f"{name}#{seen[name]}"] = callback
    return by_name


def _monitor_of(callback: Callback) -> str | None:
    monitor = getattr(callback, "monitor", None)
    return monitor if isinstance(monitor, str) else None


def _mode_of(callback: Callback) -> str | None:
    mode = getattr(callback, "mode", None)
    return mode if isinstance(mode, str) and mode in ("min", "max") else None


def _find_overrides(callbacks: Sequence[Callback], hook: str) -> list[Callable[..., None]]:
    """Leave out the callbacks that have the empty default, so that an unused hook costs a step nothing."""
    methods = [getattr(callback, hook) for callback in callbacks]
    return [method for method in methods if getattr(method, "__func__", None) is not getattr(Callback, hook)]
