"""Checks that train: against a plain loop, between the ranks, across a resume, in each precision and mode."""

from __future__ import annotations

import hashlib
import signal
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from dtrainer import devices
from dtrainer.callbacks.base import Callback
from dtrainer.calls.determinism import deterministic_algorithms
from dtrainer.cli.self_test.check import Context, Failed, Skipped
from dtrainer.cli.self_test.workload import (
    STEPS,
    Model,
    accumulate_with_plain_loop,
    flat_weights,
    gather_flat_weights,
    make_network,
    train_on_all_ranks,
    train_with_plain_loop,
)
from dtrainer.errors import listing, name_ranks
from dtrainer.graphs.graph import Graph
from dtrainer.parallel import FSDP
from dtrainer.storage import Url

_TOLERANCES = {
    # TF32 does not apply to float64. So this is small enough to show one wrong gradient among thousands of ranks.
    torch.float64: 1e-9,
    # A GPU may multiply float32 matrices in TF32, which has the 10 bits of float16.
    torch.float32: 1e-2,
    torch.float16: 1e-2,
    torch.bfloat16: 5e-2,
}
"""The largest relative difference that passes, for each type in which the model computes."""
_STOP_STEP = 4
"""It is inside the second epoch."""
_STOP_SIGNAL = signal.SIGUSR1
_FIND_THE_CAUSE = (
    "Run the self-test on each machine alone, on one rank and with --device cpu, to find the device or the link that "
    "causes this. If it always fails, report it with the output of doctor."
)


def check_training(context: Context) -> str:
    seen = _compare_with_plain_loop(context, "training", torch.float64, precision="fp32")
    return f"{STEPS} steps and a validation in float64 {seen}"


def check_same_weights(context: Context) -> str:
    world = context.world
    if world.size == 1:
        raise Skipped("there is only one rank; start several with torchrun to compare them")
    model = Model(seed=world.rank, dtype=torch.float32)
    train_on_all_ranks(context, "same-weights", model)
    digests = world.gather(hashlib.sha256(flat_weights(model).numpy().tobytes()).digest())
    if others := [rank for rank, digest in enumerate(digests) if digest != digests[0]]:
        raise Failed(f"After {STEPS} steps, the weights of {name_ranks(others)} are not rank 0's. {_FIND_THE_CAUSE}")
    return f"all {world.size} ranks end with the same bits"


def check_resume(context: Context) -> str:
    def train(name: str, seed: int, *callbacks: Callback) -> Tensor:
        model = Model(seed, torch.float64, dropout=0.1)
        train_on_all_ranks(context, name, model, shuffle=True, callbacks=callbacks)
        return flat_weights(model)

    expected = train("uninterrupted", 0)
    with _expecting_stop():
        train("resumed", 0, _SignalOnLastRank())
    # With other first weights, a run that starts again from step 0 gets another result.
    difference = _relative_difference(train("resumed", 1), expected)

    # The bits may differ: DDP orders its buckets anew after a launch's first step, which changes the order of a sum.
    if not difference <= _TOLERANCES[torch.float64]:
        raise Failed(
            f"After a stop and a resume, the weights differ from an uninterrupted run's by {difference:.1e}; expected "
            f"at most {_TOLERANCES[torch.float64]:.0e}. Try a folder on a local disk, and then --device cpu. If it "
            "always fails, report it with the output of doctor."
        )
    return f"a run that a signal stopped resumes, and differs from an uninterrupted one by {difference:.1e}"


def check_fp32(context: Context) -> str:
    return f"the results {_compare_with_plain_loop(context, 'fp32', torch.float32, precision='fp32')}"


def check_bf16(context: Context) -> str:
    _skip_if_unsupported(context, torch.bfloat16)
    return f"the results {_compare_with_plain_loop(context, 'bf16', torch.bfloat16, precision='bf16')}"


def check_fp16(context: Context) -> str:
    _skip_if_unsupported(context, torch.float16)
    return f"the results {_compare_with_plain_loop(context, 'fp16', torch.float16, precision='fp16')}"


def check_cuda_graphs(context: Context) -> str:
    if not devices.is_gpu(context.world.device):
        raise Skipped("they need a GPU")

    def train(cuda_graphs: bool) -> tuple[Tensor, int]:
        model = Model(seed=0, dtype=torch.float64, dropout=0.1)
        before = Graph.total_replays
        train_on_all_ranks(context, f"graphs-{cuda_graphs}", model, cuda_graphs=cuda_graphs)
        return flat_weights(model), Graph.total_replays - before

    expected, _ = train(cuda_graphs=False)
    weights, replays = train(cuda_graphs=True)
    if not torch.equal(weights, expected):
        raise Failed(
            f"With CUDA graphs, the weights differ by {_relative_difference(weights, expected):.1e}; expected the same "
            "bits. Pass cuda_graphs=False to your runs, and report this with the output of doctor."
        )
    if not replays:
        raise Skipped("no graph could be captured here, so steps run eagerly, with the same results")
    return f"{replays} replays give the bits of eager steps"


