"""The parts that `--only` names besides the main set. Each launches its probes, and yields their figures."""

from __future__ import annotations

import contextlib
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from benchmarks.costs.launch import launch
from benchmarks.costs.resume import CASES as RESUME_CASES

GPT_ROUNDS_FACTOR = 6
"""A gap of a few percent is smaller than a shared machine's drift, so the GPT takes many short rounds."""


@dataclass(frozen=True)
class Options:
    device_type: str
    """Only `preferences`, `around-training`, and the step times of `ddp`, `fsdp` and `deterministic`, use a GPU."""
    ranks: Sequence[int] | None
    rounds: int


@dataclass(frozen=True)
class Figure:
    what: str
    value: float
    unit: str = ""
    quartiles: tuple[float, float] | None = None

    def __str__(self) -> str:
        value = f"{self.value:,.0f}" if abs(self.value) >= 100 else f"{self.value:.3g}"
        text = f"{self.what}: {value} {self.unit}".rstrip()
        if self.quartiles:
            text += " (quartiles {:.2f} to {:.2f})".format(*self.quartiles)
        return text


def _on(ranks: int) -> str:
    return "1 rank" if ranks == 1 else f"{ranks} ranks"


def _race(workload: str, loop: str, baseline: str, ranks: int, rounds: int, device_type: str = "cpu") -> Figure:
    """Return the median ratio of the two loops' step times, each from one round."""
    times = launch("race", device_type, workload, rounds, baseline, loop, ranks=ranks, device_type=device_type)
    return _ratio(f"A step of `{loop}` on `{workload}`, {_on(ranks)}", times, loop, baseline)


def _ratio(what: str, times: dict[str, list[float]], loop: str, baseline: str) -> Figure:
    ratios = [own / theirs for own, theirs in zip(times[loop], times[baseline], strict=True)]
    low, median, high = statistics.quantiles(ratios, method="inclusive")
    unit = f"times the {statistics.median(times[baseline]) * 1e3:.3g} ms of `{baseline}`"
    return Figure(what, median, unit, (low, high))


def _race_on_gpt(loop: str, baseline: str, options: Options) -> Iterator[Figure]:
    if options.device_type == "cuda":
        for ranks in options.ranks or [1]:
            yield _race("gpt2", loop, baseline, ranks, options.rounds, "cuda")
    else:
        for ranks in options.ranks or [2]:
            yield _race("gpt", loop, baseline, ranks, GPT_ROUNDS_FACTOR * options.rounds)


def tiny(options: Options) -> Iterator[Figure]:
    for ranks in options.ranks or [1]:
        yield _race("tiny", "dtrainer", "hand", ranks, options.rounds)


def tokens(options: Options) -> Iterator[Figure]:
    for ranks in options.ranks or [1, 2]:
        yield _race("tokens", "dtrainer-tokens", "hand-tokens", ranks, options.rounds)


def ddp(options: Options) -> Iterator[Figure]:
    yield from _race_on_gpt("dtrainer", "hand", options)


def deterministic(options: Options) -> Iterator[Figure]:
    yield from _race_on_gpt("dtrainer-deterministic", "dtrainer", options)
    for ranks in options.ranks or [2]:
        default = launch("scale", "step_memory", False, ranks=ranks)
        exact = launch("scale", "step_memory", True, ranks=ranks)
        copies = (exact["peak_mib"] - default["peak_mib"]) / default["gradients_mib"]
        yield Figure(f"Extra peak memory, {_on(ranks)}", copies, "copies of the gradients")


def fsdp(options: Options) -> Iterator[Figure]:
    yield from _race_on_gpt("dtrainer-fsdp", "hand-fsdp", options)
    counts = launch("fsdp", "collectives")
    yield Figure("FSDP's own collectives in a step, on 256 fake ranks", counts["by_hand"])
    yield Figure("Collectives that dtrainer adds", counts["dtrainer"] - counts["by_hand"])
    yield Figure("Sync points that dtrainer adds", counts["sync_points"])


