""".ckpt files: what they rank, who can open them, and that a resume from any of them is exact."""

import contextlib
import os
import shutil
import signal
from pathlib import Path

import lightning as L
import pytest
import torch
from jobs import rank
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import CSVLogger
from lightning_modules import Data, Full, Gan, Plain, assert_same_weights, loader, make, plateau, variant

from dtrainer.lightning import Trainer

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::FutureWarning")
FIXTURE = Path(__file__).parents[1] / "fixtures/lightning-1.ckpt"


class Remembering(Full):
    """Its weights depend on state that only the checkpoint hooks save, and that each hook changes."""

    count = 0

    def on_train_batch_end(self, *_):
        self.count += 1
        self.scale.data += 0.001 * self.count

    def on_validation_end(self):
        self.count += 2 * (not self.trainer.sanity_checking)

    def on_train_epoch_end(self):
        self.count += 3

    def on_save_checkpoint(self, checkpoint):
        checkpoint["count"] = self.count

    def on_load_checkpoint(self, checkpoint):
        self.count = checkpoint["count"]


class Counting(Data):
    loads = 0

    def train_dataloader(self):
        return loader(18 + 4 * self.trainer.current_epoch, torch.randint(99, ()).item(), shuffle=True)

    def state_dict(self):
        return {"loads": self.loads + 1}

    def load_state_dict(self, state):
        self.loads = state["loads"]


def fit(folder, saving, ckpt_path=None, module=Remembering, callbacks=(), **options):
    """Shuffling, dropout and new data in every second epoch. Only the first launch seeds anything."""
    torch.manual_seed(1 if ckpt_path else 0)
    model = module() if module is Gan else module(dropout=0.3)
    torch.manual_seed(1 if ckpt_path else 0)
    callbacks = [C.ModelCheckpoint(folder, save_top_k=-1, **saving), *callbacks]
    trainer = make(Trainer, folder, callbacks=callbacks, reload_dataloaders_every_n_epochs=2, **options)
    trainer.fit(model, data := Counting(), ckpt_path=ckpt_path)
    assert data.loads == bool(ckpt_path)
    return model.state_dict(), {name: value.item() for name, value in trainer.callback_metrics.items()}


def resume_from_each(folder, saving, every=1, **options):
    whole = fit(folder / "whole", saving, **options)
    paths = sorted((folder / "whole").glob("*.ckpt"))
    for path in paths[::every]:
        torch.testing.assert_close(fit(folder / path.stem, saving, path, **options), whole, rtol=0, atol=0)
    return len(paths)


@pytest.mark.parametrize(
    ("saving", "options", "count"),
    [
        ({}, {}, 3),
        ({"every_n_train_steps": 1}, {"accumulate_grad_batches": 2, "val_check_interval": 3}, 10),
        ({"monitor": "val_loss"}, {"val_check_interval": 0.5}, 6),
        ({"every_n_train_steps": 10}, {"module": Gan}, 3),
    ],
)
def test_a_resume_from_any_file_is_exact(tmp_path, saving, options, count):
    assert resume_from_each(tmp_path, saving, **options) == count


def fit_with_saves_from(hook, interval, folder, ckpt_path=None, kind=Trainer, monitor="score"):
    """The score never improves. So the rate is cut at each chance, and the run stops early."""

    def training_step(self, batch):
        self.log("score", 1.0, on_step=True, on_epoch=True)
        return Plain.training_step(self, batch)

    def configure_optimizers(self):
        optimizer = Plain.configure_optimizers(self)
        return [optimizer], [{"scheduler": plateau(optimizer), "monitor": monitor, "interval": interval}]

    module = variant(
        training_step=training_step,
        configure_optimizers=configure_optimizers,
        on_train_epoch_end=lambda self: self.log("late", 1.0),
    )
    saving = C.LambdaCallback(**{hook: lambda run, *_: run.save_checkpoint(folder / f"{run.global_step}.ckpt")})
    trainer = make(kind, callbacks=[saving, C.EarlyStopping("score", patience=3)], max_epochs=9)
    trainer.fit(module, loader(8, 0), ckpt_path=ckpt_path)
    return module.state_dict(), trainer.global_step


