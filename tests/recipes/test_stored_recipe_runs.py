"""Recipe runs of release f67f80f resume with its numbers, and export. Never rewrite the fixtures."""

import json
import shutil
import sys
from pathlib import Path

import peft
import pytest
import torch
from tiny_transformers import write_jsonl
from tuned_chats import load

from dtrainer.launch import main

FIXTURES = Path(__file__).parents[1] / "fixtures/f67f80f"
LOSSES = json.loads((FIXTURES / "recipes/losses.json").read_text())
sys.path.append(str(FIXTURES))
import stored_recipes  # noqa: E402


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "recipes", tmp_path / "recipes", symlinks=True))


def exported_losses(name):
    assert main(["export", name]) == main(["export", name, "--merge"]) == 0
    nets = peft.PeftModel.from_pretrained(load("base"), f"{name}/adapter"), load(f"{name}/merged")
    return [net(**stored_recipes.BATCH).loss.item() for net in nets]


@pytest.mark.parametrize("name", stored_recipes.MODELS)
def test_a_run_resumes_twice_with_the_numbers_of_its_release(name):
    stored_recipes.fit(name, name, 3)
    assert stored_recipes.fit(name, name, 4) == pytest.approx(LOSSES[name]["whole"], abs=1e-5)


@pytest.mark.parametrize("name", ["default-targets", "mistyped-target"])
def test_an_adapter_exports_before_and_after_a_resume(name):
    assert exported_losses(name) == pytest.approx([LOSSES[name]["stopped"][-1]] * 2, abs=1e-5)
    stored_recipes.fit(name, name, 4)
    assert exported_losses(name) == pytest.approx([LOSSES[name]["whole"][-1]] * 2, abs=1e-5)


@pytest.mark.parametrize("name", ["default-targets", "pre-training"])
def test_a_new_run_has_the_new_rules(name):
    assert stored_recipes.fit(name, "new", 4)[-1] != pytest.approx(LOSSES[name]["whole"][-1], abs=1e-3)


@pytest.mark.parametrize(("data_class", "length"), [("ChatData", 1024), ("TextData", 512)])
def test_a_run_that_keeps_its_default_length_is_told_of_no_change(llama, capfd, data_class, length):
    write_jsonl(Path("a.jsonl"), [{"prompt": "a", "completion": "b", "text": "c"}])
    model = ["--model", "dtrainer.recipes.causal_lm.CausalLM", "--model.name", llama]
    data = ["--data", f"dtrainer.recipes.causal_lm.{data_class}", "--data.train", "a.jsonl", "--data.val_share", "0"]
    cache = ["--data.cache_dir", "cache"] if data_class == "ChatData" else []
    command = [*model, *data, *cache, "--trainer.run_dir", "run", "--trainer.max_epochs"]
    assert main([*command, "1"]) == 0
    saved = torch.load(path := "run/checkpoints/step-00000001.pt")
    for newer in ("recipe_format", "at_default", "data.packed_length"):
        saved["settings"].pop(newer, None)
    saved["settings"]["data.max_length"] = length
    torch.save(saved, path)
    for epochs in ("2", "3"):
        assert main([*command, epochs]) == 0
        assert "--data." not in capfd.readouterr().err
    assert main([*command, "4", "--data.max_length", "99"]) == 0
    assert f"--data.max_length changed from {length} to 99" in capfd.readouterr().err
