"""`KeepBest`, `EarlyStopping` and plateau schedulers rank a metric the right way, or `fit` asks for the mode."""

import pytest
import torch
import torchmetrics
from torch.optim.lr_scheduler import ReduceLROnPlateau
from toys import Scalar, checkpoint, column, numbers, trainer

import dtrainer as dt
from dtrainer.metrics.modes import mode_of_name

SCORES = [0.2, 0.5, 0.9, 0.6, 0.5, 0.4, 0.1, 0.3]


class HigherIsBetter(torchmetrics.MeanMetric):
    higher_is_better = True


class Peaking(Scalar):
    """Logs each step's score as a torchmetrics object, "measured", and as a number under three names."""

    def __init__(self, plateau=None):
        super().__init__()
        self.measured = HigherIsBetter()
        self.plateau = plateau

    def validation_step(self, batch):
        score = SCORES[self.trainer.step - 1]
        self.measured.update(score)
        self.log_dict({"measured": self.measured, "val_acc": score, "val_loss": score, "val_score": score})

    def configure_optimizers(self):
        optimizer = super().configure_optimizers()
        if self.plateau is None:
            return optimizer
        monitor, mode = self.plateau
        return optimizer, dt.Schedule(ReduceLROnPlateau(optimizer, mode, factor=0.5, patience=0), monitor=monitor)


def fit(run_dir, *callbacks, model=None, val=None, **settings):
    settings = {"max_epochs": 6, "keep_checkpoints": 1, "global_batch_size": 2, **settings}
    run = trainer(run_dir, callbacks=callbacks, **settings)
    run.fit(model or Peaking(), numbers(2, 1), val or numbers(2, 1))
    return run


def saved(run_dir):
    return sorted(int(path.stem[5:]) for path in run_dir.glob("checkpoints/step-*.pt"))


@pytest.mark.parametrize(
    ("mode", "names"),
    [
        ("min", "val_loss val/loss val_loss/a dice_loss iou_loss val_perplexity MeanAbsoluteError val_WER"),
        ("max", "val_acc val_acc5 top5_accuracy val/mIoU val_BinaryF1Score val_r2 eval_rougeL val_auroc/a"),
        (None, "val_score lr neg_loss acc_drop loss_scale val_acc/loss accumulated glossary val_acc_mse"),
        (None, "depth_map_l1 val_reward_kl feature_map_distance val_distance"),
    ],
)
def test_well_known_names(mode, names):
    assert {name: mode_of_name(name) for name in names.split()} == dict.fromkeys(names.split(), mode)


@pytest.mark.parametrize(
    ("monitor", "mode", "best_and_last"),
    [("measured", None, (3, 5)), ("val_acc", None, (3, 5)), ("val_loss", None, (1, 3)), ("val_acc", "min", (1, 3))],
)
def test_all_ranks_choose_the_same_mode_also_after_a_resume(ranks, tmp_path, monitor, mode, best_and_last):
    def launch(epochs):
        best = dt.KeepBest(monitor, mode)
        run = fit(tmp_path, best, dt.EarlyStopping(monitor, 2, mode), max_epochs=epochs)
        return best.best_step, run.step

    ranks.run(launch, 2)
    assert ranks.run(launch, 6) == [best_and_last] * ranks.size
    assert saved(tmp_path) == list(best_and_last)


@pytest.mark.parametrize("sanity_steps", [0, 2])
def test_an_unknown_metric_needs_a_mode_before_anything_is_saved(ranks, tmp_path, sanity_steps):
    def refused():
        settings = {"max_epochs": 1, "validate_every": "3 steps", "num_sanity_val_steps": sanity_steps}
        run = trainer(tmp_path, callbacks=[dt.KeepBest("val_score")], **settings)
        with pytest.raises(ValueError, match="KeepBest cannot tell whether a lower or a higher 'val_score'"):
            run.fit(Peaking(), numbers(8, 1), numbers(2, 1))
        return run.step

    assert ranks.run(refused) == [1 if sanity_steps else 3] * ranks.size
    assert saved(tmp_path) == []


def test_the_sanity_check_tells_the_mode_of_each_loaders_metric(tmp_path):
    callbacks = [dt.KeepBest("measured/a"), dt.KeepBest("measured/b")]
    fit(tmp_path, *callbacks, val={"a": numbers(1, 1), "b": numbers(1, 1)})
    assert [each.best_step for each in callbacks] == [3, 3]


@pytest.mark.parametrize(
    ("callbacks", "plateau"),
    [
        ([dt.KeepBest("measured", "min")], None),
        ([dt.EarlyStopping("measured", mode="min")], None),
        ([], ("measured", "min")),
        ([], ("val_acc", "min")),
    ],
)
def test_a_mode_that_contradicts_the_metric_is_refused(two_ranks, tmp_path, callbacks, plateau):
    def refused():
        with pytest.raises(ValueError, match=r'with mode="min", but .* Pass mode="max"'):
            fit(tmp_path, *callbacks, model=Peaking(plateau))

    two_ranks.run(refused)
    assert saved(tmp_path) == []


def test_a_plateau_scheduler_whose_mode_is_corrected_goes_on_as_if_it_had_been_right(tmp_path):
    fit(tmp_path, model=Peaking(("val_score", "min")), max_epochs=3)
    fit(tmp_path, model=Peaking(("val_score", "max")))
    assert column(tmp_path, "train", "lr")[3:] == [0.1, 0.05, 0.025]


@pytest.mark.parametrize("monitor", ["measured", "val_acc"])
def test_a_stored_run_that_ranked_with_the_default_min_goes_on_the_right_way(tmp_path, monitor):
    class Unchecked(Peaking):
        def validation_step(self, batch):
            self.log(monitor, SCORES[self.trainer.step - 1])

    fit(tmp_path, dt.KeepBest(monitor, "min"), dt.EarlyStopping(monitor, 3, "min"), model=Unchecked(), max_epochs=2)
    contents = checkpoint(tmp_path)
    for state in contents["callbacks"].values():
        del state["mode"]
    torch.save(contents, tmp_path / "checkpoints/step-00000002.pt")
    for epochs in (4, 8):
        run = fit(tmp_path, dt.KeepBest(monitor), dt.EarlyStopping(monitor, 3), max_epochs=epochs)
    assert (run.step, checkpoint(tmp_path, "best.pt")["step"], saved(tmp_path)) == (6, 3, [1, 3, 6])
