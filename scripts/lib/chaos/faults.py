"""The faults of scripts/chaos. Each function injects one, waits for the launch to end, and checks what it left."""

import contextlib
import os
import random
import resource
import shutil
import signal
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

from chaos.launch import PAUSE_S, Launch, complete_checkpoints, count_ranks, expect, uses_fsdp, wait_for


def stop_gently(launch: Launch, pid: int, number: int) -> None:
    step = launch.step
    os.kill(pid, number)
    launch.wait_for_end()
    expect(launch.saved_step() >= step, f"lost work: the stop came after step {step}")
    launch.expect_text(f"Stopped by SIGTERM, and (saved step {launch.saved_step()} |had nothing to save)")


def sigterm_rank(launch: Launch, rng: random.Random) -> None:
    stop_gently(launch, launch.ranks[rng.randrange(count_ranks())], signal.SIGTERM)


def sigterm_torchrun(launch: Launch, rng: random.Random) -> None:
    stop_gently(launch, launch.torchrun.pid, signal.SIGTERM)


def sigkill_torchrun(launch: Launch, rng: random.Random) -> None:
    stop_gently(launch, launch.torchrun.pid, signal.SIGKILL)


def sigkill_rank(launch: Launch, rng: random.Random) -> None:
    rank = rng.randrange(count_ranks())
    os.kill(launch.ranks[rank], signal.SIGKILL)
    launch.wait_for_end()
    # torchrun may kill the surviving rank before it has printed its error. torchrun's own output then names the rank.
    launch.expect_text(rf"rank {rank} died|(?s:exitcode: -9\) local_rank: {rank} .*exitcode  : -15)")


def sigstop_rank(launch: Launch, rng: random.Random) -> None:
    rank = rng.randrange(count_ranks())
    os.kill(launch.ranks[rank], signal.SIGSTOP)
    launch.wait_for_end()
    launch.expect_text(f"rank {rank} stalled")


def signal_worker(launch: Launch, rank: int, number: int) -> bool:
    """Signal a rank's DataLoader worker, and return whether that ended the job.

    The job may continue, because the worker may already have loaded the last batch of its epoch.
    """

    def send() -> bool:
        with contextlib.suppress(psutil.Error, IndexError):
            # A worker is forked, so it has the rank's command line. The rank's guard has another.
            process = psutil.Process(launch.ranks[rank])
            workers = [child for child in process.children() if child.cmdline() == process.cmdline()]
            workers[0].send_signal(number)
            return True
        return False

    launch.wait_until(send, "a worker ran")
    step = launch.step
    wait_for(lambda: launch.has_ended() or launch.step > step + 8, "the job to end or continue")
    if launch.has_ended():
        launch.wait_for_end()
        return True
    stop_gently(launch, launch.torchrun.pid, signal.SIGTERM)
    return False


def sigterm_worker(launch: Launch, rng: random.Random) -> None:
    expect(not signal_worker(launch, rng.randrange(count_ranks()), signal.SIGTERM), "SIGTERM to a worker ended the job")


def sigkill_worker(launch: Launch, rng: random.Random) -> None:
    rank = rng.randrange(count_ranks())
    if signal_worker(launch, rank, signal.SIGKILL):
        launch.expect_text(f"DataLoader worker|rank {rank} raised")


def sigstop_worker(launch: Launch, rng: random.Random) -> None:
    rank = rng.randrange(count_ranks())
    if signal_worker(launch, rank, signal.SIGSTOP):
        launch.expect_text(f"rank {rank} stalled")


def choose_writer(rng: random.Random) -> int:
    """Return a rank that writes a part of each checkpoint."""
    return rng.randrange(count_ranks()) if uses_fsdp() else 0


def limit_files(launch: Launch, rank: int, size: int) -> None:
    resource.prlimit(launch.ranks[rank], resource.RLIMIT_FSIZE, (size, resource.RLIM_INFINITY))


def kill_in_write(launch: Launch, rng: random.Random) -> None:
    limit_files(launch, choose_writer(rng), rng.randrange(2**17, 2**19))
    launch.wait_for_end()
    expect(list(launch.run_dir.glob("checkpoints/**/.s*.partial")), "the rank was not killed during a checkpoint write")


def full_disk(launch: Launch, rng: random.Random) -> None:
    """Simulate a full disk with a file size limit on one rank. A small limit also blocks the metrics files."""
    rank = choose_writer(rng)
    limit_files(launch, rank, rng.choice([2**12, rng.randrange(2**12, 2**19)]))
    launch.wait_until(lambda: "could not be saved" in launch.output, "a save failed")
    if rng.random() < 0.5:
        limit_files(launch, rank, resource.RLIM_INFINITY)
        stop_gently(launch, launch.torchrun.pid, signal.SIGTERM)
    else:
        launch.torchrun.terminate()
        launch.wait_for_end()
        launch.expect_text("SaveError: The last checkpoint")


def signal_all(processes: list[psutil.Process], number: int) -> list[psutil.Process]:
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            process.send_signal(number)
    return processes