@pytest.mark.parametrize(("hook", "interval"), [("on_train_epoch_end", "epoch"), ("on_train_batch_end", "step")])
def test_a_resume_from_a_hooks_file_steps_the_plateau_scheduler_and_stops_as_early(tmp_path, hook, interval):
    expected = fit_with_saves_from(hook, interval, tmp_path / "theirs", kind=L.Trainer)
    fit_with_saves_from(hook, interval, tmp_path)
    paths = list(tmp_path.glob("*.ckpt"))
    assert len(paths) == (4 if interval == "epoch" else 8)
    for path in paths:
        torch.testing.assert_close(fit_with_saves_from(hook, interval, tmp_path / "a", path), expected, rtol=0, atol=0)


def test_a_hooks_file_from_before_the_epochs_score_is_refused(tmp_path):
    fit_with_saves_from("on_train_epoch_end", "epoch", tmp_path, monitor="late")
    with pytest.raises(ValueError, match="before late was logged"):
        fit_with_saves_from("on_train_epoch_end", "epoch", tmp_path, tmp_path / "4.ckpt", monitor="late")


def test_a_resume_is_exact_on_two_ranks(tmp_path, two_ranks):
    assert two_ranks.run(resume_from_each, tmp_path, {"every_n_train_steps": 1}, 2) == [10, 10]


def test_a_run_that_max_steps_ended_inside_an_epoch_continues_exactly(tmp_path):
    fit(tmp_path, {}, module=Plain, max_steps=7)
    resumed = fit(tmp_path, {}, tmp_path / "epoch=1-step=7.ckpt", module=Plain)
    torch.testing.assert_close(resumed, fit(tmp_path / "whole", {}, module=Plain), rtol=0, atol=0)


@pytest.mark.parametrize(("every", "expected"), [(4, [4, 8, 12]), (3, [4, 8, 12]), (5, [8, 12])])
def test_a_step_is_ranked_only_by_its_own_score(tmp_path, every, expected):
    module = variant(validation_step=lambda self, batch: self.log("score", float(self.global_step)))
    saving = C.ModelCheckpoint(tmp_path, "{step}-{score:.0f}", "score", save_top_k=-1, every_n_train_steps=every)
    trainer = make(Trainer, callbacks=[saving], val_check_interval=4, max_epochs=1)
    trainer.fit(module, loader(52, 0), loader(4, 1))
    assert {path.stem for path in tmp_path.iterdir()} == {f"step={step}-score={step}" for step in expected}


def test_the_last_epochs_score_does_not_rank_a_run_that_max_steps_ended(tmp_path):
    saving = C.ModelCheckpoint(tmp_path, monitor="val_loss", save_top_k=5)
    make(Trainer, callbacks=[saving], max_steps=6).fit(Plain(), loader(16, 0), loader(4, 1))
    assert [path.name for path in tmp_path.iterdir()] == ["epoch=0-step=4.ckpt"]


@pytest.mark.parametrize("module", [Full, Gan])
@pytest.mark.parametrize(("first", "second"), [(L.Trainer, Trainer), (Trainer, L.Trainer)])
def test_each_trainer_continues_from_the_others_file(tmp_path, first, second, module):
    def train(kind, epochs, ckpt_path=None):
        model = variant(module, configure_optimizers=lambda self: configure(self))
        trainer = make(kind, callbacks=[C.ModelCheckpoint(tmp_path)], max_epochs=epochs)
        trainer.fit(model, loader(16, 0), loader(4, 1), ckpt_path=ckpt_path)
        return trainer, (model.state_dict(), trainer.global_step, trainer.current_epoch)

    def configure(model):
        optimizer = torch.optim.Adam(model.parameters(), 0.05)
        return (
            Gan.configure_optimizers(model)
            if module is Gan
            else ([optimizer], [torch.optim.lr_scheduler.StepLR(optimizer, 1)])
        )

    path = train(first, 1)[0].checkpoint_callback.best_model_path
    torch.testing.assert_close(train(second, 3, path)[1], train(L.Trainer, 3)[1], rtol=0, atol=1e-10)


