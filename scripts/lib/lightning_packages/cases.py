"""Short trainings with packages that are built on Lightning, each through the package's own interface.

    python cases.py CASE lightning|dtrainer|eager|graphs

The last two are dtrainer on a GPU, without and with CUDA graphs. Without a GPU, they use the tests' simulated one.

The packages import Lightning's `Trainer` themselves, so it is replaced before they are imported. Under both trainers,
shuffling is turned off, and each batch is seeded by its position, since several of the models draw random numbers.
"""

from __future__ import annotations

import functools
import importlib
import os
import sys
from collections.abc import Callable
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

CASES: dict[str, tuple[str, Callable[[], None]]] = {}
ON_GPU = ("eager", "graphs")
CPU = {"accelerator": "cpu"}
IS_DISTRIBUTED = "RANK" in os.environ
UNUSED_PARAMETERS = {"strategy": "ddp_find_unused_parameters_true"} if IS_DISTRIBUTED else {}
"""For the models that need it under Lightning too."""


def case(requirements: str) -> Callable[[Callable[[], None]], None]:
    return lambda function: CASES.update({function.__name__: (requirements, function)})


def series(count: int = 4, length: int = 80):
    import pandas as pd

    rows = [(f"s{n}", t, np.sin(t / 5 + n) + n + 2) for n in range(count) for t in range(length)]
    return pd.DataFrame(rows, columns=["name", "time", "value"])


@case("")
def gan() -> None:
    """The structure of Lightning's GAN example: two optimizers that are toggled, BatchNorm, and a logged image."""
    import lightning as L

    class Gan(L.LightningModule):
        def __init__(self, noise_size: int = 8, lr: float = 2e-3) -> None:
            super().__init__()
            self.save_hyperparameters()
            self.automatic_optimization = False
            layers = nn.Linear(noise_size, 32), nn.BatchNorm1d(32, 0.8), nn.LeakyReLU(0.2), nn.Linear(32, 16), nn.Tanh()
            self.generator = nn.Sequential(*layers)
            self.discriminator = nn.Sequential(nn.Linear(16, 32), nn.LeakyReLU(0.2), nn.Linear(32, 1))
            self.example_input_array = torch.zeros(2, noise_size)

        def forward(self, noise):
            return self.generator(noise)

        def update(self, optimizer, name, compute_loss):
            self.toggle_optimizer(optimizer)
            self.log(name, loss := compute_loss(), prog_bar=True)
            optimizer.zero_grad()
            self.manual_backward(loss)
            optimizer.step()
            self.untoggle_optimizer(optimizer)

        def training_step(self, batch):
            def judge(images, label):
                logits = self.discriminator(images)
                return nn.functional.binary_cross_entropy_with_logits(logits, torch.full_like(logits, label))

            noise, optimizers = torch.randn(len(batch[0]), self.hparams.noise_size).to(self.device), self.optimizers()
            self.update(optimizers[0], "g_loss", lambda: judge(self(noise), 1))
            self.update(optimizers[1], "d_loss", lambda: (judge(batch[0], 1) + judge(self(noise).detach(), 0)) / 2)

        def on_train_epoch_end(self):
            image = self(torch.ones(2, self.hparams.noise_size, device=self.device))[0].view(1, 4, 4)
            for logger in self.loggers:
                logger.experiment.add_image("generated", image, self.current_epoch)

        def configure_optimizers(self):
            parts = self.generator, self.discriminator
            return [torch.optim.Adam(part.parameters(), self.hparams.lr, (0.5, 0.999)) for part in parts], []

    L.Trainer(max_epochs=3, **CPU).fit(Gan(), DataLoader(TensorDataset(torch.rand(76, 16)), 16, shuffle=True))


