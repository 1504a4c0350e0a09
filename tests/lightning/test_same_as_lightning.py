"""Small scripts that a user of Lightning might have. Each gives the same with Lightning's Trainer and with ours."""

import importlib.metadata
import itertools
import os
import sys
import warnings
from pathlib import Path
from unittest import mock

import lightning as L
import pytest
import torch
from lightning.pytorch import callbacks as C
from lightning.pytorch.loggers import Logger
from lightning.pytorch.plugins import TorchCheckpointIO
from lightning.pytorch.plugins.environments import SLURMEnvironment
from lightning.pytorch.utilities import CombinedLoader
from torch.utils.data import DataLoader, IterableDataset, TensorDataset

from dtrainer.lightning import Trainer as OurTrainer

pytestmark = pytest.mark.filterwarnings("ignore")
QUIET = {"accelerator": "cpu", "enable_progress_bar": False, "enable_model_summary": False}


def case(function):
    """Make a test that runs the function with each trainer, in a folder of its own, and compares the results."""

    def test(tmp_path, monkeypatch):
        results = []
        for kind in (L.Trainer, OurTrainer):
            (folder := tmp_path / kind.__module__).mkdir()
            monkeypatch.chdir(folder)
            torch.manual_seed(0)
            with mock.patch.dict(os.environ):
                results.append(function(kind))
        assert results[1] == results[0]

    return test


def loader(samples=16, batch_size=4, **options):
    x = torch.randn(samples, 3, generator=torch.Generator().manual_seed(1))
    return DataLoader(TensorDataset(x, x.sum(1, keepdim=True)), batch_size=batch_size, **options)


class Net(L.LightningModule):
    def __init__(self, lr: float = 0.05, batch_size: int = 4):
        super().__init__()
        self.lr, self.batch_size, self.net = lr, batch_size, torch.nn.Linear(3, 1)

    def loss(self, batch):
        return torch.nn.functional.mse_loss(self.net(batch[0]), batch[1])

    def training_step(self, batch, batch_idx):
        return self.loss(batch)

    def validation_step(self, batch, batch_idx):
        self.log("val_loss", self.loss(batch))

    def test_step(self, batch, batch_idx):
        self.log("test_loss", self.loss(batch))

    def predict_step(self, batch, batch_idx):
        return self.net(batch[0])

    def train_dataloader(self):
        return loader(batch_size=self.batch_size)

    def val_dataloader(self):
        return loader(8)

    test_dataloader = predict_dataloader = val_dataloader

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Rows(Logger):
    """Keeps what it is given."""

    name, version = "rows", 0

    def __init__(self):
        super().__init__()
        self.rows = []

    def log_hyperparams(self, params):
        pass

    def log_metrics(self, metrics, step=None):
        self.rows.append((step, dict(metrics)))


def make(Trainer, **arguments):
    return Trainer(**{**QUIET, "max_epochs": 2, "logger": False, "enable_checkpointing": False, **arguments})


def weights(module):
    return [round(each, 4) for parameter in module.parameters() for each in parameter.flatten().tolist()]


def trained(Trainer, module, *loaders, **arguments):
    make(Trainer, **arguments).fit(module, *loaders)
    return weights(module)


def is_refused(function):
    try:
        function()
    except Exception:
        return "an error"
    return "no error"


def warns_of(word, function):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        function()
    return "a warning" if any(word in str(each.message) for each in caught) else "no warning"


# Results, warnings and errors


@case
def test_third_step_argument(Trainer):
    """A step's third parameter has a default, and is not `dataloader_idx`."""

    class Weighted(Net):
        def training_step(self, batch, batch_idx, loss_weight=1.0):
            return loss_weight * self.loss(batch)

    return trained(Trainer, Weighted())


@case
def test_optimizer_zero_grad_method(Trainer):
    """An optimizer that does more in `zero_grad`, as a wrapper of other optimizers does."""

    class Counting(torch.optim.SGD):
        calls = 0

        def zero_grad(self, set_to_none=True):
            Counting.calls += 1
            super().zero_grad(set_to_none)

    class Model(Net):
        def configure_optimizers(self):
            return Counting(self.parameters(), self.lr)

    trained(Trainer, Model())
    return Counting.calls