@pytest.mark.parametrize("step", [6, 8])
def test_a_file_that_lightning_wrote_inside_an_epoch_continues_with_the_next_batch(tmp_path, step):
    saving = C.ModelCheckpoint(tmp_path, "{step}", every_n_train_steps=2, save_top_k=-1)
    make(L.Trainer, callbacks=[saving]).fit(theirs := Plain(), loader(16, 0))
    make(Trainer).fit(ours := Plain(), loader(16, 0), ckpt_path=tmp_path / f"step={step}.ckpt")
    assert_same_weights(ours.state_dict(), theirs.state_dict())


def test_a_file_has_lightnings_keys_and_opens_with_load_from_checkpoint(tmp_path):
    for kind in (L.Trainer, Trainer):
        trainer = make(kind, tmp_path, enable_checkpointing=True)
        trainer.fit(module := Plain(lr=0.05), loader(8, 0))
        for weights_only in (False, True):
            trainer.save_checkpoint(tmp_path / f"{kind is Trainer}/{weights_only}.ckpt", weights_only)
    for name in ("False.ckpt", "True.ckpt"):
        theirs, ours = (torch.load(tmp_path / folder / name, weights_only=True) for folder in ("False", "True"))
        assert ours.keys() - theirs.keys() == {"dtrainer"} and theirs.keys() <= ours.keys()
        assert (ours["epoch"], ours["global_step"]) == (theirs["epoch"], theirs["global_step"])
        loaded = Plain.load_from_checkpoint(tmp_path / "True" / name)
        assert loaded.hparams.lr == 0.05
        assert_same_weights(loaded.state_dict(), module.state_dict(), atol=0)
    with pytest.raises(ValueError, match="has only weights"):
        make(Trainer).fit(Plain(), loader(8, 0), ckpt_path=tmp_path / "True/True.ckpt")


def test_a_file_of_the_first_version_resumes_exactly(tmp_path):
    """The fixture is step 7 of this run. If this fails, files that users have would not resume as they should."""
    saving, options = {"every_n_train_steps": 7}, {"val_check_interval": 0.5}
    torch.testing.assert_close(fit(tmp_path, saving, FIXTURE, **options), fit(tmp_path, saving, **options))


def test_the_optimizers_state_follows_the_parameters_names(tmp_path):
    def fit(groups, epochs, ckpt_path=None):
        def configure_optimizers(self):
            parameters = list(self.parameters())
            return torch.optim.Adam([{"params": [parameters[index] for index in group]} for group in groups], 0.1)

        module = type("Grouped", (Plain,), {"configure_optimizers": configure_optimizers})()
        (trainer := make(Trainer, max_epochs=epochs)).fit(module, loader(8, 0), ckpt_path=ckpt_path)
        trainer.save_checkpoint(tmp_path / f"{epochs}.ckpt")
        return module.state_dict()

    fit([[0, 1], [2, 3, 4]], 1)
    torch.testing.assert_close(fit([[1, 0], [4, 2, 3]], 2, tmp_path / "1.ckpt"), fit([[0, 1], [2, 3, 4]], 2))
    with pytest.raises(ValueError, match=r"Group 0 of Adam has net\.0\.weight in the checkpoint, but not here"):
        fit([[0, 2], [1, 3, 4]], 2, tmp_path / "1.ckpt")


def test_an_untrained_model_is_not_evaluated_in_place_of_a_missing_last_checkpoint(tmp_path):
    with pytest.raises(ValueError, match="has not trained the model"):
        make(Trainer, tmp_path).validate(Plain(), loader(4, 0), ckpt_path="last")


def test_a_plugin_writes_and_reads_the_files(tmp_path):
    class Wrapping(L.pytorch.plugins.TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path):
            super().save_checkpoint({"inside": checkpoint}, path)

        def load_checkpoint(self, path):
            return super().load_checkpoint(path)["inside"]

    trainer = make(Trainer, plugins=[Wrapping()])
    trainer.strategy.connect(Plain())
    trainer.model.scale.data.zero_()
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    trainer.validate(module := Plain(), loader(4, 0), tmp_path / "a.ckpt")
    assert module.scale == 0 and list(torch.load(tmp_path / "a.ckpt")) == ["inside"]


