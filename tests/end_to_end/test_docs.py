"""The scripts in the docs run, and their links lead somewhere."""

import contextlib
import os
import re
import runpy

import pytest
import torch
from manual import PAGES, blocks
from toys import rows

SCRIPTS = {f"{page.name}-{number}": code for page in PAGES for number, code in enumerate(blocks(page, "python"))}


@pytest.mark.parametrize("size", [1, 2])
@pytest.mark.parametrize("name", SCRIPTS)
@pytest.mark.slow
def test_a_script_runs_and_trains(pools, tmp_path, name, size):
    (tmp_path / "script.py").write_text(SCRIPTS[name], "utf-8")

    def run():
        with contextlib.ExitStack() as undo:
            undo.callback(os.chdir, os.getcwd())
            os.chdir(tmp_path)
            runpy.run_path("script.py", run_name="__main__")

    pools[size].run(run)
    if "from dtrainer.lightning import Trainer" in SCRIPTS[name]:
        (path,) = tmp_path.rglob("*.ckpt")
        assert torch.load(path)["global_step"] > 0
        return
    run_dirs = [path.parent for path in tmp_path.rglob("metrics.jsonl")]
    assert run_dirs and all(rows(run_dir, "train") for run_dir in run_dirs)


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_to_files_and_headings(page):
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        path = page.parent / target if target else page
        assert path.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]


def test_the_readme_lists_every_page():
    assert all(f"(docs/{page.name})" in PAGES[0].read_text("utf-8") for page in PAGES[1:])
