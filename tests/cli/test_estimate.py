"""`dtrainer estimate`, against sizes that are worked out by hand and against the allocations of a real run."""

import itertools
import re
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import yaml

from dtrainer.launch import main

PROJECT = """
import itertools

import torch
import torchmetrics
from torch import nn
from torch.utils.data import DataLoader

import dtrainer as dt


class Block(nn.Sequential):
    def __init__(self, width):
        super().__init__(*(layer for _ in range(2) for layer in (nn.Linear(width, width, bias=False), nn.GELU())))


class Net(dt.Module):
    def __init__(self, width: int = 1024, frozen_blocks: int = 0):
        super().__init__()
        self.width, self.blocks = width, nn.ModuleList(Block(width) for _ in range(4))
        self.blocks[:frozen_blocks].requires_grad_(False)

    def forward(self, batch):
        hidden = batch.repeat(1, self.width)
        for block in self.blocks:
            hidden = block(hidden)
        return hidden

    def training_step(self, batch):
        return self(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


class Half(Net):
    def __init__(self):
        super().__init__()
        self.bfloat16()

    def forward(self, batch):
        return super().forward(batch.bfloat16())


class Prefers(Net):
    preferred_precision, prefers_master_weights = "bf16", True


class Reads(Net):
    def training_step(self, batch):
        hidden = self(batch)
        loss = hidden[batch[:, 0] > 0].square().mean()
        assert loss.isfinite() and hidden.isfinite().all() and not hidden.isnan().any()
        self.log_dict({"loss": loss.item(), "first": hidden[0, 0].item()})
        return loss


class Selects(Net):
    def __init__(self):
        super().__init__()
        self.accuracy = torchmetrics.Accuracy("multiclass", num_classes=self.width)

    def training_step(self, batch):
        hidden = self(batch)
        self.accuracy(hidden, batch[:, 0].long())
        self.log("accuracy", self.accuracy)
        return hidden[hidden > 0].mean()


class Experts(Net):
    def __init__(self):
        super().__init__()
        self.head = nn.Parameter(torch.zeros(2 * self.width, self.width))

    def training_step(self, batch):
        weights = self.head.view(2, self.width, self.width)
        ends = torch.tensor([1, len(batch)], dtype=torch.int32)
        return nn.functional.grouped_mm(self(batch), weights, offs=ends).square().mean()


class Alternates(Net):
    def training_step(self, batch, optimizer_idx):
        return self(batch).mean()

    def configure_optimizers(self):
        return [torch.optim.AdamW(self.blocks[:3].parameters()), torch.optim.SGD(self.blocks[3].parameters())]


class Endless(dt.DataModule):
    def train_dataloader(self):
        return dt.Stream(itertools.repeat(torch.ones(512, 1)), sharded=True)


class UsesNumpy(Net):
    def training_step(self, batch):
        hidden = self(batch)
        hidden.detach().numpy()
        return hidden.mean()


class Writes(dt.Callback):
    def on_fit_start(self, trainer):
        open("written", "w").close()


class Rows(dt.DataModule):
    def __init__(self, batch_size: int = 512):
        self.batch_size = batch_size

    def train_dataloader(self):
        return DataLoader(torch.ones(32 * self.batch_size, 1), self.batch_size)
"""
RUN = ["--model", "project.Net", "--data", "project.Rows", "--trainer.max_steps", "2", "--trainer.run_dir", "run"]
FSDP = ["--trainer.parallel", "FSDP", "--ranks", "8"]
WEIGHTS = 32
"""In MiB, like all sizes here: 8 matrices of 1024 x 1024 float32 numbers."""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    Path("project.py").write_text(PROJECT)
    yield
    sys.modules.pop("project", None)
    assert not dist.is_initialized()


@pytest.fixture
def estimate(capsys):
    def run(*arguments):
        status, captured = main(["estimate", *RUN, *arguments]), capsys.readouterr()
        assert status == 0, captured.err
        rows = re.findall(r"^  (\w+) +([\d.]+) ([MG])iB", captured.out, re.MULTILINE)
        sizes = {name: float(size) * (1024 if unit == "G" else 1) for name, size, unit in rows}
        return {**sizes, "text": " ".join(captured.out.split())}

    return run


