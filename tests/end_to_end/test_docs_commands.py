"""Runs each `sh` block of the users' pages, in the page's order, with tiny stand-ins for its models and data."""

import contextlib
import importlib.metadata
import os
import re
import runpy
import shlex
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import trl
from manual import ROOT, USERS_PAGES, blocks
from PIL import Image
from s3_server import Store
from tiny_transformers import save_llama, sentences, write_jsonl

from dtrainer.launch import main

TORCHRUN = ["torchrun", "--standalone", "--nproc-per-node", "2"]
MODELS = ("HuggingFaceTB/SmolLM2-135M-Instruct", "HuggingFaceTB/SmolLM2-135M", "runs/chat/pretrained")
NEED_ANOTHER_SYSTEM = ("pip", "scripts/", "launch/", "sbatch", "docker", "kubectl", "TORCH_DISABLE_SHARE")


def commands(page, language="sh"):
    lines = (line for block in blocks(page, language) for line in block.replace("\\\n", "").splitlines())
    return [shlex.split(line, comments=True) for line in lines]


def write_inputs(text):
    """Write the manual's own files, and a stand-in for each other one that the page's commands name."""
    for block in (block for page in USERS_PAGES for block in blocks(page, "(?:python|yaml)")):
        if name := re.match(r"# (\S+\.(?:py|yaml))\n", block):
            Path(name[1]).write_text(block)
    for name in MODELS[: 3 if "preferences.DPO" in text else 2]:
        save_llama(name, max_position_embeddings=2048)  # A folder of that name comes before the Hub.
    questions, answers = sentences(24), sentences(24, seed=1)
    chats = [{"prompt": question, "completion": answer} for question, answer in zip(questions, answers, strict=True)]
    write_jsonl(Path("chat.jsonl"), chats[:20])
    write_jsonl(Path("val.jsonl"), chats[20:])
    write_jsonl(Path("pairs.jsonl"), [{"prompt": each, "chosen": "Yes.", "rejected": "No."} for each in questions])
    record = " ".join(blocks(ROOT / "docs/language-models.md", "json")[-1].split())
    Path("tools.jsonl").write_text("".join(record.replace("Oslo", f"Oslo {number}") + "\n" for number in range(4)))
    shutil.copytree(Path(trl.__file__).parent / "chat_templates", "files/trl/chat_templates")
    write_jsonl(Path("web.jsonl"), [{"text": each} for each in sentences(2000)])
    Path("books").mkdir()
    for path in ("books/a.txt", "my.txt"):
        Path(path).write_text("\n".join(sentences(2000, seed=2)))
    for number in range(40):
        (folder := Path("photos", "ab"[number % 2])).mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8), (6 * number, 0, 0)).save(folder / f"{number}.png")


@pytest.mark.slow
@pytest.mark.parametrize("page", [page for page in USERS_PAGES if commands(page)], ids=lambda page: page.name)
def test_a_pages_commands_run(pools, tmp_path, page):
    def run(words, environment):
        with pytest.MonkeyPatch.context() as patch:
            patch.chdir(tmp_path)
            patch.syspath_prepend(tmp_path)
            for name, value in environment.items():
                patch.setenv(name, value)
            if words[0].endswith(".py"):
                return runpy.run_path(words[0], run_name="__main__") and 0
            return main(words)

    with contextlib.ExitStack() as stack:
        stack.callback(os.chdir, os.getcwd())
        os.chdir(tmp_path)
        write_inputs(page.read_text("utf-8"))
        environment = {"HF_ASSETS_CACHE": str(tmp_path / "cache"), "HF_HUB_OFFLINE": "1"}
        if "s3://" in "".join(blocks(page, "sh")):
            environment |= stack.enter_context(contextlib.closing(Store())).environment
        for words in commands(page):
            if words[:4] == TORCHRUN:
                arguments = words[6:] if words[4:6] == ["-m", "dtrainer.launch"] else words[4:]
                assert pools[2].run(run, arguments, environment) == [0, 0], words
            else:
                assert words[0] in ("dtrainer", "python") and run(words[1:], environment) == 0, words
    (tmp_path / "ordinary").touch()
    assert {path.stat().st_mode for path in tmp_path.glob("runs/[!c]*/**/*.safetensors")} <= {
        (tmp_path / "ordinary").stat().st_mode
    }, "Exported weights follow the umask."


def test_the_other_commands_need_another_system_and_name_files_that_exist():
    for words in (words for page in USERS_PAGES for words in commands(page, "bash")):
        assert words[0].startswith(NEED_ANOTHER_SYSTEM), words
        assert all((ROOT / word).exists() for word in words if word.startswith(("launch/", "docker/", "scripts/")))


@pytest.mark.slow
def test_the_package_installs_whole_and_has_the_extras_that_the_manual_names(tmp_path):
    clone, target = tmp_path / "clone", tmp_path / "installed"
    shutil.copytree(ROOT / "dtrainer", clone / "dtrainer", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, clone)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--disable-pip-version-check", "--no-compile"]
    subprocess.run([sys.executable, "-m", "pip", "install", *offline, "--target", target, clone], check=True)

    def files_in(root):
        return {path.relative_to(root) for path in root.glob("dtrainer/**/*")}

    assert files_in(target) == files_in(clone)
    (installed,) = importlib.metadata.distributions(path=[str(target)])
    text = "".join(page.read_text("utf-8") for page in USERS_PAGES)
    assert f"dtrainer-{installed.version}-py3-none-any.whl" in text
    named = ",".join(re.findall(r"pip install \S*\[(.*?)]", text) + re.findall(r"`(\w+)`\s+extra", text))
    assert set(named.split(",")) <= set(installed.metadata.get_all("Provides-Extra"))
    assert (target / "bin/dtrainer").exists()


def test_the_users_pages_are_short():
    assert sum(len(page.read_text("utf-8").split()) for page in USERS_PAGES) <= 24_000
