"""A frozen base in 4 bits, against torchao's NF4 tensors and against plain layers with the rounded weights."""

from pathlib import Path
from unittest import mock

import peft
import pytest
import torch
from tiny_transformers import byte_tokenizer
from toys import At, column, interrupt
from tuned_chats import EXPERTS, chats, load, save_model, score, tune

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.hf import nf4

QLORA = {"lora_rank": 4, "base_dtype": "nf4", "samples": 0}
LARGE = {"hidden_size": 256, "intermediate_size": 512}


def rounded_base(name):
    net = load(name)
    for key, weight in net.named_parameters():
        if weight.ndim == 2 and (".layers." in key or ".h." in key):
            weight.data = nf4.from_nf4(nf4.to_nf4(weight.data.bfloat16())).view(weight.shape).float()
    return net


def test_the_levels_are_torchaos_and_the_error_is_no_larger():
    from torchao.quantization import to_nf4

    weight = torch.randn(512, 1024, generator=torch.Generator().manual_seed(0)).bfloat16()
    theirs, packed = to_nf4(weight.float()), nf4.to_nf4(weight)
    assert (packed[:, :32].flatten() == theirs.quantized_data).float().mean() > 0.998  # Its levels have four digits.
    error = (nf4.from_nf4(packed).view(weight.shape).float() - weight).norm()
    assert error <= (to_nf4(weight).get_original_weight().float() - weight).norm()


def test_zeros_and_equal_scales_survive():
    weight = torch.tensor([0.0, 1e-30, -3.0, 1e30]).bfloat16()[:, None].expand(4, 64)
    assert torch.equal(nf4.from_nf4(nf4.to_nf4(weight)), weight)


def test_the_blocks_take_a_quarter_and_are_quantized_only_when_placed(tmp_path):
    name = save_model(tmp_path, **LARGE)
    with mock.patch.object(nf4, "_nearest_levels", wraps=nf4._nearest_levels) as quantizing:
        model = CausalLM(name, **QLORA)
        assert quantizing.call_count == 0
    blocks = model.net.get_base_model().model.layers
    used = sum(each.nbytes for each in blocks.parameters() if not each.requires_grad)
    assert used <= 0.28 * 2 * sum(each.numel() for each in load(name).model.layers.parameters())


@pytest.mark.parametrize("backend", [None, "aot_eager_decomp_partition"])
def test_no_unpacked_weight_waits_for_the_backward_pass(backend):
    layers = torch.nn.Sequential(torch.nn.Linear(64, 128), torch.nn.Tanh(), torch.nn.Linear(128, 64))
    with mock.patch.object(nf4, "_mention_the_rest"):
        nf4.quantize_layers(layers.bfloat16().requires_grad_(False), layers[::2])
    saved, inputs = [], torch.randn(3, 64, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(lambda each: saved.append(each) or each, lambda each: each):
        output = (torch.compile(layers.float(), backend=backend, fullgraph=True) if backend else layers.float())(inputs)
    (gradient,) = torch.autograd.grad(output.sum(), inputs)
    assert saved and all(each.numel() < 64 * 128 for each in saved)
    nf4.dequantize_layers(layers)
    torch.testing.assert_close(gradient, torch.autograd.grad(layers(inputs).sum(), inputs)[0])


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_adapter_and_the_merged_model_are_what_was_trained(tmp_path, kind):
    name = save_model(tmp_path / "base", kind)
    loss = tune(tmp_path, name, **QLORA)
    assert main(["export", str(tmp_path / "run"), "--merge"]) == 0
    merged = score(load(tmp_path / "run/merged"), name)
    assert merged == pytest.approx(loss, rel=2e-3)
    adapted = peft.PeftModel.from_pretrained(rounded_base(name), tmp_path / "run/pretrained")
    assert score(adapted, name) == pytest.approx(merged, rel=1e-3)
    assert abs(score(peft.AutoPeftModelForCausalLM.from_pretrained(tmp_path / "run/pretrained"), name) - merged) > 1e-3
    with pytest.raises(UsageError, match="frozen weights"):
        tune(tmp_path, name, **QLORA | {"base_dtype": "bf16"}, settings={"max_epochs": 2})


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_a_sharded_run_resumes_on_other_ranks_with_new_tokens(tmp_path, pools, precision):
    def run(folder, parallel, stop_at=None):
        settings = {"parallel": parallel, "precision": precision, "global_batch_size": 6, "max_epochs": 3}
        settings |= {"callbacks": [At(stop_at, interrupt)], "checkpoint_every": "1 step", "log_every": "1 step"}
        return tune(tmp_path, name, folder, tmp_path / "tokenizer", settings, gradient_checkpointing=True, **QLORA)

    def stop():
        with pytest.raises(InterruptedError):
            run("moved", dt.FSDP(), stop_at=2)

    name = save_model(tmp_path / "base", **LARGE, initializer_range=0.02)
    tokenizer = byte_tokenizer()
    tokenizer.add_tokens(["rain"])
    tokenizer.save_pretrained(tmp_path / "tokenizer")
    expected = run("one", dt.DDP())
    pools[3].run(stop)
    assert pools[3].run(lambda: run("moved", dt.FSDP())) == pytest.approx([expected] * 3, rel=0.02)
    norms = [column(tmp_path / each, "train", "grad_norm") for each in ("moved", "one")]
    assert norms[0] == pytest.approx(norms[1], rel=0.05)
    assert main(["export", str(tmp_path / "moved"), "--merge"]) == 0
    assert score(load(tmp_path / "moved/merged"), tmp_path / "tokenizer") == pytest.approx(expected, rel=0.02)


def test_experts_that_stay_in_bf16_are_named(tmp_path):
    with pytest.warns(UserWarning, match=r"% of the blocks' weights stay in bf16, such as .*experts"):
        CausalLM(save_model(tmp_path, "qwen3_moe", **EXPERTS), **QLORA)


def test_estimate_counts_the_packed_shards(tmp_path, capsys):
    def weights_mib(base_dtype):
        config = Path(__file__).parents[2] / "launch/configs/qlora.yaml"
        options = [f"--model.name={name}", f"--model.base_dtype={base_dtype}", "--model.lora_rank=1"]
        options += [f"--data.train={tmp_path}/chat.jsonl", "--data.max_length=200", f"--trainer.run_dir={tmp_path}/run"]
        assert main(["estimate", f"--config={config}", "--ranks=2", *options]) == 0
        printed = capsys.readouterr().out
        assert "\n  peak " in printed
        return float(printed.partition("\n  weights")[2].split()[0])

    name = save_model(tmp_path / "base", **LARGE, num_hidden_layers=4)
    chats(tmp_path, name)
    assert 0.25 < weights_mib("nf4") / weights_mib("bf16") < 0.33
