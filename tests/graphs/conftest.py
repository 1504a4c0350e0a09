import contextlib

import pytest
from rank_pool import Ranks


def _pools(size):
    return [
        pytest.param((size, gpus), id=gpus, marks=[pytest.mark.gpu] * (gpus == "cuda"))
        for gpus in ("simulated", "cuda")
    ]


@pytest.fixture(scope="module", params=_pools(1))
def gpu(request):
    with contextlib.closing(Ranks(*request.param)) as ranks:
        yield ranks


@pytest.fixture(scope="module", params=_pools(2))
def two_gpu_ranks(request):
    with contextlib.closing(Ranks(*request.param)) as ranks:
        yield ranks
