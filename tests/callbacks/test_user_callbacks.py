"""A user's callback can do everything that the built-in ones do."""

import contextlib
import signal

import pytest
import torch
from toys import Scalar, Scored, checkpoint, column, numbers, trainer

import dtrainer as dt


class KeepHighest(dt.Callback):
    """Keeps the checkpoints of the two highest scores."""

    def reset_state_dict(self):
        self.scores = {}

    def get_monitored_metrics(self):
        return ["val_loss"]

    def on_metrics(self, trainer, row):
        if "val_loss" in row:
            self.scores[trainer.step] = row["val_loss"]
            trainer.request_save()

    def get_checkpoint_ranking(self):
        return sorted(self.scores, key=self.scores.get, reverse=True), 2

    def forget_missing_checkpoints(self, saved_steps):
        self.scores = {step: score for step, score in self.scores.items() if step in saved_steps}

    def state_dict(self):
        return {"scores": self.scores}

    def load_state_dict(self, state):
        self.scores = state["scores"]


def saved_steps(run_dir):
    return sorted(int(path.stem[5:]) for path in (run_dir / "checkpoints").glob("step-*"))


def fit_scored(run_dir, epochs, callback, **settings):
    run = trainer(
        run_dir, max_epochs=epochs, keep_checkpoints=1, checkpoint_every=None, callbacks=[callback], **settings
    )
    run.fit(Scored([3, 9, 1, 5, 2, 0]), numbers(1, 1), numbers(1, 1))


def test_a_callback_chooses_the_best_checkpoints_across_a_resume(ranks, tmp_path):
    ranks.run(lambda: fit_scored(tmp_path, 3, KeepHighest()))
    assert saved_steps(tmp_path) == [1, 2, 3]
    ranks.run(lambda: fit_scored(tmp_path, 6, KeepHighest()))
    assert (saved_steps(tmp_path), checkpoint(tmp_path, "best.pt")["step"]) == ([2, 4, 6], 2)


def test_a_callback_is_reset_for_a_new_run_and_told_which_checkpoints_are_missing(tmp_path):
    callback = KeepHighest()
    fit_scored(tmp_path / "first", 3, callback)
    fit_scored(tmp_path / "fresh", 1, callback)
    assert callback.scores == {1: 3}
    fit_scored(tmp_path / "branch", 5, callback, resume=tmp_path / "first/checkpoints/last.pt")
    assert callback.scores == {4: 5, 5: 2}


def test_a_metric_that_a_callback_monitors_must_be_logged(tmp_path):
    with pytest.raises(ValueError, match="KeepHighest monitors 'val_loss', which has not been logged"):
        trainer(tmp_path, max_epochs=1, callbacks=[KeepHighest()]).fit(Scalar(), numbers(2, 1))


class Shift(dt.Callback):
    """Evaluates with the weight set to the step at which training was."""

    def reset_state_dict(self):
        self.value = -1

    def on_step_end(self, trainer):
        self.value = trainer.step

    @contextlib.contextmanager
    def wrap_evaluation(self, trainer):
        weight = trainer.model.weight
        trained = weight.clone()
        weight.fill_(self.value)
        yield
        weight.copy_(trained)

    def state_dict(self):
        return {"value": self.value}

    def load_state_dict(self, state):
        self.value = state["value"]


class Reporting(Scalar):
    def validation_step(self, batch):
        self.validated.append(self.weight.item())
        self.log("weight", self.weight)

    def predict_step(self, batch):
        return self.weight.item()


def test_a_callback_changes_the_model_for_every_kind_of_evaluation(tmp_path):
    run = trainer(tmp_path / "shifted", max_epochs=2, callbacks=[Shift()])
    run.fit(model := Reporting(), numbers(2, 1), numbers(1, 1))
    assert (model.validated, run.predict(model, numbers(1, 1))) == ([-1, 2, 4], [4])
    trainer(tmp_path / "plain", max_epochs=2).fit(plain := Scalar(), numbers(2, 1))
    assert torch.equal(model.weight, plain.weight)


