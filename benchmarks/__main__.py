"""Compares dtrainer's step time with a hand-written loop and other trainers, and measures how it scales."""

from __future__ import annotations

import argparse
import contextlib
import fcntl
import json
import math
import os
import pty
import statistics
import struct
import subprocess
import sys
import tempfile
import termios
from pathlib import Path

import torch

from benchmarks.loops import BASELINE, PEERS, SHARDED_BASELINE, TOKENS_BASELINE
from benchmarks.costs.resume import CASES

TITLES = {
    "tensors": "MLP, TensorDataset",
    "dataset": "MLP, any other dataset",
    "tokens": "MLP with accumulation, token weights and five logged values",
    "gpt": "Built-in GPT",
}
TARGETS = {
    **{("tensors", 1): 0.80, ("tensors", 2): 0.95, ("dataset", 1): 1.12, ("dataset", 2): 1.15},
    **{("gpt", 1): 1.02, ("gpt", 2): 1.02, ("gpt2", 1): 1.00},
}
"""The highest acceptable ratio of dtrainer's step time to the baseline's, by workload and number of ranks."""
OTHER_TARGETS = {
    "dtrainer, compiled": 0.80,
    "dtrainer, FSDP": 1.05,
    "dtrainer, deterministic": 1.15,
    "dtrainer.lightning": 0.5,
}
FSDP_MEMORY_TARGETS = {2: 0.65, 4: 0.40}
"""The highest acceptable ratio of FSDP's largest peak memory above the imports to DDP's, by the number of ranks."""
RESUME_TARGET = 1.15
"""The highest acceptable ratio of a rank's peak memory with a checkpoint to its peak without one."""


def launch(module: str, *arguments: object, ranks: int = 0) -> dict:
    """Run a module, under torchrun if `ranks` is given, and return the results that it wrote as JSON.

    Its output goes to a pseudo-terminal, so that every trainer draws its progress bars as it would for a user.
    """
    torchrun = ["-m", "torch.distributed.run", "--standalone", "--local-addr=127.0.0.1", f"--nproc-per-node={ranks}"]
    with tempfile.TemporaryDirectory() as folder:
        results = Path(folder) / "results.json"
        command = [sys.executable, *(torchrun if ranks else []), "-m", module, results, *arguments]
        screen, terminal = pty.openpty()
        fcntl.ioctl(terminal, termios.TIOCSWINSZ, struct.pack("4H", 40, 100, 0, 0))
        environment = {**os.environ, "OMP_NUM_THREADS": "1"}
        process = subprocess.Popen(list(map(str, command)), stdout=terminal, stderr=terminal, env=environment)
        os.close(terminal)
        output = b""
        with contextlib.suppress(OSError):
            while data := os.read(screen, 2**16):
                output = (output + data)[-8000:]
        os.close(screen)
        if process.wait():
            sys.exit(f"{module} failed:\n{output.decode(errors='replace')}")
        return json.loads(results.read_text())


def verdict(is_met: bool) -> str:
    return "met" if is_met else "MISSED"


def is_within_noise(target: float, ratios: list[float]) -> bool:
    """Return whether the target lies in the 95% confidence interval of the median, by the sign test."""
    fewer = min(sum(ratio < target for ratio in ratios), sum(ratio > target for ratio in ratios))
    return sum(math.comb(len(ratios), count) for count in range(fewer + 1)) / 2 ** len(ratios) > 0.025


