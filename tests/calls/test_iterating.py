"""`fast_dev_run`, `overfit_batches`, `resume="restart"` and `load_best_model_at_end`."""

import itertools
import json
import os
import signal
from pathlib import Path

import jobs as job_tools
import pytest
import torch
from rank_pool import free_port
from torch.utils.data import DataLoader, WeightedRandomSampler
from toys import (
    At,
    Flow,
    Net,
    Points,
    Scalar,
    Scored,
    checkpoint,
    column,
    contents,
    fit_until,
    interrupt,
    numbers,
    rows,
    trainer,
    weights,
)

import dtrainer as dt


class WritesEverywhere(dt.Callback, dt.Logger):
    started = False

    def start(self, run):
        self.started = True

    def on_fit_end(self, trainer):
        (trainer.local_dir / f"export-{trainer.world.rank}.txt").write_text("weights")


@pytest.mark.parametrize("count", [True, 3])
def test_a_trial_runs_that_many_batches_and_leaves_a_real_run_alone(ranks, tmp_path, count):
    ranks.run(lambda: trainer(tmp_path / "real", max_steps=2).fit(Scalar(), numbers(40, 1)))
    before = contents(tmp_path)

    def script(run_dir):
        model, spy, data = Scalar(), WritesEverywhere(), numbers(40, 1)
        settings = {"callbacks": [dt.KeepBest("val_loss"), spy], "loggers": [spy], "load_best_model_at_end": True}
        trial = trainer(run_dir, fast_dev_run=count, **settings)
        trial.fit(model, data, data)
        tested, predicted = trial.test(model, data, checkpoint="best"), trial.predict(model, data)
        assert not spy.started and trial.step == count and trial.finished
        return [index for _, index, _ in model.seen], model.validated, tested, predicted

    for run_dir in (tmp_path / "real", tmp_path / "new"):
        seen, validated, tested, predicted = zip(*ranks.run(script, run_dir), strict=True)
        assert sorted(itertools.chain(*seen)) == list(range(count * ranks.size))
        assert sorted(itertools.chain(*validated)) == [(False, 0, index) for index in range(count * ranks.size)]
        assert tested[0] == {"test_loss": (count * ranks.size - 1) / 2} and len(predicted[0]) == count * ranks.size
    assert contents(tmp_path) == before and not (tmp_path / "new").exists()


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_a_trial_makes_the_first_steps_of_the_real_run(two_ranks, tmp_path, parallel):
    class Annealed(Net):
        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.1)
            scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(optimizer, self.trainer.total_steps)
            return optimizer, dt.Schedule(scheduler, every="step")

    def fit(**settings):
        run = trainer(tmp_path, max_epochs=2, log_every="3 steps", parallel=parallel(), **settings)
        run.fit(Annealed(dropout=0.2), DataLoader(Points(40), 4, shuffle=True))
        return run.metrics["train_loss"], run.metrics["lr"]

    trial = two_ranks.run(lambda: fit(fast_dev_run=3))[0]
    two_ranks.run(fit)
    assert trial == (rows(tmp_path)[0]["train_loss"], rows(tmp_path)[0]["lr"])