@pytest.mark.parametrize(("loads", "expected"), [(True, 2), (False, 4)])
def test_a_callback_may_ask_for_its_state_when_a_checkpoint_is_evaluated(tmp_path, loads, expected):
    callback = Shift()
    callback.load_for_evaluation = loads
    (run := trainer(tmp_path, max_epochs=2, callbacks=[callback])).fit(model := Reporting(), numbers(2, 1))
    assert run.validate(model, numbers(1, 1), checkpoint=tmp_path / "checkpoints/step-00000002.pt") == {
        "weight": expected
    }


def test_averaged_weights_are_in_place_before_the_model_enters_eval_mode(tmp_path):
    class Merging(Scalar):
        """Like a LoRA layer, it derives the weight that it evaluates with when it enters eval mode."""

        def train(self, mode=True):
            self.merged = None if mode else self.weight.item()
            return super().train(mode)

        def validation_step(self, batch):
            self.log("merged", self.merged)

        def predict_step(self, batch):
            return self.merged

    (run := trainer(tmp_path, max_steps=1, callbacks=[dt.EMA(0.75)])).fit(
        model := Merging(1.0), [[torch.ones(1)]], numbers(1, 1)
    )
    assert (model.weight, run.metrics["merged"], run.predict(model, numbers(1, 1))) == (-0.25, -0.25, [-0.25])


def test_a_subclass_of_a_built_in_callback_may_override_how_it_judges(tmp_path):
    class WithWarmUp(dt.EarlyStopping):
        def judge(self, trainer, score):
            if trainer.epoch > 2:
                super().judge(trainer, score)

    (run := trainer(tmp_path, max_epochs=9, callbacks=[WithWarmUp("val_loss", 1)])).fit(
        Scored(range(9)), numbers(1, 1), numbers(1, 1)
    )
    assert run.epoch == 4


def test_a_callback_may_replace_batch_weight_between_epochs(tmp_path):
    class IgnoreAll(dt.Callback):
        def on_epoch_start(self, trainer):
            if trainer.epoch == 2:
                trainer.model.batch_weight = lambda batch: 0

    trainer(tmp_path, max_epochs=2, callbacks=[IgnoreAll()]).fit(model := Scalar(1.0), numbers(3, 3))
    assert model.weight == -1


def test_what_a_callback_sees_of_the_trainer(tmp_path, monkeypatch):
    seen = []

    class Look(dt.Callback):
        def on_epoch_start(self, trainer):
            seen.append(trainer.completed_epochs)

        def on_epoch_end(self, trainer):
            if trainer.epoch == 2:
                trainer.stop()
            seen.append(trainer.completed_epochs)

    monkeypatch.setenv("HOME", str(tmp_path))
    (run := trainer("~/run", max_epochs=9, callbacks=[Look()])).fit(Scalar(), numbers(1, 1))
    assert (seen, run.completed_epochs, run.local_dir) == ([0, 0, 1, 1], 2, tmp_path / "run")


def test_a_value_logged_just_before_a_signal_reaches_its_row_after_the_resume(tmp_path):
    class Logging(dt.Callback):
        def on_epoch_start(self, trainer):
            trainer.model.log("started", trainer.epoch)
            if trainer.epoch == 2:
                signal.raise_signal(signal.SIGTERM)

    with pytest.raises(SystemExit):
        trainer(tmp_path, max_epochs=3, callbacks=[Logging()]).fit(Scalar(), numbers(2, 1))
    trainer(tmp_path, max_epochs=3, callbacks=[Logging()]).fit(Scalar(), numbers(2, 1))
    assert column(tmp_path, "train", "started") == [1, 2, 3]


def test_an_epoch_ends_once_when_a_signal_interrupts_the_validation_after_a_stop(tmp_path):
    ended = []

    class Stop(dt.Callback):
        def on_epoch_end(self, trainer):
            ended.append(trainer.epoch)
            trainer.stop()
            if len(ended) == 1:
                signal.raise_signal(signal.SIGTERM)

    settings = {"max_epochs": 3, "validate_every": "9 epochs", "callbacks": [Stop()]}
    with pytest.raises(SystemExit):
        trainer(tmp_path, **settings).fit(Scalar(), numbers(2, 1), numbers(1, 1))
    (run := trainer(tmp_path, **settings)).fit(Scalar(), numbers(2, 1), numbers(1, 1))
    assert (ended, column(tmp_path, "val", "step"), run.finished) == ([1], [2], True)
