"""Runs that release f67f80f stopped inside an epoch resume to the result of that release's uninterrupted run.

Never rewrite the fixtures: add a migration.
"""

import contextlib
import json
import shutil
import sys
from pathlib import Path

import pytest
from bucket_run import copy_to, downloaded
from s3_server import BUCKET, Store

from dtrainer.launch import main

FIXTURES = Path(__file__).parents[1] / "fixtures/f67f80f"
sys.path.append(str(FIXTURES))  # The stored config names its classes by this module.
import stored_runs  # noqa: E402


def copy_of(name, tmp_path):
    return shutil.copytree(FIXTURES / name, tmp_path / name, symlinks=True)


def assert_uninterrupted(found, name):
    expected = json.loads((FIXTURES / f"{name}.json").read_text())
    assert found["last"] == pytest.approx(expected["last"], abs=1e-10)
    assert found["best"] == pytest.approx(expected["best"], abs=1e-10)
    # Later releases may add columns. The recorded ones keep their values.
    for row, recorded in zip(found["rows"], expected["rows"], strict=True):
        assert {name: row[name] for name in recorded} == pytest.approx(recorded, abs=1e-6)


def assert_resumed(run_dir, name):
    """A run that started again would have the same result, so this checks the launches too."""
    launches = (run_dir / "launches.jsonl").read_text().splitlines()
    assert [json.loads(line)["step"] for line in launches] == [0, 6]
    assert_uninterrupted(stored_runs.outcome(run_dir), name)


@pytest.mark.parametrize("name", ["format-1", "format-2", "format-2-frozen", "format-3"])
def test_a_run_folder_opens_and_resumes(pools, tmp_path, name):
    run_dir = copy_of(name, tmp_path)
    assert main(["inspect", str(run_dir / "checkpoints/last.pt")]) == 0
    assert len(stored_runs.weights(run_dir, "best")) == len(stored_runs.weights(run_dir, "last")) == 45

    is_sharded = name.startswith("format-2")
    is_frozen = name in ("format-2-frozen", "format-3")

    def resume():
        sys.path.append(str(FIXTURES))
        import stored_runs

        stored_runs.script(run_dir, is_frozen, is_sharded)

    pools[2 if is_sharded else 1].run(resume)
    assert_resumed(run_dir, name)


def test_a_run_that_dropped_batches_for_a_lightning_hook_keeps_its_data_order(two_ranks, tmp_path):
    run_dir = copy_of("adapted", tmp_path)

    def resume():
        sys.path.append(str(FIXTURES))
        import stored_runs

        stored_runs.adapted_script(run_dir)

    two_ranks.run(resume)
    assert_resumed(run_dir, "adapted")


@pytest.mark.parametrize("uses_config", [True, False], ids=["its config", "the same command"])
def test_a_run_from_the_command_line_resumes(tmp_path, monkeypatch, uses_config):
    run_dir = copy_of("command-line", tmp_path)
    monkeypatch.chdir(tmp_path)
    if uses_config:
        assert main(["--config", str(run_dir / "config.yaml")]) == 0
    else:
        assert stored_runs.command_line("command-line") == 0
    assert_resumed(run_dir, "command-line")


def test_a_run_in_a_bucket_opens_and_resumes(tmp_path, monkeypatch):
    with contextlib.closing(Store()) as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        store.folder = "released"
        store.url = f"s3://{BUCKET}/released"
        copy_to(store, FIXTURES / "bucket")
        for name in ("best", "last"):  # The same program wrote both runs.
            assert stored_runs.weights(store.url, name) == stored_runs.weights(FIXTURES / "format-1", name)

        stored_runs.script(store.url)
        assert_resumed(downloaded(store, tmp_path), "bucket")


@pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
@pytest.mark.parametrize(("file", "step"), [("dtrainer-resume.ckpt", 6), ("epoch=0-step=4.ckpt", 4)])
def test_a_lightning_file_resumes(tmp_path, monkeypatch, capsys, file, step):
    copy_of("lightning", tmp_path)
    monkeypatch.chdir(tmp_path)
    assert_uninterrupted(stored_runs.lightning_script("lightning", f"lightning/{file}"), "lightning")
    assert f"global step {step}." in capsys.readouterr().err