@case("pytorch-forecasting matplotlib")
def pytorch_forecasting() -> None:
    import lightning.pytorch as pl
    from pytorch_forecasting import TemporalFusionTransformer, TimeSeriesDataSet

    lengths = {"max_encoder_length": 12, "max_prediction_length": 4}
    data = TimeSeriesDataSet(series(), "time", "value", ["name"], time_varying_unknown_reals=["value"], **lengths)
    held_out = TimeSeriesDataSet.from_dataset(data, series(), predict=True).to_dataloader(False, 3)
    model = TemporalFusionTransformer.from_dataset(data, hidden_size=8, dropout=0.0, log_interval=4)
    callbacks = [pl.callbacks.EarlyStopping("val_loss"), pl.callbacks.LearningRateMonitor()]
    trainer = pl.Trainer(max_epochs=2, gradient_clip_val=0.1, callbacks=callbacks, **CPU, **UNUSED_PARAMETERS)
    trainer.fit(model, data.to_dataloader(True, 32), held_out)
    best = TemporalFusionTransformer.load_from_checkpoint(
        trainer.checkpoint_callback.best_model_path, weights_only=False
    )
    best.predict(held_out, trainer_kwargs=CPU)


@case("scvi-tools")
def scvi_tools() -> None:
    import scvi

    scvi.settings.seed = 0
    data = scvi.data.synthetic_iid()
    scvi.model.SCVI.setup_anndata(data, batch_key="batch")
    model = scvi.model.SCVI(data, dropout_rate=0.0)
    model.train(
        3,
        batch_size=64,
        check_val_every_n_epoch=1,
        early_stopping=True,
        devices=1 + IS_DISTRIBUTED,
        **CPU,
        **UNUSED_PARAMETERS,
    )
    assert IS_DISTRIBUTED or len(model.history["elbo_validation"]) == 3


@case("chemprop")
def chemprop() -> None:
    import lightning.pytorch as pl
    from chemprop import data, models
    from chemprop import nn as layers

    molecules = ["C" * count + end for count in range(1, 10) for end in ("", "O", "N", "Cl", "C(=O)O")]
    points = [data.MoleculeDatapoint.from_smi(each, np.array([len(each) / 10])) for each in molecules]
    loaders = [data.build_dataloader(data.MoleculeDataset(part), 8) for part in (points[:36], points[36:])]
    model = models.MPNN(layers.BondMessagePassing(), layers.MeanAggregation(), layers.RegressionFFN(), batch_norm=True)
    trainer = pl.Trainer(max_epochs=4, callbacks=[pl.callbacks.ModelCheckpoint(monitor="val_loss")], **CPU)
    trainer.fit(model, *loaders)
    trainer.test(dataloaders=loaders[1], weights_only=False)
    trainer.predict(model, loaders[1])


@case("gluonts[torch]")
def gluonts() -> None:
    from gluonts.dataset.common import ListDataset
    from gluonts.torch import DeepAREstimator
    from gluonts.transform import ValidationSplitSampler

    data = ListDataset([{"start": "2020-01-01", "target": each.value} for _, each in series(9).groupby("name")], "D")
    sizes = {"batch_size": 4, "num_batches_per_epoch": 5, "train_sampler": ValidationSplitSampler(min_future=4)}
    estimator = DeepAREstimator("D", 4, dropout_rate=0.0, trainer_kwargs={"max_epochs": 3, **CPU}, **sizes)
    assert len(list(estimator.train(data, data).predict(data))) == 9


@case("darts[torch]")
def darts() -> None:
    from darts import TimeSeries
    from darts.models import NBEATSModel

    values = TimeSeries.from_values(series(1, 140).value.to_numpy("float32"))
    options = {"save_checkpoints": not IS_DISTRIBUTED, "random_state": 0, "pl_trainer_kwargs": CPU | UNUSED_PARAMETERS}
    model = NBEATSModel(12, 4, num_stacks=2, layer_widths=16, n_epochs=2, batch_size=16, **options)
    model.fit(values[:100], val_series=values[100:])
    assert IS_DISTRIBUTED or len(model.predict(4)) == 4


@case("neuralforecast")
def neuralforecast() -> None:
    from neuralforecast import NeuralForecast
    from neuralforecast.models import NHITS

    table = series(6).rename(columns={"name": "unique_id", "time": "ds", "value": "y"})
    steps = {"max_steps": 12, "val_check_steps": 4, "early_stop_patience_steps": 3, "batch_size": 2}
    forecast = NeuralForecast([NHITS(4, 12, mlp_units=3 * [[16, 16]], **steps, **CPU, **UNUSED_PARAMETERS)], freq=1)
    forecast.fit(table, val_size=8)
    assert IS_DISTRIBUTED or len(forecast.predict()) == 24


