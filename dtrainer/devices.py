"""Everything that depends on the kind of device: choosing it, its streams and generator, and reading scalars from it.

The loops never call `torch.cuda` themselves, so the tests can put a simulated GPU in its place. This does not use
`torch.accelerator`, which would also choose devices that the trainer does not support, such as MPS without float64.
"""

from __future__ import annotations

import functools
import glob
import os
import warnings
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from typing import Any

import torch
from torch import Tensor

from dtrainer.errors import UsageError

GPU_TYPE, GPU_BACKEND = "cuda", "nccl"
_CPU = torch.device("cpu")
_GPU_FILES = "/dev/nvidia[0-9]*"
_SRUN_BINDINGS = {"SLURM_GPUS_PER_TASK", "SLURM_GPU_BIND", "SLURM_TRES_BIND"}
"""With one of these variables, each task may see only its own GPU."""

Number = float | Tensor
"""A float, or a scalar that is still on the GPU. Calling `float` on the second waits for the GPU."""


def _gpu() -> Any:
    return torch.get_device_module(GPU_TYPE)


def is_gpu(device: torch.device) -> bool:
    return device != _CPU and device.type == GPU_TYPE  # Reading `type` is slow, and each step asks several times.


# Scalars


def to_number(value: Tensor) -> Number:
    """Return a one-element tensor's value: a float from the CPU, or a float64 scalar that stays on the GPU."""
    if is_free_to_read(value):
        return value.item()
    # A copy, since a CUDA graph overwrites its outputs when it runs again.
    return value.detach().reshape(()).to(torch.float64, copy=True)


def is_free_to_read(value: Tensor) -> bool:
    """Return whether `value.item()` returns at once, without waiting for a device."""
    return value.is_cpu


# Choosing and describing


def choose_device(name: str, has_group: bool, gpus: list[int] | None = None) -> torch.device:
    """Return this rank's device, and make it the current one.

    Args:
        name: The trainer's `device` argument.
        has_group: Whether the user has made the default process group.
        gpus: The one that each of this machine's ranks takes. By default that of its own number.
    """
    if name == "cpu":
        return torch.device("cpu")
    if not _gpu().is_available():
        reason = why_gpu_is_unusable()
        if name != "auto":
            advice = reason or "Check the driver and CUDA_VISIBLE_DEVICES."
            raise UsageError(
                f'The trainer was asked for a GPU, but PyTorch sees none. {advice} Otherwise, choose "cpu".'
            )
        if reason and os.environ.get("LOCAL_RANK", "0") == "0":
            warnings.warn(f'Training on the CPU. {reason} To hide this warning, pass device="cpu".', stacklevel=4)
        return torch.device("cpu")
    device = torch.device(GPU_TYPE, _listed_gpu(gpus) if gpus else _choose_gpu_index(has_group))
    _gpu().set_device(device)
    return device


def count_gpus() -> int:
    return _gpu().device_count()


def _listed_gpu(gpus: list[int]) -> int:
    if max(gpus) >= count_gpus():
        raise UsageError(f"GPU {max(gpus)} was asked for, but PyTorch sees {count_gpus()}, which it numbers from 0.")
    return gpus[int(os.environ.get("LOCAL_RANK", 0)) % len(gpus)]


def _choose_gpu_index(has_group: bool) -> int:
    if "LOCAL_RANK" not in os.environ:
        return _gpu().current_device()
    local_rank, gpus = int(os.environ["LOCAL_RANK"]), _gpu().device_count()
    # Ranks cannot share a GPU under NCCL. They can under gloo, which a group that the user made may use.
    is_bound_by_srun = (
        gpus == 1 and not _SRUN_BINDINGS.isdisjoint(os.environ) and "TORCHELASTIC_RUN_ID" not in os.environ
    )
    if local_rank >= gpus and not (has_group or is_bound_by_srun):
        ranks = os.environ.get("LOCAL_WORLD_SIZE", local_rank + 1)
        raise UsageError(
            f"{ranks} ranks were started on a machine with {gpus} GPU{'s' * (gpus > 1)}; each rank needs "
            f'one of its own. Use --nproc-per-node {gpus}, or device="cpu".'
        )
    return local_rank % gpus


def why_gpu_is_unusable() -> str | None:
    """If the machine has a GPU that the user has not hidden and that PyTorch cannot use, say why and what to do."""
    is_hidden = os.environ.get("CUDA_VISIBLE_DEVICES") in ("", "-1")
    if is_hidden or not glob.glob(_GPU_FILES) or _gpu().is_available():
        return None
    seen = f"This machine has an NVIDIA GPU, but PyTorch {torch.__version__}"
    if torch.version.cuda is None:
        return f"{seen} was built without CUDA. Install a CUDA build of PyTorch."
    return (
        f"{seen}, which was built for CUDA {torch.version.cuda}, cannot use it. If nvidia-smi shows an older CUDA "
        "version, update the driver or install a build of PyTorch for that version."
    )


def has_gpu() -> bool:
    return _gpu().is_available()


def current_gpu() -> torch.device:
    return torch.device(GPU_TYPE, _gpu().current_device())


def device_name(device: torch.device) -> str:
    return _gpu().get_device_name(device) if is_gpu(device) else "CPU"


