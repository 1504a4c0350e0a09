"""Fully sharded data parallelism with `fully_shard`: each rank has some rows of every parameter."""

from __future__ import annotations

import functools
import itertools
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Container, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
import torch.distributed.tensor as dtensor
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.optim import Optimizer

from dtrainer import _compat, devices, shards
from dtrainer.config import TrainerConfig
from dtrainer.devices import Number
from dtrainer.distributed import World
from dtrainer.errors import UsageError, listing
from dtrainer.hosting import state_owner
from dtrainer.module import Module
from dtrainer.parallel import model_state
from dtrainer.parallel.buffers import broadcast_non_persistent_buffers, broadcast_persistent_buffers
from dtrainer.parallel.digest import find_differing_weights
from dtrainer.parallel.fsdp import checks
from dtrainer.parallel.fsdp.casts import casting_again_in_backward
from dtrainer.parallel.fsdp.model import ShardedModel
from dtrainer.parallel.fsdp.options import FSDP
from dtrainer.parallel.fsdp.reducer import FSDPReducer
from dtrainer.parallel.fsdp.sharding import Root, move_buffers, shard
from dtrainer.parallel.fsdp.units import choose_units
from dtrainer.parallel.master_weights import MasterWeights
from dtrainer.parallel.model_state import find_state_of_parameters
from dtrainer.parallel.strategy import SHARDING_ATTRIBUTE, GradientReducer, Strategy
from dtrainer.parallel.tensor.comparison import Comparisons
from dtrainer.parallel.tensor.gradients import UnsplitGradients
from dtrainer.parallel.tensor.layers import SplitLayers
from dtrainer.parallel.tensor.plan import Plan, find_plan
from dtrainer.parallel.tensor.random_numbers import RandomNumbers

T = TypeVar("T")


@dataclass
class _Sharding:
    """What a model keeps after it has been sharded, for later calls of a trainer."""

    model: ShardedModel
    mesh: DeviceMesh
    """That of FSDP, without the dimension of tensor parallelism."""
    layout: dict[str, Any]
    """The options that it was sharded with, and the device."""
    custom_loading: set[nn.Module]
    """The modules that had loading code of their own before FSDP added its hooks."""
    plan: Plan | None = None
    random_numbers: RandomNumbers | None = None
    """These two are for tensor parallelism."""


class _SavedAndOwn(NamedTuple):
    saved: Tensor
    own: Tensor
    is_copied: bool
    """Whether `load_state_dict` would only copy the first to the second."""


