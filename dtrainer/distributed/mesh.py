"""How the ranks of a job are arranged.

They are numbered like the elements of an array of the shape (replica, data, context, tensor). So the ranks that
communicate most are neighbours. With 8 ranks, `tensor_parallel=2` and `context_parallel=2`:

    rank       0 1 2 3 4 5 6 7
    tensor     0 1 0 1 0 1 0 1     Each has a part of each large layer.
    context    0 0 1 1 0 0 1 1     Each has a part of the batch's tokens.
    data       0 0 0 0 1 1 1 1     Each has batches of its own.

FSDP shards over the data and context dimensions together, which the device mesh calls "shard".
"""

from __future__ import annotations

import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtrainer import _compat, devices
from dtrainer.distributed import group
from dtrainer.distributed.data_ranks import DataRanks
from dtrainer.errors import UsageError, listing
from dtrainer.seeding import derive_seed
from dtrainer.shards import TENSOR_DIMENSION


class Layout(NamedTuple):
    replicas: int = 1
    context_parallel: int = 1
    tensor_parallel: int = 1

    def check(self, ranks: int) -> None:
        if ranks % (self.replicas * self.context_parallel * self.tensor_parallel) == 0:
            return
        given = [f"{name} is {size}" for name, size in self._asdict().items() if size > 1]
        subject = "whose product" if len(given) > 1 else "which"
        raise UsageError(
            f"{listing(given)}, {subject} does not divide the number of ranks, {ranks}. Change one of the two."
        )


class Split:
    """The ranks that share one batch's work in one way. It is `world.tensor` or `world.context`.

    Attributes:
        rank: This rank's number among them.
        size: How many they are.
    """

    def __init__(self, name: str, rank: int, size: int, device: torch.device) -> None:
        self.rank = rank
        self.size = size
        self.group: Any = None
        """Their process group, once the model is sharded."""
        self.name = name
        self._device = device
        self._shared_states: dict[int, tuple[Tensor, Tensor]] = {}
        """By a seed of this rank's own: the generator's state before it got that seed, and right after."""

    def stack(self, tensor: Tensor) -> Tensor:
        """Return these ranks' tensors along a new first dimension. Each of them must go on to compute the same loss."""
        return _Stack.apply(tensor, self)

    def all_to_all(self, tensor: Tensor) -> Tensor:
        """Send `tensor[i]` to rank i, and return what the ranks have sent in the same shape. It is differentiable."""
        return _compat.all_to_all(tensor.contiguous(), self.group)

    @contextmanager
    def own_random_numbers(self) -> Iterator[None]:
        """During the `with` block, each of these ranks draws other random numbers."""
        self.use_own_random_numbers()
        # The block may leave the generator with yet another seed, as tensor parallelism does.
        states = self._shared_states[devices.generator_of(self._device).initial_seed()]
        try:
            yield
        finally:
            self._go_on_from(*states)
            self.forget_random_numbers()

    def use_own_random_numbers(self) -> None:
        """Seed the device's generator from its state, which these ranks have in common, and from `rank`."""
        generator = devices.generator_of(self._device)
        if generator.initial_seed() not in self._shared_states:
            shared = generator.get_state()
            generator.manual_seed(_seed_from(shared, self.name, self.rank))
            self._shared_states[generator.initial_seed()] = shared, generator.get_state()

    def use_shared_random_numbers(self) -> None:
        """Undo that. If no numbers were drawn meanwhile, the generator goes on as it would in one process."""
        if states := self._shared_states.get(devices.generator_of(self._device).initial_seed()):
            self._go_on_from(*states)

    def _go_on_from(self, shared: Tensor, first_own: Tensor) -> None:
        generator = devices.generator_of(self._device)
        if torch.equal(generator.get_state(), first_own):
            generator.set_state(shared)
        else:
            generator.manual_seed(_seed_from(shared, self.name, "afterwards"))

    def forget_random_numbers(self) -> None:
        self._shared_states.clear()


def _seed_from(state: Tensor, *names: int | str) -> int:
    return derive_seed(zlib.crc32(state.numpy().data), *names)


class _Stack(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, tensor: Tensor, ranks: Split) -> Tensor:
        ctx.ranks = ranks
        return _compat.all_gather(tensor[None].contiguous(), ranks.group)

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor, None]:
        # Every rank has this same gradient. FSDP adds up those of the context ranks, so each has a share of the loss.
        ranks = ctx.ranks
        return gradient[ranks.rank] * (1 if ranks.name == TENSOR_DIMENSION else ranks.size), None


def make_mesh(device: torch.device, layout: Layout, context: Split, tensor: Split) -> DeviceMesh:
    """Return the mesh of all ranks, and give `context` and `tensor` their groups. Every rank must call this.

    Its dimensions are "replica", "shard" and "tensor". The first and the last are left out if their size is 1.
    """
    ranks = torch.arange(dist.get_world_size(), device="cpu").view(layout.replicas, -1, layout.tensor_parallel)
    names = ("replica", "shard", TENSOR_DIMENSION)
    groups = {name: _group_along(ranks, dim) for dim, name in enumerate(names) if dim == 1 or ranks.shape[dim] > 1}
    tensor.group = groups.get(TENSOR_DIMENSION)
    if context.size > 1:
        context.group = _group_along(ranks.view(-1, context.size, tensor.size), 1)
    return DeviceMesh.from_group(
        list(groups.values()), device.type, ranks.squeeze((0, 2)), mesh_dim_names=tuple(groups)
    )


def data_group(data: DataRanks) -> dist.ProcessGroup:
    """Return the group of this rank and those in its place among the other batches' ranks. All must call this."""
    return _group_along(torch.arange(dist.get_world_size(), device="cpu").view(-1, data.ranks_per_batch), 0)


def _group_along(ranks: Tensor, dim: int) -> dist.ProcessGroup:
    partition = ranks.movedim(dim, -1).flatten(0, -2).tolist()
    assert dist.group.WORLD is not None
    return dist.group.WORLD if len(partition) == 1 else group.subgroup(partition)
