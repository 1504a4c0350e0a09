"""What `deterministic=True` changes in PyTorch, and the warnings about what it cannot make deterministic."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.utils.deterministic
from torch import nn

from dtrainer.config import TrainerConfig
from dtrainer.data.source import BatchSource
from dtrainer.devices import describe_arithmetic
from dtrainer.distributed import World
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


def warn_of_any_call(model: nn.Module, config: TrainerConfig, world: World) -> None:
    """Every rank must call this."""
    if len(kinds := sorted(set(world.gather_to_main(describe_arithmetic(world.device))))) > 1:
        world.warn_of_rank_dependence("the results", f"The ranks differ in what they compute with: {'; '.join(kinds)}.")
    if config.compile not in (False, "auto"):
        world.warn_of_rank_dependence(
            "the results",
            "If the shapes of the batches vary, compile chooses its kernels by those that a rank has seen so far.",
        )
    metrics = torchmetrics_state.metrics_in(model)
    if paths := [path for path, metric in metrics.items() if not torchmetrics_state.merges_exactly(metric)]:
        world.warn_of_rank_dependence(
            f"the results of {listing(paths, 4)}",
            "These torchmetrics objects add up floats, or collect them, on each rank by itself. Before a callback or a "
            "scheduler monitors one, log each batch's value as a number instead.",
        )


def warn_of_training(model: nn.Module, source: BatchSource, needs_all_ranks: bool, world: World) -> None:
    """What shows only while the model runs is found elsewhere, by the callers of `warn_of_rank_dependence`."""
    if needs_all_ranks:
        reason = "With needs_all_ranks or SyncBatchNorm, a loss uses one batch of every rank, and batches are dropped."
        world.warn_of_rank_dependence("the weights", reason, key="needs_all_ranks")
    if source.is_sharded_stream:
        reason = f"{source.name} is a sharded stream, so its batches depend on the number of shards."
        world.warn_of_rank_dependence("the weights", reason)
    modules = model.named_modules()
    if paths := [path for path, each in modules if isinstance(each, nn.Embedding | nn.EmbeddingBag) and each.max_norm]:
        reason = "Their max_norm changes the rows that one rank's batch looks up. On several ranks, that is an error."
        world.warn_of_rank_dependence(f"the weights of {listing(paths, 4)}", reason)
