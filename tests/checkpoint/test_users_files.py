"""A launch deletes or overwrites only what the run wrote, whatever has been done to its folder."""

import json
import os
import shlex
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from toys import At, Scored, checkpoint, column, contents, csv_rows, numbers, rows, trainer

import dtrainer as dt

SCORES = [3.0, 1.0, 2.0, 4.0, 5.0, 6.0, 0.5, 7.0]


def fit(run_dir, max_steps=4, **settings):
    settings = {"validate_every": "1 step", "log_every": "1 step", "keep_checkpoints": 1, **settings}
    run, model = trainer(run_dir, max_steps=max_steps, callbacks=[dt.KeepBest("val_loss")], **settings), Scored(SCORES)
    run.fit(model, numbers(20, 1), numbers(1, 1))
    return len(model.seen)


def evaluated_weight(run_dir, which):
    model = Scored(SCORES)
    trainer(run_dir).validate(model, numbers(1, 1), checkpoint=which)
    return model.weight.item()


@pytest.fixture
def run(tmp_path):
    """A finished run whose best step is 2 and whose last is 4."""
    fit(tmp_path / "run")
    return tmp_path / "run"


@pytest.fixture
def only_copies(run, tmp_path):
    """What `scp run/checkpoints/{last,best}.pt` gives, beside the rows."""
    shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("step-*"))
    return tmp_path / "copy"


@pytest.mark.parametrize("resume", ["auto", "never", "checkpoints/last.pt"])
def test_real_files_in_the_place_of_the_links_are_refused_and_stay(only_copies, resume):
    before = contents(only_copies)
    with pytest.raises(ValueError, match="in the place of the links"):
        fit(only_copies, 6, resume=only_copies / resume if "/" in resume else resume)
    assert contents(only_copies) == before


def test_the_advice_for_those_files_resumes_the_run(only_copies, tmp_path):
    folder = only_copies.rename(tmp_path / "it's a $copy")
    with pytest.raises(ValueError) as refused:
        fit(folder, 6)
    for line in str(refused.value).splitlines()[1:-1]:
        subprocess.run(shlex.split(line), check=True)
    assert fit(folder, 6) == 2
    assert [checkpoint(folder, name)["step"] for name in ("best.pt", "last.pt")] == [2, 6]


def test_a_last_pt_of_another_program_is_refused_and_stays(tmp_path):
    (tmp_path / "checkpoints").mkdir()
    torch.save({"weight": torch.ones(1)}, tmp_path / "checkpoints/last.pt")
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"last\.pt is damaged or is not a dtrainer checkpoint"):
        fit(tmp_path)
    assert contents(tmp_path) == before


@pytest.mark.parametrize("links", ["copied", "left out", "all that is left"])
def test_best_and_last_work_in_a_copy_without_links(run, tmp_path, links):
    left_out = {"copied": [], "left out": ["last.pt", "best.pt"], "all that is left": ["step-*"]}[links]
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns(*left_out))
    for which in ("best", "last"):
        expected = checkpoint(run, f"{which}.pt")["model"]["weight"].item()
        assert evaluated_weight(copy, which) == evaluated_weight(copy, copy / f"checkpoints/{which}.pt") == expected