@case
def test_layer_added_during_fit(Trainer):
    """A model that grows, and adds the new layer to its optimizer."""

    class Growing(Net):
        def on_train_epoch_start(self):
            if self.current_epoch == 1:
                layer = torch.nn.Linear(1, 1)
                torch.nn.init.ones_(layer.weight), torch.nn.init.zeros_(layer.bias)
                self.net = torch.nn.Sequential(self.net, layer)
                self.trainer.optimizers[0].add_param_group({"params": layer.parameters()})

    return trained(Trainer, Growing(), max_epochs=3)


@case
def test_ckpt_path_attribute(Trainer):
    """`trainer.ckpt_path = ...` chooses the checkpoint of the next call."""
    first = make(Trainer)
    first.fit(Net())
    first.save_checkpoint("trained.ckpt")
    second = make(Trainer)
    second.ckpt_path = "trained.ckpt"
    return round(second.test(Net(), verbose=False)[0]["test_loss"], 4)


@case
def test_environment_defaults(Trainer):
    with mock.patch.dict(os.environ, PL_TRAINER_MAX_STEPS="3"):
        trainer = make(Trainer)
    trainer.fit(Net())
    return trainer.global_step


@case
def test_callbacks_from_entry_points(Trainer):
    """An installed package adds a callback to every trainer."""
    site = Path("site")
    (site / "extra_callbacks-1.dist-info").mkdir(parents=True)
    (site / "extra_callbacks-1.dist-info/METADATA").write_text("Name: extra_callbacks\nVersion: 1\n")
    (site / "extra_callbacks-1.dist-info/entry_points.txt").write_text(
        "[lightning.pytorch.callbacks_factory]\ntimer = lightning.pytorch.callbacks:Timer\n"
    )
    with mock.patch.object(sys, "path", [*sys.path, str(site.resolve())]):
        importlib.invalidate_caches()
        return [type(each).__name__ for each in make(Trainer).callbacks]


@case
def test_two_callbacks_with_one_state_key(Trainer):
    """Their states would overwrite each other in a checkpoint."""

    class Tally(C.Callback):
        def __init__(self, count):
            self.count = count

        def state_dict(self):
            return {"count": self.count}

    return is_refused(lambda: trained(Trainer, Net(), callbacks=[Tally(1), Tally(2)]))


@case
def test_resume_without_a_saved_callback(Trainer):
    first = make(Trainer, max_epochs=1, callbacks=[C.EarlyStopping("val_loss")])
    first.fit(Net())
    first.save_checkpoint("one.ckpt")
    return warns_of("EarlyStopping", lambda: make(Trainer).fit(Net(), ckpt_path="one.ckpt"))


@case
def test_scheduler_of_another_optimizer(Trainer):
    """The scheduler would change nothing."""

    class Mistaken(Net):
        def configure_optimizers(self):
            other = torch.optim.SGD(self.parameters(), self.lr)
            return [super().configure_optimizers()], [torch.optim.lr_scheduler.StepLR(other, 1)]

    return is_refused(lambda: trained(Trainer, Mistaken()))


@case
def test_one_name_with_two_sets_of_options(Trainer):
    class Twice(Net):
        def validation_step(self, batch, batch_idx):
            self.log("score", 1.0, prog_bar=True)
            self.log("score", 3.0)

    return is_refused(lambda: make(Trainer).validate(Twice(), verbose=False))


@case
def test_optimizer_idx_of_lightning_1(Trainer):
    class Old(Net):
        def training_step(self, batch, batch_idx, optimizer_idx):
            return self.loss(batch)

    return is_refused(lambda: trained(Trainer, Old()))


@case
def test_training_in_eval_mode(Trainer):
    """`from_pretrained` returns a model in eval mode, and neither trainer changes that."""
    return warns_of("eval mode", lambda: trained(Trainer, Net().eval()))


