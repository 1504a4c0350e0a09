"""Optimizers with added groups, with train and eval modes, with state of another dtype, or sharded over the ranks."""

import functools

import pytest
import torch
from tiny_run import TwoLayers, assert_plain, both_precisions, fitted_weights, loader, plain_weights
from torch import nn
from torch.optim.lr_scheduler import CosineAnnealingLR, CosineAnnealingWarmRestarts, ExponentialLR
from toys import At, checkpoint, column, trainer, weights

import dtrainer as dt

# Added groups


def head_first(make_scheduler, dtype=torch.float64):
    class HeadFirst(TwoLayers):
        def configure_optimizers(self):
            optimizer = torch.optim.AdamW(self.head.parameters(), 0.02)
            return optimizer, dt.Schedule(make_scheduler(optimizer), every="step")

    return HeadFirst(dtype)


def add_body(model, optimizer):
    optimizer.add_param_group({"params": model.body.parameters(), "lr": 0.08})


ADD_BODY = At(3, lambda trainer: add_body(trainer.model, trainer.optimizers[0]))


def last_added_rate(run_dir):
    return checkpoint(run_dir)["optimizers"][0]["param_groups"][1]["lr"]


@pytest.mark.parametrize(("dtype", "limits"), [(torch.float64, [6, 9]), (torch.float32, [3, 5, 9])], ids=str)
def test_an_added_groups_rate_when_the_run_is_extended(ranks, tmp_path, dtype, limits):
    def make():
        return head_first(lambda optimizer: ExponentialLR(optimizer, 0.5), dtype)

    def fit():
        return [fitted_weights(tmp_path, make, max_steps=limit, callbacks=[ADD_BODY]) for limit in limits][-1]

    oracle = make()
    expected = plain_weights(oracle, after_step=lambda step, optimizer: step == 3 and add_body(oracle, optimizer))
    assert_plain(ranks.run(fit), expected)
    assert last_added_rate(tmp_path) == pytest.approx(1.25e-3)


def test_an_added_group_follows_a_longer_schedule_from_the_step_at_which_it_was_added(tmp_path):
    def fit(name, length, max_steps):
        model = head_first(lambda optimizer: CosineAnnealingLR(optimizer, length))
        fitted_weights(tmp_path / name, lambda: model, max_steps=max_steps, callbacks=[ADD_BODY])
        return last_added_rate(tmp_path / name)

    assert fit("extended", 6, 6) == pytest.approx(0)
    assert fit("extended", 12, 9) == pytest.approx(fit("whole", 12, 9))


def test_a_base_rate_that_a_callback_appended_is_kept_when_the_run_is_extended(tmp_path):
    def fit(name, max_steps):
        def make_scheduler(optimizer):
            schedulers.append(CosineAnnealingWarmRestarts(optimizer, 5))
            return schedulers[-1]

        schedulers = []
        callbacks = [ADD_BODY, At(3, lambda trainer: schedulers[0].base_lrs.append(0.08))]
        make = functools.partial(head_first, make_scheduler)
        return fitted_weights(tmp_path / name, make, max_steps=max_steps, callbacks=callbacks)

    fit("extended", 6)
    assert torch.equal(fit("extended", 9), fit("whole", 9))


def test_an_added_group_keeps_its_rate_under_another_kind_of_scheduler(tmp_path):
    for make_scheduler, limit in [(lambda each: ExponentialLR(each, 0.5), 6), (lambda each: Halving(each), 9)]:
        fitted_weights(tmp_path, lambda f=make_scheduler: head_first(f), max_steps=limit, callbacks=[ADD_BODY])
    assert last_added_rate(tmp_path) == pytest.approx(1.25e-3)


class Halving(ExponentialLR):
    def __init__(self, optimizer):
        super().__init__(optimizer, 0.5)


def test_a_parameter_that_is_made_during_the_run_is_refused(tmp_path):
    def grow(trainer):
        trainer.model.head = nn.Linear(4, 1).double()
        trainer.optimizers[0].add_param_group({"params": trainer.model.head.parameters()})

    with pytest.raises(ValueError, match="did not have when fit began"):
        fitted_weights(tmp_path, TwoLayers, callbacks=[At(1, grow)])


# Train and eval modes


