"""Lightning's `Tuner` and finders with `dtrainer.lightning.Trainer`. The oracle is Lightning's own trainer."""

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as C
from lightning.pytorch.tuner import Tuner
from lightning_modules import Full, Plain, assert_same_weights, loader, make
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer.lightning import Trainer, adapt

pytestmark = pytest.mark.filterwarnings("ignore")


class Sized(L.LightningDataModule):
    def __init__(self, batch_size=4, samples=100):
        super().__init__()
        self.save_hyperparameters()

    def train_dataloader(self):
        return DataLoader(loader(self.hparams.samples, 0).dataset, self.hparams.batch_size)

    val_dataloader = train_dataloader


class Limited(Plain):
    def forward(self, x):
        if len(x) > 22:
            raise RuntimeError("CUDA out of memory.")
        return super().forward(x)


@pytest.mark.parametrize("options", [{"max_lr": 1e4}, {"mode": "linear", "num_training": 30}])
def test_lr_find_gives_lightnings_curve_and_sets_its_rate(tmp_path, options):
    def tune(kind):
        model, trainer = Plain(), make(kind, tmp_path, max_epochs=50)
        finder = Tuner(trainer).lr_find(model, loader(40, 0), **options)
        assert_same_weights(model.state_dict(), Plain().state_dict(), atol=0)
        assert model.hparams.lr == finder.suggestion() and finder.plot(suggest=True)
        return finder.results["lr"], finder.results["loss"], model.hparams.lr

    for ours, theirs in zip(tune(Trainer), tune(L.Trainer), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-6)


@pytest.mark.parametrize(
    ("model", "options"),
    [
        (Plain, {}),
        (Plain, {"max_trials": 3}),
        (Limited, {}),
        (Limited, {"mode": "binsearch"}),
        (Limited, {"method": "validate"}),
    ],
)
def test_scale_batch_size_sets_lightnings_size(tmp_path, model, options):
    def tune(kind):
        data = Sized()
        return Tuner(make(kind, tmp_path)).scale_batch_size(
            model(), datamodule=data, **options
        ), data.hparams.batch_size

    assert tune(Trainer) == tune(L.Trainer)


@pytest.mark.parametrize(("options", "size"), [({"max_val": 20, "init_val": 3}, 20), ({"init_val": 64}, 16)])
def test_the_size_is_one_that_fits_and_is_allowed(tmp_path, options, size):
    """Lightning returns 24 and 128."""
    assert Tuner(make(Trainer, tmp_path)).scale_batch_size(Limited(), datamodule=Sized(), **options) == size


def test_the_callbacks_set_both_values_before_fit(tmp_path):
    finders = [C.BatchSizeFinder(max_trials=3), C.LearningRateFinder(num_training_steps=30)]
    make(Trainer, tmp_path, callbacks=finders).fit(tuned := Plain(), datamodule=(data := Sized()))
    assert data.hparams.batch_size == 8 and tuned.hparams.lr == finders[1].optimal_lr.suggestion() != 0.1
    make(Trainer, tmp_path).fit(plain := Plain(tuned.hparams.lr), datamodule=Sized(8))
    assert_same_weights(tuned.state_dict(), plain.state_dict(), atol=0)


def test_the_trainers_own_finders_change_nothing_on_several_ranks(two_ranks, tmp_path):
    def run(finds):
        model, data, folder = Full(dropout=0.2), Sized(samples=24), tmp_path / str(finds)
        trainer = make(Trainer, folder, logger=True, callbacks=[C.ModelCheckpoint()], max_epochs=2)
        if finds:
            assert len(trainer.find_lr(model, data, max_lr=0.01, steps=14).losses) == 14
            assert trainer.find_batch_size(model, data).largest == 12
            assert not folder.exists() and trainer.global_step == 0
            trainer.strategy.barrier()
        trainer.fit(model, data)
        return dict(model.state_dict())

    torch.testing.assert_close(two_ranks.run(lambda: run(True)), two_ranks.run(lambda: run(False)), rtol=0, atol=0)


def test_a_module_may_use_max_epochs_and_its_logger_in_a_trial_and_saves_nothing(tmp_path):
    class Busy(Plain):
        def on_train_epoch_end(self):
            assert self.trainer.max_epochs == 2
            self.logger.experiment.add_scalar("epoch", self.current_epoch)
            self.trainer.save_checkpoint(tmp_path / "latest.ckpt")

    trainer = make(Trainer, tmp_path, logger=True, max_epochs=2)
    assert len(trainer.find_lr(Busy(), Sized(samples=8), max_lr=0.01, steps=14).losses) == 14
    assert trainer.find_batch_size(Busy(), Sized(samples=8)).largest == 8
    assert not list(tmp_path.iterdir())


def test_both_trainers_find_the_same(tmp_path):
    core, data = dt.Trainer(tmp_path, device="cpu", progress=False), Sized()
    ours = make(Trainer, tmp_path)
    assert core.find_lr(adapt(Plain()), datamodule=adapt(data)).losses == pytest.approx(
        ours.find_lr(Plain(), data).losses
    )
    assert core.find_batch_size(adapt(Limited()), datamodule=adapt(data)) == ours.find_batch_size(Limited(), data)
    assert data.hparams.batch_size == 4