def test_a_failed_write_leaves_the_older_file(tmp_path, monkeypatch):
    trainer = make(Trainer)
    trainer.fit(Plain(), loader(8, 0))
    trainer.save_checkpoint(tmp_path / "a.ckpt")
    before = (tmp_path / "a.ckpt").read_bytes()

    def fill_the_disk(contents, file):
        file.write(b"half")
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(torch, "save", fill_the_disk)
    with pytest.raises(OSError, match=r"a.ckpt could not be saved.*Free some space"):
        trainer.save_checkpoint(tmp_path / "a.ckpt")
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [before]


def script(signal_at=None, crash_at=None, ckpt_path=None):
    """A whole script, with a version folder for each launch. It leaves its result in a file."""

    def disturb(trainer, *_):
        is_first = not os.path.exists("disturbed") and rank() == trainer.world_size - 1
        if is_first and not trainer.sanity_checking and trainer.global_step in (signal_at, crash_at):
            Path("disturbed").touch()
            os.kill(os.getpid(), signal.SIGTERM) if signal_at else os._exit(3)

    L.seed_everything(0)
    callbacks = [C.ModelCheckpoint(monitor="val_loss"), C.LambdaCallback(on_validation_batch_start=disturb)]
    trainer = make(Trainer, callbacks=callbacks, logger=CSVLogger("."), max_epochs=4)
    trainer.fit(module := Remembering(dropout=0.3), Data(), ckpt_path=ckpt_path)
    if trainer.is_global_zero:
        torch.save((module.state_dict(), Path(trainer.checkpoint_callback.best_model_path).name), "result.pt")


def take_result(jobs):
    result = torch.load(jobs.folder / "result.pt")
    for path in jobs.folder.iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    return result


def test_a_signal_saves_and_slurms_next_attempt_resumes(jobs):
    def as_attempt(number):
        os.environ.update(SLURM_JOB_ID="7", SLURM_RESTART_COUNT=str(number))
        script(signal_at=12)

    jobs.fork(script, None).succeeds()
    weights, best = take_result(jobs)
    output = jobs.fork(lambda: as_attempt(0), None).ends_with(143).output
    assert (
        "Stopped by SIGTERM, and saved global step 12" in output
        and "version_0/checkpoints/dtrainer-resume.ckpt" in output
    )
    assert "global step 12" in jobs.fork(lambda: as_attempt(1), None).succeeds().output
    assert_same_weights(torch.load(jobs.folder / "result.pt")[0], weights, atol=0)
    assert (jobs.folder / "lightning_logs/version_0/checkpoints" / best).exists()
    assert "Resuming" not in jobs.fork(lambda: as_attempt(1), None).succeeds().output


def launch_in_one_folder(folder, stop_at=None, ckpt_path=None, max_epochs=3):
    def interrupt(trainer, *_):
        if trainer.global_step == stop_at:
            os.kill(os.getpid(), signal.SIGINT)

    callbacks = [C.ModelCheckpoint(), C.LambdaCallback(on_train_batch_end=interrupt)]
    logger = CSVLogger(folder, name="", version="fixed")
    trainer = make(Trainer, callbacks=callbacks, logger=logger, log_every_n_steps=1, max_epochs=max_epochs)
    with contextlib.suppress(KeyboardInterrupt):
        trainer.fit(Plain(), loader(16, 0), loader(4, 1), ckpt_path=ckpt_path)


def test_a_launch_that_forgets_ckpt_path_loses_neither_the_save_nor_the_log(jobs):
    folder = jobs.folder / "fixed"
    jobs.fork(lambda: launch_in_one_folder(".", stop_at=9), None).succeeds()
    log = (folder / "metrics.csv").read_text()
    output = jobs.fork(lambda: launch_in_one_folder(".", stop_at=1), None).succeeds().output
    assert "does not resume from it" in output and "renamed to dtrainer-resume.old.ckpt" in output
    assert torch.load(folder / "checkpoints/dtrainer-resume.old.ckpt")["global_step"] == 9
    assert torch.load(folder / "checkpoints/dtrainer-resume.ckpt")["global_step"] == 1
    assert (folder / "metrics.old.csv").read_text() == log


