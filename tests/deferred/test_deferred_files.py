"""Under `defer_init`, weights in memory-mapped files are read only when they are needed."""

import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from torch import nn

import dtrainer as dt
from dtrainer.deferred import compute, is_deferred, materialize
from dtrainer.deferred.constants import is_in_file
from dtrainer.deferred.record import record_of
from dtrainer.errors import UsageError

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="Only Linux tells which memory belongs to a file.")


def needs_no_memory(tensor):
    return record_of(tensor).memory is None if is_deferred(tensor) else is_in_file(tensor)


def assert_same_weights(model, expected):
    materialize(model)
    assert [name for name, _ in model.named_parameters()] == [name for name, _ in expected.named_parameters()]
    torch.testing.assert_close(model.state_dict(), expected.state_dict(), rtol=0, atol=0)
    torch.testing.assert_close(dict(model.named_buffers()), dict(expected.named_buffers()), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("kind", "dtype", "shard_size"),
    [
        ("llama", torch.float32, "1GB"),
        ("llama", torch.bfloat16, "100KB"),
        ("gpt2", torch.bfloat16, "1GB"),
        ("mixtral", torch.bfloat16, "1GB"),
    ],
)
def test_from_pretrained(tmp_path, kind, dtype, shard_size):
    from transformers import AutoConfig, AutoModelForCausalLM

    sizes = {"hidden_size": 128, "intermediate_size": 256, "num_attention_heads": 4, "num_key_value_heads": 4}
    config = AutoConfig.for_model(kind, vocab_size=300, num_hidden_layers=2, bos_token_id=0, eos_token_id=0, **sizes)
    AutoModelForCausalLM.from_config(config).to(dtype).save_pretrained(tmp_path, max_shard_size=shard_size)
    expected = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    with dt.defer_init():
        model = AutoModelForCausalLM.from_pretrained(tmp_path, dtype=torch.float32)
    assert "HF_DEACTIVATE_ASYNC_LOAD" not in os.environ
    assert all(needs_no_memory(parameter) for parameter in model.parameters() if parameter.numel() >= 2**14)
    assert_same_weights(model, expected)


@pytest.fixture(params=["safetensors", "torch"])
def saved(request, tmp_path):
    """A layer, and a function that maps the file with its weights."""
    layer, path = nn.Linear(200, 200), tmp_path / "weights"
    if request.param == "torch":
        torch.save(layer.state_dict(), path)
        return layer, lambda: torch.load(path, mmap=True)
    safetensors.torch.save_file(layer.state_dict(), path)
    return layer, lambda: safetensors.torch.load_file(path)


@pytest.mark.parametrize("assign", [False, True])
def test_load_state_dict_and_a_cast(saved, assign):
    expected, load = saved
    with dt.defer_init():
        layer = nn.Linear(200, 200)
        layer.load_state_dict(load(), assign=assign)
        layer.double()
    assert is_deferred(layer.weight) and needs_no_memory(layer.weight)
    assert_same_weights(layer, expected.double())


def test_a_mapped_tensor_may_change_inside_the_block(saved):
    expected, load = saved
    with dt.defer_init():
        layer, state = nn.Linear(200, 200), load()
        layer.load_state_dict(state)
        state["weight"].data[7].zero_()
    assert_same_weights(layer, expected)


@pytest.mark.parametrize("change", [lambda weight: weight[7].zero_(), lambda weight: weight.data.mul_(2)])
def test_a_mapped_tensor_that_changes_after_the_block_is_an_error(saved, change):
    with dt.defer_init():
        layer, state = nn.Linear(200, 200), saved[1]()
        layer.load_state_dict(state)
    change(state["weight"])
    with pytest.raises(UsageError, match="from a memory-mapped file was changed"):
        compute(layer.weight)


def test_shared_memory_is_not_taken_for_a_file():
    assert not is_in_file(torch.ones(200, 200).share_memory_())


MEASURE = """
import json, re, sys
from pathlib import Path

import safetensors.torch, torch
from torch import nn

import dtrainer as dt
from dtrainer.deferred import compute

def mib(name):
    return int(re.search(name + r":\\s+(\\d+)", Path("/proc/self/status").read_text())[1]) / 1024

def build(layers):
    return nn.Sequential(*(nn.Linear(1024, 1024) for _ in range(layers)))

with dt.defer_init():
    compute(build(1).double()[0].weight)  # This imports more of torch.
anonymous, peak = mib("RssAnon"), mib("VmHWM")
with dt.defer_init():
    model = build(32)
for parameter in model.parameters():
    compute(parameter)
growth = {"peak of building and computing": mib("VmHWM") - peak}
with dt.defer_init():
    model.load_state_dict(safetensors.torch.load_file(sys.argv[1]))
assert all(compute(parameter).eq(1).all() for parameter in model.parameters())
print(json.dumps(growth | {"after loading": mib("RssAnon") - anonymous}))
"""


@pytest.mark.slow
def test_a_model_of_128_mib_needs_the_memory_of_a_few_tensors(tmp_path):
    shapes = {"weight": (1024, 1024), "bias": (1024,)}
    weights = {f"{n}.{name}": torch.ones(shape).bfloat16() for n in range(32) for name, shape in shapes.items()}
    safetensors.torch.save_file(weights, tmp_path / "weights")
    output = subprocess.check_output([sys.executable, "-c", MEASURE, tmp_path / "weights"])
    assert max(json.loads(output).values()) < 32, output
