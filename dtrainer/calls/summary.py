"""The text that `fit` prints before and after training."""

from __future__ import annotations

import torch
from tqdm import tqdm

from dtrainer.calls.call import Call
from dtrainer.devices import describe_arithmetic, describe_threads, device_name, is_gpu
from dtrainer.metrics.goodput import TRAINING_ACTIVITIES, Goodput
from dtrainer.metrics.timer import TimeSummary
from dtrainer.parallel import FSDP
from dtrainer.train.data import TrainingData

DTYPE_NAMES = {torch.float64: "fp64", torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}
_SLOW_RATIO = 1.2
_MIN_WAIT_S = 0.25
"""With less waiting than this, a rank's ratio is mostly the noise of starting up."""


def opening(call: Call, data: TrainingData, steps: int | None, run_dir: str) -> str:
    """Describe the devices, the model's size, the global batch and the length of the run."""
    model, config, world = call.model, call.config, call.world
    batch_size, per_step = data.source.batch_size, data.batches_per_step
    global_batch = "1 batch" if per_step == 1 else f"{per_step} batches"
    if batch_size:
        global_batch = f"{per_step * batch_size:,} samples ({global_batch} of {batch_size})"
    if per_step < world.data.size:
        global_batch += (
            f", which leaves {world.size - per_step * world.data.ranks_per_batch} of {world.size} ranks idle"
        )
    if config.deterministic and config.global_batch_size is None and batch_size:
        global_batch += ". To keep that on other numbers of ranks, set global_batch_size."
    parameters = sum(parameter.numel() for parameter in model.parameters())
    trainable = sum(parameter.numel() for parameter in model.parameters() if parameter.requires_grad)
    device = device_name(world.device) if is_gpu(world.device) else f"CPU with {describe_threads()}"
    lines = {
        "Devices": f"{world.size} x {device}, {describe_precision(call)}",
        "Deterministic": config.deterministic and f"given this global batch and {describe_arithmetic(world.device)}",
        "Parameters": f"{parameters:,} ({trainable:,} trainable)",
        "Sharding": call.strategy.describe(),
        "CUDA graphs": _describe_graphs(call),
        "Global batch": global_batch,
        "Steps": "not known in advance" if steps is None else f"{steps:,}",
        "Run folder": run_dir,
    }
    return "\n".join(f"{name:<13} {value}" for name, value in lines.items() if value)


def _describe_graphs(call: Call) -> str | None:
    if not is_gpu(call.world.device):
        return None
    if isinstance(call.parallel, FSDP):
        return "off, since FSDP communicates inside the passes"
    if call.graphs is None:
        return "off; cuda_graphs=True may make a small model's steps several times as fast"
    if call.graphs.training_refusal:
        return f"off, because training_step {call.graphs.training_refusal}"
    return "on, if the first steps show that they are safe"


def describe_precision(call: Call) -> str:
    """The precision "fp32" only means that there is no autocast, so the weights' own dtypes are what counts."""
    precision = call.config.precision
    in_passes = call.strategy.masters.dtypes_in_passes()
    weights = " and ".join(name for dtype, name in DTYPE_NAMES.items() if dtype in in_passes.values())
    if weights in ("fp32", ""):
        return precision
    has_masters = any(each.requires_grad and each.dtype != dtype for each, dtype in in_passes.items())
    weights += " weights with fp32 masters" if has_masters else " weights"
    if precision == "fp32":
        return weights
    if precision == "fp8":
        return f"fp8 in bf16 autocast, {weights}"
    return f"{precision}{' autocast' if call.config.autocast_dtype else ''}, {weights}"


def closing(times: TimeSummary, steps: int, world_size: int) -> str:
    """Describe this launch's speed and where its time went, and name a rank that held the others up."""
    total_s = max(sum(times.spent_s.values()), 1e-9)
    speed = tqdm.format_sizeof(times.samples / total_s)
    count = "1 step" if steps == 1 else f"{steps:,} steps"
    lines = [f"{count} in {total_s:.1f} s, {speed} samples/s. Where the time went:"]
    for activity in ("compute", "data", "ranks", "validation", "saving"):
        if activity != "ranks" or world_size > 1:
            label, spent_s = "waiting for other ranks" if activity == "ranks" else activity, times.spent_s[activity]
            lines.append(f"  {label:<24} {spent_s:7.1f} s  {spent_s / total_s:4.0%}")
    if times.slowest_ratio > _SLOW_RATIO and times.spent_s["ranks"] > _MIN_WAIT_S:
        lines.append(
            f"Rank {times.slowest_rank} is slower than the rest: it was busy {times.slowest_ratio:.1f} times as long. "
            f"It runs on {times.slowest_machine}."
        )
    return "\n".join(lines)


def over_all_launches(earlier: Goodput, times: TimeSummary, launch_s: float) -> str:
    trained_s = earlier.trained_s + sum(times.spent_s[name] for name in TRAINING_ACTIVITIES)
    return f"Over all launches, {Goodput(trained_s, earlier.wall_s + launch_s, earlier.repeated_steps)}."