def lose_power(launch: Launch) -> None:
    for pid in (*launch.ranks.values(), launch.torchrun.pid):
        os.kill(pid, signal.SIGKILL)
    launch.wait_for_end()


def damaged_checkpoint(launch: Launch, rng: random.Random) -> None:
    launch.wait_until(lambda: launch.saved_step() > launch.start and launch.checkpoints()[1:], "it saved twice")
    lose_power(launch)
    path = launch.checkpoints()[-1]
    if path.is_dir():  # Damage or lose one shard, the rest of the state, or the manifest.
        path = rng.choice(sorted(path.glob("[!.]*")))
        if path.name != "manifest.json" and rng.random() < 0.25:
            path.unlink()
            return
    content = bytearray(path.read_bytes())
    at = int(rng.random() * len(content))
    content[at] ^= 1 << rng.randrange(8)
    path.write_bytes(content if rng.random() < 0.5 else content[:at])


def torn_log_line(launch: Launch, rng: random.Random) -> None:
    """Append half a row to both metrics files, as a power failure during a write would."""
    launch.wait_until(lambda: launch.step > 3, "it wrote a row")
    lose_power(launch)
    for name in ("metrics.jsonl", "metrics.csv"):
        line = (launch.run_dir / name).read_bytes().splitlines()[-1]
        with (launch.run_dir / name).open("ab") as file:
            file.write(line[: 1 + int(rng.random() * (len(line) - 2))])


def stop_now_or_after_a_save(launch: Launch, rng: random.Random) -> None:
    if rng.random() < 0.5:
        step = launch.step
        launch.wait_until(lambda: launch.saved_step() > step, "it saved again")
    stop_gently(launch, launch.torchrun.pid, signal.SIGTERM)


def delete_folder(launch: Launch, rng: random.Random) -> None:
    # Like `rm -rf`, this leaves what the job creates while it is deleting.
    shutil.rmtree(launch.run_dir, ignore_errors=True)
    stop_now_or_after_a_save(launch, rng)


def move_folder(launch: Launch, rng: random.Random) -> None:
    moved = launch.run_dir.rename(launch.folder / "moved")
    checkpoints = complete_checkpoints(moved)
    stop_now_or_after_a_save(launch, rng)
    expect(complete_checkpoints(moved) == checkpoints, "the moved folder's checkpoints changed")
    shutil.rmtree(moved)


def copy_folder(launch: Launch, rng: random.Random) -> None:
    """Go on in a copy that has lost its links, as `scp -r` or a bucket makes it."""
    lose_power(launch)
    original = launch.run_dir.rename(launch.folder / "original")
    shutil.copytree(original, launch.run_dir, ignore=shutil.ignore_patterns(*rng.choice([[], ["last.pt", "best.pt"]])))
    shutil.rmtree(original)


@contextlib.contextmanager
def second_launch(launch: Launch, before: Callable[[], None] = lambda: None) -> Iterator[Launch]:
    """Pause the job between two steps, call `before`, and start the same command again."""
    (pause := launch.folder / "pause").touch()
    launch.wait_until(lambda: launch.is_paused, "it paused")
    before()
    (folder := launch.folder / "second").mkdir(exist_ok=True)
    with Launch(folder, launch.steps, PAUSE_S, run_dir=launch.run_dir) as second:
        yield second
    pause.unlink()


def double_launch(launch: Launch, rng: random.Random) -> None:
    with second_launch(launch) as second:
        second.wait_for_end()
        second.expect_text(rf"is in use by a live run \(process {launch.ranks[0]} on")
    stop_now_or_after_a_save(launch, rng)


def delete_and_launch(launch: Launch, rng: random.Random) -> None:
    """Delete the folder and start a new job in it. The old job must stop, and change nothing."""

    def delete() -> None:
        shutil.rmtree(launch.run_dir.rename(launch.folder / "deleted"))

    def contents() -> dict[Path, bytes]:
        return {path: path.read_bytes() for path in launch.run_dir.rglob("*") if path.is_file()}

    with second_launch(launch, before=delete) as second:
        second.wait_until(second.saved_step, "the new job saved")
        stop_gently(second, second.torchrun.pid, signal.SIGTERM)
        left_by_new_job = contents()
    launch.wait_for_end()
    launch.expect_text("now belongs to another job")
    expect(contents() == left_by_new_job, "the old job changed the new job's folder")


def by_name(*faults: Callable[..., None]) -> dict[str, Callable[..., None]]:
    return {fault.__name__.replace("_", "-"): fault for fault in faults}


FAULTS = by_name(
    *(sigkill_rank, sigterm_rank, sigstop_rank, sigkill_worker, sigterm_worker, sigstop_worker),
    *(sigkill_torchrun, sigterm_torchrun, kill_in_write, damaged_checkpoint, torn_log_line, full_disk),
    *(delete_folder, move_folder, copy_folder, double_launch, delete_and_launch),
)
