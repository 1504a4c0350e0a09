"""Gives every rank the same number of batches in a short step, for a module whose hooks must run on all ranks."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable

import torch

from dtrainer.batches import copy_containers, move
from dtrainer.data.micro_batch import MicroBatch
from dtrainer.distributed import World


def with_repeats(micro_batches: Iterable[MicroBatch], world: World) -> list[MicroBatch]:
    """Return this rank's batches of a step, followed by repeats until it has as many as any other rank.

    A repeat has the weight 0, so it adds nothing to the gradients. A rank that has no batch repeats another rank's.
    """
    given = list(micro_batches)
    own = [each for each in given if each.batch_idx is not None]
    (idle_ranks,) = world.sync.point("a short step", [not own])
    most, giver = map(int, world.sync.maxima([len(own), world.rank if own else -1]))
    first = (own[0].batch, own[0].batch_idx) if own else None
    if idle_ranks:
        offered = world.gather(move(first, torch.device("cpu")) if world.rank == giver else None)
        first = first or move(offered[giver], world.device)
    batch, first_idx = first[0], first[1] // world.size * world.size + world.rank  # type: ignore[index, operator]
    repeats = [
        MicroBatch(given[0].step, False, first_idx + number * world.size, copy_containers(batch), is_repeat=True)
        for number in range(len(own), most)
    ]
    return [dataclasses.replace(each, is_last=number == most) for number, each in enumerate(own + repeats, 1)]
