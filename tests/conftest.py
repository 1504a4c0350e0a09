import gc
import os
import tempfile
from pathlib import Path

import pytest
from rank_pool import QUIET_ENVIRONMENT, Ranks
from s3_server import NO_LOOKUPS

os.environ.update(QUIET_ENVIRONMENT)
# A test that names a bucket without starting a store must still stay on this machine.
os.environ.update(NO_LOOKUPS, AWS_ENDPOINT_URL="http://127.0.0.1:9", AWS_ENDPOINT_URL_S3="http://127.0.0.1:9")

# The recipes' tokens stay out of the user's cache. Worker processes inherit the folder.
if "PYTEST_XDIST_WORKER" not in os.environ:
    _token_cache = tempfile.TemporaryDirectory()
    os.environ["HF_ASSETS_CACHE"] = _token_cache.name
    _search_path = [str(Path(__file__).parent / "support/startup"), os.environ.get("PYTHONPATH")]
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, _search_path))


def pytest_addoption(parser):
    parser.addoption("--long", action="store_true", help="also run the tests that are marked long")


@pytest.hookimpl(tryfirst=True)  # Before -m selects by marks.
def pytest_collection_modifyitems(items):
    for item in items:
        if "jobs" in item.fixturenames:
            item.add_marker(pytest.mark.slow)


def pytest_collection_finish():
    gc.collect()
    gc.freeze()  # Otherwise each later collection takes a second to visit all that the test files have imported.


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("long") and not item.config.getoption("--long"):
        pytest.skip("runs with --long")
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def pools():
    """Ranks on the CPU, by their number. Each pool starts when it is first used."""
    by_size = {size: Ranks(size) for size in (1, 2, 3, 4)}
    yield by_size
    for pool in by_size.values():
        pool.close()


@pytest.fixture(params=[1, 2, 3], ids=lambda size: f"{size}-ranks")
def ranks(request, pools):
    return pools[request.param]


@pytest.fixture
def two_ranks(pools):
    return pools[2]


@pytest.fixture
def four_ranks(pools):
    return pools[4]


@pytest.fixture
def jobs(tmp_path):
    """Starts whole jobs, and checks afterwards that they left no process. A test that uses it is slow."""
    from jobs import Jobs  # It imports torch, which must come after the environment above is set.

    with Jobs(tmp_path / "job") as jobs:
        yield jobs
        jobs.leave_no_process()
