import json
import math
import tracemalloc
import unicodedata
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from toys import trainer

from dtrainer.errors import UsageError
from dtrainer.launch import main
from dtrainer.recipes.gpt import GPT, Text

SMALL = ["--model.width", "32", "--model.layers", "1", "--model.context", "16", "--trainer.run_dir", "run"]


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def rows(phase):
    return [row for row in map(json.loads, Path("run/metrics.jsonl").read_text().splitlines()) if row["phase"] == phase]


def test_it_learns_keeps_the_best_and_can_be_tested_and_sampled(capsys):
    assert main([*SMALL, "--trainer.max_steps", "200", "--model.lr", "1e-2"]) == 0
    captured = capsys.readouterr()
    assert "built-in recipe" in captured.err and captured.out.startswith("The ")

    # What knowing each byte's frequency would score.
    data = Text(context=16)
    counts = np.unique(np.concatenate([block[1:] for block in data.val]), return_counts=True)[1]
    entropy = -(counts / counts.sum() * np.log(counts / counts.sum())).sum()
    best = min(rows("val"), key=lambda row: row["val_loss"])
    assert best["val_loss"] < entropy - 0.3 < math.log(256) - 2
    assert torch.load("run/checkpoints/best.pt")["step"] == best["step"]
    rates = [row["lr"] for row in rows("train")]
    assert (rates[0], rates[1], rates[-1]) == pytest.approx((5e-3, 1e-2, 1e-3), rel=0.01)

    assert main(["test", "--config", "run/config.yaml", "--checkpoint", "best"]) == 0
    assert json.loads(capsys.readouterr().out)["test_loss"] < math.log(256) - 2
    assert main(["predict", "--config", "run/config.yaml", "--data.prompts", "[Où]"]) == 0
    assert json.loads(Path("run/predictions.jsonl").read_text())["output"][0].startswith("Où")


def test_the_defaults_give_one_rank_the_steps_of_two_and_a_run_keeps_its_own(two_ranks, tmp_path, monkeypatch):
    def losses(folder, steps, *arguments):
        assert main([*SMALL, "--trainer.run_dir", str(folder), "--trainer.max_steps", str(steps), *arguments]) == 0
        last = torch.load(folder / "checkpoints/last.pt")
        return last["clock"]["samples_seen"], last["metrics"]["val_loss"]

    samples, loss = losses(tmp_path / "one", 10)
    assert two_ranks.run(losses, tmp_path / "two", 10) == [(samples, pytest.approx(loss, abs=1e-4))] * 2
    assert (samples, losses(tmp_path / "own size", 10, "--data.batch_size", "4")[0]) == (320, 40)

    with monkeypatch.context() as patch:  # As earlier releases began a run.
        patch.setattr("dtrainer.cli.default_recipe.min_batches_per_step", lambda config: 1)
        losses(tmp_path / "earlier", 2)
    assert losses(tmp_path / "earlier", 4)[0] == 4 * 16


def test_any_bytes_train_and_the_sample_has_no_control_characters(capsys):
    Path("escapes.bin").write_bytes(b"\x1b[2J\x07\r\x00\xff" * 200)
    assert main([*SMALL, "--data.path", "escapes.bin", "--trainer.max_epochs", "2"]) == 0
    sample = capsys.readouterr().out
    assert "\ufffd" in sample
    assert {c for c in sample if unicodedata.category(c).startswith("C")} <= {"\n", "\t"}
    assert rows("val")[-1]["epoch"] == 2


@pytest.mark.parametrize(
    ("options", "max_steps", "callbacks"),
    [
        ("", 500, ["KeepBest", "PrintSample"]),
        ("--trainer.max_epochs 9", None, ["KeepBest", "PrintSample"]),
        ("--trainer.max_epochs 9 --trainer.max_steps 5", 5, ["KeepBest", "PrintSample"]),
        ("--trainer.callbacks [EMA]", 500, ["EMA", "KeepBest", "PrintSample"]),
        ("--trainer.callbacks+=KeepBest --trainer.callbacks.monitor lr", 500, ["KeepBest", "PrintSample"]),
        ("--trainer.validate_every null", 500, ["PrintSample"]),
    ],
)
def test_the_users_options_combine_with_the_defaults(capsys, options, max_steps, callbacks):
    assert main([*options.split(), "--print_config"]) == 0
    trainer = yaml.safe_load(capsys.readouterr().out)["trainer"]
    assert trainer["max_steps"] == max_steps
    assert [callback["class_path"].rpartition(".")[2] for callback in trainer["callbacks"]] == callbacks


def test_each_byte_is_a_target_in_exactly_one_part():
    Path("bytes").write_bytes(bytes(range(201)))
    data = Text(Path("bytes"), context=5)
    parts = [[byte for block in part for byte in block[1:].tolist()] for part in (data.train, data.val, data.test)]
    assert parts == [list(range(1, 181)), list(range(181, 191)), list(range(191, 201))]


def test_a_large_file_is_not_read_into_memory():
    with open("large", "wb") as file:
        file.truncate(2**33)
    tracemalloc.start()
    try:
        data = Text(Path("large"))
        assert tracemalloc.get_traced_memory()[1] < 2**22
    finally:
        tracemalloc.stop()
    assert (len(data.train), len(data.val)) == (2**27 - 1 - 2048, 1024)
    assert data.test[1023].tolist() == [0] * 65


@pytest.mark.parametrize(("content", "expected"), [(b"", "empty file"), (b"x" * 192, "takes 193 bytes")])
def test_a_file_that_is_too_short_is_refused(content, expected):
    Path("short").write_bytes(content)
    with pytest.raises(UsageError, match=expected):
        Text(Path("short"))


def test_a_url_is_refused():
    with pytest.raises(UsageError, match="is a URL"):
        Text("s3://bucket/a.txt")


def test_a_position_sees_nothing_after_it():
    model, tokens = GPT(width=16, context=8), torch.arange(8).repeat(2, 1)
    tokens[1, 5] = 200
    first, second = model(tokens)
    assert torch.isclose(first, second, atol=1e-6).all(1).tolist() == [True] * 5 + [False] * 3


def test_at_gpt2s_size_it_has_gpt2s_parameters():
    with torch.device("meta"):
        model = GPT(layers=12, heads=12, width=768, context=1024, vocab_size=50257)
    assert sum(p.numel() for p in model.parameters()) == 124_439_808


@pytest.mark.parametrize("vocab_size", [256, 300])
def test_a_step_has_the_plain_gradient_and_logs_its_accuracy_and_speed(vocab_size):
    torch.manual_seed(0)
    model, blocks = GPT(width=16, context=100, vocab_size=vocab_size), torch.randint(3, (4, 101))
    model.norm.bias.data = 1000 * model.tokens.weight[0].detach()  # It then predicts token 0.
    losses = model.training_step(blocks), model.loss(blocks)
    torch.testing.assert_close(*(torch.autograd.grad(loss, list(model.parameters())) for loss in losses))
    accuracy = (model(blocks[:, :-1]).argmax(2) == blocks[:, 1:]).float().mean().item()
    run = trainer("run", max_steps=1)
    run.fit(model, torch.utils.data.DataLoader(blocks, 4))
    assert 0 < run.metrics["token_accuracy"] == pytest.approx(accuracy)
    assert run.metrics["sys/tokens_per_s"] == pytest.approx(100 * run.metrics["sys/samples_per_s"])
