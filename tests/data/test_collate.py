"""The trainer's shortcuts give the batches and the errors of PyTorch's `default_collate`."""

import collections
import re

import numpy as np
import pytest
import torch
from torch.utils.data import default_collate

from dtrainer.data.collate import quick_default_collate

Point = collections.namedtuple("Point", "x y")


@pytest.mark.parametrize(
    "make",
    [
        lambda i: (torch.full((2,), float(i)), torch.tensor(i)),
        lambda i: (torch.ones(1, dtype=torch.float64), i, i / 2, f"name {i}", np.arange(2) + i),
        lambda i: ({"x": torch.tensor(i)}, (i, [torch.tensor(i)])),
        lambda i: Point(torch.tensor(i), i),
        lambda i: (),
        lambda i: i,
    ],
)
def test_same_batches(make):
    samples = [make(i) for i in range(3)]
    assert repr(quick_default_collate(samples)) == repr(default_collate(samples))


@pytest.mark.parametrize(
    "samples",
    [
        [(1, 2), (1,)],
        [(1, 2), None],
        [(torch.ones(1),), (torch.ones(2),)],
        [(torch.ones(2).to_sparse(),)],
        [(None,)],
    ],
)
def test_same_errors(samples):
    with pytest.raises((RuntimeError, TypeError)) as expected:
        default_collate(samples)
    with pytest.raises(expected.type, match=re.escape(str(expected.value))):
        quick_default_collate(samples)
