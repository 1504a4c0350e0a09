"""`find_batch_size` and `dtrainer tune`, with a model that needs 1 MiB for each sample."""

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader
from toys import numbers, trainer

import dtrainer as dt
from dtrainer.launch import main

MIB = 2**20


class Hungry(dt.Module):
    sizes_run = []  # noqa: RUF012

    def __init__(self, lr: float = 0.1, crashes_above: int = 10**9, validation_mib: int = 0):
        super().__init__()
        self.weight = nn.Parameter(torch.ones((), dtype=torch.float64))
        self.lr, self.crashes_above, self.validation_mib = lr, crashes_above, validation_mib

    def training_step(self, batch):
        size = len(batch[0])
        if type(torch.empty(0)) is torch.Tensor:  # The estimate's are fake.
            Hungry.sizes_run.append(size)
            if size > self.crashes_above:
                raise torch.OutOfMemoryError("CUDA out of memory.")
        torch.empty(size, MIB, dtype=torch.uint8)
        return self.weight**2

    def validation_step(self, batch):
        torch.empty(len(batch[0]), self.validation_mib * MIB, dtype=torch.uint8)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.lr)


class Data(dt.DataModule):
    def __init__(self, batch_size: int = 4, samples: int = 1000):
        self.batch_size, self.samples = batch_size, samples

    def train_dataloader(self):
        return numbers(self.samples, self.batch_size, drop_last=True)

    val_dataloader = train_dataloader


def room_for(samples):
    return (samples + 0.5) / 0.9 / 1024


def test_the_largest_size_is_found_without_passing_it_and_the_global_batch_stays(ranks, tmp_path):
    def find():
        Hungry.sizes_run.clear()
        data = Data()
        result = trainer(tmp_path, global_batch_size=240).find_batch_size(
            Hungry(), datamodule=data, memory_gib=room_for(37)
        )
        return result, max(Hungry.sizes_run), data.batch_size

    for result, most_run, own_size in ranks.run(find):
        assert (result.largest, own_size) == (37, 4) and most_run <= 38
        assert result.batch_size == {1: 30, 2: 30, 3: 20}[ranks.size]
        assert result.batch_size * result.accumulate_grad_batches * ranks.size == result.global_batch_size == 240


def test_the_estimate_gives_the_first_real_size(tmp_path):
    Hungry.sizes_run.clear()
    run = trainer(tmp_path, accumulate_grad_batches=5)
    result = run.find_batch_size(Hungry(), numbers(1000, 8), memory_gib=room_for(100))
    assert (result.largest, result.batch_size, result.accumulate_grad_batches) == (100, 40, 1)
    assert Hungry.sizes_run[0] == 100 and set(Hungry.sizes_run) <= {100, 101}


@pytest.mark.parametrize(
    ("model", "data", "largest"),
    [
        (Hungry(crashes_above=21), Data(), 21),
        (Hungry(validation_mib=3), Data(), 20),
        (Hungry(), Data(samples=11), 11),
        (Hungry(crashes_above=1), Data(), 1),
    ],
)
def test_real_steps_correct_the_estimate(tmp_path, model, data, largest):
    assert trainer(tmp_path).find_batch_size(model, datamodule=data, memory_gib=room_for(60)).largest == largest


def test_mistakes_are_named(tmp_path):
    class Fixed(Data):
        def train_dataloader(self):
            return numbers(100, 5)

    find = trainer(tmp_path).find_batch_size
    with pytest.raises(ValueError, match="Not even a batch of 1 fits"):
        find(Hungry(), datamodule=Data(), memory_gib=room_for(0))
    with pytest.raises(ValueError, match="With batch_size=2, the loader's batch size is 5"):
        find(Hungry(), datamodule=Fixed())
    with pytest.raises(ValueError, match="Neither the datamodule nor the model has 'size'"):
        find(Hungry(), datamodule=Data(), name="size")
    with pytest.raises(ValueError, match="batch size of this DataLoader cannot be changed"):
        find(Hungry(), DataLoader(range(4), batch_sampler=[[0, 1]]))


def test_tune_prints_options_that_fit_takes(tmp_path, capsys):
    job = [f"--model={__name__}.Hungry", f"--data={__name__}.Data", "--data.batch_size=24", "--trainer.device=cpu"]
    job += [f"--trainer.run_dir={tmp_path / 'run'}", "--trainer.max_steps=2", "--model.crashes_above=12"]
    assert main(["tune", *job, f"--memory_gib={room_for(10)}", f"--plot={tmp_path / 'lr.svg'}"]) == 0
    options = capsys.readouterr().out.splitlines()[-1].removeprefix("Options for fit: ").split()
    assert options[:4] == ["--data.batch_size", "8", "--trainer.global_batch_size", "24"]
    assert options[-2] == "--model.lr" and 0.005 < float(options[-1]) < 0.5
    assert [path.name for path in tmp_path.iterdir()] == ["lr.svg"]
    assert main(["fit", *job, *options]) == 0
