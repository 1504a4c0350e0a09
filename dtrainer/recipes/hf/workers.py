"""Runs Python code on all cores.

The workers are loky's. They are new interpreters that do not import the user's script, so threads, a process group,
CUDA and a missing `__main__` guard make no difference. One takes seconds to start, so this process works meanwhile.
"""

from __future__ import annotations

import collections
import multiprocessing
import os
import pickle
import signal
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, TypeVar

import psutil
from joblib.externals import loky

Chunk = TypeVar("Chunk")
Result = TypeVar("Result")

_ALONE_S = 3.0
"""No worker is started for a job that is done in this time."""
_WORKER_BYTES = 2**30
_ENVIRONMENT = {"TOKENIZERS_PARALLELISM": "false", "OMP_NUM_THREADS": "1"}

_function: Callable[[Any], Any]
"""In a worker: the function that it runs."""


def map_in_order(function: Callable[[Chunk], Result], chunks: Iterable[Chunk]) -> Iterator[Result]:
    """Yield `function(chunk)` for each chunk. An exception of the function is raised in place of its result.

    Args:
        function: It is pickled once for each worker.
        chunks: Each should be a tenth of a second's work or more. At most two for each worker are read ahead.
    """
    remaining = iter(chunks)
    count = _worker_count()
    start_s = time.monotonic()
    for chunk in remaining:
        yield function(chunk)
        if count > 1 and time.monotonic() - start_s >= _ALONE_S:
            yield from _map_with_workers(function, remaining, count)
            return


def _worker_count() -> int:
    if multiprocessing.current_process().daemon:  # Python lets such a process start no others.
        return 1
    return min(loky.cpu_count(), psutil.virtual_memory().available // _WORKER_BYTES)


def _map_with_workers(function: Callable[[Chunk], Result], chunks: Iterator[Chunk], count: int) -> Iterator[Result]:
    start = pickle.dumps(_StartWorker(function))
    executor = loky.ProcessPoolExecutor(count, initializer=pickle.loads, initargs=(start,), env=_ENVIRONMENT)
    first_answer = executor.submit(os.getpid)
    pending: collections.deque[Future[Result]] = collections.deque()
    try:
        for chunk in chunks:
            if not first_answer.done():
                yield function(chunk)
                continue
            pending.append(executor.submit(_run, chunk))
            if len(pending) == 2 * count:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        # loky's thread fails if it is shut down before it has queued all tasks. Its queue has room for them.
        while not all(each.running() or each.done() for each in (first_answer, *pending)):
            time.sleep(0.001)
        executor.shutdown(kill_workers=True)


class _StartWorker:
    """Unpickling this calls `_start_worker`.

    loky starts the next worker only when the last one has read its arguments. As bytes they are read at once, and the
    workers then import torch and transformers at the same time.
    """

    def __init__(self, function: Callable[[Any], Any]) -> None:
        self._function = function

    def __reduce__(self) -> tuple[Any, ...]:
        return _start_worker, (pickle.dumps(self._function), os.getpid())


def _start_worker(pickled_function: bytes, parent_id: int) -> None:
    global _function
    # These reach all processes of a job. The parent decides whether they end it.
    for number in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2):
        signal.signal(number, signal.SIG_IGN)
    threading.Thread(target=_exit_with_parent, args=(parent_id,), daemon=True).start()
    _function = pickle.loads(pickled_function)


def _exit_with_parent(parent_id: int) -> None:
    while os.getppid() == parent_id:
        time.sleep(0.2)
    os._exit(1)


def _run(chunk: Any) -> Any:
    return _function(chunk)
