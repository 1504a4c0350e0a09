"""FSDP on CUDA, with a rank for each of up to two GPUs. `fully_shard` does not run on the simulated GPU."""

import contextlib

import pytest
import torch
from block_model import Stack, assert_all_close, fit, fitted_weights, loader, plain_weights, whole_weights
from rank_pool import Ranks
from torch import nn
from toys import rows, trainer

import dtrainer as dt

pytestmark = pytest.mark.gpu


@pytest.fixture(scope="module")
def gpu_ranks():
    with contextlib.closing(Ranks(min(2, torch.cuda.device_count()), gpus="cuda")) as ranks:
        yield ranks


class WithScalar(Stack):
    def add_members(self):
        self.scale = nn.Parameter(torch.tensor(1.5))

    def features(self, x):
        return super().features(x) * self.scale


@pytest.mark.parametrize(
    "options", [{}, {"cpu_offload": True}, {"reshard_after_forward": False, "activation_checkpointing": True}], ids=str
)
def test_a_resumed_run_matches_a_plain_loop(gpu_ranks, tmp_path, options):
    def train():
        settings = {"device": "cuda", "parallel": dt.FSDP(**options), "gradient_clip_norm": 0.5}
        fit(tmp_path, WithScalar, loader(), loader(), stop_at=2, callbacks=[dt.EMA(0)], **settings)
        model = fit(tmp_path, WithScalar, loader(), loader(), callbacks=[dt.EMA(0)], **settings)
        assert model.first.weight.to_local().is_cpu == ("cpu_offload" in options)
        return whole_weights(model)

    assert_all_close(gpu_ranks.run(train), plain_weights(WithScalar(), clip=0.5))
    assert all(tensor.is_cpu for tensor in dt.load_weights(tmp_path).values())


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_with_dropout_changes_no_bit(gpu_ranks, tmp_path, precision):
    def train(name, stop_at=None):
        settings = {"device": "cuda", "precision": precision, "max_steps": 12, "stop_at": stop_at}
        return fitted_weights(tmp_path / name, lambda: Stack(torch.float32, dropout=0.2), **settings)

    expected = gpu_ranks.run(train, "uninterrupted")[0]
    gpu_ranks.run(train, "resumed", 8)
    assert torch.equal(gpu_ranks.run(train, "resumed")[0], expected)
    assert not torch.equal(expected, whole_weights(Stack(torch.float32)))
    assert rows(tmp_path / "resumed") == rows(tmp_path / "uninterrupted")


def test_an_ordinary_step_never_waits_for_the_gpu(gpu_ranks, tmp_path):
    class ForbidWaits(dt.Callback):
        def on_step_end(self, trainer):
            torch.cuda.set_sync_debug_mode("error" if 2 < trainer.step < 8 else "default")

    def train():
        settings = {"precision": "bf16", "gradient_clip_norm": 1.0, "callbacks": [ForbidWaits(), dt.EMA()]}
        run = trainer(tmp_path, device="cuda", parallel=dt.FSDP(), max_steps=10, **settings)
        run.fit(Stack(torch.float32), list(loader()) * 10)
        return run.step

    assert set(gpu_ranks.run(train)) == {10}


def test_under_autocast_the_gpu_holds_only_a_few_blocks_at_a_time(gpu_ranks, tmp_path):
    class Deep(Stack):
        def add_members(self):
            wide = (nn.Sequential(nn.Linear(5, 2048), nn.Linear(2048, 2048), nn.Linear(2048, 5)) for _ in range(32))
            self.blocks = nn.ModuleList(wide)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-5)  # At Stack's rate, layers this wide diverge in one step.

    def peak_over_weights():
        model = Deep(torch.float32)
        weights_bytes = sum(parameter.nbytes for parameter in model.parameters())
        before = torch.cuda.memory_allocated()
        torch.cuda.reset_peak_memory_stats()
        fit(tmp_path, lambda: model, device="cuda", precision="bf16", max_steps=2, parallel=dt.FSDP(cpu_offload=True))
        return (torch.cuda.max_memory_allocated() - before) / weights_bytes

    # Half-precision copies of all blocks alone would be 0.5.
    assert max(gpu_ranks.run(peak_over_weights)) < 0.45
