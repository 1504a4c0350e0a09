"""Puts several conversations into one sequence, and checks that the model keeps them apart."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

import dtrainer as dt
from dtrainer.errors import UsageError


def pack(lengths: Sequence[int], max_length: int) -> list[list[int]]:
    """Return the indices in each sequence. From the longest down, each item goes where it leaves the least room.

    An item that is longer than `max_length` gets a sequence of its own.
    """
    sequences: list[list[int]] = []
    with_room: dict[int, list[list[int]]] = defaultdict(list)
    rooms: list[int] = []  # Sorted. For each, `with_room` has a sequence.
    for index in sorted(range(len(lengths)), key=lambda index: -lengths[index]):
        position = bisect.bisect_left(rooms, lengths[index])
        if position == len(rooms):
            sequences.append(sequence := [])
            room = max_length
        else:
            room = rooms[position]
            sequence = with_room[room].pop()
            if not with_room[room]:
                del rooms[position]
        sequence.append(index)
        room -= lengths[index]
        if not with_room[room]:
            bisect.insort(rooms, room)
        with_room[room].append(sequence)
    return sequences


@torch.no_grad()
def check_keeps_apart(model: dt.Module, batch_size: int) -> None:
    """Raise an error if a conversation can affect the next in its sequence. Every rank must call this.

    transformers masks the attention wherever `position_ids` start again, but not in every model and kernel.
    """

    def last_logits(first_tokens: list[int], positions: list[int]) -> torch.Tensor:
        inputs: dict[str, Any] = {"input_ids": [*first_tokens, 5, 6], "position_ids": positions}
        inputs = {name: torch.tensor([row] * min(batch_size, 2), device=model.device) for name, row in inputs.items()}
        return model(**inputs, use_cache=False).logits[:, 2:].float()

    def effect_of_first_tokens(positions: list[int]) -> float:
        return float((last_logits([1, 2], positions) - last_logits([3, 4], positions)).abs().max())

    modes = {module: module.training for module in model.modules()}
    try:
        model.eval()
        packed, joined = effect_of_first_tokens([0, 1, 0, 1]), effect_of_first_tokens([0, 1, 2, 3])
    finally:
        for module, is_training in modes.items():
            module.training = is_training
    if packed > joined / 100:  # Not zero, since a mixture of experts rounds differently for other neighbours.
        raise UsageError(
            "This model lets one conversation affect the next in a packed sequence, as recurrent layers do, and "
            "FlashAttention does with a batch_size above 1. Turn packing off."
        )
