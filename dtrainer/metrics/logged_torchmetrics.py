"""The torchmetrics objects of one row, and their results over the ranks."""

from __future__ import annotations

from collections.abc import Iterator, KeysView
from contextlib import ExitStack, contextmanager
from typing import Any

from torch import nn

from dtrainer.distributed import World
from dtrainer.errors import UsageError
from dtrainer.metrics import torchmetrics_state
from dtrainer.metrics.rows import check_name

LoggedStates = dict[str, tuple[list[str], torchmetrics_state.States]]
"""For each logged object, by its path in the model: the names that it was logged under, and one rank's state."""


class LoggedTorchmetrics:
    """Remembers which of the model's torchmetrics objects were logged. The objects keep their own state.

    An object is identified by its path in the model, such as "accuracy", which is the same on all ranks.
    """

    def __init__(self, model: nn.Module, world: World) -> None:
        self.of_removed_ranks: list[LoggedStates] = []
        """On rank 0 after a resume on fewer ranks: the states of the ranks that are gone, which still count."""
        self.higher_is_better: dict[str, bool] = {}
        """On rank 0 after `compute`: what the objects say of their results, where they do."""
        self._model, self._world = model, world
        self._names: dict[str, list[str]] = {}
        """The names under which each object was logged, by its path."""
        self._paths_by_id: dict[int, str] = {}

    def __bool__(self) -> bool:
        return bool(self._names or self.of_removed_ranks)

    def add(self, name: str, metric: nn.Module) -> None:
        """With an empty `name`, the object's results keep their own names."""
        self._add_names(self._find_path(name, metric), [name and check_name(name)])

    def paths(self) -> KeysView[str]:
        return self._names.keys()

    def compute(self) -> dict[str, float]:
        """Return the results of the objects that any rank logged, over all ranks' states. Every rank must call this."""
        # A rank may have updated an object that only other ranks logged, so the ranks first share the paths.
        data = self._world.data
        logged = data.reduce_to_main(self._names, lambda _, first, second: list(dict.fromkeys(first + second)))
        removed = [(path, names) for states in self.of_removed_ranks for path, (names, _) in states.items()]
        for path, names in [*logged.items(), *removed]:
            self._add_names(path, names)
        self._names = self._world.broadcast(self._names)
        by_path = data.reduce_to_main(
            {path: [states] for path, (_, states) in self.state_dict().items()},
            lambda path, first, second: torchmetrics_state.added_up(self._model.get_submodule(path), first + second),
        )

        def compute_on_main() -> dict[str, float]:
            values: dict[str, float] = {}
            for path, names in self._names.items():
                states = by_path[path] + [each[path][1] for each in self.of_removed_ranks if path in each]
                for name in names:
                    for column, value, is_higher in torchmetrics_state.compute(
                        name, self._model.get_submodule(path), states
                    ):
                        values[check_name(column)] = value
                        if isinstance(is_higher, bool):
                            self.higher_is_better[check_name(column)] = is_higher
            return values

        return self._world.run_on_main(compute_on_main)

    def clear(self) -> None:
        """Reset the logged objects, and forget them."""
        for path in self._names:
            self._model.get_submodule(path).reset()  # type: ignore[operator]
        self._names, self.of_removed_ranks = {}, []

    @contextmanager
    def set_aside(self) -> Iterator[None]:
        """Reset the logged objects for the `with` block, and give them their state back afterwards."""
        with ExitStack() as stack:
            for path in self._names:
                metric: Any = self._model.get_submodule(path)
                stack.enter_context(torchmetrics_state.preserved(metric))
                metric.reset()
            yield

    def state_dict(self) -> LoggedStates:
        return {
            path: (names, torchmetrics_state.capture(self._model.get_submodule(path)))
            for path, names in self._names.items()
        }

    def load(self, own: list[LoggedStates], of_removed_ranks: list[LoggedStates]) -> None:
        """Restore this rank's state, if any, and keep those of removed ranks. Drop objects that the model lacks."""
        modules = dict(self._model.named_modules())
        for states in own:
            for path, (names, saved) in states.items():
                if path in modules:
                    self._add_names(path, names)
                    torchmetrics_state.restore(modules[path], saved)
        for states in of_removed_ranks:
            if kept := {path: saved for path, saved in states.items() if path in modules}:
                self.of_removed_ranks.append(kept)

    def _add_names(self, path: str, names: list[str]) -> None:
        self._names[path] = list(dict.fromkeys([*self._names.get(path, ()), *names]))

    def _find_path(self, name: str, metric: nn.Module) -> str:
        if id(metric) not in self._paths_by_id:
            self._paths_by_id = {id(module): path for path, module in self._model.named_modules()}
        if id(metric) not in self._paths_by_id:
            raise UsageError(
                f"The {type(metric).__name__} logged as {name!r} is not part of the module, so other ranks "
                "cannot find it. Make it an attribute in __init__, or put it in an nn.ModuleDict."
            )
        return self._paths_by_id[id(metric)]
