"""Injects seeded random faults into real torchrun jobs, and relaunches the job after each fault.

It fails on a hang, a leftover process, lost work, or final weights and rows that differ from an uninterrupted run's.
"""

import argparse
import csv
import json
import math
import os
import random
import shutil
import signal
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import dtrainer as dt
from chaos import bucket, faults
from chaos.launch import PAUSE_S, Failure, Launch, count_ranks, expect

FAULTS_PER_RUN = 20


class Place(NamedTuple):
    """Where the jobs keep their runs."""

    launch: type[Launch]
    faults: dict[str, Callable[..., None]]
    steps_per_fault: int


DISK = Place(Launch, faults.FAULTS, 20)
BUCKET = Place(bucket.BucketLaunch, bucket.FAULTS, 40)


def outcome(run_dir: Path) -> dict[str, object]:
    """Return what must equal the uninterrupted run's: the weights, and the rows without their timings."""

    def without_timings(row: dict) -> dict:
        return {name: value for name, value in row.items() if name != "time" and not name.startswith("sys/")}

    weights = dt.load_weights(run_dir)
    jsonl, table = ((run_dir / name).read_text().splitlines() for name in ("metrics.jsonl", "metrics.csv"))
    return {
        "weights": {name: weight.numpy().tobytes() for name, weight in weights.items()},
        "rows of metrics.jsonl": [without_timings(json.loads(line)) for line in jsonl],
        "rows of metrics.csv": [without_timings(row) for row in csv.DictReader(table)],
    }


def run_with_faults(
    place: Place, folder: Path, steps: int, kinds: list[str], rng: random.Random, on_survived: Callable[[str], None]
) -> Path:
    """Launch the job once for each fault, and once more to finish it. Return a local folder with the run."""
    starts: list[int] = [0]
    for kind in kinds:
        with place.launch(folder, steps, PAUSE_S, kind) as launch:
            wait_for_moment(launch, rng)
            expect(launch.start in starts, f"lost work: it resumed at step {launch.start}, not {starts}")
            place.faults[kind](launch, rng)
            # A flipped bit may lie in the padding of a file, where it does no harm.
            newest = launch.checkpoints()[-2 if kind == "damaged-checkpoint" else -1 :]
            starts = [int(path.stem.removeprefix("step-")) for path in newest] or [0]
        on_survived(kind)
    with place.launch(folder, steps) as launch:
        launch.finish()
        expect(launch.start in starts, f"lost work: it resumed at step {launch.start}, not {starts}")
    return launch.result()


def run_with_restart(
    place: Place, folder: Path, steps: int, kinds: list[str], rng: random.Random, on_survived: Callable[[str], None]
) -> Path:
    """Kill a rank, and check that torchrun's own restart resumes and finishes the job."""
    with place.launch(folder, steps, PAUSE_S, restarts=1) as launch:
        wait_for_moment(launch, rng)
        rank = rng.randrange(count_ranks())
        killed, saved_step = launch.ranks[rank], launch.saved_step()
        os.kill(killed, signal.SIGKILL)
        launch.finish()
        expect(launch.ranks[rank] != killed and launch.start >= saved_step, "torchrun did not restart and resume")
    on_survived(*kinds)
    return launch.result()


def wait_for_moment(launch: Launch, rng: random.Random) -> None:
    """Wait for a random number of steps, and then for a random part of a step."""
    steps, delay_s = rng.randrange(12), rng.random() * 2 * PAUSE_S
    launch.wait_until(
        lambda: len(launch.ranks) == count_ranks() and 0 <= launch.start <= launch.step - steps, "the fault"
    )
    time.sleep(delay_s)