def test_a_copy_with_real_files_for_links_resumes_and_gets_its_links_back(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy")
    assert fit(copy, 8) == 4
    links = [os.readlink(copy / "checkpoints" / name) for name in ("best.pt", "last.pt")]
    assert links == ["step-00000007.pt", "step-00000008.pt"]


def test_a_best_pt_that_the_user_saved_stays(run):
    (best := run / "checkpoints/best.pt").unlink()
    best.write_bytes(b"mine")
    with pytest.warns(UserWarning, match="best.pt is not a link that dtrainer made"):
        fit(run, 8)
    assert best.read_bytes() == b"mine"
    assert evaluated_weight(run, "best") == checkpoint(run, "step-00000007.pt")["model"]["weight"].item()


def fit_without_ranking(run_dir, max_steps):
    trainer(run_dir, max_steps=max_steps, keep_checkpoints=1).fit(Scored(SCORES), numbers(20, 1))


@pytest.mark.parametrize("keep", [shutil.copy, lambda last, best: best.symlink_to(os.readlink(last))], ids=["cp", "ln"])
def test_a_checkpoint_that_the_user_chose_as_the_best_stays(tmp_path, keep):
    fit_without_ranking(tmp_path, 2)
    chosen = evaluated_weight(tmp_path, "last")
    keep(tmp_path / "checkpoints/last.pt", tmp_path / "checkpoints/best.pt")
    for max_steps in (4, 6):
        fit_without_ranking(tmp_path, max_steps)
    assert checkpoint(tmp_path, "best.pt")["step"] == 2
    assert evaluated_weight(tmp_path, "best") == chosen != evaluated_weight(tmp_path, "last")


def test_a_copied_best_pt_that_the_run_has_beaten_is_not_the_best(run):
    old = (run / "checkpoints/best.pt").read_bytes()
    fit(run, 7)
    (run / "checkpoints/best.pt").unlink()
    (run / "checkpoints/best.pt").write_bytes(old)
    with pytest.warns(UserWarning, match="best.pt is not a link that dtrainer made"):
        assert fit(run, 8) == 1
    assert (run / "checkpoints/best.pt").read_bytes() == old
    assert evaluated_weight(run, "best") == checkpoint(run, "step-00000007.pt")["model"]["weight"].item()


def test_the_only_copy_of_the_best_checkpoint_is_refused_also_beside_a_newer_one(run, tmp_path):
    copy = shutil.copytree(run, tmp_path / "copy", ignore=shutil.ignore_patterns("step-00000002.pt"))
    with pytest.raises(ValueError, match=r"mv \S+best\.pt \S+step-00000002\.pt"):
        fit(copy, 6)


def test_a_checkpoint_under_a_later_steps_name_is_refused(run):
    shutil.copy(run / "checkpoints/last.pt", run / "checkpoints/step-99999999.pt")
    before = contents(run)
    with pytest.raises(ValueError, match=r"step-99999999\.pt is the checkpoint of step 4"):
        fit(run, 6)
    assert contents(run) == before


def test_a_file_that_appears_under_the_next_checkpoints_name_is_renamed(tmp_path):
    write = At(2, lambda _: (tmp_path / "checkpoints/step-00000003.pt").write_bytes(b"mine"))
    fit_without_ranking(tmp_path, 1)
    with pytest.warns(UserWarning, match=r"to checkpoints/step-00000003\.old\.pt"):
        trainer(tmp_path, max_steps=3, callbacks=[write]).fit(Scored(SCORES), numbers(20, 1))
    assert (tmp_path / "checkpoints/step-00000003.old.pt").read_bytes() == b"mine"
    assert checkpoint(tmp_path)["step"] == 3


def test_a_link_to_a_checkpoints_folder_that_is_not_mounted_is_refused(run, tmp_path):
    (run / "checkpoints").rename(tmp_path / "unmounted")
    (run / "checkpoints").symlink_to(tmp_path / "scratch")
    with pytest.raises(ValueError, match=r"checkpoints is a link to \S+scratch, which does not exist"):
        fit(run, 6)
    assert len(rows(run)) == 8


@pytest.mark.parametrize("when", ["between launches", "during a launch"])
def test_a_csv_file_with_the_users_own_column_is_kept(run, when):
    def add_column(_=None):
        header, rest = (run / "metrics.csv").read_text().split("\n", 1)
        (run / "metrics.csv").write_text(f"{header},notes\n{rest}")

    is_between = when == "between launches"
    if is_between:
        add_column()
    resumed = trainer(run, max_steps=6, callbacks=[] if is_between else [At(5, add_column)])
    with pytest.warns(UserWarning, match=r"metrics\.csv to metrics\.old\.csv"):
        resumed.fit(Scored(SCORES), numbers(20, 1))
    assert "notes" in (run / "metrics.old.csv").read_text() and "notes" not in (run / "metrics.csv").read_text()


def test_rows_are_kept_when_the_checkpoints_were_removed(run, capfd):
    old = (run / "metrics.jsonl").read_text()
    for launches in (1, 2):
        shutil.rmtree(run / "checkpoints")
        assert fit(run) == 4
        removed = (run / "metrics.removed.jsonl").read_text()
        assert removed.startswith(old) and len(removed.splitlines()) == 8 * launches
    assert f"Moved 8 lines of metrics.jsonl to {run}/metrics.removed.jsonl" in capfd.readouterr().err
    assert column(run, "val", "step") == [1, 2, 3, 4] and not list(run.glob("*.old.*"))


def test_never_refuses_a_folder_that_has_only_rows(run):
    shutil.rmtree(run / "checkpoints")
    with pytest.raises(ValueError, match="already contains a run"):
        fit(run, resume="never")


def test_files_of_another_program_under_our_names_are_kept(tmp_path):
    theirs = {"metrics.csv": b"a,b\n1,2\n", "metrics.jsonl": b'{"loss": 1}\n', ".lock": b"theirs", ".x.partial": b"x"}
    for name, data in theirs.items():
        (tmp_path / name).write_bytes(data)
    fit(tmp_path)
    assert set(theirs.values()) <= set(contents(tmp_path).values())
    assert len(rows(tmp_path)) == 8 and (tmp_path / "metrics.old.jsonl").read_bytes() == theirs["metrics.jsonl"]


def test_a_checkpoint_under_another_steps_name_is_not_deleted(run):
    kept = (run / "checkpoints/step-00000002.pt").read_bytes()
    (run / "checkpoints/step-00000001.pt").write_bytes(kept)
    fit(run, 8)
    assert (run / "checkpoints/step-00000001.pt").read_bytes() == kept
    assert not (run / "checkpoints/step-00000002.pt").exists()


def test_a_damaged_checkpoint_does_not_replace_an_earlier_damaged_one(run):
    for spoiled in (b"first", b"second"):
        (run / "checkpoints/step-00000004.pt").write_bytes(spoiled)
        with pytest.warns(UserWarning, match="damaged"):
            assert fit(run) == 2
    assert {b"first", b"second"} <= set(contents(run).values())


@pytest.mark.parametrize("url", ["gs://bucket/a", Path("gs://bucket/a"), "https://me:secret@localhost/a"])
def test_a_url_is_an_error(tmp_path, monkeypatch, url):
    monkeypatch.chdir(tmp_path)
    for use in (lambda: fit(url), lambda: fit("run", resume=url), lambda: evaluated_weight("run", url)):
        with pytest.raises(ValueError, match="is a URL") as refused:
            use()
        assert "secret" not in str(refused.value)
    assert os.listdir() == []


def test_each_line_of_the_launches_stays(run):
    with (run / "launches.jsonl").open("a") as file:
        file.write('{"torn": ')
    fit(run, 6)
    first, torn, second = (run / "launches.jsonl").read_text().splitlines()
    assert (json.loads(first)["step"], torn, json.loads(second)["step"]) == (0, '{"torn": ', 4)


@pytest.mark.parametrize(
    "edit",
    [lambda text: text + b"my note\n", lambda text: text + b"my note", lambda text: text.replace(b",val,", b",VAL,")],
    ids=["a line", "an unfinished line", "a cell"],
)
def test_an_edited_csv_file_is_kept(run, edit):
    edited = edit((run / "metrics.csv").read_bytes())
    (run / "metrics.csv").write_bytes(edited)
    with pytest.warns(UserWarning, match=r"metrics\.csv to metrics\.old\.csv"):
        fit(run, 6)
    assert (run / "metrics.old.csv").read_bytes() == edited
    assert [row["phase"] for row in csv_rows(run)] == ["train", "val"] * 6


def test_a_csv_file_that_only_lags_behind_is_completed(run):
    os.truncate(run / "metrics.csv", (run / "metrics.csv").stat().st_size - 100)
    fit(run, 6)
    assert len(csv_rows(run)) == 12 and not list(run.glob("*.old.*"))


@pytest.mark.parametrize("linked", ["from the start", "later"])
def test_a_copy_that_shares_a_linked_checkpoints_folder_is_refused(tmp_path, linked):
    run, scratch = tmp_path / "run", tmp_path / "scratch"
    (run / "checkpoints").mkdir(parents=True)
    if linked == "later":
        fit(run)
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(scratch))
    if linked == "from the start":
        fit(run)
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    before = contents(tmp_path)
    with pytest.raises(ValueError, match=r"scratch, which the run in \S+run uses"):
        fit(copy, 8)
    assert contents(tmp_path) == before
    assert fit(run, 5) == 1

    (copy / "checkpoints").unlink()
    shutil.copytree(scratch, copy / "checkpoints", symlinks=True)
    assert fit(copy, 8) == 3
    assert fit(run.rename(tmp_path / "moved"), 6) == 1


