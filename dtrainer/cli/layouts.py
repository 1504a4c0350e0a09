"""`dtrainer estimate --memory_gib`: estimates one layout after another, from the simplest, until one fits."""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from typing import Any

import dtrainer as dt
from dtrainer.calls.estimate import Estimate
from dtrainer.cli import estimate
from dtrainer.errors import UsageError

_USABLE_SHARE = 0.85
"""The rest is for what an estimate leaves out."""
_LARGEST_TENSOR_PARALLEL = 8
"""Its ranks communicate in every layer, so they belong in one machine."""
_KEPT_OPTIONS = ("wrap", "cpu_offload", "broadcast_buffers")
_CHOSEN_OPTIONS = (
    "replicas",
    "tensor_parallel",
    "context_parallel",
    "reshard_after_forward",
    "activation_checkpointing",
)

Build = Callable[[], tuple[dt.Trainer, dt.Module, Any]]
Options = dict[str, Any] | None
"""Those of FSDP, or None for DDP."""


def recommend(build: Build, ranks: int, memory_gib: float, is_for_gpu: bool) -> str:
    """Return the text to print. `build` makes a new trainer, model and datamodule for each try."""
    if not memory_gib > 0:
        raise UsageError(f"--memory_gib is {memory_gib}; expected each GPU's memory, such as 80.")
    usable = _USABLE_SHARE * memory_gib * 2**30
    lines = [f"Peaks, of which {estimate.format_size(usable)} fit:"]
    unsplit: Estimate | None = None
    for options in _candidates(ranks):
        if unsplit and _least_peak(unsplit, _ranks_per_batch(options)) > usable:
            continue
        try:
            found, arguments = _measure(build, options, ranks, is_for_gpu)
        except UsageError as error:
            if options is None:
                raise
            lines.append(f"  {_describe(options)}: {error}")
            continue
        if found.peak is None:
            raise UsageError(f"No layout can be chosen, as a step failed on fake tensors: {found.failure}")
        lines.append(f"  {_describe(options)}: {estimate.format_size(found.peak)}")
        if found.peak <= usable:
            advice = f"The simplest layout that fits is {_describe(options)}:\n  {arguments}"
            return "\n\n".join(["\n".join(lines), advice, estimate.as_text(found)])
        if options is not None and _ranks_per_batch(options) == 1:
            unsplit = found
    return "\n".join([*lines, "", "No layout fits. Use more ranks, smaller batches, LoRA, or FSDP's cpu_offload."])


def _candidates(ranks: int) -> Iterator[Options]:
    """Each of the last kind costs more communication than recomputing activations does."""
    yield from (None, {}, {"activation_checkpointing": True})
    divisors = [size for size in range(1, ranks + 1) if ranks % size == 0]
    for ranks_per_batch in divisors[1:]:
        splits = [
            {"context_parallel": ranks_per_batch // tensor, "tensor_parallel": tensor}
            for tensor in divisors
            if ranks_per_batch % tensor == 0 and tensor <= _LARGEST_TENSOR_PARALLEL
        ]
        without_ones = [{name: size for name, size in split.items() if size > 1} for split in splits]
        yield from ({"activation_checkpointing": True, **split} for split in sorted(without_ones, key=len))


def _ranks_per_batch(options: Options) -> int:
    return options.get("context_parallel", 1) * options.get("tensor_parallel", 1) if options else 1


def _least_peak(unsplit: Estimate, ranks_per_batch: int) -> float:
    """Every layout shards the state over all ranks, and at best divides the rest among the ranks of a batch."""
    state = 0 if unsplit.is_offloaded else unsplit.weights + unsplit.optimizer + unsplit.callbacks
    return state + (unsplit.activations or 0) / ranks_per_batch * (ranks_per_batch > 1)


def _measure(build: Build, options: Options, ranks: int, is_for_gpu: bool) -> tuple[Estimate, str]:
    """Return the estimate, and the command line's arguments that turn the given layout into this one."""
    trainer, model, data = build()
    given = trainer.parallel
    if options is not None:
        kept = {name: getattr(given, name) for name in _KEPT_OPTIONS} if isinstance(given, dt.FSDP) else {}
        trainer.parallel = dt.FSDP(**kept, **options)
    elif isinstance(given, dt.FSDP):
        trainer.parallel = dt.DDP()
    return estimate.measure(trainer, model, data, ranks, is_for_gpu), _as_arguments(options, given)


def _describe(options: Options) -> str:
    return "DDP" if options is None else f"FSDP({', '.join(f'{name}={value}' for name, value in options.items())})"


def _as_arguments(options: Options, given: dt.DDP | dt.FSDP) -> str:
    if options is None:
        return "--trainer.parallel DDP"
    # A config's own options stay in force unless they are set back.
    defaults = {name: getattr(dt.FSDP(), name) for name in _CHOSEN_OPTIONS}
    set_back = {name: default for name, default in defaults.items() if getattr(given, name, default) != default}
    settings = (f"--trainer.parallel.{name} {json.dumps(value)}" for name, value in (set_back | options).items())
    return " ".join(["--trainer.parallel FSDP", *settings])