@case
def test_val_loader_without_a_step(Trainer):
    """A misspelt `validation_step`."""

    class Misspelt(L.LightningModule):
        loss, training_step, valid_step = Net.loss, Net.training_step, Net.validation_step
        configure_optimizers = Net.configure_optimizers

        def __init__(self):
            super().__init__()
            self.lr, self.net = 0.05, torch.nn.Linear(3, 1)

    return warns_of("validation_step", lambda: trained(Trainer, Misspelt(), loader(), loader()))


@case
def test_training_step_returns_nothing(Trainer):
    """A forgotten `return`."""

    class Forgetful(Net):
        def training_step(self, batch, batch_idx):
            self.loss(batch)

    return warns_of("None", lambda: trained(Trainer, Forgetful()))


@case
def test_fewer_batches_than_log_interval(Trainer):
    return warns_of("log_every_n_steps", lambda: trained(Trainer, Net(), logger=Rows()))


@case
def test_val_loader_reloads(Trainer):
    """The validation data depends on the epoch for which it is requested."""
    seen = []

    class Curriculum(Net):
        def val_dataloader(self):
            return [self.current_epoch]

        def validation_step(self, batch, batch_idx):
            seen.append((self.current_epoch, batch))

    options = {"check_val_every_n_epoch": 2, "reload_dataloaders_every_n_epochs": 1, "num_sanity_val_steps": 0}
    trained(Trainer, Curriculum(), max_epochs=4, **options)
    trained(Trainer, Curriculum(), max_epochs=4, **options | {"reload_dataloaders_every_n_epochs": 2})
    return seen


@case
def test_throughput_in_validation(Trainer):
    logger = Rows()
    monitor = C.ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0]), window_size=2)
    make(Trainer, logger=logger, callbacks=monitor, log_every_n_steps=2).validate(Net(), loader(), verbose=False)
    return [(step, row["validate/samples"]) for step, row in logger.rows if "validate/samples" in row]


@case
def test_batch_counts_of_a_combined_loader(Trainer):
    class Both(Net):
        def validation_step(self, batch, batch_idx):
            pass

    trainer = make(Trainer)
    trainer.validate(Both(), CombinedLoader({"a": loader(16), "b": loader(8)}, "max_size_cycle"), verbose=False)
    return trainer.num_val_batches


class Numbers:
    """A loader that saves its position, as torchdata's and litdata's do. Each epoch has the next five numbers."""

    def __init__(self):
        self.position = 0

    def __len__(self):
        return 5

    def __iter__(self):
        for _ in range(5 - self.position % 5):
            self.position += 1
            yield self.position - 1

    def state_dict(self):
        return {"position": self.position}

    def load_state_dict(self, state):
        self.position = state["position"]


def resume_numbers(First, Second, make_loader):
    """Return the batches that follow a resume in the second epoch."""
    seen = []

    class Reader(Net):
        def training_step(self, batch, batch_idx):
            seen.append(batch)
            return self.net.weight.sum()

    saving = C.ModelCheckpoint(".", "step", every_n_train_steps=7)
    make(First, max_steps=7, limit_val_batches=0, callbacks=saving, enable_checkpointing=True).fit(
        Reader(), make_loader()
    )
    make(Second, max_steps=9, limit_val_batches=0).fit(Reader(), make_loader(), ckpt_path="step.ckpt")
    return seen[7:]


@case
def test_stateful_loader(Trainer):
    return resume_numbers(Trainer, Trainer, Numbers)


@case
def test_stateful_loader_from_lightnings_file(Trainer):
    return resume_numbers(L.Trainer, Trainer, Numbers)


@case
def test_stateful_loader_resumed_by_lightning(Trainer):
    return resume_numbers(Trainer, L.Trainer, Numbers)