def describe_arithmetic(device: torch.device) -> str:
    """Name what a kernel's rounding depends on, as in "torch 2.13.0, AVX2, 1 thread"."""
    on_cpu = f"{torch.backends.cpu.get_cpu_capability()}, {describe_threads()}"
    return f"torch {torch.__version__}, {device_name(device) if is_gpu(device) else on_cpu}"


def describe_threads() -> str:
    threads = torch.get_num_threads()
    return "1 thread" if threads == 1 else f"{threads} threads"


def has_bf16() -> bool:
    """Return whether this rank's GPU computes in bfloat16 itself. Older ones emulate it, more slowly than float32."""
    return _gpu().is_bf16_supported(including_emulation=False)


@contextmanager
def allowing_tf32() -> Iterator[None]:
    """Let a GPU's float32 matrix products use TensorFloat-32 during the `with` block. Its convolutions always may."""
    matmul = torch.backends.cuda.matmul
    before = matmul.fp32_precision
    if before == "tf32":
        yield
        return
    # The older flag sets the newer one too. The compiler reads the older, which is an error if the two disagree.
    matmul.allow_tf32 = True
    try:
        yield
    finally:
        matmul.allow_tf32 = False
        matmul.fp32_precision = before


@contextmanager
def autotuning_cudnn() -> Iterator[None]:
    before = torch.backends.cudnn.benchmark
    torch.backends.cudnn.benchmark = True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before


def peak_memory_bytes(gpu: torch.device) -> int:
    return _gpu().max_memory_allocated(gpu)


def reset_peak_memory(gpu: torch.device) -> None:
    """This also frees what the allocator keeps."""
    _gpu().empty_cache()
    _gpu().reset_peak_memory_stats(gpu)


def total_memory_bytes(gpu: torch.device) -> int:
    return _gpu().get_device_properties(gpu).total_memory


def backend_for(device: torch.device) -> str:
    """Return the `backend` argument of `init_process_group`."""
    return f"cpu:gloo,{GPU_TYPE}:{GPU_BACKEND}" if is_gpu(device) else "gloo"


# Random numbers


def seed_gpu(gpu: torch.device, seed: int) -> None:
    _gpu().default_generators[gpu.index].manual_seed(seed)


def generator_of(device: torch.device) -> torch.Generator:
    """Return the one from which operations on this device draw by default."""
    return _gpu().default_generators[device.index] if is_gpu(device) else torch.default_generator


def fork_torch_rng(device: torch.device) -> AbstractContextManager[None]:
    """Restore the generators of the CPU and of this device after the `with` block."""
    return torch.random.fork_rng(devices=[device] if is_gpu(device) else [], device_type=GPU_TYPE)


# Streams


def current_stream(gpu: torch.device) -> torch.Stream:
    return _gpu().current_stream(gpu)


@functools.cache
def side_stream(gpu: torch.device) -> torch.Stream:
    """Return the stream for copies. There is one for the process, since the allocator keeps memory for each stream."""
    return _gpu().Stream(gpu)


def using_stream(stream: torch.Stream) -> AbstractContextManager[None]:
    return _gpu().stream(stream)


def record_timing_event(stream: torch.Stream) -> torch.Event:
    """Return an event that gets the time at which the stream has finished the work that it has now."""
    return stream.record_event(_gpu().Event(enable_timing=True))


def synchronize(device: torch.device) -> None:
    """Wait until all of the device's streams have finished their work."""
    if is_gpu(device):
        _gpu().synchronize(device)


# Graphs

WAIT_WARNING = "called a synchronizing"
"""A part of the warnings of `warning_of_waits`. torch's notice about that mode itself also says "synchronizing"."""


def gpu_module_file() -> str:
    return _gpu().__file__


@functools.cache
def _stream_for_graphs(gpu: torch.device) -> torch.Stream:
    return _gpu().Stream(gpu)


@contextmanager
def using_stream_for_graphs(gpu: torch.device) -> Iterator[None]:
    """The default stream cannot be captured. And autograd ties a parameter to the stream on which DDP first saw it."""
    outer, stream = current_stream(gpu), _stream_for_graphs(gpu)
    stream.wait_stream(outer)
    try:
        with using_stream(stream):
            yield
    finally:
        outer.wait_stream(stream)


def new_graph() -> Any:
    return _gpu().CUDAGraph()


def new_graph_pool() -> Any:
    return _gpu().graph_pool_handle()


def capturing(graph: Any, pool: Any, gpu: torch.device) -> AbstractContextManager[None]:
    """Other threads may go on using CUDA meanwhile, as a loader's does to pin its batches."""
    return _gpu().graph(graph, pool, _stream_for_graphs(gpu), capture_error_mode="thread_local")


def capture_and_delete_a_graph(gpu: torch.device) -> None:
    """This ends the state in which a failed capture leaves the generator, and frees cuBLAS's workspace."""
    counter = torch.zeros((), device=gpu)
    with capturing(new_graph(), new_graph_pool(), gpu):
        counter.add_(1)


@contextmanager
def warning_of_waits() -> Iterator[None]:
    before = _gpu().get_sync_debug_mode()
    _gpu().set_sync_debug_mode("warn")
    try:
        yield
    finally:
        _gpu().set_sync_debug_mode(before)
