"""`scripts/chaos --bucket`: each job keeps its run in an S3 server of its own, and each launch has an empty disk."""

import json
import os
import random
import re
import shutil
import signal
import sys
import threading
import time
from pathlib import Path

from chaos import faults
from chaos.launch import PAUSE_S, Launch, expect

sys.path.append(str(Path(__file__).parents[3] / "tests/support"))
os.environ["S3_UPLOAD_PART_MIN_SIZE"] = "1"  # The job uploads even its small checkpoints in parts.
from s3_server import BUCKET, Request, Store

LEASE_S = 6
STALL_S = 2.5
"""Longer than a request's timeout, which is a third of the lease."""
USUAL_FAULT_RATE = 0.02
_stores: dict[str, Store] = {}


def at_random(rng: random.Random, rate: float, kinds: tuple[str, ...] = ("503", "drop", "drop-answer")):
    return lambda request: rng.choice(kinds) if rng.random() < rate else None


class BucketLaunch(Launch):
    """It reads the bucket with none of dtrainer's code. Some of the job's requests fail at all times."""

    def __init__(self, folder: Path, *arguments, name: str = "", **options) -> None:
        self.name = name or folder.name
        """The run's folder in the bucket."""
        self.store = _stores.get(self.name) or _stores.setdefault(self.name, Store())
        self.store.stall_s, self._usual_faults = STALL_S, at_random(random.Random(), USUAL_FAULT_RATE)
        self.repair()
        shutil.rmtree(disk := folder / "disk", ignore_errors=True)
        disk.mkdir()
        environment = {**self.store.environment, "TMPDIR": str(disk), "DTRAINER_LEASE": f"{LEASE_S} s"}
        url = f"s3://{BUCKET}/{self.name}"
        super().__init__(folder, *arguments, run_dir=url, environment=environment, **options)

    def repair(self) -> None:
        self.store.fault = self._usual_faults

    def _files(self) -> dict[str, list[list]]:
        return json.loads(self.store.get(f"{self.name}/.dtrainer-index.json") or '{"files": {}}')["files"]

    def checkpoints(self) -> list[Path]:
        found = (re.fullmatch(r"(checkpoints/step-\d{8}(\.pt)?)(?(2)|/manifest.json)", name) for name in self._files())
        return sorted(Path(each[1]) for each in found if each)

    def result(self) -> Path:
        objects, files = self.store.objects(self.name), self._files()
        keys = {piece[0] for pieces in files.values() for piece in pieces}
        remains = (objects.keys() - keys - {".dtrainer-index.json"}) | set(self.store.unfinished_uploads(self.name))
        expect(not remains, f"the bucket has remains: {sorted(remains)}")
        for name, pieces in files.items():
            (path := self.folder / "copy" / name).parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(b"".join(objects[piece[0]] for piece in pieces))
        return self.folder / "copy"


def stop_after_repair(launch: BucketLaunch, rng: random.Random) -> None:
    launch.repair()
    faults.stop_now_or_after_a_save(launch, rng)


def outage(launch: BucketLaunch, rng: random.Random) -> None:
    """Every request gets a 503, until a save has failed and training has gone on."""
    launch.store.fault = lambda request: "503"
    launch.wait_until(lambda: "could not be saved" in launch.output, "a save failed")
    step = launch.step
    launch.wait_until(lambda: launch.step > step, "it trained on")
    stop_after_repair(launch, rng)


def dropped_connections(launch: BucketLaunch, rng: random.Random) -> None:
    launch.store.fault, step = at_random(rng, 0.3, ("drop", "drop-answer")), launch.step
    launch.wait_until(lambda: launch.saved_step() > step, "it saved through dropped connections")
    stop_after_repair(launch, rng)


def stalls(launch: BucketLaunch, rng: random.Random) -> None:
    """A stalled request has its effect after the job has given up on it, and has tried again."""
    launch.store.fault, step = at_random(rng, rng.choice([0.3, 1]), ("stall",)), launch.step
    launch.wait_until(lambda: "ReadTimeoutError" in launch.output and launch.step > step + 10, "it trained on")
    stop_after_repair(launch, rng)
    time.sleep(STALL_S)


def kill_in_upload(launch: BucketLaunch, rng: random.Random) -> None:
    """Kill every process during a request that changes the bucket. The request may still have its effect."""
    left, has_arrived, has_ended = rng.randrange(1, 15), threading.Event(), threading.Event()
    fault = rng.choice(["drop", "drop-answer"])

    def hold(request: Request) -> str | None:
        nonlocal left
        left -= request.method in ("PUT", "POST", "DELETE")
        if left > 0:
            return None
        has_arrived.set()
        has_ended.wait(LEASE_S)
        return fault

    launch.store.fault = hold
    launch.wait_until(has_arrived.is_set, "an upload")
    faults.lose_power(launch)
    has_ended.set()
    time.sleep(0.5)


def outage_at_the_end(launch: BucketLaunch, rng: random.Random) -> None:
    launch.store.fault = lambda request: "503"
    step = launch.step
    launch.wait_until(lambda: launch.step > step, "it trained on")
    launch.torchrun.terminate()
    launch.wait_for_end()
    launch.expect_text("SaveError: The last checkpoint")
    path = re.search(r"on the local disk, as (\S+)\. ", launch.output)
    expect(path and os.path.exists(path[1]), "the last checkpoint is not on the local disk")


def second_launch(launch: BucketLaunch) -> BucketLaunch:
    (folder := launch.folder / "second").mkdir(exist_ok=True)
    return BucketLaunch(folder, launch.steps, PAUSE_S, name=launch.name)


def double_launch(launch: BucketLaunch, rng: random.Random) -> None:
    (pause := launch.folder / "pause").touch()
    with second_launch(launch) as second:
        second.wait_for_end()
        second.expect_text(rf"is in use by a live run \(process {launch.ranks[0]} on")
    pause.unlink()
    faults.stop_now_or_after_a_save(launch, rng)


def frozen_job(launch: BucketLaunch, rng: random.Random) -> None:
    """Freeze every process, let a second job take over, and wake the first while the second trains."""
    frozen = faults.signal_all(launch.processes(), signal.SIGSTOP)
    saved_step = launch.saved_step()
    with second_launch(launch) as second:
        second.wait_until(lambda: second.saved_step() > max(second.start, saved_step) and second.step > 0, "it saved")
        expect(second.start >= saved_step, f"lost work: it resumed at step {second.start}, not {saved_step}")
        (pause := second.folder / "pause").touch()
        faults.signal_all(frozen, signal.SIGCONT)
        launch.wait_for_end()
        # To the first job's watchdog, a long freeze may look like a stall.
        launch.expect_text("now belongs to another job|stalled")
        pause.unlink()
        faults.stop_gently(second, second.torchrun.pid, signal.SIGTERM)


FAULTS = faults.by_name(
    *(faults.sigkill_rank, faults.sigterm_rank, faults.sigkill_torchrun, faults.sigterm_torchrun),
    *(outage, dropped_connections, stalls, kill_in_upload, outage_at_the_end, double_launch, frozen_job),
)
