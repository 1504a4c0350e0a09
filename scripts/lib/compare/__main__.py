"""Runs seeded random configurations with a git revision and with the working tree, and compares the results.

Weights, rows, hook calls and checkpoints must be equal bit for bit. The working tree must also resume the revision's
runs as the revision does. A configuration that raises must raise the same type of exception on both sides.
"""

import argparse
import os
import pprint
import queue
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

from compare.configs import Launch, make_configuration
from compare.ranks import RankFailure, Side
from compare.results import first_difference, read_run_folder

REPOSITORY = Path(__file__).resolve().parents[3]
# Each core in use has up to 14 processes of its own.
MOST_CORES = 4


@dataclass
class Outcome:
    difference: str | None = None
    """The first difference between the two sides."""
    raised: str | None = None
    """The type of the exception that both sides raised."""


def archive_of(revision: str) -> bytes:
    """The package at that revision, as a tar file."""
    archive = subprocess.run(["git", "archive", revision, "--", "dtrainer"], cwd=REPOSITORY, stdout=subprocess.PIPE)
    if archive.returncode:
        sys.exit(f"git could not read dtrainer/ at {revision!r}. Give a commit, a branch or a tag.")
    return archive.stdout


def run_launch(side: Side, launch: Launch, run_dir: Path, resume_from: Path | None) -> dict:
    """Run one launch, and return all that is compared: what each rank saw, and the files that it left.

    A resume works on a copy of the earlier folder, so that both sides can resume from the same one.
    """
    if resume_from and resume_from.exists():
        shutil.copytree(resume_from, run_dir, symlinks=True)
    return {"ranks": side.run(launch, run_dir), **read_run_folder(run_dir)}


def compare_configuration(launches: list[Launch], old: Side, new: Side, folder: Path) -> Outcome:
    """Run the launches on both sides, until one differs or raises."""
    folder.mkdir()
    old_dir = new_dir = None
    for number, launch in enumerate(launches, start=1):
        old_before, old_dir = old_dir, folder / f"launch-{number}-old"
        new_before, new_dir = new_dir, folder / f"launch-{number}-new"
        expected = run_launch(old, launch, old_dir, old_before)
        actual = run_launch(new, launch, new_dir, new_before)
        if difference := first_difference(expected, actual):
            return Outcome(difference=f"launch {number}: {difference}")
        if old_before:
            actual = run_launch(new, launch, folder / f"launch-{number}-new-from-old", old_before)
            if difference := first_difference(expected, actual):
                return Outcome(difference=f"launch {number}, resumed from the files of {old.name}: {difference}")
        if raised := expected["ranks"][0]["raised"]:
            return Outcome(raised=raised)
    return Outcome()


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="scripts/compare", description=__doc__)
    parser.add_argument("revision", help="the commit, branch or tag to compare with")
    parser.add_argument("--configs", type=int, default=100, help="how many configurations (default: 100)")
    parser.add_argument("--seed", type=int, default=0, help="chooses the configurations (default: 0)")
    parser.add_argument("--only", type=int, metavar="N", help="print and run configuration N alone, and keep its files")
    arguments = parser.parse_args()
    if arguments.configs < 1:
        parser.error("--configs must be 1 or more")
    return arguments


def compare_all(arguments: argparse.Namespace, numbers: list[int], root: Path) -> Iterator[tuple[int, Outcome]]:
    """Yield each configuration's number and outcome, in order. Each thread borrows a pair of sides that is idle."""
    idle: queue.SimpleQueue[tuple[Side, Side]] = queue.SimpleQueue()

    def compare_one(number: int) -> tuple[int, Outcome]:
        old, new = sides = idle.get()
        launches = make_configuration(arguments.seed, number)
        try:
            return number, compare_configuration(launches, old, new, root / f"config-{number}")
        except RankFailure as failure:
            return number, Outcome(difference=str(failure))
        finally:
            idle.put(sides)

    with ExitStack() as stack:
        cores = sorted(os.sched_getaffinity(0))[: min(MOST_CORES, len(numbers))]
        for core in cores:
            old = stack.enter_context(closing(Side(arguments.revision, root / "revision", core)))
            new = stack.enter_context(closing(Side("the working tree", REPOSITORY, core)))
            idle.put((old, new))
        with ThreadPoolExecutor(len(cores)) as pool:
            yield from pool.map(compare_one, numbers)


def main() -> int:
    arguments, start_s = parse_arguments(), time.monotonic()
    archive = archive_of(arguments.revision)
    root = Path(tempfile.mkdtemp(prefix="compare-")).resolve()
    (root / "revision").mkdir()
    subprocess.run(["tar", "-x", "-C", root / "revision"], input=archive, check=True)

    numbers = list(range(1, arguments.configs + 1))
    if arguments.only is not None:
        numbers = [arguments.only]
        pprint.pp(make_configuration(arguments.seed, arguments.only), width=120)
    print(f"Comparing {arguments.revision} (old) with the working tree (new) in {root}", flush=True)
    same, raised = 0, []
    for number, outcome in compare_all(arguments, numbers, root):
        if outcome.difference:
            print(f"Configuration {number} differs: {outcome.difference}", flush=True)
        else:
            same += 1
        if outcome.raised:
            raised.append(f"{number} ({outcome.raised})")

    if same < len(numbers) or arguments.only is not None:
        print(f"The run folders and the ranks' output are kept in {root}")
    else:
        shutil.rmtree(root)
    print(f"{len(raised)} raised the same type of exception on both sides: {', '.join(raised) or 'none'}.")
    print(f"The comparison took {time.monotonic() - start_s:.0f} s.")
    print(f"{same} of {len(numbers)} configurations are the same")
    return 0 if same == len(numbers) else 1


if __name__ == "__main__":
    sys.exit(main())
