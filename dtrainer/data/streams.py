"""A loader that can only be read from front to back."""

from __future__ import annotations

import copy
import signal
from collections.abc import Generator, Iterable, Iterator
from dataclasses import KW_ONLY, dataclass
from typing import Any

from torch.utils.data import DataLoader

from dtrainer.batches import first_dimensions
from dtrainer.data import samplers, workers
from dtrainer.data.dealing import Deal, Source, StepFacts, Turn, length_of
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.seeding import reseed
from dtrainer.world import World, signals

_END = object()


@dataclass(frozen=True)
class Stream:
    """Says what a stream is: each rank's own part (`sharded=True`), or the same whole on every rank."""

    loader: Iterable[Any]
    _: KW_ONLY
    sharded: bool

    def __post_init__(self) -> None:
        if not isinstance(self.loader, Iterable) or not isinstance(self.sharded, bool):
            raise UsageTypeError(
                f"Stream got a {type(self.loader).__name__} and sharded={self.sharded!r}; "
                "expected a loader or another iterable of batches, and True or False."
            )


class StreamSource(Source):
    is_stream = True

    def __init__(self, name: str, stream: Stream, world: World) -> None:
        self.name, self.sharded, self._world = name, stream.sharded, world
        self._loader: Any = stream.loader
        if isinstance(stream.loader, DataLoader):
            self._loader = workers.copy_loader(stream.loader, world.device)
        self.batch_size = stream.loader.batch_size if isinstance(stream.loader, DataLoader) else None
        self.length = length_of(stream.loader)
        self._parts = world.gather(self.length) if self.sharded else [self.length]
        self.length = None if None in self._parts else sum(part or 0 for part in self._parts)
        self.dataset_length = self.length

    def epoch_length(self, deal: Deal) -> int | None:
        if not self.sharded or self.length is None:
            return super().epoch_length(deal)
        return sum(self._part_lengths(deal))

    def longest_part(self, deal: Deal) -> int | None:
        return max(self._part_lengths(deal)) if self.sharded and self.length is not None else None

    def _part_lengths(self, deal: Deal) -> list[int]:
        lengths = [part or 0 for part in self._parts[: deal.size]]
        if deal.limit is not None:
            lengths = [min(n, len(range(rank, deal.limit, deal.size))) for rank, n in enumerate(lengths)]
        return [min(lengths)] * deal.size if deal.whole_rounds else lengths

    def turns(self, deal: Deal) -> Generator[Turn]:
        reader = _Reader(self._loader, deal, self.sharded, self._world)
        try:
            reader.open(self.name)
            turns = self._deal_out(reader, deal)
            yield from self._whole_rounds(turns, deal) if deal.whole_rounds else turns
        finally:
            reader.close()

    def close(self) -> None:
        if isinstance(self._loader, DataLoader):
            workers.shut_down(self._loader._iterator)

    def _deal_out(self, reader: _Reader, deal: Deal) -> Iterator[Turn]:
        own_slots = range(deal.rank, deal.batches_per_step, deal.size)
        while True:
            step, held = StepFacts(), None
            for slot in own_slots if self.sharded else range(deal.batches_per_step):
                position, batch = reader.read()
                if batch is _END:
                    break
                if slot in own_slots:
                    # A turn is held until it is known whether another follows in this step.
                    if held:
                        yield held
                    held = Turn(step, False, position, batch)
            held = held or Turn(step, True)
            held.closes_step, step.stream_state = True, reader.state()
            yield held

    def _whole_rounds(self, turns: Iterator[Turn], deal: Deal) -> Iterator[Turn]:
        meetings = self._world.meetings
        while True:
            own = [next(turns)]
            while not own[-1].closes_step:
                own.append(next(turns))
            full = [turn for turn in own if self._is_full(turn)]
            (batches,) = meetings.meet("a step of a stream", [sum(turn.position is not None for turn in own)])
            rounds = int(-meetings.maxima([-len(full)])[0])
            if rounds * deal.size < batches:
                deal.warn_of_dropped_round()
            if batches and not rounds:
                continue
            kept = full[:rounds] or own
            kept[-1].closes_step = True
            yield from kept

    def _is_full(self, turn: Turn) -> bool:
        sizes = first_dimensions(turn.batch)
        return turn.position is not None and not (self.batch_size and sizes and max(sizes) < self.batch_size)


class _Reader:
    """One pass over a stream, from where a checkpoint left it."""

    def __init__(self, loader: Any, deal: Deal, sharded: bool, world: World) -> None:
        self._loader, self._deal, self._world = loader, deal, world
        self._first, self._stride = (deal.rank, deal.size) if sharded else (0, 1)
        self._key, self._read, self._ended = deal.batch_key(), 0, False
        self._iterator: Iterator[Any] = iter(())
        self._is_stateful = deal.epoch and hasattr(loader, "state_dict") and hasattr(loader, "load_state_dict")

    def open(self, name: str) -> None:
        saved = self._deal.stream_state or {"read": 0, "ended": False, "loader": None}
        if saved["ended"]:
            self._read, self._ended = saved["read"], True
            return
        if self._deal.epoch:
            samplers.set_epoch(self._loader, self._deal.epoch)
        key = self._deal.key("stream", self._first)
        reseed(key, self._world.device)
        samplers.reseed_own(samplers.own_generators(self._loader), key)
        if self._is_stateful and saved["loader"] is not None:
            self._loader.load_state_dict(saved["loader"])
            self._read = saved["read"]
        if not saved["read"]:
            self._iterator = workers.start(self._loader)
            return
        with self._world.pulse.excused("reading a stream forward to the saved position"):
            self._iterator = workers.start(self._loader)
            while self._read < saved["read"] and not self._ended:
                if self._world.signalled:
                    # Nothing has been trained in this launch, so there is nothing to save.
                    signals.leave(self._world.signals.received or signal.SIGTERM)
                self.read()
        if self._ended and self._deal.limit is None:
            raise UsageError(
                f"{name} ended after {self._read} batches, but the checkpoint is {saved['read']} batches "
                "into this epoch. Restore the data, or start a new run_dir."
            )

    def read(self) -> tuple[int, Any]:
        position, limit = self._first + self._read * self._stride, self._deal.limit
        if self._ended or (limit is not None and position >= limit):
            batch = _END
        else:
            reseed(self._key + 2 * position, self._world.device)
            batch = next(self._iterator, _END)
        self._ended = batch is _END
        self._read += not self._ended
        return position, batch

    def state(self) -> dict[str, Any]:
        # Taken at every step, because the stream is read ahead of the step that a checkpoint holds.
        own = copy.deepcopy(self._loader.state_dict()) if self._is_stateful and not self._ended else None
        return {"read": self._read, "ended": self._ended, "loader": own}

    def close(self) -> None:
        workers.finish(self._loader, self._iterator)