def fsdp_memory(options: Options) -> Iterator[Figure]:
    for ranks in options.ranks or [2, 4]:
        for parallel in ("DDP", "FSDP"):
            with tempfile.TemporaryDirectory() as run_dir:
                for call, max_steps in (("fit", 3), ("resume", 6)):
                    peak_mib = launch("fsdp", "memory", run_dir, parallel, max_steps, ranks=ranks)["peak_mib"]
                    yield Figure(f"Largest peak above the imports, {parallel}, {call}, {_on(ranks)}", peak_mib, "MiB")


def splitting(options: Options) -> Iterator[Figure]:
    for ranks in options.ranks or [2]:
        for option in ("tensor_parallel", "context_parallel"):
            times = launch("splitting", "race", option, options.rounds, ranks=ranks)
            yield _ratio(f"A step with {option}={ranks}", times, "dtrainer", "hand")
    alone, split = (launch("splitting", "memory", ranks=ranks)["mib"] for ranks in (1, 4))
    yield Figure("Memory for 16,000 tokens on 4 context ranks", split / alone, f"of one rank's {alone:,.0f} MiB")


def many_ranks(options: Options) -> Iterator[Figure]:
    from benchmarks.costs.many_ranks import roll_call, sync_point

    for ranks in options.ranks or [1024, 4096]:
        for task, count in (("A sync point", sync_point), ("Joining", roll_call)):
            for what, value in count(ranks).items():
                yield Figure(f"{task} on {ranks:,} simulated ranks, {what}", value)


def checkpoint(options: Options) -> Iterator[Figure]:
    save = launch("scale", "checkpoint")
    yield Figure("Longest pause to save 1 GB", save["held_s"], "s")
    yield Figure("torch.save and a sync", launch("scale", "plain_save"), "s")
    yield Figure("Extra memory", save["extra_mib"] / save["state_mib"], "copies of the state")


def bucket(options: Options) -> Iterator[Figure]:
    """This process is the S3 server, so that shares the machine's cores with the training."""
    from tests.support.s3_server import BUCKET, Store

    saves: dict[str, list[dict[str, float]]] = {"a bucket": [], "the local disk": []}
    with contextlib.closing(Store()) as store:
        os.environ.update(store.environment)
        for number in range(3):
            saves["a bucket"].append(launch("scale", "checkpoint", f"s3://{BUCKET}/{number}"))
            saves["the local disk"].append(launch("scale", "checkpoint"))
    measures = [("held_s", "Longest pause", "s"), ("lost_s", "Time lost", "s"), ("extra_mib", "Extra memory", "MiB")]
    for key, what, unit in measures:
        for place, runs in saves.items():
            yield Figure(f"{what} to save 1 GB to {place}", statistics.median(run[key] for run in runs), unit)


def bucket_resume(options: Options) -> Iterator[Figure]:
    from benchmarks.costs.slow_bucket import BUCKET, SlowStore

    with contextlib.closing(SlowStore()) as store, tempfile.TemporaryDirectory() as run_dir:
        launch("slow_bucket", run_dir)
        local = launch("slow_bucket", run_dir)
        (path,) = Path(run_dir).glob("checkpoints/step-*")
        store.large[key := f"run/checkpoints/{path.name}"] = path.read_bytes()
        store.put(key, store.large[key])
        os.environ.update(store.environment)
        # During the first launch, moto computes the object's MD5.
        _, *remote = (launch("slow_bucket", f"s3://{BUCKET}/run") for _ in range(4))
    yield Figure("Resuming 2 GB from the slow bucket", statistics.median(each["seconds"] for each in remote), "s")
    yield Figure("Resuming 2 GB from the local disk", local["seconds"], "s")
    yield Figure("Extra memory for the bucket", max(each["peak_mib"] for each in remote) - local["peak_mib"], "MiB")


def resume(options: Options) -> Iterator[Figure]:
    for case, default_ranks in RESUME_CASES.items():
        for ranks in options.ranks or [default_ranks]:
            with tempfile.TemporaryDirectory() as run_dir:
                for call in ("fit", "resume", "validate", "validate-checkpoint"):
                    peaks_mib = launch("resume", run_dir, case, call, ranks=ranks)["peaks_mib"]
                    for rank, peak_mib in enumerate(peaks_mib):
                        yield Figure(f"Peak with {case}, {call}, rank {rank} of {ranks}", peak_mib, "MiB")


