"""What a step and a save do and do not do. How long they take is for the benchmarks."""

import os
import threading
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
from torch.utils.data import DataLoader
from toys import At, Flow, Net, Points, Scalar, checkpoint, csv_rows, loader_of, numbers, trainer

import dtrainer as dt
from dtrainer.checkpoint.single_file import torch_file


@pytest.mark.parametrize(
    "make_loader",
    [lambda: numbers(900, 1), lambda: list(numbers(900, 1)), lambda: dt.Stream(Flow(range(900)), sharded=True)],
    ids=["indices", "weighed batches", "a stream"],
)
def test_between_sync_points_a_step_makes_only_the_gradients_collective(two_ranks, tmp_path, make_loader):
    def fit():
        counts = []

        class Count(dt.Callback):
            def on_step_end(self, trainer):
                counts.append(trainer.world._groups.collectives_started())

        with mock.patch("dtrainer.distributed.sync._PERIOD_S", 1e6):  # as if the steps were very fast
            trainer(tmp_path, max_steps=140, log_every=None, callbacks=[Count()]).fit(Scalar(), make_loader())
        return counts[135] - counts[70]

    steps, sync_points = 65, 1
    assert two_ranks.run(fit) == [steps + sync_points] * 2


@pytest.mark.parametrize(("where", "use"), [("step", "compute"), ("loader", "data")])
@pytest.mark.slow
def test_a_slow_rank_is_named_and_its_time_is_counted(two_ranks, tmp_path, where, use):
    def delay(place, value):
        time.sleep(0.2 * (place == where and os.environ["RANK"] == "1"))
        return value

    class Slow(Scalar):
        def training_step(self, batch):
            return delay("step", self.weight * 1)

    def fit():
        loader = DataLoader(range(20), collate_fn=lambda items: delay("loader", [torch.tensor(items)]))
        with mock.patch("dtrainer.loggers.progress.Progress.notice") as say:
            trainer(tmp_path, max_epochs=1, progress=True).fit(Slow(), loader)
        return say.call_args and say.call_args.args[0]

    assert "Rank 1 is slower than the rest" in two_ranks.run(fit)[0]
    (row,) = csv_rows(tmp_path)
    # Rank 1 sleeps for 2 s and rank 0 waits for it, and the row holds their mean.
    assert int(row["sys/slowest_rank"]) == 1 and float(row[f"sys/{use}_s"]) >= 1.0 and float(row["sys/ranks_s"]) > 0.5


def test_training_continues_during_a_write_and_cannot_change_it(tmp_path):
    trained_on, write = threading.Event(), torch_file.save

    def late_write(*arguments):
        assert trained_on.wait(60)
        write(*arguments)

    model = Scalar(lr=1.0)
    model.tied = model.weight
    run = trainer(tmp_path, max_steps=6, checkpoint_every="4 steps", callbacks=[At(6, lambda _: trained_on.set())])
    with mock.patch.object(torch_file, "save", late_write):
        run.fit(model, loader_of([1] * 9, 1))
    early, last = checkpoint(tmp_path, "step-00000004.pt")["model"], checkpoint(tmp_path)["model"]
    assert (early["weight"], last["weight"]) == (-4, -6)
    assert last["tied"].data_ptr() == last["weight"].data_ptr()


@pytest.mark.skipif(torch.__version__ < "2.12", reason="gloo's socket thread has no name to find it by")
def test_gloos_threads_get_their_scheduling_back(two_ranks, tmp_path):
    def policies():
        names = Path("/proc/self/task").glob("*/comm")
        return {os.sched_getscheduler(int(name.parent.name)) for name in names if "gloo_tcp" in name.read_text()}

    def fit():
        during = []
        run = trainer(tmp_path, max_steps=1, callbacks=[At(1, lambda _: during.append(policies()))])
        run.fit(Net(), DataLoader(Points(4), 2))
        return during, policies()

    assert two_ranks.run(fit) == [([{os.SCHED_BATCH}], {os.SCHED_OTHER})] * 2
