"""The share of a run's time that trained, and the rank that holds the others up."""

import json
import os
import socket
import time
from unittest import mock

import pytest
from toys import At, Scalar, interrupt, numbers, trainer

from dtrainer.launch import main
from dtrainer.metrics.goodput import Goodput, GoodputCount


def test_a_launch_adds_its_rows_to_the_earlier_totals():
    launch = {"started": 1000, "time": 1010, "earlier": {"trained_s": 50, "wall_s": 100, "repeated_steps": 7}}
    times = {"sys/compute_s": 15, "sys/data_s": 3, "sys/ranks_s": 2, "sys/saving_s": 5}
    count = GoodputCount([{}, launch])
    count.add({"phase": "train", "step": 10, "time": 900, **times})
    count.add({"phase": "train", "step": 20, "time": 1040, **times})
    count.add({"phase": "train", "step": 30, "time": 1070, **times}, is_kept=False)
    count.add({"phase": "test", "step": 30, "time": 9000})
    assert count.resume_from(20) == Goodput(70, 170, 17)
    assert str(count.total) == "41% of the wall time trained, and 17 steps were repeated"


def test_the_summary_and_the_report_count_the_steps_that_crashes_have_cost(tmp_path, capsys):
    settings = {"max_steps": 20, "log_every": "1 step", "checkpoint_every": "5 steps", "progress": True}
    for step in (9, 14):
        with pytest.raises(InterruptedError):
            trainer(tmp_path, callbacks=[At(step, interrupt)], **settings).fit(Scalar(), numbers(20, 1))
    trainer(tmp_path, **settings).fit(Scalar(), numbers(20, 1))
    assert "of the wall time trained, and 6 steps were repeated" in capsys.readouterr().err
    earlier = json.loads((tmp_path / "launches.jsonl").read_text().splitlines()[-1])["earlier"]
    assert 0 < earlier["trained_s"] < earlier["wall_s"]
    assert main(["report", str(tmp_path)]) == 0
    assert "of the wall time trained, and 6 steps were repeated" in (tmp_path / "report.html").read_text()


@pytest.mark.parametrize(("slow_steps", "is_named"), [(range(20, 140), True), (range(20, 100), False)])
def test_a_rank_that_is_slower_for_100_steps_is_named_once_with_its_machine(two_ranks, tmp_path, slow_steps, is_named):
    def fit():
        clock, skipped_s = time.perf_counter, []

        class Slow(Scalar):
            def training_step(self, batch):
                is_slow = os.environ["RANK"] == "1" and self.trainer.step in slow_steps
                skipped_s.append(11.5 if is_slow else 10)
                return self.weight * 1

        with (
            mock.patch("time.perf_counter", lambda: clock() + sum(skipped_s)),
            mock.patch("dtrainer.loggers.progress.Progress.notice") as notice,
        ):
            trainer(tmp_path, max_epochs=1, log_every="20 steps").fit(Slow(), numbers(320, 1))
        return [call.args[0] for call in notice.call_args_list if "slower" in call.args[0]]

    expected = f"Rank 1, on {socket.gethostname()}, has been 15% slower than the rest since step 20."
    assert [text[: len(expected)] for text in two_ranks.run(fit)[0]] == [expected] * is_named