class Lookback(torch.optim.Optimizer):
    """SGD that is evaluated part of the way back to the first weights. As in schedulefree, switching modes rounds."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.1, "train_mode": False})

    @torch.no_grad()
    def step(self):
        (group,) = self.param_groups
        assert group["train_mode"]
        for parameter in group["params"]:
            self.state[parameter].setdefault("first", parameter.clone())
            parameter.sub_(parameter.grad, alpha=group["lr"])

    def train(self):
        self._switch(True, 1 - 1 / 0.7)

    def eval(self):
        self._switch(False, 0.3)

    @torch.no_grad()
    def _switch(self, train_mode, fraction):
        (group,) = self.param_groups
        if group["train_mode"] != train_mode:
            for parameter, state in self.state.items():
                parameter.lerp_(state["first"], fraction)
        group["train_mode"] = train_mode


class Switching(TwoLayers):
    def configure_optimizers(self):
        self.optimizer = Lookback(self.parameters())
        return self.optimizer


def plain_switching(dtype, steps):
    """Return the weights for evaluation after these steps, and their validation loss."""

    class Started(Switching):
        def configure_optimizers(self):
            super().configure_optimizers().train()
            return self.optimizer

    plain_weights(model := Started(dtype), steps)
    model.optimizer.eval()
    return weights(model), sum(model.loss(batch, 0, 0).item() for batch in loader()) / 7


@both_precisions
def test_an_optimizer_with_modes_is_validated_saved_and_left_in_eval_mode(ranks, tmp_path, dtype):
    def fit():
        settings = {"validates": True, "callbacks": [dt.KeepBest("val_loss")]}
        fitted_weights(tmp_path, lambda: Switching(dtype), stop_at=2, max_steps=6, **settings)
        model = Switching(dtype)
        actual = fitted_weights(tmp_path, lambda: model, **settings)  # This extends the finished run.
        assert torch.equal(fitted_weights(tmp_path, lambda: model, **settings), actual)  # This only loads it.
        return actual, trainer(tmp_path).validate(Switching(dtype), loader(), checkpoint="best")["val_loss"]

    actual, best_scores = zip(*ranks.run(fit), strict=True)
    assert_plain(actual, plain_switching(dtype, 9)[0])
    scores = column(tmp_path, "val", "val_loss")[:3]
    assert scores == pytest.approx([plain_switching(dtype, steps)[1] for steps in (3, 6, 9)], abs=1e-6)
    assert best_scores == (min(scores),) * ranks.size


class SwitchByHand(dt.Callback):
    def on_epoch_start(self, trainer):
        trainer.optimizers[0].train()

    def on_epoch_end(self, trainer):
        trainer.optimizers[0].eval()


@pytest.mark.parametrize("size", [1, 2])
def test_validating_saving_and_resuming_an_optimizer_with_modes_changes_no_bit(pools, tmp_path, size):
    def fit(name, **settings):
        return fitted_weights(tmp_path / name, lambda: Switching(torch.float32), **settings)

    def compare():
        often = fit("often", stop_at=4, validates=True, validate_every="1 step", checkpoint_every="1 step")
        assert torch.equal(often, fit("never", checkpoint_every=None))

    pools[size].run(compare)


def test_a_callback_may_switch_the_modes_too(tmp_path):
    actual = fitted_weights(tmp_path, Switching, stop_at=3, validates=True, callbacks=[SwitchByHand()])
    assert_plain([actual], plain_switching(torch.float64, 9)[0])


# State that has another dtype than its parameter


@pytest.mark.parametrize("name", ["NAdam", "ASGD"])
def test_a_float64_model_resumes_with_its_optimizers_float32_state(ranks, tmp_path, name):
    class Model(TwoLayers):
        def configure_optimizers(self):
            return getattr(torch.optim, name)(self.parameters(), 0.02)

    actual = ranks.run(lambda: fitted_weights(tmp_path, Model, stop_at=4))
    torch.testing.assert_close(actual, [plain_weights(Model())] * ranks.size, rtol=0, atol=1e-14)


class MasterWeights(torch.optim.Optimizer):
    """SGD on float32 copies of the weights, with more state that `Optimizer.load_state_dict` would change."""

    def __init__(self, parameters):
        super().__init__(parameters, {"lr": 0.01})

    @torch.no_grad()
    def step(self):
        for parameter in self.param_groups[0]["params"]:
            state = self.state[parameter]
            if not state:
                state.update(master=parameter.float(), kind="plain", counts=[torch.tensor([1001])])
            state["counts"][0] += 1
            parameter.copy_(state["master"].sub_(parameter.grad, alpha=0.01))


def test_state_of_any_dtype_is_resumed_as_it_was_saved(tmp_path):
    class Model(TwoLayers):
        def configure_optimizers(self):
            return MasterWeights(self.parameters())

    def final_state(name, stop_at):
        fitted_weights(tmp_path / name, lambda: Model(torch.bfloat16), stop_at)
        state = checkpoint(tmp_path / name)["optimizers"][0]["state"]
        assert [each.pop("kind") for each in state.values()] == ["plain"] * 4
        return state

    torch.testing.assert_close(final_state("resumed", 4), final_state("whole", None), rtol=0, atol=0)


def test_the_state_follows_a_model_whose_dtype_was_changed(tmp_path):
    fitted_weights(tmp_path, lambda: TwoLayers(torch.float32), max_steps=4)
    fitted_weights(tmp_path, lambda: TwoLayers(torch.float64))
    assert checkpoint(tmp_path)["optimizers"][0]["state"][0]["exp_avg"].dtype == torch.float64


# Sharded state


class Decaying(TwoLayers):
    def make_optimizer(self):
        return torch.optim.AdamW(self.parameters(), lr=0.02)

    def configure_optimizers(self):
        optimizer = self.make_optimizer()
        return optimizer, dt.Schedule(ExponentialLR(optimizer, 0.9), every="step")


class Sharded(Decaying):
    def make_optimizer(self):
        from torch.distributed.optim import ZeroRedundancyOptimizer  # It is slow to import.

        return ZeroRedundancyOptimizer(self.parameters(), torch.optim.AdamW, lr=0.02)


@both_precisions
def test_zero_redundancy_optimizer_trains_and_resumes_on_other_ranks(ranks, two_ranks, tmp_path, dtype):
    two_ranks.run(lambda: fitted_weights(tmp_path, lambda: Sharded(dtype), max_steps=2))
    actual = ranks.run(lambda: fitted_weights(tmp_path, lambda: Sharded(dtype), stop_at=4))
    assert_plain(actual, plain_weights(Decaying(dtype)))
