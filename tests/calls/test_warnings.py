"""Mistakes that would otherwise train in silence. Each gets one warning, and correct code gets none."""

import warnings

import pytest
import torch
from torch.utils.data import DataLoader
from toys import At, Net, Points, trainer

import dtrainer as dt
from dtrainer.errors import with_notes


def fit(run_dir, model, **settings):
    """Return the warnings of three epochs."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(run_dir, max_epochs=3, **settings).fit(model, DataLoader(Points(8), 2), {"a": DataLoader(Points(4), 2)})
    return [str(each.message) for each in caught]


class Head(Net):
    def configure_optimizers(self):
        return torch.optim.SGD(self.net[3].parameters(), 0.1)


def test_parameters_in_no_optimizer(tmp_path):
    (warning,) = fit(tmp_path / "forgotten", Head())
    assert "in no optimizer, so they do not train: net.0.weight, net.0.bias." in warning

    def frozen():
        model = Head()
        model.net[0].requires_grad_(False)
        return model

    unfreeze = At(6, lambda trainer: trainer.model.net[0].bias.requires_grad_(True))
    add_group = At(6, lambda trainer: trainer.optimizers[0].add_param_group({"params": trainer.model.net[0].bias}))
    (warning,) = fit(tmp_path / "unfrozen", frozen(), callbacks=[unfreeze])
    assert "do not train: net.0.bias." in warning
    assert fit(tmp_path / "right", frozen(), callbacks=[unfreeze, add_group]) == []


def test_parameters_in_no_optimizer_do_not_count_in_clipping(tmp_path):
    forgotten, frozen = Head(), Head()
    frozen.load_state_dict(forgotten.state_dict())
    frozen.net[0].requires_grad_(False)
    fit(tmp_path / "forgotten", forgotten, gradient_clip_norm=0.01)
    fit(tmp_path / "frozen", frozen, gradient_clip_norm=0.01)
    torch.testing.assert_close(forgotten.state_dict(), frozen.state_dict(), rtol=0, atol=0)


def test_a_validation_that_logs_nothing(two_ranks, tmp_path):
    class Returns(Net):
        def validation_step(self, batch):
            return self.loss(batch)

    class InHook(Returns):
        def on_validation_end(self, outputs):
            self.log("val_loss", sum(outputs))

    class OnlyText(Net):
        def validation_step(self, batch, batch_idx):
            if batch_idx == 1:
                self.log_text("sample", "a")

    (warning,), on_rank_1 = two_ranks.run(lambda: fit(tmp_path / "a", Returns()))
    assert warning.startswith("validation_step logged nothing") and not on_rank_1
    assert two_ranks.run(lambda: fit(tmp_path / "b", InHook()) + fit(tmp_path / "c", OnlyText())) == [[], []]


def test_a_step_that_never_returns_its_loss(tmp_path):
    class Forgetful(Net):
        def training_step(self, batch, batch_idx):
            return self.net[3].bias.sum() if batch_idx == self.returns_at else None

    Forgetful.returns_at = None
    (warning,) = fit(tmp_path / "never", Forgetful(), log_every="1 step")
    assert "No weight has been updated by step 4" in warning
    Forgetful.returns_at = 3
    assert not [each for each in fit(tmp_path / "late", Forgetful(), log_every="1 step") if "No weight" in each]


def test_hooks_that_the_trainer_does_not_call(tmp_path):
    class Habit(Net):
        def on_validation_epoch_end(self): ...

        def on_epoch_end(self): ...

        def on_my_own_event(self): ...

    class Watcher(dt.Callback):
        def on_train_epoch_end(self, trainer): ...

        def on_epoch_end(self, trainer): ...

    assert fit(tmp_path, Habit(), callbacks=[Watcher()]) == [
        "dt.Trainer itself never calls Habit.on_epoch_end. Use on_epoch_end in a dt.Callback.",
        "dt.Trainer itself never calls Habit.on_validation_epoch_end. Use on_validation_end.",
        "dt.Trainer itself never calls Watcher.on_train_epoch_end. Use on_epoch_end.",
    ]


def test_a_backward_pass_in_the_step_is_explained(tmp_path, capsys):
    class OldLoop(Net):
        def training_step(self, batch):
            loss = self.net[3].weight.square().sum()
            loss.backward()
            return loss

    with pytest.raises(RuntimeError, match="a second time") as caught:
        fit(tmp_path, OldLoop())
    assert "The trainer calls backward" in with_notes(caught.value) + capsys.readouterr().err