def race(
    workload: str, ranks: int, rounds: int, names: list[str], device: str = "cpu", baseline: str = BASELINE
) -> None:
    """Time the named contenders on one workload, and print their ratios to the baseline."""
    times = launch("benchmarks.costs.race", device, workload, rounds, baseline, *names, ranks=ranks)
    title = TITLES.get(workload) or f"GPT-2's size in bf16 on {torch.cuda.get_device_name()}"
    noun = "rank" if ranks == 1 else "ranks"
    print(f"\n{title}, {ranks} {noun}: median ratio (quartiles) of {rounds} rounds")
    print(f"  {baseline:<26} 1.00  {statistics.median(times[baseline]) * 1e6:,.0f} µs a step")
    for name in names:
        ratios = [own / theirs for own, theirs in zip(times[name], times[baseline], strict=True)]
        low, median, high = statistics.quantiles(ratios, method="inclusive")
        target = TARGETS.get((workload, ranks)) if name == "dtrainer" else OTHER_TARGETS.get(name)
        judged = f"  target {target:.2f}: {verdict(median <= target)}" if target else ""
        if target and is_within_noise(target, ratios):
            judged += ", but within the noise"
        print(f"  {name:<26} {median:.2f}  ({low:.2f} to {high:.2f}){judged}", flush=True)


def import_s() -> float:
    """Return the seconds that `import dtrainer` takes after `import torch`."""
    code = "import time, torch; start = time.perf_counter(); import dtrainer; print(time.perf_counter() - start)"
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    return statistics.median(
        float(subprocess.check_output([sys.executable, "-c", code], env=environment)) for _ in range(5)
    )


def bucket() -> None:
    """This process is the S3 server, so that shares the machine's cores with the training."""
    from tests.support.s3_server import BUCKET, Store

    print("\nA 1 GB checkpoint in a bucket, and on the local disk")
    with contextlib.closing(Store()) as store:
        os.environ.update(store.environment)
        pairs = [
            [launch("benchmarks.costs.scale", "checkpoint", url) for url in (f"s3://{BUCKET}/{number}", "")]
            for number in range(3)
        ]
    for name, what in (("held_s", "s of pause"), ("lost_s", "s lost in all"), ("extra_mib", "MiB more memory")):
        remote, local = (statistics.median(each[name] for each in place) for place in zip(*pairs, strict=True))
        result = f", {verdict(remote <= 1.2 * local)}" if name == "held_s" else ""
        print(f"  {remote:.2f} and {local:.2f} {what}: {remote / local:.2f} times{result}")


def scale() -> None:
    print("\nScale")
    save, plain_s = launch("benchmarks.costs.scale", "checkpoint"), launch("benchmarks.costs.scale", "plain_save")
    fraction, copies = save["held_s"] / plain_s, save["extra_mib"] / save["state_mib"]
    print(
        f"  A 1 GB checkpoint pauses training for at most {save['held_s']:.2f} s; a plain save and sync takes", end=" "
    )
    print(f"{plain_s:.2f} s: {fraction:.2f} of it, {verdict(fraction <= 1 / 3)}")
    print(f"  It takes {copies:.2f} more copies of the state in memory: {verdict(round(copies, 2) <= 1)}")

    ours, theirs = (launch("benchmarks.costs.scale", "memory", name, ranks=1)["peak_mib"] for name in ("dtrainer", BASELINE))
    print(f"  Peak memory on the GPT is {ours:.0f} MiB, and {theirs:.0f} by hand: {verdict(ours <= 1.1 * theirs)}")

    flat = launch("benchmarks.costs.scale", "flatness")
    print(f"  Up to step 5,000: {flat['first_us']:.0f} µs a step, {flat['first_mib']:.0f} MiB;", end=" ")
    print(f"up to step 50,000: {flat['last_us']:.0f} µs, {flat['last_mib']:.0f} MiB")

    small, large = (launch("benchmarks.costs.scale", "large_dataset", samples) for samples in (10**4, 10**9))
    for name, unit, allowed_increase in (
        ("start_s", "s to start", 2),
        ("resume_s", "s to resume", 2),
        ("peak_mib", "MiB", 100),
    ):
        is_met = large[name] - small[name] <= allowed_increase
        print(f"  1e9 samples take {large[name]:.2f} {unit}, and 1e4 take {small[name]:.2f}: {verdict(is_met)}")

    ranks = launch("benchmarks.costs.scale", "many_ranks")
    print(f"  Finding and loading a batch takes {ranks['1']:.1f} µs as 1 rank, and {ranks['1024']:.1f} as one of 1,024")
    added_s = import_s()
    print(f"  import dtrainer adds {added_s:.2f} s to import torch: {verdict(added_s <= 0.3)}")


