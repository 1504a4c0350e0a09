"""Gives a checkpoint's tensors to every rank, without a second copy of them in memory.

Rank 0 reads them and broadcasts them in pieces. The exception is a tensor that is stored in shards, of which
each rank under FSDP reads its own box.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Collection, Iterable, Iterator
from contextlib import ExitStack, closing
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dtrainer import shards
from dtrainer.boxes import Box
from dtrainer.checkpoint.folder import CheckpointFolder
from dtrainer.checkpoint.format import Checkpoint, MakeShard, Read, ReadError, TensorReader
from dtrainer.checkpoint.nested import replace_tensors
from dtrainer.checkpoint.sharded.shard_file import ShardReader
from dtrainer.checkpoint.shared_reading import SharedReading
from dtrainer.distributed import World

MESSAGE_BYTES = 2**24
_ALIGNMENT_BYTES = 16
"""The size of the largest dtype. Bytes can be viewed as a dtype only from a multiple of its size."""

LoadTargets = Callable[[Any], Iterable[tuple[Tensor, Tensor]]]
"""Gets a state whose tensors have no values yet, and pairs some of those with the tensors to read the values into."""


class _Piece(NamedTuple):
    saved: Tensor
    box: Box
    target: Tensor
    """Gets the part of the piece that this rank keeps."""

    @property
    def size_bytes(self) -> int:
        return self.box.numel() * self.saved.itemsize


class CheckpointLoader:
    """Broadcasts a checkpoint's structure at once, and the tensors of each state when that state is taken.

    Every rank calls each method.

    Args:
        world: The ranks.
        read: Called on rank 0. It returns the result of `CheckpointFormat.read`, or None.
        cleanup: Closes the checkpoint's file, if the last state is never taken.
        make_shard: Given only under FSDP. It makes the target for a tensor that was stored sharded and is given none.
        folder: Needed with `make_shard`. It is the folder through which `read` reads.

    Attributes:
        checkpoint: What `read` returned, on every rank. Its `states` are those that have not been taken.
    """

    def __init__(
        self,
        world: World,
        read: Callable[[], Checkpoint | None],
        cleanup: ExitStack,
        make_shard: MakeShard | None = None,
        folder: CheckpointFolder | None = None,
    ) -> None:
        self._world, self._make_shard = world, make_shard
        self._reader: TensorReader | None = None
        self._own_reader: ShardReader | None = None

        def read_structure() -> Checkpoint | None:
            world.heartbeat("reading a checkpoint")
            checkpoint = read()
            if checkpoint and checkpoint.reader:
                self._reader = checkpoint.reader
                cleanup.callback(checkpoint.reader.close)
            return checkpoint and dataclasses.replace(checkpoint, reader=None)

        if make_shard is None:
            self.checkpoint = world.run_on_main(read_structure)
            return
        assert folder is not None
        shared = SharedReading(world, folder)
        self.checkpoint = shared.run_on_main(read_structure)
        if self.checkpoint and self.checkpoint.shard_files:
            own_reader = self._own_reader = shared.open_shards(self.checkpoint.shard_files)
            cleanup.callback(own_reader.close)
            world.run_on_all(lambda: own_reader.open_early(world.rank, world.size))

    def has(self, name: str) -> bool:
        return self.checkpoint is not None and name in self.checkpoint.states

    def peek(self, name: str) -> Any:
        """Return a state that has not been taken, whose tensors may have no values. Without that state, None."""
        return self.checkpoint.states.get(name) if self.checkpoint else None

    def take(self, name: str, targets: LoadTargets | None = None, keys: Collection[str] | None = None) -> Any:
        """Return one state with the values of its tensors, for `load_state_dict`.

        Args:
            name: The state's name.
            targets: Says where the values go. A tensor that it does not pair with one of the same shape and dtype is
                read into a new one on the CPU, or into one from `make_shard`. A sharded target gets this rank's box,
                and is replaced by another sharded tensor if only its dtype differs.
            keys: The keys of the state that this rank will use. The values that no rank uses become None.

        Raises:
            ReadError: On every rank, if a rank's storage failed. The targets are then partly overwritten.
        """
        assert self.checkpoint is not None
        self._world.heartbeat("reading a checkpoint")
        state = self.checkpoint.states.pop(name)
        if keys is not None:
            used = {key for of_rank in self._world.gather_from_each(list(keys)) for key in of_rank}
            state = {key: value if key in used else None for key, value in state.items()}
        given = dict(targets(state)) if targets else {}
        unread, filled = set(self.checkpoint.unread), dict[Tensor, Tensor]()

        def choose_target(saved: Tensor) -> Tensor:
            if saved not in unread:
                target = given.get(saved)
                return shards.shard_like(saved, target) if target is not None and target.shape == saved.shape else saved
            if saved not in filled:
                filled[saved] = self._choose_target(saved, given.get(saved))
            return filled[saved]

        state = replace_tensors(state, choose_target)
        own = {saved: target for saved, target in filled.items() if self._is_read_by_each_rank(saved)}
        broadcast = {saved: target for saved, target in filled.items() if saved not in own}
        buffer = torch.empty(MESSAGE_BYTES, dtype=torch.uint8, device="cpu")
        if self._reader:
            self._reader.expect(broadcast)
        try:
            for message in _group_into_messages(_cut_into_pieces(broadcast)):
                self._transfer(message, buffer)
            if self._own_reader:
                self._world.run_on_all(lambda: self._read_own_boxes(own))
        except ReadError as error:
            raise type(error)(f"{error} This process may have loaded a part of the checkpoint's {name}.") from None
        if not self.checkpoint.states:
            # An open file would keep its disk space after the run has deleted it.
            for reader in filter(None, (self._reader, self._own_reader)):
                reader.close()
        return state

    def _is_read_by_each_rank(self, saved: Tensor) -> bool:
        return self._own_reader is not None and self._own_reader.has(saved)

    def _choose_target(self, saved: Tensor, given: Tensor | None) -> Tensor:
        if given is not None and given.shape == saved.shape:
            given = given.detach()
            if shards.is_sharded(given):
                if given.dtype == saved.dtype and shards.local(given).is_contiguous():
                    return given
                return torch.empty_like(given, dtype=saved.dtype, memory_format=torch.contiguous_format)
            if given.dtype == saved.dtype and not shards.is_distributed(given):
                return given
        elif self._make_shard and self._is_read_by_each_rank(saved):
            return self._make_shard(saved)
        return torch.empty(saved.shape, dtype=saved.dtype, device="cpu")

    def _read_own_boxes(self, targets: dict[Tensor, Tensor]) -> None:
        assert self._own_reader is not None
        self._own_reader.fill(
            [Read(saved, shards.own_box(each), shards.local(each)) for saved, each in targets.items()]
        )

    def _transfer(self, message: list[_Piece], buffer: Tensor) -> None:
        """Read the pieces into `buffer` on rank 0, broadcast that, and copy them to their targets on every rank."""
        sizes = [_padded_bytes(piece) for piece in message]
        buffer = buffer[: sum(sizes)]
        reads = [
            Read(piece.saved, piece.box, part[: piece.size_bytes].view(piece.saved.dtype).view(piece.box.sizes))
            for piece, part in zip(message, buffer.split(sizes), strict=True)
        ]
        self._world.run_on_main(lambda: self._reader and self._reader.fill(reads))
        self._world.broadcast_tensor(buffer)
        for piece, read in zip(message, reads, strict=True):
            own = shards.own_box(piece.target)
            if (kept := own.overlap(piece.box)).numel():
                kept.of(shards.local(piece.target), own).copy_(kept.of(read.target, piece.box))
        self._world.heartbeat()


def read_all_tensors(checkpoint: Checkpoint) -> Checkpoint:
    """In one process: return the result of `CheckpointFormat.read` with all values on the CPU, and close its file."""
    reader, unread = checkpoint.reader, set(checkpoint.unread)
    assert reader is not None

    tensors: dict[Tensor, Tensor] = {}

    def allocate(saved: Tensor) -> Tensor:
        if saved in unread and saved not in tensors:  # Tied weights stay tied.
            tensors[saved] = torch.empty(saved.shape, dtype=saved.dtype, device="cpu")
        return tensors.get(saved, saved)

    with closing(reader):
        states = replace_tensors(checkpoint.states, allocate)
        reader.fill([Read(saved, Box.whole(saved.shape), tensor) for saved, tensor in tensors.items()])
    return dataclasses.replace(checkpoint, states=states, unread=[], reader=None)


def _cut_into_pieces(targets: dict[Tensor, Tensor]) -> Iterator[_Piece]:
    """The pieces are the same on all ranks, whatever their targets are."""
    for saved, target in targets.items():
        for box in Box.whole(saved.shape).runs(MESSAGE_BYTES // saved.itemsize):
            yield _Piece(saved, box, target)


def _group_into_messages(pieces: Iterable[_Piece]) -> Iterator[list[_Piece]]:
    """Small tensors are sent together, since each message costs several collectives."""
    message: list[_Piece] = []
    size_bytes = 0
    for piece in pieces:
        if message and size_bytes + _padded_bytes(piece) > MESSAGE_BYTES:
            yield message
            message, size_bytes = [], 0
        message.append(piece)
        size_bytes += _padded_bytes(piece)
    if message:
        yield message


def _padded_bytes(piece: _Piece) -> int:
    return math.ceil(piece.size_bytes / _ALIGNMENT_BYTES) * _ALIGNMENT_BYTES
