"""`dtrainer export --push`, through huggingface_hub to a server on loopback."""

import huggingface_hub
import pytest
import safetensors.torch
from hub_server import TOKEN, Repository, serving
from toys import Scalar, numbers, rows, trainer
from tuned_chats import chats, load, score

from dtrainer.launch import main


@pytest.fixture
def hub(monkeypatch):
    with serving() as (endpoint, repositories):
        monkeypatch.setattr(huggingface_hub.constants, "ENDPOINT", endpoint)
        monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        yield repositories


@pytest.fixture
def plain_run(tmp_path):
    trainer(tmp_path / "run", max_steps=1).fit(Scalar(), numbers(2, 2))
    return str(tmp_path / "run")


def test_a_push_is_private_has_a_card_and_replaces_the_earlier_model(hub, llama, tmp_path, capsys):
    chats(tmp_path, llama)
    run, records = str(tmp_path / "run"), tmp_path / "chat.jsonl"
    model = ["--model=dtrainer.recipes.causal_lm.CausalLM", f"--model.name={llama}", "--model.lora_rank=2"]
    model += ["--model.lr=0.01", '--model.config={"token": "hf_abcdefgh12345678"}', '--model.samples=["```\\n<b>"]']
    data = ["--data=dtrainer.recipes.causal_lm.ChatData", f"--data.train={records}", f"--data.val={records}"]
    assert main([*model, *data, "--trainer.max_steps=2", "--trainer.device=cpu", f"--trainer.run_dir={run}"]) == 0
    assert main(["export", run, "--push", "model"]) == 0
    printed = capsys.readouterr()
    assert printed.out.endswith("/me/model\n") and "which only this machine has" in printed.err
    repository = hub["me/model"]
    assert repository.private and "adapter_model.safetensors" in repository.files

    repository.files["notes.txt"] = b"mine"
    assert main(["export", run, "--merge", "--push", "me/model"]) == 0
    assert repository.commits == 2 and repository.files["notes.txt"] == b"mine"
    assert not [name for name in repository.files if name.startswith(("adapter", "."))]
    (downloaded := tmp_path / "downloaded").mkdir()
    for name, contents in repository.files.items():
        (downloaded / name).write_bytes(contents)
    loss = rows(run, "val")[-1]["val_loss"]
    assert score(load(downloaded), downloaded) == pytest.approx(loss, rel=1e-5)

    card = huggingface_hub.ModelCard.load(downloaded / "README.md")
    assert card.data.library_name == "transformers" and card.data.base_model is None
    for line in (f"val_loss: {loss:.6g}", "model.lr: 0.01", "data.train: chat.jsonl", "precision: fp32"):
        assert f"\n    {line}\n" in card.text
    assert "hf_abcdefgh" not in card.text and str(tmp_path.parent) not in card.text and "\n<b>" not in card.text


def test_a_public_model_is_written_only_on_request(hub, plain_run, capsys):
    hub["me/open"] = Repository(private=False)
    assert main(["export", plain_run, "--push", "me/open"]) == 2
    assert "me/open is public" in capsys.readouterr().err and not hub["me/open"].files
    for name in ("me/open", "me/new"):
        assert main(["export", plain_run, "--push", name, "--public"]) == 0
        assert not hub[name].private and "weight" in safetensors.torch.load(hub[name].files["model.safetensors"])


def test_a_refusal_is_explained(hub, plain_run, capsys, monkeypatch):
    assert main(["export", plain_run, "--push", "a/b/c"]) == 2
    assert "Cannot upload to a/b/c" in capsys.readouterr().err
    monkeypatch.setenv("HF_TOKEN", "hf_another")
    assert main(["export", plain_run, "--push", "me/model"]) == 2
    assert "Run hf auth login" in capsys.readouterr().err and not hub
