"""Checks that the loop makes as it runs, for mistakes that would otherwise give a worse model without an error."""

from __future__ import annotations

import warnings
from collections.abc import Iterable, Mapping

from torch import nn
from torch.optim import Optimizer

from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.metrics.recorder import Recorder
from dtrainer.parallel import Strategy
from dtrainer.state import TrainingState
from dtrainer.train.optim.configured import parameters_of


class MonitoredMetrics:
    """Checks once that each monitored metric is logged, as soon as both a training step and a validation have run.

    Args:
        wanted: What monitors each metric, such as {"val_loss": "KeepBest"}.
        modes: Who monitors which metric in which mode, such as ("KeepBest", "val_loss", "min").
        higher_is_better: What the torchmetrics objects say of their results. Rank 0's grows as rows are written.
        known: Names that count as logged already: the trainer's own, and those from the sanity check.
        needs_validation: The run validates, and no sanity check has shown which names that logs.
        state: Has the names of the rows so far.
        recorder: Has the names that training has logged since the last row.
        world: Every rank must call each method.
    """

    def __init__(
        self,
        wanted: Mapping[str, str],
        modes: list[tuple[str, str, str]],
        higher_is_better: Mapping[str, bool],
        known: Iterable[str],
        needs_validation: bool,
        state: TrainingState,
        recorder: Recorder,
        world: World,
    ) -> None:
        self._wanted, self._known, self._needs_validation = wanted, set(known), needs_validation
        self._state, self._recorder, self._world = state, recorder, world
        self._unchecked_modes, self._higher_is_better = modes, higher_is_better
        self._is_checked = False

    def warn_of_wrong_modes(self) -> None:
        for entry in [each for each in self._unchecked_modes if each[1] in self._higher_is_better]:
            self._unchecked_modes.remove(entry)
            owner, name, mode = entry
            right_mode, better = ("max", "higher") if self._higher_is_better[name] else ("min", "lower")
            if mode != right_mode:
                warnings.warn(
                    f'{owner} monitors {name!r} with mode="{mode}", but that torchmetrics object says that {better} is '
                    f'better. Pass mode="{right_mode}".',
                    stacklevel=2,
                )

    def after_step(self) -> None:
        if not self._is_checked and not self._needs_validation:
            self._check()

    def after_validation(self) -> None:
        if not self._is_checked:
            self._check()

    def _check(self) -> None:
        self._is_checked = True
        logged = self._known | self._state.metrics.keys()
        missing = [name for name in self._wanted if name not in logged and not name.startswith("sys/")]
        (missing_on_any_rank,) = self._world.sync.point("the check of monitored metrics", [len(missing)])
        if not missing_on_any_rank:
            return
        logged |= self._recorder.names("the check of monitored metrics")
        for name in missing:
            if name not in logged:
                names = listing(sorted(name for name in logged if not name.startswith("sys/")), 40)
                raise UsageError(
                    f"{self._wanted[name]} monitors {name!r}, which has not been logged. Logged so far: {names}. "
                    "Log it or correct the name. Pass strict=False for a metric that appears later."
                )


class DriftCheck:
    """Equal gradients keep the ranks equal only if nothing but the optimizers writes to the weights."""

    def __init__(self, strategy: Strategy, world: World) -> None:
        self._strategy, self._world = strategy, world
        self._reported: set[str] = set()

    def warn_if_ranks_differ(self, step: int) -> None:
        """Every rank must call this. Rank 0 warns, once for each parameter."""
        self._world.heartbeat("comparing the ranks' weights")
        names = [name for name in self._strategy.find_differing_weights() if name not in self._reported]
        self._reported.update(names)
        if names and self._world.is_main:
            warnings.warn(
                f"The weights {listing(names, 4)} differ between the ranks at step {step}. Checkpoints get rank 0's. "
                "Something changes them on each rank by itself, as nn.Embedding's max_norm does in the forward pass. "
                "Make such a change alike on all ranks, for example in a callback's on_step_end.",
                stacklevel=2,
            )


class UnoptimizedParameters:
    """The loop calls `check` after its first step and at each training row, since callbacks may unfreeze later."""

    def __init__(self, model: nn.Module, optimizers: list[Optimizer], world: World) -> None:
        self._optimizers = optimizers
        self._unreported = dict(model.named_parameters()) if world.is_main else {}

    def check(self) -> None:
        optimized = set(map(id, parameters_of(*self._optimizers)))
        names = [name for name, each in self._unreported.items() if each.requires_grad and id(each) not in optimized]
        if names:
            warnings.warn(
                f"These parameters are trainable but in no optimizer, so they do not train: {listing(names, 4)}. "
                "Give them to an optimizer, which may also have frozen ones, or call requires_grad_(False) on them.",
                stacklevel=2,
            )
        for name in names:
            del self._unreported[name]