@case("pytorch-tabular")
def pytorch_tabular() -> None:
    from pytorch_tabular import TabularModel, config, models

    table = series().astype({"time": float})
    model = TabularModel(
        data_config=config.DataConfig(target=["value"], continuous_cols=["time"], categorical_cols=["name"]),
        model_config=models.CategoryEmbeddingModelConfig(task="regression", layers="16-8", embedding_dropout=0.0),
        optimizer_config=config.OptimizerConfig(),
        trainer_config=config.TrainerConfig(max_epochs=3, batch_size=32, load_best=False, **CPU),
    )
    model.fit(table.iloc[::2], table.iloc[1::2])
    model.evaluate(table)


@case("pykeen")
def pykeen() -> None:
    import pytorch_lightning as pl
    from pykeen.contrib.lightning import LCWALitModule

    module = LCWALitModule(dataset="nations", model="distmult", model_kwargs={"embedding_dim": 8}, batch_size=64)
    pl.Trainer(max_epochs=2, **CPU).fit(module)


@case("pina-mathlab")
def pina() -> None:
    from pina import Trainer
    from pina.model import FeedForward
    from pina.problem.zoo import SupervisedProblem
    from pina.solver import SupervisedSingleModelSolver as Solver

    inputs = torch.rand(60, 2)
    solver = Solver(SupervisedProblem(inputs, inputs.sum(1, keepdim=True)), FeedForward(2, 1), use_lt=False)
    Trainer(solver, batch_size=8, train_size=0.8, val_size=0.2, shuffle=False, max_epochs=3, **CPU).train()


class InOrder(torch.utils.data.RandomSampler):
    def __iter__(self):
        return iter(range(len(self)))


def replace_trainer(package: str, trainer_name: str) -> None:
    """The new class also has a callback that seeds each batch, and saves the weights before and after training."""
    lightning = importlib.import_module(package)

    if trainer_name in ON_GPU:
        lightning.LightningModule.cpu = lambda module: module  # The simulated GPU cannot move weights that are in use.

    class Recording(lightning.Callback):
        def on_train_start(self, trainer, module):
            self.save(module, "before" if trainer.is_global_zero else "unused")

        def on_train_batch_start(self, trainer, module, batch, batch_idx):
            self.seed(trainer.global_step)

        def on_validation_batch_start(self, trainer, module, batch, batch_idx, dataloader_idx=0):
            self.seed(batch_idx)

        def on_train_end(self, trainer, module):
            self.save(module, trainer.global_rank)

        def seed(self, number):
            torch.manual_seed(number)
            np.random.seed(number)

        def save(self, module, name):
            torch.save({key: each.detach().cpu() for key, each in module.named_parameters()}, f"weights-{name}.pt")

    base = importlib.import_module(package if trainer_name == "lightning" else "dtrainer.lightning").Trainer

    class Trainer(base):
        @functools.wraps(base.__init__)
        def __init__(self, **options):
            if trainer_name in ON_GPU:
                options |= {"accelerator": "gpu", "devices": 1, "cuda_graphs": trainer_name == "graphs"}
                options |= {"enable_progress_bar": True}
            super().__init__(**options)

        def fit(self, *args, **kwargs):
            self.callbacks.insert(0, Recording())
            super().fit(*args, **kwargs)
            if trainer_name in ON_GPU:
                sys.exit()  # The simulated GPU cannot load the checkpoints that some packages go on with.

    for name in (package, f"{package}.trainer", f"{package}.trainer.trainer", package.split(".")[0]):
        importlib.import_module(name).Trainer = Trainer


def main(name: str, trainer: str) -> None:
    import dtrainer  # noqa: F401  It must know the real RandomSampler.

    if trainer in ON_GPU and not torch.cuda.is_available():
        sys.path.append(str(Path(__file__).parents[3] / "tests/support"))
        importlib.import_module("simulated_gpu").install()
    for package in ("lightning.pytorch", "pytorch_lightning"):
        replace_trainer(package, trainer)
    for module in (torch.utils.data, torch.utils.data.sampler, torch.utils.data.dataloader):
        module.RandomSampler = InOrder
    importlib.import_module("lightning").seed_everything(0)
    CASES[name][1]()


if __name__ == "__main__":
    main(*sys.argv[1:])
