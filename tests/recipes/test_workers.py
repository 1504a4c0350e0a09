"""`map_in_order` runs a function in other processes, and leaves none behind."""

import contextlib
import itertools
import os
import subprocess
import sys
import time

import psutil
import pytest

from dtrainer.recipes.hf import workers

SCRIPT = """
import functools, itertools, os, time
import psutil
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import workers
from dtrainer.recipes.hf.records import check_unicode

workers._ALONE_S = 0
workers._worker_count = lambda: 2
print("started", flush=True)
read = done = 0

def count_until_workers_have_run():
    global read
    read_ahead = 0
    while read_ahead < 20:
        time.sleep(0.01)
        assert read - done <= 4
        read_ahead += read > done
        read += 1
        yield str(read)
    yield "\\ud83d"

try:
    for text in workers.map_in_order(functools.partial(check_unicode, place="Line 7"), count_until_workers_have_run()):
        done += 1
        assert text == str(done)
        if read > done + 2 and os.environ.get("WAIT"):
            print("working", flush=True)
            time.sleep(200)
except UsageError as error:
    assert done == read
    assert not [each for each in psutil.Process().children() if "tracker" not in " ".join(each.cmdline())]
    print(str(error)[:15])
"""


def test_a_small_job_stays_in_this_process(monkeypatch):
    monkeypatch.setattr(workers, "_ALONE_S", float("inf"))
    results = workers.map_in_order(lambda number: (number, os.getpid()), itertools.count())
    assert list(itertools.islice(results, 3)) == [(number, os.getpid()) for number in range(3)]


@pytest.mark.slow
def test_a_script_without_a_guard_gets_its_results_in_order_and_then_the_error(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    done = subprocess.run([sys.executable, tmp_path / "script.py"], capture_output=True, text=True, timeout=200)
    assert done.stdout.splitlines() == ["started", "Line 7 contains"], done.stderr
    assert "Traceback" not in done.stderr


def is_alive(process):
    with contextlib.suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


@pytest.mark.slow
def test_the_workers_end_when_their_parent_is_killed(tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT)
    options = {"stdout": subprocess.PIPE, "text": True, "start_new_session": True, "env": os.environ | {"WAIT": "1"}}
    with subprocess.Popen([sys.executable, tmp_path / "script.py"], **options) as job:
        try:
            assert [job.stdout.readline(), job.stdout.readline()] == ["started\n", "working\n"]
            children = psutil.Process(job.pid).children(recursive=True)
        finally:
            job.kill()
    deadline_s = time.monotonic() + 100
    while any(map(is_alive, children)) and time.monotonic() < deadline_s:
        time.sleep(0.1)
    assert len(children) >= 2 and not any(map(is_alive, children))