def test_a_trial_says_what_it_does(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    dt.Trainer(fast_dev_run=2, max_epochs=9, device="cpu").fit(Scalar(), numbers(8, 1))
    printed = capfd.readouterr().err
    assert "fast_dev_run writes nothing" in printed and "step 2/2" in printed and "resume" not in printed
    assert not os.listdir()


class Draws(Net):
    def __init__(self):
        super().__init__()
        self.seen = {}

    def training_step(self, batch, batch_idx):
        self.seen[self.trainer.epoch, batch_idx] = batch[0].tolist(), torch.rand(()).item()
        return self.loss(batch)


class ByEpoch(Points):
    def set_epoch(self, epoch):
        self.x = Points(len(self)).x + epoch


LOADERS = {
    "shuffled": lambda: DataLoader(Points(40, noise=1), 4, shuffle=True),
    "workers": lambda: DataLoader(ByEpoch(40, noise=1), 4, shuffle=True, num_workers=1, persistent_workers=True),
    "sampler": lambda: DataLoader(Points(40), 4, sampler=WeightedRandomSampler(torch.ones(40), 40)),
    "stream": lambda: dt.Stream(DataLoader(Points(40, noise=1), 4, shuffle=True), sharded=False),
}


@pytest.mark.parametrize("kind", LOADERS)
def test_overfitting_repeats_the_first_batches_with_new_random_numbers(two_ranks, tmp_path, kind):
    def fit():
        first, rest, real = Draws(), Draws(), Draws()
        fit_until(3, tmp_path / "a", first, LOADERS[kind](), max_epochs=3, overfit_batches=3)
        trainer(tmp_path / "a", max_epochs=3, overfit_batches=3).fit(rest, LOADERS[kind]())
        trainer(tmp_path / "b", max_epochs=1).fit(real, LOADERS[kind]())
        return first.seen | rest.seen, real.seen

    seen, real = (each[0] | each[1] for each in zip(*two_ranks.run(fit), strict=True))
    batches = {key: batch for key, (batch, _) in seen.items()}
    assert batches == {(epoch, index): real[1, index][0] for epoch in (1, 2, 3) for index in range(3)}
    assert len({draw for _, draw in seen.values()}) == 9


def test_overfitting_limits_validation_too_and_refuses_a_generator(tmp_path):
    for name, limit, expected in (("a", None, 2), ("b", 1.0, 9)):
        run = trainer(tmp_path / name, max_epochs=1, overfit_batches=2, limit_val_batches=limit, num_sanity_val_steps=0)
        run.fit(model := Scalar(), numbers(9, 1), numbers(9, 1))
        assert len(model.validated) == expected
    with pytest.raises(ValueError, match="overfit_batches needs the same batches"):
        trainer(tmp_path / "c", max_epochs=2, overfit_batches=2).fit(Scalar(), iter(Flow(range(9))))


def test_a_restart_sets_each_earlier_run_aside_whole(ranks, tmp_path):
    def fit(lr):
        trainer(tmp_path, max_steps=2, resume="restart").fit(Scalar(lr), numbers(9, 1))

    mine = [tmp_path / name for name in ("config.yaml", "media/cat.jpg", "checkpoints/base.pth", "pretrained/base.bin")]
    for path in mine:
        path.parent.mkdir(exist_ok=True)
        path.write_text("mine")
    ranks.run(fit, 0.1)
    first = {
        path.name: data for path, data in contents(tmp_path).items() if data != b"mine" and ".owner" not in path.name
    }
    ranks.run(fit, 0.2)
    ranks.run(fit, 0.3)
    assert {path.name: data for path, data in contents(tmp_path / "earlier/1").items()} == first
    folders = [tmp_path / "earlier/1", tmp_path / "earlier/2", tmp_path]
    assert [column(folder, "train", "lr") for folder in folders] == [[0.1], [0.2], [0.3]]
    assert len({(folder / ".run_id").read_text() for folder in folders}) == 3
    assert all(path.read_text() == "mine" for path in mine)
    trainer(folders[0], max_steps=3).fit(Scalar(), numbers(9, 1))
    assert column(folders[0], "train", "step") == [2, 3]


def test_a_restart_that_is_refused_moves_nothing(tmp_path):
    trainer(tmp_path / "run", max_steps=1).fit(Scalar(), numbers(4, 1))
    before = contents(tmp_path)
    with pytest.raises(ValueError, match="no training data"):
        trainer(tmp_path / "run", max_steps=1, resume="restart").fit(Scalar())
    assert contents(tmp_path) == before
    (tmp_path / "run/checkpoints").rename(tmp_path / "scratch")
    (tmp_path / "run/checkpoints").symlink_to("../scratch")
    with pytest.raises(ValueError, match=r"is a link to \.\./scratch"):
        trainer(tmp_path / "run", max_steps=1, resume="restart").fit(Scalar(), numbers(4, 1))


def test_a_validation_before_a_restart_belongs_to_the_new_run(tmp_path):
    for _ in range(2):
        run = trainer(tmp_path, max_steps=1, resume="restart")
        run.validate(model := Scalar(), numbers(1, 1))
        run.fit(model, numbers(4, 1))
    assert os.listdir(tmp_path / "earlier") == ["1"] and rows(tmp_path) == rows(tmp_path / "earlier/1")
    assert column(tmp_path, None, "phase") == ["val", "train"]


def test_overfitting_never_replaces_the_checkpoints_of_a_real_run(tmp_path):
    fit_until(3, tmp_path / "real", Scalar(), numbers(4, 1), max_epochs=9)
    before = contents(tmp_path / "real")
    with pytest.raises(ValueError, match="has overfit_batches=0, and this launch has 2"):
        trainer(tmp_path / "real", max_epochs=9, overfit_batches=2).fit(Scalar(), numbers(4, 1))
    branch = trainer(tmp_path / "new", max_epochs=2, overfit_batches=2, resume=tmp_path / "real/checkpoints/last.pt")
    branch.fit(Scalar(), numbers(4, 1))
    assert branch.step == 5 and contents(tmp_path / "real") == before


def test_running_a_cell_again_names_the_option(tmp_path):
    trainer(tmp_path, max_steps=1).fit(Scalar(), numbers(4, 1))
    for resume in ("auto", "never"):
        with pytest.raises(ValueError, match='resume="restart"'):
            trainer(tmp_path, max_steps=1, resume=resume).fit(Scalar(), numbers(4, 1))


@pytest.mark.parametrize(("job", "restarts", "resumes"), [("7", "1", True), ("7", "", False), ("8", "1", False)])
def test_only_a_requeued_slurm_job_resumes(tmp_path, monkeypatch, job, restarts, resumes):
    monkeypatch.setenv("SLURM_JOB_ID", "7")
    fit_until(2, tmp_path, Scalar(), numbers(4, 1), max_steps=3, resume="restart")
    monkeypatch.setenv("SLURM_JOB_ID", job)
    monkeypatch.setenv("SLURM_RESTART_COUNT", restarts)
    trainer(tmp_path, max_steps=3, resume="restart").fit(model := Scalar(), numbers(4, 1))
    assert (len(model.seen), (tmp_path / "earlier").exists()) == ((1, False) if resumes else (3, True))


def test_a_restart_by_torchrun_resumes_its_own_run_and_never_the_earlier_one(jobs):
    def train():
        attempt = int(os.environ["TORCHELASTIC_RESTART_COUNT"])
        die = job_tools.once_saved(4, job_tools.send(signal.SIGKILL))
        if attempt == 0:
            os._exit(1)
        job_tools.train(job_tools.after(6 if attempt == 1 else -1, die, on=0), resume="restart")

    jobs.fork(lambda: job_tools.train(max_epochs=1, seed=5)).succeeds()
    options = ["--nproc-per-node", 2, "--master-addr", "127.0.0.1", "--master-port", free_port(), "--max-restarts", 2]
    jobs.torchrun(train, *options).succeeds()
    assert [json.loads(line)["step"] for line in (jobs.run_dir / "launches.jsonl").open()] == [0, 4]
    assert os.listdir(jobs.run_dir / "earlier") == ["1"] and checkpoint(jobs.run_dir / "earlier/1")["seed"] == 5
    assert job_tools.outcome(jobs.run_dir) == jobs.uninterrupted()


def test_the_next_attempt_finishes_a_move_that_was_cut_short(tmp_path, monkeypatch):
    trainer(tmp_path, max_steps=1).fit(Scalar(), numbers(4, 1))
    replace = Path.replace
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(
            Path,
            "replace",
            lambda path, to: replace(path, to) if path.suffix != ".csv" else signal.default_int_handler(2, None),
        )
        trainer(tmp_path, max_steps=2, resume="restart").fit(Scalar(), numbers(4, 1))
    assert (tmp_path / "earlier/1/checkpoints").exists() and (tmp_path / "metrics.csv").exists()
    trainer(tmp_path, max_steps=2, resume="restart").fit(Scalar(), numbers(4, 1))
    assert os.listdir(tmp_path / "earlier") == ["1"] and column(tmp_path / "earlier/1", "train", "step") == [1]


class Best(Net):
    def validation_step(self, batch):
        self.log("loss", self.loss(batch))
        self.log("val_loss", abs(self.trainer.step - 2))


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
def test_the_best_weights_are_in_the_model_at_the_end_and_the_run_goes_on_from_the_last(two_ranks, tmp_path, parallel):
    def fit(name, max_steps, load_best):
        callbacks = [dt.KeepBest("val_loss"), dt.EMA(0.5)]
        settings = {"validate_every": "1 step", "parallel": parallel(), "load_best_model_at_end": load_best}
        run, data = (
            trainer(tmp_path / name, max_steps=max_steps, callbacks=callbacks, **settings),
            DataLoader(Points(24), 2),
        )
        run.fit(model := Best(), data, data)
        assert run.step == max_steps
        return run.validate(model, data)["loss"]

    assert two_ranks.run(fit, "a", 4, True) == [column(tmp_path / "a", "val", "loss")[1]] * 2
    two_ranks.run(fit, "a", 6, True)
    two_ranks.run(fit, "b", 6, False)
    torch.testing.assert_close(dt.load_weights(tmp_path / "a"), dt.load_weights(tmp_path / "b"), rtol=0, atol=0)


def test_on_fit_end_sees_the_best_weights_also_in_a_finished_run(tmp_path):
    model, seen = Scored([3, 1, 2]), []
    export = job_tools.hook("on_fit_end", lambda trainer: seen.append(weights(model).item()))
    settings = {"max_steps": 3, "validate_every": "1 step", "load_best_model_at_end": True}
    for _ in range(2):
        trainer(tmp_path, callbacks=[dt.KeepBest("val_loss"), export], **settings).fit(
            model, numbers(4, 1), numbers(1, 1)
        )
    assert seen == [-0.1, -0.1]
    with pytest.raises(ValueError, match=r"Add dt\.KeepBest"):
        trainer(tmp_path, callbacks=[At(1, interrupt)], **settings).fit(model, numbers(4, 1))
    with pytest.raises(ValueError, match="no best checkpoint"):
        run = trainer(tmp_path / "nan", callbacks=[dt.KeepBest("val_loss")], **settings)
        run.fit(Scored([float("nan")] * 3), numbers(4, 1), numbers(1, 1))
