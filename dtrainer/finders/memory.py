"""Measures the memory of a trial."""

from __future__ import annotations

import itertools
import os
from typing import Any

import torch

from dtrainer import _compat, devices


class PeakMemory:
    """After the `with` block, `peak_bytes` is the most that tensors took in it. On a CPU, only new ones count."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._profile: Any = None
        self.peak_bytes = 0

    def __enter__(self) -> PeakMemory:
        if devices.is_gpu(self._device):
            devices.reset_peak_memory(self._device)
        else:
            os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # It would print two lines for each trial.
            self._profile = torch.autograd.profiler.profile(profile_memory=True)
            self._profile.__enter__()
        return self

    def __exit__(self, *error: Any) -> None:
        if self._profile is None:
            self.peak_bytes = devices.peak_memory_bytes(self._device)
            devices.reset_peak_memory(self._device)  # The real run logs its own peak.
        else:
            self._profile.__exit__(*error)
            self.peak_bytes = max(itertools.accumulate(_compat.allocations_in(self._profile), initial=0))


def is_out_of_memory(error: RuntimeError) -> bool:
    """cuDNN and the CPU's allocator do not raise `torch.OutOfMemoryError`."""
    texts = ("out of memory", "can't allocate memory", "CUDNN_STATUS_NOT_SUPPORTED", "CUBLAS_STATUS_ALLOC_FAILED")
    return isinstance(error, torch.OutOfMemoryError) or any(text in str(error) for text in texts)