def choose_kinds(kinds: list[str], count: int, rng: random.Random) -> list[str]:
    """Return `count` faults as repeated shuffles of `kinds`, so that each kind occurs about equally often."""
    return [kind for _ in range(0, count, len(kinds)) for kind in rng.sample(kinds, len(kinds))][:count]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/chaos", description=__doc__)
    parser.add_argument("--faults", type=int, help="how many faults (default: one of each kind)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the faults, their targets and their steps")
    parser.add_argument("--jobs", type=int, default=1, help="how many jobs run side by side")
    parser.add_argument("--kinds", nargs="+", choices=DISK.faults | BUCKET.faults, metavar="KIND", help="%(choices)s")
    parser.add_argument(
        "--restarts", type=int, metavar="N", help="instead of --faults, kill a rank in N jobs that torchrun restarts"
    )
    parser.add_argument("--fsdp", action="store_true", help="shard the model, and so its checkpoints")
    parser.add_argument("--mesh", action="store_true", help="use FSDP on four ranks, with tensor_parallel=2")
    parser.add_argument("--bucket", action="store_true", help="keep the runs in an S3 server, and wipe the disks")
    parser.add_argument(
        "--own-ranks", action="store_true", help="use plain python, and let the trainer start its ranks"
    )
    arguments = parser.parse_args()
    arguments.place = BUCKET if arguments.bucket else DISK
    arguments.kinds = arguments.kinds or list(arguments.place.faults)
    arguments.faults = len(arguments.kinds) if arguments.faults is None else arguments.faults
    if others := set(arguments.kinds) - set(arguments.place.faults):
        parser.error(f"{', '.join(others)} cannot be used {'with' if arguments.bucket else 'without'} --bucket")
    if min(arguments.faults, arguments.jobs, 1 if arguments.restarts is None else arguments.restarts) < 1:
        parser.error("--faults, --jobs and --restarts must be 1 or more")
    return arguments


def main() -> int:
    arguments, start_s = parse_arguments(), time.monotonic()
    os.environ["CHAOS_FSDP"] = "1" if arguments.fsdp or arguments.mesh else ""
    os.environ["CHAOS_MESH"] = "1" if arguments.mesh else ""
    os.environ["CHAOS_OWN_RANKS"] = "1" if arguments.own_ranks else ""
    if arguments.restarts:
        run_job, runs = run_with_restart, [["restart"]] * arguments.restarts
    else:
        kinds = choose_kinds(arguments.kinds, arguments.faults, random.Random(arguments.seed))
        count = min(len(kinds), max(arguments.jobs, math.ceil(len(kinds) / FAULTS_PER_RUN)))
        run_job, runs = run_with_faults, [kinds[index::count] for index in range(count)]
    steps = arguments.place.steps_per_fault * (len(runs[0]) + 1)
    root = Path(tempfile.mkdtemp(prefix="chaos-")).resolve()
    print(f"{len(runs)} runs of {steps} steps in {root}", flush=True)

    (root / "unbroken").mkdir()
    with Launch(root / "unbroken", steps) as launch:
        launch.finish()
    unbroken = outcome(launch.run_dir)

    def run(index: int) -> list[str]:
        """Run one job, and return its faults if it survived them all, or else an empty list."""
        folder, done, rng = root / f"run-{index}", [], random.Random(f"{arguments.seed}/{index}")
        folder.mkdir()

        def on_survived(kind: str) -> None:
            done.append(kind)
            print(f"run {index}: {kind}", flush=True)

        try:
            for name, value in outcome(run_job(arguments.place, folder, steps, runs[index], rng, on_survived)).items():
                expect(value == unbroken[name], f"the {name} differ from the uninterrupted run's")
        except Failure as failure:
            where = [*runs[index], "the end"][len(done)]
            print(f"run {index} FAILED at {where}: {failure}. See {folder}/output.txt", flush=True)
            return []
        return runs[index]

    with ThreadPoolExecutor(arguments.jobs) as pool:
        survived = Counter(kind for kinds in pool.map(run, range(len(runs))) for kind in kinds)
    planned = Counter(kind for kinds in runs for kind in kinds)
    for kind in sorted(planned):
        print(f"{kind:<20}{survived[kind]:>4} of {planned[kind]}")
    print(f"Survived {survived.total()} of {planned.total()} faults in {time.monotonic() - start_s:.0f} s.")
    if survived != planned:
        return 1
    print("No hang, no leftover process, and the final weights and rows equal the uninterrupted run's.")
    shutil.rmtree(root)
    return 0


if __name__ == "__main__":
    sys.exit(main())
