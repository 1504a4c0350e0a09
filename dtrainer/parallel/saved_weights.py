"""The model's part of a checkpoint: all of its state or, if the module asks for that, all but its frozen weights."""

from __future__ import annotations

import functools
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from dtrainer import _compat, fingerprints, first_dtypes, shards
from dtrainer.boxes import Box
from dtrainer.distributed import World
from dtrainer.fingerprints import LeftOut
from dtrainer.module import Module
from dtrainer.parallel.strategy import Strategy


class FrozenWeights:
    """Knows which weights a checkpoint leaves out. Its state is their fingerprints. Every rank calls each method.

    A weight is left out if it is frozen, and still has the values that the user's code built it with. So a weight that
    was trained and then frozen is saved, and so is a teacher that follows its student without gradients.
    """

    def __init__(self, model: Module, world: World) -> None:
        self.left_out: LeftOut = {}
        """That of the last checkpoint that was loaded, or of the last `state_dict`."""
        self.changes: list[str] = []
        """After a resume: a notice, if `save_frozen_weights` cannot take effect."""
        self._model = model
        self._world = world
        self._as_built: LeftOut = {}
        self._has_loaded = False
        # A lazy module's first values come from the run's first batch, so the user's code cannot build them again.
        parameters = {} if model.save_frozen_weights else self._parameters()
        self._can_be_built = [name for name, each in parameters.items() if not nn.parameter.is_lazy(each)]

    def remember_first_values(self) -> None:
        """Call this after restoring the model. The weights that a checkpoint has filled are always saved again."""
        if self._model.save_frozen_weights:
            return
        if not self._has_loaded:
            self._as_built = self._describe(self._can_be_built)
        elif self.left_out:
            is_current = fingerprints.version_of(self.left_out) == fingerprints.VERSION
            self._as_built = self.left_out if is_current else self._describe(list(self.left_out))
        else:
            self.changes.append("The checkpoint has all weights, so later ones will too, despite save_frozen_weights.")

    def state_dict(self) -> LeftOut:
        self.left_out = {}
        if self._as_built:
            frozen = [name for name, each in self._parameters().items() if not each.requires_grad]
            now = self._describe([name for name in frozen if name in self._as_built])
            self.left_out = {name: entry for name, entry in now.items() if entry == self._as_built[name]}
        return self.left_out

    def load_state_dict(self, state: LeftOut) -> None:
        """Check that the model has the weights that the checkpoint lacks, before any of its own are replaced."""
        self.left_out, self._has_loaded = state, True
        if state:
            fingerprints.check_same_base(state, self._describe(list(state), fingerprints.version_of(state)).get)

    def _parameters(self) -> dict[str, Tensor]:
        state = self._model.state_dict(keep_vars=True)
        parameters = {id(parameter) for parameter in self._model.parameters()}
        return {_compat.uncompiled_name(name): value for name, value in state.items() if id(value) in parameters}

    def _describe(self, names: list[str], version: int = fingerprints.VERSION) -> LeftOut:
        """Return the entries of those weights that have a fingerprint. Of a weight that is whole, rank 0's counts."""
        parameters, world = self._parameters(), self._world
        first = first_dtypes.find(self._model)

        @functools.cache  # Tied weights are read once.
        def own_part(tensor: Tensor) -> dict[Box, int]:
            world.heartbeat("computing the fingerprints of the frozen weights")
            if not (shards.is_sharded(tensor) or world.is_main):
                return {}
            return {shards.own_box(tensor): fingerprints.own_part(tensor, first.get(tensor), version)}

        def total(name: str) -> int:
            """Several ranks may have the same box."""
            return sum({box: part for parts in by_rank for box, part in parts.get(name, {}).items()}.values())

        weights = {name: parameters[name] for name in names if fingerprints.has_fingerprint(parameters.get(name))}
        own_parts = {name: own_part(weight) for name, weight in weights.items()}
        by_rank = world.gather_to_main(own_parts)
        totals = world.broadcast({name: total(name) for name in weights})
        return {
            name: fingerprints.describe(weight, totals[name], first.get(weight), version)
            for name, weight in weights.items()
        }


class SavedWeights:
    """The model's state without the weights that `frozen` leaves out. Save and restore `frozen` just before this."""

    def __init__(self, model: Module, strategy: Strategy, frozen: FrozenWeights) -> None:
        self._model, self._strategy, self._frozen = model, strategy, frozen

    def state_dict(self) -> dict[str, Any]:
        state = self._strategy.state_dict()
        for name in self._frozen.left_out:
            del state[name]
        return state

    def load_targets(self, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        return self._strategy.load_targets(self._completed(state))

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._strategy.load_state_dict(self._completed(state))

    def _completed(self, state: Mapping[str, Any]) -> Mapping[str, Any]:
        """Add the model's own tensors for those that were left out. Loading a tensor into itself does nothing."""
        if not self._frozen.left_out:
            return state
        own = self._strategy.state_dict()
        completed = {**state, **{name: own[name] for name in self._frozen.left_out}}
        return _compat.with_module_versions(completed, _compat.module_versions(state))
