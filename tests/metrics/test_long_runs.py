"""The work for a row does not grow with the rows before it."""

import json
from unittest import mock

import pytest
from toys import Scalar, csv_rows, fit_until, numbers, rows, trainer

from dtrainer.distributed.sync import Synchronizer
from dtrainer.metrics import files


class Naming(Scalar):
    last_reduce = "max"

    def training_step(self, batch):
        step, world = self.trainer.step, self.trainer.world
        if step % world.size == world.rank:
            self.log(f"name{step}", step)
        if step == 0:
            self.log("grad_norm", 7.0)
        if step in (0, 250):
            self.log("rare", step, reduce=self.last_reduce if step else "max")
        return self.weight * 1


def test_a_rows_all_reduce_leaves_out_names_that_are_no_longer_logged(two_ranks, tmp_path):
    def fit():
        settings = {"max_steps": 300, "log_every": "1 step"}
        with mock.patch.object(Synchronizer, "point", autospec=True, side_effect=Synchronizer.point) as point:
            fit_until(150, tmp_path, Naming(), numbers(600, 1), **settings)
        trainer(tmp_path, **settings).fit(Naming(), numbers(600, 1))
        return max(len(call.args[2]) for call in point.call_args_list if call.args[1] == "a training row")

    assert max(two_ranks.run(fit)) < 2 * 110
    logged = [{name: value for name, value in row.items() if name.startswith("name")} for row in rows(tmp_path)]
    assert logged == [{f"name{step}": step} for step in range(300)]
    assert [row["rare"] for row in rows(tmp_path) if "rare" in row] == [0, 250]
    # The column stays the user's, also after the resume.
    assert [row["grad_norm"] for row in rows(tmp_path) if "grad_norm" in row] == [7.0]


def test_a_name_keeps_its_reduction_however_long_it_is_not_logged(tmp_path):
    model = Naming()
    model.last_reduce = "sum"
    with pytest.raises(ValueError, match="'rare' is logged with reduce='max' and with 'sum'"):
        trainer(tmp_path, max_steps=300, log_every="1 step").fit(model, numbers(300, 1))


@pytest.fixture
def long_run(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "_END_BYTES", 2000)
    trainer(tmp_path, max_steps=50, log_every="1 step").fit(Scalar(), numbers(50, 1))
    return tmp_path


def validate_and_count_parsed_lines(run_dir):
    with mock.patch.object(files, "_parse", side_effect=files._parse) as parse:
        trainer(run_dir).validate(Scalar(), numbers(2, 1), checkpoint="last")
    return parse.call_count


def assert_csv_has_the_rows(run_dir):
    expected = [json.loads(line) for line in (run_dir / "metrics.jsonl").read_text().splitlines()]
    found = [{name: cell for name, cell in row.items() if cell != ""} for row in csv_rows(run_dir)]
    assert found == [{name: str(value) for name, value in row.items()} for row in expected]


def test_an_evaluation_parses_only_the_last_row(long_run):
    for _ in ("with new columns", "without"):
        assert validate_and_count_parsed_lines(long_run) <= 2
        assert_csv_has_the_rows(long_run)
    trainer(long_run, max_steps=51).fit(Scalar(), numbers(50, 1))
    assert len(rows(long_run, "val")) == 2 and not list(long_run.glob("*.old.*"))


@pytest.mark.parametrize(("lost_bytes", "whole_rows"), [(1, 50), (20, 49)])
def test_so_does_one_after_a_kill(long_run, lost_bytes, whole_rows):
    for name, count in (("metrics.jsonl", lost_bytes), ("metrics.csv", 500)):
        (long_run / name).write_bytes((long_run / name).read_bytes()[:-count])
    assert validate_and_count_parsed_lines(long_run) <= 2
    assert [row["phase"] for row in rows(long_run)] == ["train"] * whole_rows + ["val"]
    trainer(long_run, max_steps=51).fit(Scalar(), numbers(50, 1))
    assert_csv_has_the_rows(long_run)
    assert not list(long_run.glob("*.old.*"))