def _import_s() -> float:
    """Return the seconds that `import dtrainer` takes after `import torch`."""
    code = "import time, torch; start = time.perf_counter(); import dtrainer; print(time.perf_counter() - start)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(5)
    )


def scale(options: Options) -> Iterator[Figure]:
    flat = launch("scale", "flatness")
    for end, step in (("first", "5,000"), ("last", "50,000")):
        yield Figure(f"A step near step {step}", flat[f"{end}_us"], "µs")
        yield Figure(f"Memory at step {step}", flat[f"{end}_mib"], "MiB")
    for samples in (10**4, 10**9):
        found = launch("scale", "large_dataset", samples)
        yield Figure(f"First step with {samples:.0e} samples", found["start_s"], "s")
        yield Figure(f"First step after a resume at 90% of {samples:.0e} samples", found["resume_s"], "s")
        yield Figure(f"Peak with {samples:.0e} samples", found["peak_mib"], "MiB")
    for size, time_us in launch("scale", "many_ranks").items():
        yield Figure(f"Finding and loading a batch, as the last of {_on(int(size))}", time_us, "µs")
    yield Figure("import dtrainer, after import torch", _import_s(), "s")


def chat(options: Options) -> Iterator[Figure]:
    from benchmarks.costs.chat import CASES

    for case in CASES:
        ours = launch("chat", "dtrainer", case)
        theirs = launch("chat", "TRL", case)
        gaps = [abs(own - other) for own, other in zip(ours, theirs, strict=True)]
        yield Figure(f"{case}: the largest gap to TRL's loss in {len(gaps)} steps", max(gaps))


def preferences(options: Options) -> Iterator[Figure]:
    from benchmarks.costs.preferences import CASES

    for case in CASES:
        ours, theirs = (
            launch("preferences", name, case, device_type=options.device_type) for name in ("dtrainer", "TRL")
        )
        gaps = [abs(own - other) for own, other in zip(ours["losses"], theirs["losses"], strict=True)]
        yield Figure(f"{case}: the largest gap to TRL's loss in {len(gaps)} steps", max(gaps))
        yield Figure(f"{case}: speed", ours["speed"], f"pairs/s, against TRL's {theirs['speed']:.3g}")
        yield Figure(f"{case}: peak memory", ours["mib"], f"MiB, against TRL's {theirs['mib']:,.0f}")


def around_training(options: Options) -> Iterator[Figure]:
    ours, theirs = (launch("around_training", name, device_type=options.device_type) for name in ("dtrainer", "TRL"))
    for task, seconds in ours.items():
        yield Figure(task, seconds, f"s, against TRL's {theirs[task]:.3g} s")


def pretraining(options: Options) -> Iterator[Figure]:
    for size in (10**8, 10**9):
        with tempfile.TemporaryDirectory() as folder:
            launch("pretraining", folder, size, 0)
            for number, (call, ranks) in enumerate([("a start", 1), ("a resume", 2)], 1):
                found = launch("pretraining", folder, size, number, ranks=ranks)
                case = f"{call} on {_on(ranks)}, with {size:.0e} tokens"
                yield Figure(f"First step of {case}", found["first_step_s"], "s")
                yield Figure(f"Peak of {case}", found["peak_mib"], "MiB")


PARTS = {
    "tiny": tiny,
    "tokens": tokens,
    "ddp": ddp,
    "deterministic": deterministic,
    "fsdp": fsdp,
    "fsdp-memory": fsdp_memory,
    "splitting": splitting,
    "many-ranks": many_ranks,
    "checkpoint": checkpoint,
    "bucket": bucket,
    "bucket-resume": bucket_resume,
    "resume": resume,
    "scale": scale,
    "chat": chat,
    "preferences": preferences,
    "around-training": around_training,
    "pretraining": pretraining,
}
