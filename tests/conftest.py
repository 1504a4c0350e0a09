import os

import pytest
from ranks import QUIET_ENVIRONMENT, Ranks

os.environ.update(QUIET_ENVIRONMENT)


def pytest_runtest_setup(item):
    import torch

    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")


@pytest.fixture(scope="session")
def pools():
    """Ranks on the CPU, by their number. Each pool starts when it is first used."""
    by_size = {size: Ranks(size) for size in (1, 2, 3)}
    yield by_size
    for pool in by_size.values():
        pool.close()


@pytest.fixture(params=[1, 2, 3], ids=lambda size: f"{size}-ranks")
def ranks(request, pools):
    return pools[request.param]


@pytest.fixture
def two_ranks(pools):
    return pools[2]
