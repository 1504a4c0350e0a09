"""`dtrainer estimate`: runs the estimate, and writes it as a table."""

from __future__ import annotations

import textwrap

import dtrainer as dt
from dtrainer.calls.estimate import Estimate
from dtrainer.config import check_count
from dtrainer.errors import UsageError, listing

TRAINER_OVERRIDES = {"device": "cpu", "devices": None, "compile": False}
"""Fake tensors work only on the CPU, and compiled code would bypass the counting."""

_LEFT_OUT = (
    "Not included: the CUDA context and NCCL's buffers, memory that the allocator keeps but does not use, validation, "
    "and callbacks other than EMA. The steps ran on the first batches, uncompiled and with the CPU's kernels and "
    "autocast rules, which keep somewhat different tensors than a GPU's. Longer batches need more. Leave a margin."
)


def run(trainer: dt.Trainer, model: dt.Module, data: dt.DataModule | None, ranks: int, is_for_gpu: bool) -> str:
    """Return the text to print."""
    return as_text(measure(trainer, model, data, ranks, is_for_gpu))


def measure(
    trainer: dt.Trainer, model: dt.Module, data: dt.DataModule | None, ranks: int, is_for_gpu: bool
) -> Estimate:
    """The trainer and the model cannot be used afterwards."""
    check_count("--ranks", ranks, 1)
    if trainer.world.has_group:
        raise UsageError("estimate runs in one process. Start it without torchrun, and pass the job's size as --ranks.")
    return trainer._estimate(model, None, data, ranks, is_for_gpu)


def as_text(estimate: Estimate) -> str:
    rows = {"weights": estimate.weights, "gradients": estimate.gradients, "optimizer": estimate.optimizer}
    if estimate.callbacks:
        rows["EMA"] = estimate.callbacks
    lines = [estimate.description, "", "Memory per rank:"]
    lines += [_row(name, size, "in CPU memory" if estimate.is_offloaded else "") for name, size in rows.items()]
    if estimate.activations is not None and estimate.peak is not None:
        lines.append(_row("activations", estimate.activations, "with temporaries and gathered blocks"))
        remark = "on the GPU" if estimate.is_offloaded else "the others are not all at their largest at once"
        lines.append(_row("peak", estimate.peak, remark))
    lines += ["", "CPU memory for saving checkpoints:", _row("snapshot", estimate.snapshot, estimate.snapshot_ranks)]

    notes = [_LEFT_OUT]
    if estimate.guessed_operations:
        notes.insert(
            0,
            f"The results of {listing(estimate.guessed_operations)} depend on values, which fake tensors lack. They "
            "ran on zeros and on masks that select everything, so the activations may be far off.",
        )
    if estimate.failure:
        notes.insert(0, f"Activations and the peak are missing, as a step failed on fake tensors: {estimate.failure}")
    return "\n\n".join(["\n".join(lines), *(textwrap.fill(note, 100) for note in notes)])


def _row(name: str, size: int, remark: str) -> str:
    return f"  {name:<12}{format_size(size):>12}  {remark}".rstrip()


def format_size(size: float) -> str:
    return f"{size / 2**30:.2f} GiB" if size >= 2**30 else f"{size / 2**20:.2f} MiB"
