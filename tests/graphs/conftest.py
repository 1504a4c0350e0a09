"""Ranks take seconds to start, so the files of this folder share them."""

from pathlib import Path

import pytest
from rank_pool import Ranks

_KINDS = ["simulated", pytest.param("cuda", marks=pytest.mark.gpu)]
_pools = {}


@pytest.fixture(scope="session")
def pool_of():
    yield lambda size, gpus: _pools.setdefault((size, gpus), Ranks(size, gpus))
    _close_pools()


@pytest.fixture(params=_KINDS)
def gpu(request, pool_of):
    return pool_of(1, request.param)


@pytest.fixture(params=_KINDS)
def two_gpu_ranks(request, pool_of):
    return pool_of(2, request.param)


def pytest_runtest_teardown(nextitem):
    if nextitem and nextitem.path.parent != Path(__file__).parent:
        _close_pools()


def _close_pools():
    for pool in _pools.values():
        pool.close()
