"""Boxes, against indexing a tensor that has each element's position."""

import math

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dtrainer.boxes import Box


def boxes_in(shape):
    ends = [st.tuples(st.integers(0, size), st.integers(0, size)) for size in shape]
    return st.tuples(*ends).map(lambda pairs: Box(tuple(map(min, pairs)), tuple(abs(a - b) for a, b in pairs)))


@settings(derandomize=True, deadline=None)
@given(st.lists(st.integers(1, 5), max_size=3), st.integers(1, 30), st.data())
def test_overlaps_runs_and_positions(shape, most, data):
    whole = torch.arange(math.prod(shape)).view(shape)
    first, second = data.draw(boxes_in(shape)), data.draw(boxes_in(shape))
    elements = first.of(whole).flatten().tolist()
    assert first.positions_in(shape, whole.device).flatten().tolist() == elements
    assert first.overlap(second).numel() == len(set(elements) & set(second.of(whole).flatten().tolist()))
    start = 0
    for run in first.runs(most):
        assert 0 < run.numel() <= most and run.first_position_in(first) == start
        assert run.of(first.of(whole), first).flatten().tolist() == elements[start : start + run.numel()]
        start += run.numel()
    assert start == len(elements)
