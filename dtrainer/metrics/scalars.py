"""The plain numbers of one row, and their reduction over the ranks."""

from __future__ import annotations

from collections.abc import Iterable
from typing import Any

from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.distributed.exact_sums import Exact
from dtrainer.errors import UsageError
from dtrainer.metrics.accumulator import REDUCTIONS, Accumulator
from dtrainer.metrics.rows import check_name

_MAX_IDLE_NAMES = 64
"""How many more names a row's all-reduce may have without a value than with one."""


class LoggedScalars:
    """Keeps an `Accumulator` for each name. Ranks may log different names, in any order."""

    def __init__(self, world: World) -> None:
        self.earlier_means: dict[str, tuple[Exact, Exact]] = {}
        """After a resume on another number of ranks: one rank's total and weight of each mean that hooks had logged.

        They count once for each rank that logs the name now, so that earlier and later steps weigh the same. All ranks
        have the same ones.
        """
        self._world = world
        self._accumulators: dict[str, Accumulator] = {}
        self._shared_names: dict[str, str] = {}
        """The names that all ranks know, with their reductions and in one order, so that a row is one all-reduce."""
        self._retired_names: dict[str, str] = {}
        """Those that were shared once, and were then left out because rows had no value for them."""
        self._reduced_names: Iterable[str] = ()

    def add(self, name: str, value: Number, weight: Number = 1.0, reduce: str = "mean") -> None:
        accumulator = self._accumulators.get(name) or self._find_or_create(name, reduce)
        if accumulator.reduce != reduce:
            raise _two_reductions_error(name, accumulator.reduce, reduce)
        accumulator.add(value, weight)

    def add_from_hook(self, name: str, value: Number) -> None:
        """Add a value to a mean, with weight 1. Unlike a batch's value, every rank may log it."""
        self.add(name, value)
        self._find_or_create(name, "mean").hook_values += 1

    def reduce(self, sync_point: str, flags: list[bool]) -> tuple[dict[str, float], list[bool]]:
        """Return each name's value over all ranks, and whether any rank has set each of the caller's flags.

        The flags are sent along with the values, which saves an all-reduce in each row.
        """
        values, (has_new_names, *set_flags) = self._all_reduce(sync_point, flags)
        if has_new_names:
            self._share_names()
            values, _ = self._all_reduce(sync_point, flags)
        self._reduced_names = self._shared_names.keys()
        self._retire_idle_names(values)
        return values, set_flags

    def shared_names(self) -> Iterable[str]:
        """Return the names that the last `reduce` covered. A launch's first has all those of earlier launches."""
        return self._reduced_names

    def clear(self) -> None:
        self._accumulators = {
            name: self._new(each.reduce)
            for name, each in self._accumulators.items()
            if name in self._shared_names or name not in self._retired_names
        }
        self.earlier_means = {}

    def state_dict(self) -> dict[str, Any]:
        retired = {name: self._new(reduce) for name, reduce in self._retired_names.items()}
        return {name: accumulator.state_dict() for name, accumulator in (retired | self._accumulators).items()}

    def merge(self, state: dict[str, Any]) -> None:
        """Add what some rank's `state_dict` contains."""
        for name, saved in state.items():
            self._find_or_create(name, saved["reduce"]).merge(saved)

    def _new(self, reduce: str) -> Accumulator:
        return Accumulator(reduce, is_exact=self._world.is_deterministic)

    def _find_or_create(self, name: str, reduce: str) -> Accumulator:
        if name not in self._accumulators:
            if reduce not in REDUCTIONS:
                raise UsageError(f"{name!r} is logged with reduce={reduce!r}; expected one of {REDUCTIONS}.")
            return self._accumulators.setdefault(check_name(name), self._new(reduce))
        return self._accumulators[name]

    def _all_reduce(self, sync_point: str, flags: list[bool]) -> tuple[dict[str, float], list[bool]]:
        """Reduce the shared names. Also return whether any rank has an unshared name, and any has set each flag."""
        own = [self._accumulators.get(name) or self._new(reduce) for name, reduce in self._shared_names.items()]
        has_new_name = any(self._shared_names.get(name) != each.reduce for name, each in self._accumulators.items())
        sums: list[Exact] = []
        for accumulator in own:
            accumulator.read_from_device()
            sums += [accumulator.total, accumulator.weight]
        earlier = self.earlier_means
        logs_now = [bool(each.weight) for name, each in zip(self._shared_names, own, strict=True) if name in earlier]
        counts, sums = self._add_up(sync_point, [has_new_name, *flags, *logs_now], sums)
        set_flags, logging_ranks = list(map(bool, counts[: 1 + len(flags)])), iter(counts[1 + len(flags) :])
        extremes = iter(self._world.sync.maxima([each.extreme for each in own if each.reduce in ("min", "max")]))

        values = {}
        for (name, reduce), total, weight in zip(self._shared_names.items(), sums[::2], sums[1::2], strict=True):
            if name in earlier:
                ranks = max(1, int(next(logging_ranks)))
                total, weight = total + ranks * earlier[name][0], weight + ranks * earlier[name][1]
            combined = Accumulator(reduce)
            combined.total, combined.weight = total, weight
            combined.extreme = next(extremes) if reduce in ("min", "max") else 0.0
            if weight:
                values[name] = combined.result()
        return values, set_flags

    def _add_up(self, sync_point: str, flags: list[bool], sums: list[Exact]) -> tuple[list[float], list[Exact]]:
        """Return how many ranks have each flag, and the totals of `sums`."""
        data = self._world.data
        if self._world.is_deterministic:
            return data.sums(sync_point, flags, {"the number of sums": len(sums)}), data.exact_sums(sums)
        totals = data.sums(sync_point, [*flags, *map(float, sums)])
        return totals[: len(flags)], [*totals[len(flags) :]]

    def _retire_idle_names(self, values: dict[str, float]) -> None:
        """Keep a row's cost in proportion to its own values, even if each step logs a new name.

        All ranks have the same `values`, so they retire the same names. One that is logged again is shared again.
        """
        idle = {name: reduce for name, reduce in self._shared_names.items() if name not in values}
        if len(idle) > len(values) + _MAX_IDLE_NAMES:
            self._retired_names.update(idle)
            self._shared_names = {name: self._shared_names[name] for name in values}

    def _share_names(self) -> None:
        own = {(name, each.reduce): None for name, each in self._accumulators.items()}
        logged = self._world.data.reduce_to_main(own, lambda *_: None)

        def combine() -> dict[str, str]:
            shared = dict(self._shared_names)
            for name, reduce in logged:
                if shared.setdefault(name, self._retired_names.get(name, reduce)) != reduce:
                    raise _two_reductions_error(name, shared[name], reduce)
            return shared

        self._shared_names = self._world.run_on_main(combine)


def _two_reductions_error(name: str, first: str, second: str) -> UsageError:
    return UsageError(f"{name!r} is logged with reduce={first!r} and with {second!r}. Use one, or two names.")
