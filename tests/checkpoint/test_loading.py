"""A checkpoint reaches every rank in pieces, with the values that `torch.load` gives and without a second copy."""

import re
import sys
import zipfile
from contextlib import ExitStack
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch import nn
from toys import Scalar, checkpoint, numbers, trainer

import dtrainer as dt
from dtrainer.checkpoint import loader
from dtrainer.checkpoint.folder import read_checkpoint
from dtrainer.checkpoint.loader import CheckpointLoader, read_all_tensors
from dtrainer.distributed.tree import Tree
from dtrainer.errors import UsageError

MIB = 2**20


def save_as_model(path, state):
    torch.save({"format": 1, "step": 1, "epoch": 0, "seed": 0, "model": state}, path)
    return path


def take_model(path, targets=None):
    with ExitStack() as cleanup:
        world = trainer(path.parent).world
        return CheckpointLoader(world, lambda: read_checkpoint(path, only=["model"]), cleanup).take("model", targets)


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


def assorted_tensors():
    values = torch.randn(3, 5, 7, generator=torch.Generator().manual_seed(0))
    dtypes = (torch.bool, torch.int8, torch.uint16, torch.bfloat16, torch.float64, torch.complex128)
    shared, tied = values.clone(), values + 1
    return {
        **{str(dtype): values.relu().to(dtype) for dtype in dtypes},
        "scalar": torch.tensor(3),
        "empty": torch.empty(0, 4),
        "sparse": values.relu().to_sparse(),
        "transposed": values.clone().transpose(0, 2),
        "start of a storage": values.clone()[:1],
        "views": (shared[0], shared[2]),
        "conjugate": torch.complex(values, values).conj(),
        "parameter": nn.Parameter(values + 2),
        "tied": [tied, {"again": tied}],
    }


def test_every_kind_of_tensor_reaches_every_rank(ranks, tmp_path):
    path = save_as_model(tmp_path / "a.pt", assorted_tensors())

    def load():
        # A row of the float64 tensor is larger than this, and several small tensors fit in it.
        with mock.patch.object(loader, "MESSAGE_BYTES", 96):
            state = take_model(path)
        assert_same(state, assorted_tensors())
        assert state["tied"][0] is state["tied"][1]["again"]

    ranks.run(load)


def test_one_process_reads_every_kind_of_tensor(tmp_path):
    path = save_as_model(tmp_path / "a.pt", assorted_tensors())
    state = read_all_tensors(read_checkpoint(path, only=["model"])).states["model"]
    assert_same(state, assorted_tensors())
    assert state["tied"][0] is state["tied"][1]["again"]


def test_a_file_from_a_machine_with_the_other_byte_order_is_converted(tmp_path):
    weight = torch.arange(6.0)
    native = save_as_model(tmp_path / "native.pt", {"weight": weight})
    changed = {"byteorder": {"little": "big", "big": "little"}[sys.byteorder], "0": weight.numpy().byteswap().tobytes()}
    with zipfile.ZipFile(native) as source, zipfile.ZipFile(tmp_path / "other.pt", "w") as other:
        for name in source.namelist():
            other.writestr(name, changed.get(name.split("/")[-1], source.read(name)))
    assert_same(take_model(tmp_path / "other.pt"), {"weight": weight})


def test_no_broadcast_is_larger_than_a_message(two_ranks, tmp_path):
    state = {"long": torch.arange(50_000.0), "wide": torch.ones(2, 30_000), "small": [torch.ones(2) for _ in range(50)]}
    path = save_as_model(tmp_path / "a.pt", state)

    def broadcast_sizes():
        with (
            mock.patch.object(loader, "MESSAGE_BYTES", 2**16),
            mock.patch.object(Tree, "_send", autospec=True, side_effect=Tree._send) as send,
        ):
            assert_same(take_model(path), state)
        return [size for call in send.call_args_list if (size := call.args[1].nbytes) > 512]  # Not the sync points.

    sizes, _ = two_ranks.run(broadcast_sizes)
    assert max(sizes) == 2**16 and sum(sizes) > 440_000
    assert len(sizes) < 15, "Small tensors are sent together."


def test_a_target_is_filled_whatever_its_strides(tmp_path, monkeypatch):
    monkeypatch.setattr(loader, "MESSAGE_BYTES", 32)
    weight = torch.randn(2, 3, 4, 5)
    target = torch.zeros(2, 3, 4, 5).to(memory_format=torch.channels_last)
    take_model(save_as_model(tmp_path / "a.pt", {"weight": weight}), lambda state: [(state["weight"], target)])
    assert_same(target, weight)


class WithLayers(Scalar):
    def __init__(self, *layers):
        super().__init__()
        self.layers = nn.ModuleList(layers)


class SubtractsOnLoad(nn.Linear):
    def _load_from_state_dict(self, state, prefix, *arguments):
        state[f"{prefix}weight"] = state[f"{prefix}weight"] - self.weight
        super()._load_from_state_dict(state, prefix, *arguments)


def tied_layers():
    first, second = nn.Linear(3, 3), nn.Linear(3, 3)
    second.weight = first.weight
    return first, second


def separate_layers():
    return nn.Linear(3, 3), nn.Linear(3, 3)