@pytest.mark.parametrize(("start", "is_kept"), [("earlier", True), ("later", False), ("gone", True)])
def test_a_save_is_kept_unless_the_launch_starts_from_a_later_step(tmp_path, monkeypatch, start, is_kept):
    def fit(steps, ckpt_path=None, module=None):
        trainer = make(Trainer, tmp_path, callbacks=[C.ModelCheckpoint(tmp_path, save_top_k=-1)], max_steps=steps)
        trainer.fit(module or Plain(), loader(16, 0), ckpt_path=ckpt_path)
        return trainer

    fit(12)
    shutil.copy(tmp_path / "epoch=1-step=8.ckpt", tmp_path / "dtrainer-resume.ckpt")
    copy = shutil.copy(
        tmp_path / ("epoch=0-step=4.ckpt" if start == "earlier" else "epoch=2-step=12.ckpt"), tmp_path / "c"
    )
    module = variant(on_load_checkpoint=lambda self, _: os.remove(copy) if start == "gone" else None)
    monkeypatch.setenv("SLURM_JOB_ID", "7")  # A job that may restart saves at its end.
    trainer = fit(5 if start == "earlier" else 13, copy, module)
    trainer.fit(module, loader(16, 0))  # Its own file is not set aside.
    kept = [torch.load(path)["global_step"] for path in tmp_path.glob("dtrainer-resume.old*")]
    assert kept == ([8] if is_kept else [])


def test_resumes_in_one_folder_keep_the_csv_log_and_leave_no_extra_file(jobs):
    jobs.fork(lambda: launch_in_one_folder("unbroken"), None).succeeds()
    for stop_at in (3, 9, None):
        jobs.fork(lambda stop_at=stop_at: launch_in_one_folder("resumed", stop_at, "last"), None).succeeds()
    unbroken, resumed = (jobs.folder / name / "fixed" for name in ("unbroken", "resumed"))
    assert (resumed / "metrics.csv").read_text() == (unbroken / "metrics.csv").read_text()
    assert {path.name for path in resumed.rglob("*")} == {path.name for path in unbroken.rglob("*")}
    (last,) = resumed.glob("checkpoints/*")
    output = jobs.fork(lambda: launch_in_one_folder("resumed", None, last, max_epochs=4), None).succeeds().output
    assert "from 12 to 16 steps. Schedulers keep their saved length." in output


def test_a_new_job_trains_on_from_a_stopped_runs_file_and_deletes_it_at_the_end(tmp_path, monkeypatch):
    def fit(stop_epoch, ckpt_path):
        def on_train_epoch_end(self):
            self.trainer.should_stop = self.current_epoch == stop_epoch

        trainer = make(Trainer, tmp_path, callbacks=[C.ModelCheckpoint(tmp_path / "saved")], max_epochs=4)
        trainer.fit(variant(on_train_epoch_end=on_train_epoch_end), loader(8, 0), ckpt_path=ckpt_path)
        return trainer.global_step, (tmp_path / "saved/dtrainer-resume.ckpt").exists()

    with monkeypatch.context() as patch:
        patch.setenv("SLURM_JOB_ID", "7")
        assert fit(0, None) == (2, True)
    assert fit(None, "last") == (8, False)


def test_torchrun_restarts_from_the_newest_file(jobs, two_ranks, tmp_path):
    def whole():
        before = os.getcwd()
        os.chdir(tmp_path)
        try:
            script()
        finally:
            os.chdir(before)

    two_ranks.run(whole)
    options = ["--nproc-per-node", 2, "--max-restarts", 1, "--standalone", "--local-addr", "127.0.0.1"]
    assert "Resuming from" in jobs.torchrun(lambda: script(crash_at=9), *options).succeeds().output
    (weights, best), expected = take_result(jobs), torch.load(tmp_path / "result.pt")
    assert_same_weights(weights, expected[0], atol=0)
    assert best == expected[1]