@pytest.mark.parametrize("original", ["has no recorded path", "was moved"])
def test_a_copy_that_launches_first_deletes_none_of_the_originals_checkpoints(run, tmp_path, original):
    (run / "checkpoints").symlink_to((run / "checkpoints").rename(tmp_path / "scratch"))
    if original == "was moved":
        fit(run, 5)
        run = run.rename(tmp_path / "moved")
    else:  # As release f67f80f wrote it.
        launch = json.loads((run / "launches.jsonl").read_text())
        del launch["run_dir"]
        (run / "launches.jsonl").write_text(json.dumps(launch) + "\n")
    weights = [evaluated_weight(run, which) for which in ("best", "last")]
    copy = shutil.copytree(run, tmp_path / "copy", symlinks=True)
    with pytest.warns(UserWarning, match="stay in .*kept-1"):
        fit(copy, 7)
    assert fit(copy.rename(tmp_path / "renamed"), 8) == 1 and not (tmp_path / "scratch/kept-2").exists()

    with pytest.raises(ValueError, match=r"took it over are in \S+kept-1"):
        fit(run, 6)
    (run / "checkpoints").unlink()
    (tmp_path / "scratch/kept-1").rename(run / "checkpoints")
    assert [evaluated_weight(run, which) for which in ("best", "last")] == weights
    assert fit(run, 6) == (1 if original == "was moved" else 2)


def test_a_link_to_another_runs_own_checkpoints_is_refused(run, tmp_path):
    (tmp_path / "other").mkdir()
    (tmp_path / "other/checkpoints").symlink_to(run / "checkpoints")
    with pytest.raises(ValueError, match=r"which the run in \S+run uses"):
        fit(tmp_path / "other", 8)