class FSDPStrategy(Strategy):
    """Shards the model in its first call of a trainer. The model stays sharded, since it may not fit on one rank."""

    is_sharded = reduces_every_micro_batch = True

    def __init__(self, model: Module, world: World, options: FSDP) -> None:
        super().__init__(model, world)
        self._options = options
        # Each context rank has the batch's whole loss, and FSDP adds up their gradients.
        self.gradient_divisor = 1 / options.context_parallel
        self._layout = {**options._layout(), "device": world.device}
        if (earlier := self._find_sharding()) is not None:
            if changed := [name for name, value in self._layout.items() if earlier.layout[name] != value]:
                raise UsageError(
                    f"An earlier call has sharded this model with another value of {listing(changed)}. Pass the same "
                    "options, or build the model again."
                )
            earlier.model.world = world

    @property
    def evaluation_needs_all_ranks(self) -> bool:
        return True

    def place(self, masters: MasterWeights, config: TrainerConfig, saved: Mapping[str, Any]) -> None:
        checks.check_settings(self._options, config, self._world.device)
        self.masters = masters
        # Weights that are gathered in half precision are not cast by autocast.
        self._casts_weights = config.autocast_dtype is not None and not masters.is_for_all
        self._is_compiled = bool(config.compile)
        mesh = self._world.make_mesh()
        if not self._find_sharding():
            self._shard(mesh, loaded={pair.own for pair in self._pair_with_own(saved) if pair.is_copied})
        if self._sharding.random_numbers:
            self._sharding.random_numbers.is_compiled = self._is_compiled
        masters.follow_model()
        self._sharding.model.follow_dtypes(masters)
        broadcast_persistent_buffers(self._model, self._world)
        broadcast_non_persistent_buffers(self._model, self._world)

    def using_working_weights(self) -> AbstractContextManager[None]:
        return nullcontext()  # The all-gathers make them.

    def close(self) -> None:
        if sharding := self._find_sharding():
            sharding.model.forget_step()

    def describe(self) -> str:
        counts = Counter(_compat.class_before_fsdp(block).__name__ for block in self._sharding.model.blocks)
        blocks = listing(f"{count} x {name}" for name, count in counts.items()) or "no blocks"
        replicas = f" in each of {self._options.replicas} replicas" if self._options.replicas > 1 else ""
        sizes = {"tensor_parallel": self._options.tensor_parallel, "context_parallel": self._options.context_parallel}
        splits = "".join(f", {name} {size}" for name, size in sizes.items() if size > 1)
        return f"FSDP, {self._sharding.mesh.shape[-1]} shards{replicas}{splits}; {blocks}"

    def _find_sharding(self) -> _Sharding | None:
        return vars(state_owner(self._model)).get(SHARDING_ATTRIBUTE)

    @property
    def _sharding(self) -> _Sharding:
        return vars(state_owner(self._model))[SHARDING_ATTRIBUTE]

    def _shard(self, all_ranks: DeviceMesh, loaded: Collection[Tensor]) -> None:
        model, world = self._model, self._world
        checks.check_parameters(model, loaded)
        plan = find_plan(model, world.tensor.size) if world.tensor.size > 1 else None
        root = Root(model)
        units = choose_units(root, model, self._options.wrap, self.masters)
        if len(units) == 1 and self._options.wrap is None and world.is_main:
            warnings.warn(
                "FSDP found no blocks in the model, so every rank gathers all of it in each forward pass. "
                "Name the class of its layers, as in dt.FSDP(wrap=[Block]).",
                stacklevel=2,
            )
        custom_loading = self._modules_with_loading_code()
        move_buffers(model, world.device)
        split = SplitLayers(model, plan, all_ranks[shards.TENSOR_DIMENSION]) if plan else None
        mesh = all_ranks[(all_ranks.mesh_dim_names or ())[:-1]] if split else all_ranks
        shard(root, units, self._options, mesh, world, loaded, split)
        sharded = ShardedModel(root, units, self._options.replicas, world)
        sharding = _Sharding(sharded, mesh, self._layout, custom_loading, plan)
        if split:
            split.finish_outputs_first()
            Comparisons(model, sharded.blocks, split, world)
            sharding.random_numbers = RandomNumbers(root, sharded.blocks, split.plan, world)
        vars(state_owner(model))[SHARDING_ATTRIBUTE] = sharding

    # Training

    def give_masters_to_unfrozen(self) -> None:
        if self.masters.convert_unfrozen():
            self._sharding.model.follow_dtypes(self.masters)

    def make_reducer(self, batches_per_step: int) -> GradientReducer:
        forward_context = functools.partial(casting_again_in_backward, self._is_compiled)
        plan = self._sharding.plan
        return FSDPReducer(
            self._model,
            self._sharding.model,
            self._world,
            self._options.broadcast_buffers,
            forward_context if self._casts_weights else nullcontext,
            UnsplitGradients(self._model, plan, self._world) if plan else None,
        )

    def check_optimizer(self, optimizer: Optimizer) -> None:
        checks.check_optimizer(optimizer)

    def take_reduce_wait_s(self) -> float:
        return 0.0  # FSDP waits inside the forward and backward passes. The step's sync point is timed like any other.

    def loss_and_gradient_norm(self, loss_sum: Number, gradients: list[Tensor]) -> tuple[Number, Number]:
        device = self._world.device
        # Each element counts once, however many ranks have it.
        by_shard_count = defaultdict(list)
        for gradient in gradients:
            by_shard_count[shards.shard_count(gradient)].append(shards.local(gradient))
        squares = [
            _sum_of_squares(parts, device) / (self._world.size // count) for count, parts in by_shard_count.items()
        ]
        square = functools.reduce(torch.add, squares)
        loss = loss_sum if isinstance(loss_sum, Tensor) else torch.full_like(square, loss_sum)
        loss = loss / self._world.data.ranks_per_batch
        totals = torch.stack([loss, square])
        dist.all_reduce(totals)
        if devices.is_free_to_read(totals) or self._options.cpu_offload:
            return totals[0].item(), totals[1].sqrt().item()
        return totals[0], totals[1].sqrt()

    def gradient_norm(self, gradients: list[Tensor]) -> Number:
        return self.loss_and_gradient_norm(0.0, gradients)[1]

    def clip_gradients(self, gradients: list[Tensor], norm: Number, max_norm: float) -> None:
        super().clip_gradients([shards.local(gradient) for gradient in gradients], norm, max_norm)

    def find_differing_weights(self) -> list[str]:
        return find_differing_weights(self._model, self._world)

    # Evaluation

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        broadcast_persistent_buffers(self._model, self._world)
        with super().evaluating():
            yield

    def run_step_method(self, function: Callable[[], T]) -> T:
        return self._sharding.model.evaluate(function)

    # Checkpoints

    def load_targets(self, state: Mapping[str, Any]) -> list[tuple[Tensor, Tensor]]:
        may_differ = set(filter(_compat.may_change_entries_on_load, self._modules_with_loading_code()))
        model_state.check_state(self._model, state, may_differ.__contains__)
        return [
            (pair.saved, pair.own if pair.is_copied else torch.empty_like(pair.own))
            for pair in self._pair_with_own(state)
            if shards.is_sharded(pair.own)
        ]

    def _pair_with_own(self, state: Mapping[str, Any]) -> Iterator[_SavedAndOwn]:
        not_copied = {parameter for module in self._modules_with_loading_code() for parameter in module.parameters()}
        for name, own in self._model.state_dict(keep_vars=True).items():
            saved = state.get(_compat.uncompiled_name(name))
            if isinstance(own, Tensor) and isinstance(saved, Tensor) and own.shape == saved.shape:
                yield _SavedAndOwn(saved, own, is_copied=isinstance(own, nn.Parameter) and own not in not_copied)

    def callback_load_targets(
        self, state: Mapping[str, Any], among: Container[Tensor] | None
    ) -> list[tuple[Tensor, Tensor]]:
        return [
            (saved, self.empty_like_parameter(saved, parameter))
            for saved, parameter in find_state_of_parameters(self._model, state)
            if saved.ndim and (among is None or saved in among)
        ]

    def empty_like_parameter(self, saved: Tensor, parameter: Tensor | None = None) -> Tensor:
        if not saved.ndim:
            return super().empty_like_parameter(saved)
        candidates = itertools.chain([] if parameter is None else [parameter], self._model.parameters())
        if (like := next((each for each in candidates if each.shape == saved.shape), None)) is not None:
            return torch.empty_like(like, dtype=saved.dtype)
        mesh = self._sharding.mesh
        placements = [*[dtensor.Replicate()] * (mesh.ndim - 1), dtensor.Shard(0)]
        empty = dtensor.empty(saved.shape, dtype=saved.dtype, device_mesh=mesh, placements=placements)
        return empty.cpu() if self._options.cpu_offload else empty

    def _modules_with_loading_code(self) -> set[nn.Module]:
        if sharding := self._find_sharding():
            return sharding.custom_loading
        return {module for module in state_owner(self._model).modules() if _compat.has_own_loading_code(module)}


def _sum_of_squares(tensors: list[Tensor], device: torch.device) -> Tensor:
    """Return a float64 scalar on the device, without waiting for it."""
    if not (tensors := [tensor for tensor in tensors if tensor.numel()]):
        return torch.zeros((), dtype=torch.float64, device=device)
    return torch.stack(torch._foreach_norm(tensors)).double().square().sum().to(device)
