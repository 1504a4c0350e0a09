"""A real file system that is small enough to fill."""

import contextlib
import subprocess

import pytest


class SmallDisk:
    """Mounts 1 MiB at `path` for a `with` block, or skips the test if that is not allowed."""

    def __init__(self, path):
        self.path = path

    def __enter__(self):
        self.path.mkdir(parents=True)
        mount = subprocess.run(["mount", "-t", "tmpfs", "-o", "size=1m", "tmpfs", self.path], capture_output=True)
        if mount.returncode:
            pytest.skip(f"cannot mount a small file system: {mount.stderr.decode().strip()}")
        return self

    def __exit__(self, *_):
        subprocess.run(["umount", "--lazy", self.path], check=True)

    def make_read_only(self):
        subprocess.run(["mount", "-o", "remount,ro", self.path], check=True)


def fill_disk(folder="run"):
    with contextlib.suppress(OSError), open(f"{folder}/filler", "wb", buffering=0) as file:
        while True:
            file.write(bytes(4096))
