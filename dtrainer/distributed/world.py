"""All ranks of a job, as one of them sees them."""

from __future__ import annotations

import contextlib
import operator
import os
import socket
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from dtrainer.devices import choose_device
from dtrainer.distributed import group, mesh
from dtrainer.distributed.all_gather import AllGather
from dtrainer.distributed.data_ranks import DataRanks
from dtrainer.distributed.gloo_threads import batch_scheduling
from dtrainer.distributed.heartbeat import Heartbeat
from dtrainer.distributed.pickling import for_other_ranks
from dtrainer.distributed.reports import Reports
from dtrainer.distributed.signals import Signals
from dtrainer.distributed.sync import Synchronizer
from dtrainer.distributed.tree import Tree
from dtrainer.distributed.watchdog import Watchdog
from dtrainer.errors import Mistake, RankError, SaveError
from dtrainer.state import TrainingState

T = TypeVar("T")


class World:
    """This rank's place in the job, and collectives that raise an error where they would hang.

    A process that runs without torchrun is a world of size 1, so no caller needs an `if distributed`. The public API
    is these attributes, with `barrier`, `broadcast`, `gather` and `all_gather`. Every rank must call those methods in
    the same order.

    Attributes:
        rank: This process's number in the job, from 0.
        size: The number of ranks.
        local_rank: This process's number on its machine.
        is_main: Whether this is rank 0.
        data: Its `rank` and `size` say which share of the data this rank has. They differ from the two above only under
            tensor or context parallelism, where several ranks run each batch.
    """

    is_simulated = False
    """For `estimate`, which needs no weight's values."""

    def __init__(self, device: str, timeout_s: float, gpus: list[int] | None = None) -> None:
        self.device = choose_device(device, group.was_made_by_user(), gpus)
        self.timeout_s = timeout_s
        self.is_deterministic = False
        """Whether the current call must have the same results on any number of ranks."""
        self._groups = group.join(self.device, timeout_s)
        self._warned_of: set[str] = set()
        self.rank = self._groups.control.rank if self._groups else 0
        self.size = self._groups.control.size if self._groups else 1
        self.local_rank = int(os.environ.get("LOCAL_RANK", self.rank)) if self._groups else 0
        self.is_main = self.rank == 0
        self.heartbeat = Heartbeat()
        self._is_watching = self._runs_filler = False
        self.gather_count = 0
        """How often `gather` and `all_gather` have been called."""
        self.gathered: list[Any] | None = None
        """While this is a list, those two append their results to it."""
        self._watchdog: Watchdog | None = None
        self._begin_call(TrainingState())
        self._layout: mesh.Layout | None = None
        self.arrange(mesh.Layout())

    def barrier(self) -> None:
        """Wait until every rank has called this."""
        with self.watch():
            self.sync.point("barrier()")

    def broadcast(self, obj: T) -> T:
        """Return rank 0's `obj` on every rank. It must be picklable. GPU tensors arrive on each rank's own GPU."""
        with self._object_collective("broadcast()") as control:
            received = control.broadcast(for_other_ranks(obj, self.device)) if control else obj
        return obj if self.is_main else received

    def gather(self, obj: T) -> list[T]:
        """Return all ranks' `obj`, in the order of the ranks, on every rank. They must be picklable.

        Of several ranks that run the same batches, only the first adds an item. One that runs a filler batch adds none.
        """
        self.gather_count += 1
        with self.watch():
            by_rank = self.broadcast(self.data.gather_to_main([] if self._runs_filler else [obj]))
        return self._noted([item for items in by_rank for item in items])

    def all_gather(self, tensor: Tensor) -> Tensor:
        """Concatenate all ranks' `tensor` along the first dimension, whose length may differ between the ranks.

        Gradients flow back to each rank's part. A module that calls this in a step method must set `needs_all_ranks`.
        Ranks that run the same batches add their rows once. A rank that is running a filler batch adds none.
        """
        self.gather_count += 1
        if self.data.size == 1:
            return tensor
        tensor = tensor[:0] if self._runs_filler else tensor
        with self.watch():
            own_length = [len(tensor) if rank == self.data.rank else 0 for rank in range(self.data.size)]
            must_match = {"the tensor's type and later dimensions": (tensor.dtype, tuple(tensor.shape[1:]))}
            lengths = [int(length) for length in self.data.sums("all_gather()", own_length, must_match)]
            return self._noted(AllGather.apply(tensor, lengths, self.data.rank, mesh.data_group(self.data)))

    # The rest is for the trainer's own use.

    @property
    def has_group(self) -> bool:
        """Whether the process has a process group. Under torchrun it has one even if it is the only rank."""
        return group.exists()

    def arrange(self, layout: mesh.Layout) -> None:
        """Set `data`, `context` and `tensor`. A process that runs alone has no use for a layout."""
        layout = layout if self.has_group else mesh.Layout()
        layout.check(self.size)
        if layout != self._layout:
            self._layout = layout
            _, context, tensor = layout
            self.data = DataRanks(self, context * tensor)
            self.context = mesh.Split("context", self.rank // tensor % context, context, self.device)
            self.tensor = mesh.Split("tensor", self.rank % tensor, tensor, self.device)

    def make_mesh(self) -> DeviceMesh:
        """Connect the ranks as they are arranged. Every rank must call this."""
        assert self._layout is not None
        return mesh.make_mesh(self.device, self._layout, self.context, self.tensor)

    def gather_from_each(self, obj: T) -> list[T]:
        """Like `gather`, with an item from each rank whatever it runs."""
        with self.watch():
            return self.broadcast(self.gather_to_main(obj))

    def gather_to_main(self, obj: T) -> list[T]:
        """Return all ranks' `obj` on rank 0, and an empty list on the other ranks."""
        with self._object_collective("gather()") as control:
            return control.gather(for_other_ranks(obj, self.device)) if control else [obj] * self.size

    def reduce_to_main(self, obj: T, combine: Callable[[T, T], T]) -> T:
        """Combine all ranks' `obj`, which has no GPU tensors, in their order. Only rank 0's result is complete.

        The ranks share the work, so this costs rank 0 far less than a gather if the result does not grow.
        """
        with self._object_collective("reduce()") as control:
            return control.reduce(obj, combine) if control else obj

    @contextlib.contextmanager
    def running_filler(self, runs_filler: bool = True) -> Iterator[None]:
        """Leave this rank out of `gather` and `all_gather` during the `with` block or, with False, keep it in."""
        before, self._runs_filler = self._runs_filler, runs_filler
        try:
            yield
        finally:
            self._runs_filler = before

    def broadcast_tensor(self, tensor: Tensor) -> None:
        """Overwrite a CPU tensor with rank 0's, without the copies that pickling makes."""
        with self._object_collective("broadcast_tensor()") as control:
            if control:
                control.broadcast_tensor(tensor)

    def run_on_main(self, function: Callable[[], T]) -> T:
        """Call `function` on rank 0 only. All ranks return its result, or raise its usage error or `SaveError`."""
        result: Any = None
        try:
            result = function() if self.is_main else None
        except (Mistake, SaveError) as error:
            result = error
        result = self.broadcast(result)
        if isinstance(result, Mistake | SaveError):
            raise result
        return result

    def run_on_all(self, function: Callable[[], T]) -> T:
        """Return this rank's result of `function`. If it raises a usage error on any rank, all raise the first one."""
        result: Any = None
        failure = None
        try:
            result = function()
        except Mistake as error:
            failure = error
        with self.watch():
            if self.sync.point("run_on_all()", [failure is not None])[0]:
                raise next(error for error in self.gather_from_each(failure) if error is not None)
        return result

    def warn_of_rank_dependence(self, subject: str, reason: str, key: str | None = None) -> None:
        """In a deterministic call, have rank 0 warn once for each `key`, which by default is the whole message."""
        message = f"Even with deterministic=True, {subject} may depend on the number of ranks. {reason}"
        if self.is_deterministic and self.is_main and (key or message) not in self._warned_of:
            self._warned_of.add(key or message)
            warnings.warn(message, stacklevel=2)

    def open_reports(self) -> Reports:
        """Return a way for one background thread on each rank to report to rank 0's. The job must have a group."""
        assert self._groups is not None
        return Reports(self._groups.store, self.rank, self.gather_to_main)

    def keep_across_restarts(self, value: str) -> str:
        """Return rank 0's `value` or, after torchrun has restarted the job, what this call returned the first time."""
        if self._groups is None:
            return value
        store, key = self._groups.job_store, f"trainer/{next(self._groups.trainer_numbers)}"
        return self.run_on_main(lambda: store.compare_set(key, "", value).decode())

    def machine_of(self, rank: int) -> str:
        """Return the name of a rank's machine. Every rank must call this."""
        return self.broadcast(self.reduce_to_main(socket.gethostname() if rank == self.rank else "", operator.add))

    def is_first_on_machine(self) -> bool:
        """Return True on one rank of each machine. Every rank must call this."""
        if "GROUP_RANK" not in os.environ:
            return self.local_rank == 0
        # LOCAL_RANK does not tell, because torchrun's --virtual-local-rank makes it 0 on every rank.
        machine = os.environ["GROUP_RANK"]
        return self.gather_from_each(machine).index(machine) == self.rank

    @property
    def signal_seen(self) -> bool:
        """Whether this rank knows that some rank has received a stop signal. The other ranks may not know it yet."""
        return bool(self.signals.received or (self._watchdog and self._watchdog.peer_signalled))

    @contextlib.contextmanager
    def watch(self, state: TrainingState | None = None) -> Iterator[None]:
        """Run the watchdog during the `with` block, which is one call of the trainer. A nested block adds nothing.

        Each outermost block gets new `signals` and a new `sync`, so no request outlives it.

        Args:
            state: The position that sync points compare between the ranks, and that error messages quote.
        """
        if self._is_watching:
            yield
            return
        state = state or TrainingState()
        self._begin_call(state)
        watchdog = None
        if self._groups:
            watchdog = Watchdog(self._groups, self.heartbeat, self.signals, state, self.timeout_s, self.device)
        self._is_watching, self._watchdog = True, watchdog
        try:
            with batch_scheduling():
                yield
        except BaseException as error:
            if watchdog and _is_lost_connection(error):
                raise RankError(watchdog.explain_lost_connection()) from None
            if watchdog:
                watchdog.report(error)
            raise
        finally:
            self._is_watching, self._watchdog = False, None
            if watchdog:
                watchdog.close()

    def _noted(self, result: T) -> T:
        if self.gathered is not None:
            self.gathered.append(result)
        return result

    def _begin_call(self, state: TrainingState) -> None:
        """Forget the signals and requests of the previous call."""
        self.heartbeat.reset()
        self.signals = Signals()
        self.sync = Synchronizer(self._groups, self.signals, state, every_step=self.is_deterministic)

    @contextlib.contextmanager
    def _object_collective(self, name: str) -> Iterator[Tree | None]:
        """Check that all ranks are about to make this collective. Yield its group, or None if there is one rank."""
        with self.watch():
            self.sync.point(name)
            yield self._groups.control if self._groups and self.size > 1 else None


def _is_lost_connection(error: BaseException) -> bool:
    # gloo raises a plain RuntimeError, whose text begins with the path of its source file.
    return isinstance(error, dist.DistNetworkError) or (
        isinstance(error, RuntimeError) and "gloo/transport" in str(error)
    )
