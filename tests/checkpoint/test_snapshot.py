"""A snapshot stores tied tensors once, and must not take different tensors for tied ones."""

import torch

from dtrainer.checkpoint.snapshot import SnapshotBuffers


def snapshot(**state):
    return SnapshotBuffers(heartbeat=lambda: None).take(state)


class Wrapper(torch.Tensor):
    """It has no memory of its own, like the quantized weights of torchao."""

    def __new__(cls, inner):
        wrapper = torch.Tensor._make_wrapper_subclass(cls, inner.shape, dtype=inner.dtype)
        wrapper.inner = inner
        return wrapper

    @classmethod
    def __torch_dispatch__(cls, operator, types, args=(), kwargs=None):
        result = operator(*[each.inner if isinstance(each, cls) else each for each in args], **(kwargs or {}))
        return cls(result) if isinstance(args[0], cls) else result


def test_wrapped_tensors_of_one_shape_keep_their_own_values():
    taken = snapshot(first=Wrapper(torch.ones(2)), second=Wrapper(torch.zeros(2)))
    assert (taken["first"].tolist(), taken["second"].tolist()) == ([1, 1], [0, 0])


def test_a_conjugate_view_keeps_its_own_values():
    point = torch.tensor([1 + 2j])
    taken = snapshot(point=point, conjugate=point.conj(), up=point.imag, down=point.conj().imag)
    assert [tensor.item() for tensor in taken.values()] == [1 + 2j, 1 - 2j, 2, -2]


def test_a_last_snapshot_copies_only_what_cannot_be_saved_as_it_is():
    whole, other = torch.arange(6.0), torch.arange(6.0)
    state = {"whole": whole, "tied": whole, "bits": whole.view(torch.int32), "part": other[:2]}
    state["transposed"] = other.view(2, 3).T
    taken = SnapshotBuffers(heartbeat=lambda: None).take(state, shares=True)
    assert [name for name in state if taken[name].data_ptr() == state[name].data_ptr()] == ["whole", "tied"]
    torch.testing.assert_close(taken, state, rtol=0, atol=0)
