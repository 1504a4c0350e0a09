"""The `causal_lm` recipe on a GPU, with its default settings."""

import contextlib
from unittest import mock

import pytest
import torch
from graph_runs import watching
from masked_attention import masked_varlen_attention
from toys import column
from tuned_chats import chats, save_model

import dtrainer as dt
from dtrainer import devices
from dtrainer.recipes.causal_lm import CausalLM
from dtrainer.recipes.hf.flat_attention import varlen


def fit(tmp_path, run, options, **settings):
    torch.manual_seed(0)
    name = str(tmp_path / "base")
    trainer = dt.Trainer(tmp_path / run, max_epochs=5, log_every="1 step", **{"device": "cuda", **settings})
    model, data = CausalLM(name, lr=1e-3, **options), chats(tmp_path, name)
    with watching() as seen:
        trainer.fit(model, datamodule=data)
    seen["attention"] = set(model.before_transfer(next(iter(data.val_dataloader())))["conversations"])
    return column(tmp_path / run, "train", "train_loss"), seen


@pytest.mark.parametrize("options", [{}, {"lora_rank": 2, "gradient_checkpointing": True}])
def test_flat_steps_are_replayed_so_they_read_nothing_from_the_device(tmp_path, gpu, options):
    def run():
        stand_in = mock.patch.object(varlen, "varlen_attn", masked_varlen_attention)
        with contextlib.nullcontext() if devices.GPU_TYPE == "cuda" else stand_in:
            losses, seen = fit(tmp_path, "run", options, cuda_graphs=True)
        assert "cu_seq_lens_q" in seen["attention"], seen["printed"]
        assert seen["training"] > 5 and seen["evaluation"] > 3, seen["printed"]
        assert losses == pytest.approx(fit(tmp_path, "cpu", options, device="cpu")[0], rel=0.01)

    save_model(tmp_path / "base", "mistral", sliding_window=30)
    gpu.run(run)


def test_without_the_kernel_the_attention_runs_for_each_conversation(tmp_path, gpu):
    def run():
        with mock.patch.object(varlen, "varlen_attn", side_effect=RuntimeError("no kernel image")):
            losses, seen = fit(tmp_path, "run", {})
        assert "one conversation at a time, because the faster path fails" in seen["printed"], seen["printed"]
        assert losses == pytest.approx(fit(tmp_path, "cpu", {}, device="cpu")[0], rel=0.01)

    save_model(tmp_path / "base")
    gpu.run(run)
