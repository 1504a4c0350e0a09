"""What `deterministic=True` changes in PyTorch, and the warnings about what it cannot make deterministic."""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic
from torch import nn

from dtrainer.data.source import BatchSource
from dtrainer.errors import listing
from dtrainer.metrics import torchmetrics_state


@contextmanager
def deterministic_algorithms() -> Iterator[None]:
    """Have PyTorch use deterministic kernels during the `with` block. A user's own `warn_only=True` stays."""
    was_on, warns_only = (
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
    )
    fills, benchmarks = torch.utils.deterministic.fill_uninitialized_memory, torch.backends.cudnn.benchmark  # type: ignore[attr-defined]
    torch.use_deterministic_algorithms(True, warn_only=was_on and warns_only)
    # Filling every `torch.empty` with NaN takes time, and matters only to code that reads what it has not written.
    torch.utils.deterministic.fill_uninitialized_memory = was_on and fills  # type: ignore[attr-defined]
    torch.backends.cudnn.benchmark = False  # It chooses kernels by their timings.
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(was_on, warn_only=warns_only)
        torch.utils.deterministic.fill_uninitialized_memory = fills  # type: ignore[attr-defined]
        torch.backends.cudnn.benchmark = benchmarks


def warn_of_torchmetrics(model: nn.Module) -> None:
    metrics = torchmetrics_state.metrics_in(model)
    if paths := [path for path, metric in metrics.items() if not torchmetrics_state.merges_exactly(metric)]:
        _warn(
            f"the results of {listing(paths, 4)} may",
            "These torchmetrics objects add up floats, or collect them, on each rank by itself. Before a callback or a "
            "scheduler monitors one, log each batch's value as a number instead.",
        )


def warn_of_training(model: nn.Module, source: BatchSource, needs_all_ranks: bool) -> None:
    """Buffers that training changes show only when it runs. `parallel/changed_buffers.py` warns of those."""
    if needs_all_ranks:
        _warn("the weights", "With needs_all_ranks or SyncBatchNorm, each loss uses one batch of every rank.")
    if source.is_sharded_stream:
        _warn("the weights", f"{source.name} is a sharded stream, so its batches depend on the number of shards.")
    embeddings = [
        (path, each) for path, each in model.named_modules() if isinstance(each, nn.Embedding | nn.EmbeddingBag)
    ]
    if paths := [path for path, embedding in embeddings if embedding.max_norm is not None]:
        _warn(f"the weights of {listing(paths, 4)}", "Their max_norm changes the rows that one rank's batch looks up.")


def _warn(subject: str, reason: str) -> None:
    warnings.warn(f"Even with deterministic=True, {subject} depend on the number of ranks. {reason}", stacklevel=3)
