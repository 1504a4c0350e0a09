import contextlib
import shutil
import uuid
from unittest import mock

import pytest
from s3_server import BUCKET, Store

from dtrainer.storage.s3 import local_files


@pytest.fixture(scope="module")
def server():
    with contextlib.closing(Store()) as server:
        yield server


@pytest.fixture
def store(server, monkeypatch):
    """It has `url`, a new run folder, and `folder`, which is that without the bucket."""
    server.environment["DTRAINER_LEASE"] = "3 s"
    for name, value in server.environment.items():
        monkeypatch.setenv(name, value)
    server.fault, server.requests, server.folder = lambda request: None, [], f"runs/{uuid.uuid4().hex}"
    server.url = f"s3://{BUCKET}/{server.folder}"
    at_exit = mock.Mock()
    monkeypatch.setattr(local_files, "atexit", at_exit)
    yield server
    for call in at_exit.register.call_args_list:
        shutil.rmtree(call.args[0].__self__.folder.parent, ignore_errors=True)


@pytest.fixture
def impatient(store, monkeypatch):
    """Retries take a twentieth of a second."""
    monkeypatch.setenv("DTRAINER_LEASE", "0.2 s")
    monkeypatch.setattr("dtrainer.storage.s3.bucket._TIMEOUT", 20)
    monkeypatch.setattr("dtrainer.storage.s3.bucket._LONGEST_REQUEST", 1000)