@pytest.mark.parametrize(
    ("arguments", "shards"),
    [
        ([], 1),
        (["--ranks", "8", "--trainer.precision", "fp16", "--trainer.on_nonfinite", "skip"], 1),
        (FSDP, 8),
        ([*FSDP, "--trainer.parallel.replicas", "2", "--trainer.accumulate_grad_batches", "3"], 4),
        ([*FSDP, "--trainer.precision", "bf16", "--trainer.device", "cuda", "--trainer.compile", "true"], 8),
        ([*FSDP, "--trainer.precision", "fp16", "--trainer.gradient_clip_norm", "1"], 8),
    ],
)
def test_weights_gradients_and_optimizer(estimate, arguments, shards):
    sizes, share = estimate(*arguments), WEIGHTS / shards
    expected = {"weights": share, "gradients": share, "optimizer": 2 * share, "snapshot": 3 * share}
    assert {name: sizes[name] for name in expected} == expected
    assert 3 * share + sizes["activations"] <= sizes["peak"] + 0.01 <= 4 * share + sizes["activations"] + 0.02


def test_frozen_weights_and_ema_count_and_nothing_is_written(estimate):
    callbacks = ["--trainer.callbacks+=EMA", "--trainer.callbacks+=project.Writes"]
    sizes = estimate(*FSDP, "--model.frozen_blocks", "1", *callbacks)
    assert [sizes[name] for name in ("weights", "gradients", "optimizer", "EMA", "snapshot")] == [4, 3, 6, 4, 14]
    assert [path.name for path in Path().iterdir()] == ["project.py"]


def test_a_model_that_is_larger_than_any_machine(estimate):
    sizes = estimate(*FSDP, "--model.width", str(2**20), "--ranks", "16")
    assert sizes["weights"] == WEIGHTS * 2**20 / 16 and "peak" in sizes


def test_the_options_change_the_peak_as_they_should(estimate):
    rows = [*FSDP, "--data.batch_size", "4096"]
    plain = estimate(*rows)
    # Each block saves four tensors of 16 MiB. With checkpointing, all but the one that is running save one.
    recomputed = estimate(*rows, "--trainer.parallel.activation_checkpointing", "true")
    assert plain["activations"] - recomputed["activations"] >= 2 * 3 * 16
    # Three more blocks of 8 MiB are whole, less the one that is being gathered ahead.
    gathered = estimate(*rows, "--trainer.parallel.reshard_after_forward", "false")
    assert 2 * 8 <= gathered["peak"] - plain["peak"] <= 4 * 8
    offloaded = estimate(*rows, "--trainer.parallel.cpu_offload", "true")
    assert offloaded["peak"] == plain["activations"] and "weights 4.00 MiB in CPU memory" in offloaded["text"]


@pytest.mark.parametrize("arguments", [[], FSDP])
def test_half_precision_weights_count_with_their_masters(estimate, arguments):
    plain, half = estimate(*arguments), estimate(*arguments, "--model", "project.Half")
    pure = estimate(*arguments, "--model", "project.Half", "--trainer.master_weights", "false")
    for name in ("weights", "gradients", "optimizer"):
        assert plain[name] == half[name] == 2 * pure[name]
    assert "bf16 weights with fp32 masters" in half["text"]
    if arguments:  # The gathered blocks and the activations take half as much.
        assert half["activations"] < 0.8 * plain["activations"]
    else:  # All working weights exist at once.
        assert half["activations"] >= WEIGHTS / 2


def test_the_precision_is_the_one_that_a_gpu_would_get(estimate):
    assert "Precision bf16 autocast" in estimate("--model", "project.Prefers")["text"]
    assert "Precision fp32," in estimate("--model", "project.Prefers", "--trainer.device", "cpu")["text"]


def test_ddp_with_accumulation_has_gradients_outside_its_buckets(estimate):
    ddp = ["--ranks", "2", "--data.batch_size", "4096"]
    assert estimate(*ddp, "--trainer.accumulate_grad_batches", "2")["peak"] - estimate(*ddp)["peak"] == pytest.approx(
        WEIGHTS, abs=0.1
    )


