"""Adds the tokens per second and the model FLOPs utilization (MFU) to a language model's rows.

A step logs its batch's tokens and FLOPs for each sample. Times the trainer's samples per second, those give the rates.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import torch

import dtrainer as dt

_PEAK_TFLOPS = {
    "GB300": 2500,
    "GB200": 2500,
    "B300": 2250,
    "B200": 2250,
    "H200 NVL": 835,
    "H200": 989,
    "H100 NVL": 835,
    "H100 PCIe": 756,
    "H100": 989,
    "H20": 148,
    "A100": 312,
    "L40S": 362,
    "MI325X": 1307,
    "MI300X": 1307,
}
"""The makers' figures for dense matrix products in bf16 and fp16. The first that is in the device's name counts."""


def peak_tflops(device: torch.device, precision: str) -> float | None:
    """Return the device's peak under autocast, if it is known. A part of a GPU (MIG) has an unknown one."""
    name = f" {torch.cuda.get_device_name(device)} ".replace("-", " ") if device.type == "cuda" else ""
    found = (peak for part, peak in _PEAK_TFLOPS.items() if f" {part} " in name)
    return None if precision in ("fp32", "tf32") or " MIG " in name else next(found, None)


def log_work(model: dt.Module, samples: Any, tokens: Any, flops: Any = None) -> None:
    """Log a training batch's totals. Each is a number or a tensor. Without `flops`, there is no MFU."""
    model.log("sys/tokens_per_sample", tokens / samples, weight=samples)
    if flops is not None:
        model.log("sys/flops_per_sample", flops / samples, weight=samples)


class Throughput(dt.Callback):
    """For a model that calls `log_work`. Its attribute `peak_tflops`, if it has one, is that of an unknown device."""

    def get_training_columns(self, trainer: Any, values: Mapping[str, float]) -> dict[str, float]:
        if not {"sys/tokens_per_sample", "sys/samples_per_s"} <= values.keys():
            return {}
        samples_per_s = values["sys/samples_per_s"]
        columns = {"sys/tokens_per_s": values["sys/tokens_per_sample"] * samples_per_s}
        given = getattr(trainer.model, "peak_tflops", None)
        peak = given or peak_tflops(trainer.world.device, trainer.active_settings["precision"])
        if peak and "sys/flops_per_sample" in values:
            columns["sys/mfu"] = values["sys/flops_per_sample"] * samples_per_s / (peak * 1e12 * trainer.world.size)
        return columns