LAYERS = {
    "tied": (tied_layers, tied_layers),
    "tied when saved": (tied_layers, separate_layers),
    "tied when loaded": (separate_layers, tied_layers),
    "another dtype": (separate_layers, lambda: [layer.bfloat16() for layer in separate_layers()]),
    "own loading code": (separate_layers, lambda: [SubtractsOnLoad(3, 3), nn.Linear(3, 3)]),
    "lazy": (separate_layers, lambda: [nn.LazyLinear(3), nn.Linear(3, 3)]),
}


@pytest.mark.parametrize(("saved_layers", "new_layers"), LAYERS.values(), ids=LAYERS)
def test_the_model_gets_what_load_state_dict_would_give_it(tmp_path, saved_layers, new_layers):
    trainer(tmp_path, max_steps=1).fit(WithLayers(*saved_layers()), numbers(4, 2))

    def new_model():
        torch.manual_seed(1)
        return WithLayers(*new_layers())

    (expected := new_model()).load_state_dict(checkpoint(tmp_path)["model"])
    trainer(tmp_path).validate(model := new_model(), numbers(4, 2), checkpoint="last")
    assert_same(model.state_dict(), expected.state_dict())


@pytest.mark.parametrize("more_layers", [[], [nn.Linear(3, 4)]], ids=["fewer names", "another shape"])
def test_another_models_checkpoint_changes_no_weight(tmp_path, more_layers):
    trainer(tmp_path, max_steps=1).fit(WithLayers(*separate_layers()), numbers(4, 2))
    model = WithLayers(nn.Linear(3, 3), *more_layers)
    before = {name: weight.clone() for name, weight in model.state_dict().items()}
    with pytest.raises(UsageError, match="saved from another model"):
        trainer(tmp_path).validate(model, numbers(4, 2), checkpoint="last")
    assert_same(model.state_dict(), before)


# Peak memory

WEIGHT_MIB = 40
"""malloc gives a block of over 32 MiB back when it is freed, so what earlier tests left cannot hide an allocation."""
needs_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")


class Large(Scalar):
    def __init__(self):
        super().__init__()
        self.layer = nn.ParameterList([torch.ones(WEIGHT_MIB * MIB // 4)])

    def training_step(self, batch):
        return self.weight * batch[0].mean() + self.layer[0].sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1, momentum=0.9)


def added_peak_mib(call):
    """Return how far this process's resident memory rises during the call."""

    def peak_mib():
        return int(re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1]) / 1024

    with mock.patch.object(loader, "MESSAGE_BYTES", MIB):
        Path("/proc/self/clear_refs").write_text("5")  # This resets the peak.
        before_mib = peak_mib()
        call()
        return peak_mib() - before_mib


@pytest.fixture(scope="module")
def large_run(tmp_path_factory):
    """A finished run, whose checkpoint has three tensors of `WEIGHT_MIB`: a weight, its momentum and its average."""
    run_dir = tmp_path_factory.mktemp("large")
    trainer(run_dir / "written", max_steps=1, callbacks=[dt.EMA()]).fit(Large(), numbers(4, 2))
    # In the folder where this process has finished a run, it would refuse to fit another model.
    run_dir = (run_dir / "written").rename(run_dir / "moved")
    yield run_dir
    (run_dir / "checkpoints/last.pt").resolve().unlink()


def added_by_checkpoint_mib(run_dir, model):
    """Return how much higher the peak of `validate` is with the checkpoint than without."""

    def validate(which):
        return added_peak_mib(lambda: trainer(run_dir).validate(model, numbers(4, 2), checkpoint=which))

    validate(None)  # The first call imports modules.
    without_mib = validate(None)
    return validate("last") - without_mib


@needs_linux
@pytest.mark.parametrize("size", [1, 2])
def test_evaluating_a_checkpoint_needs_no_copy_of_its_tensors(pools, large_run, size):
    def measure():
        added_mib = added_by_checkpoint_mib(large_run, model := Large())
        assert model.layer[0].eq(torch.tensor(1.0).lerp(torch.tensor(0.9), 1 - 0.999)).all()  # The average.
        return added_mib

    assert max(pools[size].run(measure)) < WEIGHT_MIB / 2


@needs_linux
def test_a_compiled_model_needs_no_copy_either(large_run):
    model = Large()
    model.layer = torch.compile(model.layer, backend="eager")
    assert added_by_checkpoint_mib(large_run, model) < WEIGHT_MIB / 2


@needs_linux
def test_a_resume_allocates_only_the_state_that_it_keeps(large_run):
    """The run has finished, so no step and no save adds to the momentum and the average."""
    model, resumed = Large(), trainer(large_run, max_steps=1, callbacks=[dt.EMA()])
    added_mib = added_peak_mib(lambda: resumed.fit(model, numbers(4, 2)))
    assert 1.5 * WEIGHT_MIB < added_mib < 2.5 * WEIGHT_MIB


@pytest.mark.gpu
def test_on_a_gpu_the_host_never_has_the_optimizers_state(large_run):
    model = Large().cuda()

    def resume():
        trainer(large_run, max_steps=1, device="cuda").fit(model, numbers(4, 2))

    resume()  # The first call loads CUDA's libraries.
    assert added_peak_mib(resume) < WEIGHT_MIB / 2