def test_the_peak_is_that_of_a_real_run(estimate):
    arguments = ["--trainer.device", "cpu", "--trainer.checkpoint_every", "null", "--data.batch_size", "1024"]
    with torch.profiler.profile(profile_memory=True) as profile:
        assert main(["fit", *RUN, *arguments]) == 0
    events = [each for each in profile.profiler.kineto_results.events() if each.name() == "[memory]"]
    live = list(itertools.accumulate(each.nbytes() for each in sorted(events, key=lambda each: each.start_ns())))
    # The final save's snapshot comes after the last backward pass.
    backward_end = max(each.end_ns() for each in profile.profiler.kineto_results.events() if "Backward" in each.name())
    real_peak = max(live[: sum(each.start_ns() < backward_end for each in events)]) / 2**20
    assert estimate(*arguments)["peak"] == pytest.approx(real_peak, rel=0.01)


def test_a_step_may_read_values(estimate):
    sizes = estimate(*FSDP, "--model", "project.Reads")
    assert "peak" in sizes and "depend on values" not in sizes["text"]


def test_grouped_mm_works_in_float32(estimate):
    assert "peak" in estimate("--model", "project.Experts")


def test_alternating_optimizers_on_a_stream(estimate):
    sizes = estimate(*FSDP, "--model", "project.Alternates", "--data", "project.Endless")
    assert (sizes["gradients"], sizes["optimizer"], "peak" in sizes) == (3, 6, True)


def test_shapes_that_depend_on_weights_are_pointed_out(estimate):
    sizes = estimate(*FSDP, "--model", "project.Selects")
    assert "peak" in sizes and re.search("The results of .*index.* depend on values", sizes["text"])


@pytest.mark.parametrize(("arguments", "share"), [(FSDP, WEIGHTS / 8), (["--ranks", "2"], WEIGHTS)])
def test_a_step_that_fails_leaves_the_other_figures(estimate, arguments, share):
    sizes = estimate(*arguments, "--model", "project.UsesNumpy")
    assert [sizes.get(name) for name in ("weights", "gradients", "optimizer", "peak")] == [
        share,
        share,
        2 * share,
        None,
    ]
    assert re.search(r"Activations and the peak are missing.*project.py:\d+: .*numpy", sizes["text"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--ranks", "0"], "--ranks is 0"),
        ([*FSDP, "--trainer.parallel.replicas", "3"], "replicas is 3, which does not divide"),
        ([*FSDP, "--trainer.parallel.wrap", "[Blok]"], "Blok"),
    ],
)
def test_mistakes(capsys, arguments, message):
    assert main(["estimate", *RUN, *arguments]) == 2
    assert message in capsys.readouterr().err


def test_the_simplest_layout_that_fits_is_recommended(tmp_path, capsys):
    from tiny_transformers import write_jsonl
    from tuned_chats import save_model

    sizes = {"hidden_size": 64, "num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 9000}
    name = save_model(tmp_path / "base", **sizes, num_hidden_layers=1, intermediate_size=1024)
    write_jsonl(tmp_path / "chats.jsonl", [{"prompt": "a", "completion": "b" * 8000}] * 4)
    recipe = "dtrainer.recipes.causal_lm"
    model = f"--model {recipe}.CausalLM --model.name {name} --trainer.max_steps 1 --trainer.device cpu"
    data = f"--data {recipe}.ChatData --data.train {tmp_path}/chats.jsonl --data.batch_size 1 --data.val_share 0"
    given = "--trainer.parallel FSDP --trainer.parallel.replicas 2"
    main(f"estimate {model} {data} {given} --ranks 4 --memory_gib 0.1".split())
    text = capsys.readouterr().out
    peaks = dict(re.findall(r"^  (.*): ([\d.]+) MiB$", text, re.MULTILINE))
    fitting = "FSDP(activation_checkpointing=True, context_parallel=4)"
    assert f"that fits is {fitting}" in text, text
    assert [name for name, mib in peaks.items() if float(mib) < 0.085 * 1024] == [fitting]
    assert float(peaks[fitting]) < 0.35 * float(peaks["DDP"])
    advice = re.search(r"^  (--trainer.parallel .*)$", text, re.MULTILINE)[1]
    main(f"{model} {data} {given} {advice} --print_config".split())
    options = yaml.safe_load(capsys.readouterr().out)["trainer"]["parallel"]["init_args"]
    assert (options["replicas"], options["context_parallel"], options["activation_checkpointing"]) == (1, 4, True)
