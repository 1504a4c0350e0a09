"""A changed setting deletes no checkpoint that the old one was keeping, in that launch or a later one."""

import pytest
import torch
from toys import Scalar, checkpoint, numbers, trainer

import dtrainer as dt

SCORES = [5, 2, 3, 4, 6, 7, 1, 9, 0, 8, 8, 8]


class Scoring(Scalar):
    def validation_step(self, batch):
        score = float(SCORES[self.trainer.step - 1])
        self.log_dict({"val_loss": score, "other_loss": -score})


def fit(run_dir, epochs, monitor="val_loss", mode=None, k=1, samples=1, **settings):
    """Return the steps that have a checkpoint. Each epoch is one step."""
    callbacks = [dt.KeepBest(monitor, mode, k)] if monitor else []
    run = trainer(run_dir, max_epochs=epochs, callbacks=callbacks, **{"keep_checkpoints": 1, **settings})
    run.fit(Scoring(), numbers(1, 1), numbers(samples, 1))
    return sorted(int(path.name[5:13]) for path in run_dir.glob("checkpoints/step-*"))


@pytest.mark.parametrize(
    ("first", "second", "expected"),
    [
        ({}, {}, [9, 12]),
        ({"k": 3}, {}, [2, 3, 4, 9, 12]),
        ({"k": 1}, {"k": 2}, [7, 9, 12]),
        ({}, {"monitor": "other_loss"}, [2, 8, 12]),
        ({}, {"mode": "max"}, [2, 8, 12]),
        ({"mode": "max"}, {}, [5, 9, 12]),
        ({}, {"monitor": None}, [2, 12]),
        ({}, {"samples": 2}, [2, 9, 12]),
        ({"keep_checkpoints": 3}, {}, [3, 4, 5, 9, 12]),
        ({}, {"keep_checkpoints": 2}, [9, 11, 12]),
    ],
    ids=str,
)
def test_one_change(tmp_path, first, second, expected):
    fit(tmp_path, 5, **first)
    fit(tmp_path, 7, **second)
    assert fit(tmp_path, 12, **second) == expected


@pytest.mark.parametrize(
    ("between", "expected"),
    [({"monitor": None}, [2, 9, 12]), ({"monitor": "other_loss"}, [2, 6, 9, 12]), ({"mode": "max"}, [2, 6, 9, 12])],
    ids=str,
)
def test_a_change_and_back(tmp_path, between, expected):
    fit(tmp_path, 4)
    fit(tmp_path, 6, **between)
    fit(tmp_path, 8)
    assert fit(tmp_path, 12) == expected
    assert checkpoint(tmp_path, "best.pt")["step"] == 9


def test_the_newest_of_an_earlier_setting_do_not_become_the_best(two_ranks, tmp_path):
    def launches():
        for epochs, keep in ((3, 3), (5, 1), (7, 1)):
            steps = fit(tmp_path, epochs, monitor=None, keep_checkpoints=keep, parallel=dt.FSDP())
        return steps, trainer(tmp_path).find_checkpoint("best")

    assert two_ranks.run(launches)[0] == ([1, 2, 3, 7], None)


def test_without_a_callback_the_best_is_that_of_the_last_one(tmp_path):
    fit(tmp_path, 4)
    fit(tmp_path, 6, monitor="other_loss")
    for epochs in (7, 8):
        fit(tmp_path, epochs, monitor=None)
        assert checkpoint(tmp_path, "best.pt")["step"] == 6


def test_the_best_of_a_removed_callback_is_not_handed_out_as_the_best(tmp_path):
    fit(tmp_path, 4)
    assert trainer(tmp_path).find_checkpoint("best").endswith("step-00000002.pt")
    fit(tmp_path, 7, monitor=None)
    assert trainer(tmp_path).find_checkpoint("best") is None
    with pytest.raises(ValueError, match=r"removed or changed.*step-00000002\.pt"):
        trainer(tmp_path).validate(Scoring(), numbers(1, 1), checkpoint="best")


def save_as_without_modes(run_dir):
    """Rewrite the last checkpoint as releases did that stored no mode."""
    contents = checkpoint(run_dir)
    for state in contents["callbacks"].values():
        del state["mode"]
    for ranking, name in zip(contents["rankings"], contents["callbacks"], strict=True):
        ranking["owner"] = name
    torch.save(contents, (run_dir / "checkpoints/last.pt").resolve())


def test_a_stored_run_with_mode_max_goes_on_deleting_what_it_has_overtaken(tmp_path):
    fit(tmp_path, 5, mode="max")
    save_as_without_modes(tmp_path)
    assert fit(tmp_path, 12, mode="max") == [8, 12]


def test_a_finished_run_that_was_ranked_the_wrong_way_is_refused(tmp_path):
    class Accurate(Scalar):
        def validation_step(self, batch):
            self.log("val_acc", self.trainer.step / 10)

    def launch(mode):
        run = trainer(tmp_path, max_epochs=3, callbacks=[dt.KeepBest("val_acc", mode)])
        run.fit(model, numbers(1, 1), numbers(1, 1))

    model = Accurate()
    launch("min")
    save_as_without_modes(tmp_path)
    with pytest.raises(ValueError, match=r"of step 1, is not the best for KeepBest\(val_acc\)"):
        launch(None)
    launch("min")
