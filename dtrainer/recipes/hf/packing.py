"""Puts several conversations into one sequence."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Sequence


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