@case
def test_batch_that_is_none(Trainer):
    """A `collate_fn` returns None for a batch of broken samples."""
    ends = []

    class Model(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            ends.append(batch_idx)

    first, second, *_ = loader()
    trainer = make(Trainer, max_epochs=1)
    trainer.fit(Model(), DataLoader([first, None, second], batch_size=None, collate_fn=lambda batch: batch))
    return {"batch ends": ends, "global_step": trainer.global_step}


# Less common uses


@case
def test_step_set_to_none(Trainer):
    """Turns validation off for a model class that has it."""
    module = Net()
    module.validation_step = None
    return trained(Trainer, module)


@case
def test_val_loader_that_moves_on(Trainer):
    """Each validation takes the next two batches of an endless source."""

    class Window:
        source = itertools.cycle(loader())

        def __iter__(self):
            self.left = 2
            return self

        def __next__(self):
            if not self.left:
                raise StopIteration
            self.left -= 1
            return next(self.source)

    return trained(Trainer, Net(), loader(), Window())


@case
def test_optimized_tensor_outside_the_module(Trainer):
    """A learnt temperature that is a plain tensor, and so is not among `parameters()`."""

    class Scaled(Net):
        def __init__(self):
            super().__init__()
            self.log_scale = torch.zeros(1, requires_grad=True)

        def training_step(self, batch, batch_idx):
            return self.loss(batch) * (-self.log_scale).exp() + self.log_scale

        def configure_optimizers(self):
            return torch.optim.SGD([*self.parameters(), self.log_scale], self.lr)

    module = Scaled()
    return trained(Trainer, module), round(module.log_scale.item(), 4)


@case
def test_epoch_without_batches(Trainer):
    """A replay buffer or a queue has nothing in one epoch."""
    module = Net()

    class Queue(IterableDataset):
        def __iter__(self):
            return iter(loader() if module.current_epoch != 1 else ())

    return trained(Trainer, module, DataLoader(Queue(), batch_size=None), max_epochs=3)


@case
def test_throughput_in_predict(Trainer):
    monitor = C.ThroughputMonitor(batch_size_fn=lambda batch: len(batch[0]), window_size=2)
    return len(make(Trainer, logger=Rows(), callbacks=monitor, log_every_n_steps=1).predict(Net()))


@case
def test_default_progress_bar(Trainer):
    trainer, module = make(Trainer, enable_progress_bar=True), Net()
    trainer.fit(module)
    return trainer.progress_bar_callback.get_metrics(trainer, module)


def read_in_training(Trainer, read):
    seen = []
    spy = C.LambdaCallback(on_train_epoch_start=lambda trainer, module: seen.append(read(trainer)))
    trained(Trainer, Net(), callbacks=spy)
    return seen


@case
def test_val_check_batch(Trainer):
    return read_in_training(Trainer, lambda trainer: trainer.val_check_batch)


@case
def test_fit_loop_restarting(Trainer):
    return read_in_training(Trainer, lambda trainer: trainer.fit_loop.restarting)


@case
def test_strategy_launcher(Trainer):
    return make(Trainer).strategy.launcher


@case
def test_storage_options(Trainer):
    seen = []

    class Files(TorchCheckpointIO):
        def save_checkpoint(self, checkpoint, path, storage_options=None):
            seen.append(storage_options)

    trainer = make(Trainer, plugins=[Files()])
    trainer.fit(Net())
    trainer.save_checkpoint("one.ckpt", storage_options={"tier": "cold"})
    return seen


# LightningCLI


def cli(Trainer, *arguments, config=None):
    from lightning.pytorch.cli import LightningCLI

    if config:
        Path("run.yaml").write_text(config)
        arguments = ("--config=run.yaml", *arguments)
    with mock.patch.object(sys, "argv", ["train.py"]):
        defaults = QUIET | {"max_epochs": 1}
        made = LightningCLI(
            Net, trainer_class=Trainer, trainer_defaults=defaults, seed_everything_default=0, args=["fit", *arguments]
        )
    names = [type(each).__name__ for each in (*made.trainer.callbacks, *made.trainer.loggers)]
    return sorted(names), weights(made.model)


@case
def test_cli_plain(Trainer):
    return cli(Trainer, "--trainer.max_epochs=2", "--model.lr=0.01")


@case
def test_cli_callbacks_in_yaml(Trainer):
    return cli(
        Trainer,
        config="""
trainer:
  callbacks:
    - class_path: lightning.pytorch.callbacks.EarlyStopping
      init_args: {monitor: val_loss}
""",
    )


@case
def test_cli_logger_in_yaml(Trainer):
    return cli(
        Trainer,
        config="""
trainer:
  logger:
    class_path: lightning.pytorch.loggers.CSVLogger
    init_args: {save_dir: logs}
""",
    )


@case
def test_cli_strategy_in_yaml(Trainer):
    from lightning.pytorch.cli import LightningCLI

    strategy = {"class_path": "lightning.pytorch.strategies.DDPStrategy", "dict_kwargs": {"static_graph": True}}
    with mock.patch.object(sys, "argv", ["train.py"]):
        config = {"trainer": QUIET | {"strategy": strategy}}
        return LightningCLI(Net, trainer_class=Trainer, run=False, args=config).trainer.world_size


@case
def test_cli_callback_flags(Trainer):
    return cli(Trainer, "--trainer.callbacks+=EarlyStopping", "--trainer.callbacks.monitor=val_loss")


@case
def test_cli_config_that_lightning_saved(Trainer):
    cli(L.Trainer)
    return cli(Trainer, config=Path("lightning_logs/version_0/config.yaml").read_text())


@case
def test_cli_config_read_by_lightning(Trainer):
    cli(Trainer)
    return cli(L.Trainer, config=Path("lightning_logs/version_0/config.yaml").read_text())


# Profilers, plugins and callbacks that change the loop


@case
def test_simple_profiler(Trainer):
    trainer = make(Trainer, profiler="simple")
    trainer.fit(Net())
    return "training_step" in trainer.profiler.summary()


@case
def test_accumulation_scheduler(Trainer):
    return trained(Trainer, Net(), callbacks=C.GradientAccumulationScheduler({0: 2, 1: 1}))


@case
def test_swa_with_batch_norm(Trainer):
    module = Net()
    module.net = torch.nn.Sequential(torch.nn.BatchNorm1d(3), module.net)
    return trained(Trainer, module, max_epochs=3, callbacks=C.StochasticWeightAveraging(0.01, 1, device=None))


@pytest.mark.parametrize("has_batch_norm", [False, True])
def test_swa_resumes_from_anywhere_to_lightnings_weights(tmp_path, has_batch_norm):
    class Saves(Net):
        def on_train_batch_end(self, outputs, batch, batch_idx):
            if batch_idx == 1:
                self.on_train_epoch_end()

        def on_train_epoch_end(self):
            self.trainer.save_checkpoint(tmp_path / f"{len(list(tmp_path.iterdir()))}.ckpt")

    def fit(Trainer, kind, ckpt_path=None):
        torch.manual_seed(0)
        module = kind()
        if has_batch_norm:
            module.net = torch.nn.Sequential(module.net, torch.nn.BatchNorm1d(1))
        swa = C.StochasticWeightAveraging(0.01, 2, annealing_epochs=3, device=None)
        make(Trainer, max_epochs=3, callbacks=swa).fit(module, ckpt_path=ckpt_path)
        return module.state_dict()

    expected = fit(L.Trainer, Net)
    fit(OurTrainer, Saves)
    for path in sorted(tmp_path.iterdir()):
        torch.testing.assert_close(fit(OurTrainer, Net, path), expected, msg=path.name)


def test_a_loader_that_lightning_would_shuffle_gets_a_warning(two_ranks):
    def is_warned(shuffle):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            make(OurTrainer, max_epochs=1).fit(Net(), loader(shuffle=shuffle))
        return any("pass shuffle=True" in str(each.message) for each in caught)

    assert two_ranks.run(lambda: [is_warned(False), is_warned(True)]) == [[True, False], [False, False]]
    assert not is_warned(False)


@case
def test_slurm_environment_plugin(Trainer):
    """The usual way to turn Lightning's requeueing off."""
    return trained(Trainer, Net(), plugins=[SLURMEnvironment(auto_requeue=False)])


@case
def test_epoch_cut_short(Trainer):
    class Short(Net):
        def on_train_batch_start(self, batch, batch_idx):
            return -1 if batch_idx == 2 else None

    return trained(Trainer, Short())


@case
def test_unknown_scheduler_key(Trainer):
    class Named(Net):
        def configure_optimizers(self):
            optimizer = super().configure_optimizers()
            scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)
            return {"optimizer": optimizer, "lr_scheduler": scheduler, "interval": "epoch"}

    return trained(Trainer, Named())
