"""The recipes' `optimizer`, against the optimizers of torch and torchao in a plain loop."""

import pickletools
import re
import sys
import zipfile

import pytest
import torch
import transformers
from block_model import whole_weights
from tiny_transformers import SIZES
from torch.utils.data import DataLoader
from toys import fit_until, trainer

import dtrainer as dt
from dtrainer.cli import estimate
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.pretraining import LanguageModel
from dtrainer.recipes.transformers_model import TransformersModel

NEW = ["adamw_8bit", "muon"]
STEPS = 4


def make_net(hidden_size=32, intermediate_size=131):
    """Two ranks divide neither 131 nor 259 rows evenly."""
    torch.manual_seed(0)
    sizes = {"hidden_size": hidden_size, "intermediate_size": intermediate_size, "vocab_size": 259}
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(**{**SIZES, **sizes, "num_hidden_layers": 1}))


def batches():
    ids = torch.randint(259, (2 * STEPS, 8), generator=torch.Generator().manual_seed(0))
    return DataLoader([{"input_ids": each, "labels": each} for each in ids], 1)


def fit(folder, optimizer, net=None, stop_at=None, **settings):
    """torchao would compile its update for each shape, which takes minutes."""
    model = TransformersModel(net or make_net(), lr=0.01, weight_decay=0.1, optimizer=optimizer)
    model.own_callbacks = []
    settings = {"max_steps": STEPS, "global_batch_size": 2, **settings}
    with torch.compiler.set_stance("force_eager"):
        if stop_at:
            fit_until(stop_at, folder, model, batches(), **settings)
        else:
            trainer(folder, **settings).fit(model, batches())
    return whole_weights(model)


def plain_loop(net, optimizers):
    schedulers = [transformers.get_scheduler("linear", each, 0, STEPS) for each in optimizers]
    for number, batch in enumerate(batches(), 1):
        (net(**batch).loss / 2).backward()
        if number % 2 == 0:
            for each in (*optimizers, *schedulers):
                each.step()
            net.zero_grad()
    return whole_weights(net)


def groups(parameters):
    return [{"params": [each], "weight_decay": 0.1 if each.ndim == 2 else 0.0} for each in parameters]


def test_muon_is_torchs_for_the_blocks_matrices_and_adamw_for_the_rest(tmp_path):
    net = make_net()
    matrices = [each for name, each in net.named_parameters() if "_proj" in name]
    others = [each for name, each in net.named_parameters() if "_proj" not in name]
    muon = torch.optim.Muon(groups(matrices), 0.01, adjust_lr_fn="match_rms_adamw")
    expected = plain_loop(net, [muon, torch.optim.AdamW(groups(others), 0.01, fused=True)])
    assert torch.equal(fit(tmp_path, "muon"), expected)


def test_the_8_bit_adamw_is_torchaos_where_rows_are_whole_blocks(tmp_path):
    import torchao.optim

    net = make_net(256, 256)
    with torch.compiler.set_stance("force_eager"):
        expected = plain_loop(net, [torchao.optim.AdamW8bit(groups(net.parameters()), 0.01)])
    assert torch.equal(fit(tmp_path, "adamw_8bit", make_net(256, 256)), expected)

    (file,) = (tmp_path / "checkpoints").glob("step-*")
    assert file.stat().st_size < 6.5 * len(expected)  # Four bytes for each weight, and one for each average.
    with zipfile.ZipFile(file) as archive:
        (name,) = (each for each in archive.namelist() if each.endswith("data.pkl"))
        assert not any("torchao" in str(argument) for _, argument, _ in pickletools.genops(archive.read(name)))
    torch.load(file, weights_only=True)


@pytest.mark.parametrize("optimizer", NEW)
def test_a_run_moves_between_fsdp_ddp_and_one_process_and_ends_with_the_same_weights(tmp_path, two_ranks, optimizer):
    def fit_on_two_ranks(name, parallel, stop_at=None):
        return two_ranks.run(lambda: fit(tmp_path / name, optimizer, stop_at=stop_at, parallel=parallel()))[1]

    in_one_process = fit(tmp_path / "one", optimizer)
    for parallel in (dt.FSDP, dt.DDP):
        expected = fit_on_two_ranks(f"whole {parallel.__name__}", parallel)
        torch.testing.assert_close(expected, in_one_process, rtol=0, atol=1e-6)
        fit_on_two_ranks(parallel.__name__, parallel, stop_at=2)
        assert torch.equal(fit_on_two_ranks(parallel.__name__, parallel), expected)

    fit(tmp_path / "moved", optimizer, stop_at=1)
    fit_on_two_ranks("moved", dt.FSDP, stop_at=3)
    torch.testing.assert_close(fit(tmp_path / "moved", optimizer), in_one_process, rtol=0, atol=1e-6)


def test_estimate_counts_the_8_bit_state(tmp_path):
    class WithData(dt.DataModule):
        def train_dataloader(self):
            return batches()

    model = TransformersModel(make_net(256, 256), optimizer="adamw_8bit")
    text = estimate.run(trainer(tmp_path, max_steps=1), model, WithData(), 1, is_for_gpu=True)
    sizes = {name: float(size) for name, size in re.findall(r"(\w+) +([\d.]+) MiB", text)}
    assert sizes["optimizer"] == pytest.approx(sizes["weights"] / 2, rel=0.05)
    assert "peak" in sizes


@pytest.mark.parametrize(("before", "now"), [("adamw", "muon"), ("muon", "adamw_8bit"), ("adamw_8bit", "adamw")])
def test_another_optimizer_at_a_resume_is_refused(tmp_path, before, now):
    names = {"adamw": "AdamW", "adamw_8bit": "AdamW8bit", "muon": "Muon"}
    fit(tmp_path, before, stop_at=1)
    with pytest.raises(ValueError, match=f"class was {names[before]} and is now {names[now]}"):
        fit(tmp_path, now)


@pytest.mark.parametrize("recipe", [CausalLM, LanguageModel])
def test_the_language_model_recipes_take_the_option(tmp_path, llama, recipe, monkeypatch):
    run = trainer(tmp_path, max_steps=1)
    ids = torch.arange(8).view(1, 8)
    run.fit(recipe(llama, warmup_steps=0, optimizer="muon"), [{"input_ids": ids, "labels": ids}])
    assert [type(each).__name__ for each in run.optimizers] == ["Muon", "AdamW"]

    with pytest.raises(ValueError, match="optimizer is 'sgd'; expected one of adamw, adamw_8bit, muon"):
        recipe(llama, optimizer="sgd")
    monkeypatch.setitem(sys.modules, "torchao", None)
    with pytest.raises(ValueError, match=r"pip install '\.\[torchao\]'"):
        recipe(llama, optimizer="adamw_8bit")