def resume(case: str, ranks: int) -> None:
    """Print each rank's peak memory in a call that loads a checkpoint, beside the same call without one."""
    print(f"\nPeak memory with 1 GiB of weights: {case}, {ranks} {'rank' if ranks == 1 else 'ranks'}")
    with tempfile.TemporaryDirectory() as run_dir:
        for fresh, loading in (("fit", "resume"), ("validate", "validate-checkpoint")):
            peaks_mib = [
                launch("benchmarks.costs.resume", run_dir, case, call, ranks=ranks)["peaks_mib"] for call in (fresh, loading)
            ]
            for rank, (fresh_mib, loading_mib) in enumerate(zip(*peaks_mib, strict=True)):
                ratio = loading_mib / fresh_mib
                print(f"  Rank {rank}: {fresh} {fresh_mib:,.0f} MiB, {loading} {loading_mib:,.0f} MiB:", end=" ")
                print(f"{ratio:.2f}, target {RESUME_TARGET:.2f}: {verdict(ratio <= RESUME_TARGET)}", flush=True)


def deterministic_memory(ranks: int) -> None:
    default, deterministic = (launch("benchmarks.costs.scale", "step_memory", mode, ranks=ranks) for mode in (False, True))
    copies = (deterministic["peak_mib"] - default["peak_mib"]) / default["gradients_mib"]
    print(
        f"  With {default['gradients_mib']:.0f} MiB of gradients, the peak is {deterministic['peak_mib']:,.0f} MiB,",
        end=" ",
    )
    print(f"against {default['peak_mib']:,.0f}: {copies:.2f} more copies of them, {verdict(round(copies, 2) <= 1)}")


def fsdp_collectives() -> None:
    counts = launch("benchmarks.costs.fsdp", "collectives")
    extra, sync_points = counts["dtrainer"] - counts["by_hand"], counts["sync_points"]
    print(
        f"\nOn 256 fake ranks, FSDP makes {counts['by_hand']:g} collectives a step. dtrainer adds {extra:g},", end=" "
    )
    print(f"and {sync_points:g} sync point: {verdict(extra <= 1 and sync_points <= 1)}")


def fsdp_memory(ranks: int) -> None:
    print(f"\nThe largest rank's peak memory above the imports, with 101M parameters and AdamW, {ranks} ranks")
    largest_mib = {}
    for parallel in ("DDP", "FSDP"):
        with tempfile.TemporaryDirectory() as run_dir:
            fit_mib, resume_mib = (
                launch("benchmarks.costs.fsdp", "memory", run_dir, parallel, steps, ranks=ranks)["peak_mib"]
                for steps in (3, 6)
            )
        largest_mib[parallel] = max(fit_mib, resume_mib)
        print(f"  {parallel:<5} fit {fit_mib:,.0f} MiB, resume {resume_mib:,.0f} MiB", flush=True)
    ratio, target = largest_mib["FSDP"] / largest_mib["DDP"], FSDP_MEMORY_TARGETS.get(ranks)
    print(f"  Ratio {ratio:.2f}" + (f", target {target:.2f}: {verdict(ratio <= target)}" if target else ""))


def chat() -> None:
    from benchmarks.costs.chat import CASES, MODEL

    for case, options in CASES.items():
        ours, theirs = (launch("benchmarks.costs.chat", name, case) for name in ("dtrainer", "TRL"))
        print(f"\n{MODEL}, {case}: dtrainer against TRL")
        speeds, peaks = ((ours[name], theirs[name]) for name in ("tokens_per_s", "peak_mib"))
        print(f"  {speeds[0]:.0f} tokens/s against {speeds[1]:.0f}: {verdict(speeds[0] >= speeds[1])}")
        print(f"  Peak memory {peaks[0]:,.0f} MiB against {peaks[1]:,.0f}: {verdict(peaks[0] <= peaks[1])}", flush=True)
        if not options["packing"]:  # The two pack different conversations together.
            gaps = [abs(a - b) for a, b in zip(ours["losses"], theirs["losses"], strict=True)]
            print(f"  The losses of {len(gaps)} steps differ by at most {max(gaps):.1e}: {verdict(max(gaps) <= 1e-4)}")


