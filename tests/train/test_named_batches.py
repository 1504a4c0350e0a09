"""An error in a step method, and a non-finite loss, say which batch it was."""

import re
import sys

import pytest
import torch
from torch.utils.data import DataLoader, Subset
from toys import Flow, Scalar, numbers, trainer

import dtrainer as dt
from dtrainer.errors import with_notes


class Fragile(Scalar):
    """Sample 13 goes wrong."""

    def __init__(self, how):
        super().__init__()
        self.how = how

    def training_step(self, batch):
        loss = self.weight * batch[0].mean()
        if 13 not in batch[0]:
            return loss
        if self.how == "backward":
            loss.register_hook(lambda gradient: 1 / 0)
        return {
            "forward": lambda: 1 / 0,
            "backward": lambda: loss,
            "loss": lambda: loss * torch.nan,
            "gradient": lambda: (0 * loss).sqrt(),
        }[self.how]()

    def validation_step(self, batch):
        return 1 / (13 not in batch[0])

    test_step = predict_step = validation_step


def indices_in(message):
    return [[int(index) for index in found.split(", ")] for found in re.findall(r"dataset indices ([\d, ]+)", message)]


def message_of(error, capfd):
    return with_notes(error.value) + capfd.readouterr().err * (sys.version_info < (3, 11))


@pytest.mark.parametrize("how", ["forward", "backward"])
@pytest.mark.parametrize(
    "options", [{}, {"collate_fn": lambda samples: torch.utils.data.default_collate(samples)}, {"num_workers": 1}]
)
def test_an_error_in_training(tmp_path, capfd, how, options):
    with pytest.raises(ZeroDivisionError) as error:
        trainer(tmp_path, max_epochs=1).fit(Fragile(how), numbers(30, 4, shuffle=True, **options))
    (indices,) = indices_in(message := message_of(error, capfd))
    assert 13 in indices and len(indices) == 4 and "of training epoch 1." in message


@pytest.mark.parametrize(("call", "name"), [("validate", "val"), ("test", "test"), ("predict", "predict")])
def test_an_error_in_an_evaluation(tmp_path, capfd, call, name):
    subset = Subset(numbers(30, 1).dataset, range(10, 30))
    for loader, batch in ((DataLoader(subset, 2), "batch 1 (dataset indices 2, 3)"), (Flow(range(30)), "batch 13")):
        with pytest.raises(ZeroDivisionError) as error:
            getattr(trainer(tmp_path), call)(Fragile("forward"), {"a": loader})
        assert f"This happened in {batch} of {name}_dataloader/a." in message_of(error, capfd)


def nonfinite_message(run_dir, how, **settings):
    with pytest.raises(FloatingPointError) as error:
        trainer(run_dir, max_epochs=1, global_batch_size=6, **settings).fit(Fragile(how), numbers(30, 2))
    return str(error.value)


@pytest.mark.parametrize(
    "settings", [{}, {"deterministic": True}, {"parallel": dt.FSDP()}], ids=["ddp", "exact", "fsdp"]
)
def test_every_rank_names_the_batch_with_the_non_finite_loss(ranks, tmp_path, settings):
    for message in ranks.run(lambda: nonfinite_message(tmp_path, "loss", **settings)):
        assert "at step 3" in message and message.endswith("non-finite in batch 6 (dataset indices 12, 13).")


def test_a_non_finite_gradient_names_all_batches_of_its_step(ranks, tmp_path):
    for message in ranks.run(nonfinite_message, tmp_path, "gradient"):
        assert indices_in(message) == [[12, 13], [14, 15], [16, 17]]
