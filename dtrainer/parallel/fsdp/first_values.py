"""Gives every rank rank 0's initial weights, one tensor at a time. The ranks share the replay of deferred ones."""

from __future__ import annotations

import hashlib
from collections.abc import Container, Iterator, Sequence

import torch
import torch.distributed as dist
from torch import Tensor, nn

from dtrainer import deferred
from dtrainer.distributed import World


def first_values(parameters: Sequence[Tensor], loaded: Container[Tensor], world: World) -> Iterator[nn.Parameter]:
    """Yield each parameter whole on this rank's device. The `loaded` ones stay uninitialised."""
    loaded = set(parameters) if world.is_simulated else loaded
    rounds = _plan_rounds([each for each in parameters if each not in loaded], world)
    sources: dict[Tensor, int] = {}
    computed: dict[Tensor, Tensor] = {}
    for parameter in parameters:
        if parameter not in loaded and parameter not in sources:
            sources = next(rounds)
            computed = {each: deferred.compute(each) for each, rank in sources.items() if rank == world.rank}
        value = torch.empty(parameter.shape, dtype=parameter.dtype, device=world.device)
        if parameter in sources:
            if parameter in computed:
                value.copy_(computed.pop(parameter))
            dist.broadcast(value.view(-1).view(torch.uint8), sources[parameter])
        yield nn.Parameter(value, parameter.requires_grad)
        del value


def _plan_rounds(parameters: Sequence[Tensor], world: World) -> Iterator[dict[Tensor, int]]:
    """Yield the next few parameters, each with the rank that provides it. A rank replays at most one in a round."""
    digests = {each: deferred.digest_of_replay(each) for each in parameters}
    by_rank = world.gather_from_each(hashlib.sha256(repr(list(digests.values())).encode()).digest())
    # A rank whose model was built from another seed, or for another processor, would give other bits.
    helpers = [rank for rank, digest in enumerate(by_rank) if digest == by_rank[0]]
    sources: dict[Tensor, int] = {}
    free = list(helpers)
    # All ranks must make the same plan, even one that has not deferred the same parameters as rank 0.
    kinds = world.broadcast([(deferred.is_deferred(each), digest is not None) for each, digest in digests.items()])
    for parameter, (is_deferred, can_share) in zip(digests, kinds, strict=True):
        has_room = bool(free) if can_share else 0 in free or not is_deferred
        if not has_room:
            yield sources
            sources, free = {}, list(helpers)
        sources[parameter] = source = free[-1] if can_share else 0
        if is_deferred:
            free.remove(source)
    yield sources