def check_deterministic(context: Context) -> str:
    world = context.world
    model = Model(seed=world.rank, dtype=torch.float32)
    train_on_all_ranks(context, "deterministic", model, deterministic=True)
    with world.watch(), deterministic_algorithms():
        world.heartbeat("in the self-test's plain loop")
        expected = accumulate_with_plain_loop(world.size, world.device, world.heartbeat) if world.is_main else None
    if expected is not None and not torch.equal(flat_weights(model), expected):
        raise Failed(
            f"The weights differ from those of a plain loop on one device by "
            f"{_relative_difference(flat_weights(model), expected):.1e}; expected the same bits. All ranks need the "
            f"same kind of device, and as many threads. {_FIND_THE_CAUSE}"
        )
    return "the weights have the same bits as those of a plain loop on one device"


def check_fsdp(context: Context) -> str:
    seen = _stop_and_resume_sharded(context, "fsdp", resumed_with=FSDP())
    return f"the results of a sharded run that stops and resumes {seen}"


def check_tensor_parallel(context: Context) -> str:
    if context.world.size % 2:
        raise Skipped("it splits layers in two, and needs an even number of ranks")
    seen = _stop_and_resume_sharded(context, "tensor-parallel", resumed_with=FSDP(tensor_parallel=2))
    return f"the results of a sharded run that resumes with split layers {seen}"


def _stop_and_resume_sharded(context: Context, name: str, resumed_with: FSDP) -> str:
    world = context.world
    if not world.has_group:
        raise Skipped("nothing is sharded without torchrun")
    with world.watch():
        sees_folder = world.gather(isinstance(context.folder, Url) or context.folder.is_dir())
    if blind := [rank for rank, sees in enumerate(sees_folder) if not sees]:
        raise Skipped(f"FSDP needs a folder that all ranks share, and {name_ranks(blind)} cannot see this one")
    with _expecting_stop():
        model = Model(seed=world.rank, dtype=torch.float64)
        train_on_all_ranks(context, name, model, parallel=FSDP(), callbacks=[_SignalOnLastRank()])
    # With other first weights, a run that starts again from step 0 gets another result.
    return _compare_with_plain_loop(context, name, torch.float64, precision="fp32", seed=1, parallel=resumed_with)


@contextmanager
def _expecting_stop() -> Iterator[None]:
    try:
        yield
    except SystemExit as stop:
        if stop.code != 128 + _STOP_SIGNAL:  # Somebody is stopping the self-test itself.
            raise
    else:
        raise Failed(f"{_STOP_SIGNAL.name} did not stop the run. Check that the job's launcher does not block signals.")


class _SignalOnLastRank(Callback):
    def on_step_end(self, trainer: Any) -> None:
        world = trainer.world
        # Without the trainer's handler, the signal would kill the process.
        if trainer.step == _STOP_STEP and world.rank == world.size - 1 and world.signals.catching:
            signal.raise_signal(_STOP_SIGNAL)


def _compare_with_plain_loop(
    context: Context, name: str, dtype: torch.dtype, precision: str, seed: int = 0, **settings: Any
) -> str:
    """Train on all ranks, computing in `dtype`. On rank 0, compare the weights and the validation loss."""
    world, tolerance = context.world, _TOLERANCES[dtype]
    model = Model(seed=seed + world.rank, dtype=dtype if precision == "fp32" else torch.float32)
    loss = train_on_all_ranks(context, name, model, precision=precision, **settings)
    with world.watch():
        world.heartbeat("in the self-test's plain loop")
        weights = gather_flat_weights(model, world)
        if not world.is_main:
            return ""
        expected_weights, expected_loss = train_with_plain_loop(world.size, world.device)

    advice = _FIND_THE_CAUSE if dtype == torch.float64 else "If the training check passed, use another precision."
    if model.output_dtypes != {dtype}:
        raise Failed(f"The model computed in {listing(model.output_dtypes)}; expected {dtype}. {advice}")
    differences = {
        "weights differ": _relative_difference(weights, expected_weights),
        "validation loss differs": abs(loss / expected_loss - 1),
    }
    for what, difference in differences.items():
        if not difference <= tolerance:  # NaN fails too.
            raise Failed(
                f"The {what} from a plain loop's by {difference:.1e}; expected at most {tolerance:.0e}. {advice}"
            )
    return f"differ from a plain loop's by {max(differences.values()):.1e} (limit {tolerance:.0e})"


def _relative_difference(weights: Tensor, expected: Tensor) -> float:
    """Return the distance between the two, as a fraction of how far training has moved the weights."""
    return float((weights - expected).norm() / (expected - flat_weights(make_network(seed=0))).norm())


def _skip_if_unsupported(context: Context, dtype: torch.dtype) -> None:
    world = context.world
    with world.watch():
        by_rank = world.gather(_supports_autocast(world.device, dtype))
    if lacking := [rank for rank, is_supported in enumerate(by_rank) if not is_supported]:
        raise Skipped(f"the device of {name_ranks(lacking)} has no autocast to {dtype}")


def _supports_autocast(device: torch.device, dtype: torch.dtype) -> bool:
    """Return False if torch says that it lacks this. Other errors are faults of the device, and fail the check."""
    matrix = torch.ones(2, 2, device=device)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")  # For some devices, torch warns and turns autocast off.
        try:
            autocast = torch.autocast(device.type, dtype)
        except (RuntimeError, AssertionError):
            return False
    with autocast:
        try:
            return (matrix @ matrix).dtype == dtype
        except NotImplementedError:
            return False
