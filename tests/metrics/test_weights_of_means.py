"""A module's own `batch_weight` weighs its losses. Any other mean must be given a weight."""

import pytest
import torch
from torch.utils.data import DataLoader
from toys import Scalar, column, trainer

LOADER = DataLoader([{"tokens": 2, "value": 1.0}, {"tokens": 98, "value": 0.0}], 1)


class Tokens(Scalar):
    def __init__(self, name, **options):
        super().__init__()
        self.name, self.options = name, options

    def batch_weight(self, batch):
        return batch["tokens"].sum()

    def training_step(self, batch):
        self.validation_step(batch)
        return self.weight * torch.ones(())

    def validation_step(self, batch):
        self.log(self.name, batch["value"].mean(), **self.options)


@pytest.mark.parametrize("name", ["exact_match", "gloss_accuracy", "lossless"])
def test_a_mean_without_a_weight_is_refused(tmp_path, name):
    with pytest.raises(ValueError, match=f"'{name}' is logged without a weight"):
        trainer(tmp_path / "a").validate(Tokens(name), LOADER)
    with pytest.raises(ValueError, match=f"'{name}' is logged without a weight"):
        trainer(tmp_path / "b", max_epochs=1).fit(Tokens(name), LOADER)


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        ("exact_match", {"weight": 1}, 0.5),
        ("matches", {"reduce": "sum"}, 1),
        *((name, {}, 0.02) for name in ("val_loss", "loss/aux", "Loss/val", "auxLoss", "losses.kl")),
    ],
)
def test_a_loss_and_a_value_that_needs_no_batch_weight_are_taken(tmp_path, name, options, expected):
    trainer(tmp_path, max_epochs=1).fit(Tokens(name, **options), LOADER, LOADER)
    assert column(tmp_path, "train", name) + column(tmp_path, "val", name) == pytest.approx([expected] * 2)