def pretraining() -> None:
    for tokens in (10**8, 10**9):
        print(f"\nPre-training on shards of {tokens:.0e} tokens")
        with tempfile.TemporaryDirectory() as folder:
            launch("benchmarks.costs.pretraining", folder, tokens, 0)
            for number, (what, ranks) in enumerate([("A start on 1 rank", 1), ("A resume on 2 ranks", 2)], 1):
                found = launch("benchmarks.costs.pretraining", folder, tokens, number, ranks=ranks)
                print(f"  {what}: {found['first_step_s']:.1f} s to the first step's end, {found['peak_mib']:,.0f} MiB")


def main() -> None:
    parser = argparse.ArgumentParser("scripts/benchmark", description=__doc__)
    parts = [*TITLES, "lightning", "scale", "bucket", "resume", "deterministic"]
    parts += ["fsdp", "fsdp-memory", "chat", "pretraining"]
    parser.add_argument("--only", nargs="+", choices=parts, default=parts, help="the parts to run on the CPU")
    parser.add_argument("--ranks", nargs="+", type=int, help="by default up to 2 on the CPU, and 1 on a GPU")
    parser.add_argument("--rounds", type=int, default=7, help="how many times each trainer runs")
    parser.add_argument("--no-peers", action="store_true", help="compare only with the hand-written loops")
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    options = parser.parse_args()
    if options.rounds < 2:
        parser.error("--rounds must be 2 or more, to compute quartiles")

    if options.device == "cuda":
        if not torch.cuda.is_available():
            parser.error("--device cuda needs a GPU, and PyTorch sees none")
        for ranks in options.ranks or [1]:
            race("gpt2", ranks, options.rounds, ["dtrainer", "Hand-written, compiled", "dtrainer, compiled"], "cuda")
            race("gpt2", ranks, options.rounds, ["dtrainer, FSDP"], "cuda", SHARDED_BASELINE)
            race("gpt2", ranks, options.rounds, ["dtrainer, deterministic"], "cuda", "dtrainer")
        return
    for workload in (part for part in options.only if part in TITLES):
        for ranks in options.ranks or [1, 2]:
            if workload == "gpt":
                # A gap of 2% is smaller than a shared machine's drift, so this takes many short rounds.
                race(workload, ranks, 6 * options.rounds, ["dtrainer"])
            elif workload == "tokens":
                race(workload, ranks, options.rounds, ["dtrainer, tokens"], baseline=TOKENS_BASELINE)
            else:
                race(workload, ranks, options.rounds, ["dtrainer", *([] if options.no_peers else PEERS)])
    if "lightning" in options.only:
        for ranks in options.ranks or [1, 2]:
            race("dataset", ranks, options.rounds, ["dtrainer.lightning"], baseline="Lightning")
    if "scale" in options.only:
        scale()
    if "bucket" in options.only:
        bucket()
    if "resume" in options.only:
        for case, default_ranks in CASES.items():
            for ranks in options.ranks or [default_ranks]:
                resume(case, ranks)
    if "deterministic" in options.only:
        for ranks in options.ranks or [2]:
            race("gpt", ranks, 6 * options.rounds, ["dtrainer, deterministic"], baseline="dtrainer")
            deterministic_memory(ranks)
    if "fsdp" in options.only:
        for ranks in options.ranks or [2]:
            race("gpt", ranks, 6 * options.rounds, ["dtrainer, FSDP"], baseline=SHARDED_BASELINE)
        fsdp_collectives()
    if "fsdp-memory" in options.only:
        for ranks in options.ranks or FSDP_MEMORY_TARGETS:
            fsdp_memory(ranks)
    if "chat" in options.only:
        chat()
    if "pretraining" in options.only:
        pretraining()


if __name__ == "__main__":
    main()
