"""Whatever hands out weights hands out those that were scored, and a score belongs to the weights in the model."""

import pytest
import torch
from jobs import hook
from safetensors.torch import load_file
from torch import nn
from toys import At, numbers, trainer

import dtrainer as dt
from dtrainer.cli import main

# The trained weight is 2, 0, 2, 0. With a decay of 0.5, its average is 1, 0.5, 1.25, 0.625.
BEST, LAST = 1.0, 0.625


class Jumping(dt.Module):
    def __init__(self, dtype=torch.float32):
        super().__init__()
        self.weight = nn.Parameter(torch.zeros(2, dtype=dtype))

    def training_step(self, batch):
        return (self.weight - 1).square().sum()

    def validation_step(self, batch):
        self.log_dict({"val_loss": (self.weight - 1).square().mean(), "weight": self.weight.mean()})

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 1.0)


class CountingEMA(dt.EMA):
    def state_dict(self):
        return {**super().state_dict(), "count": 1}


def fit(run_dir, *callbacks, model=None, **settings):
    callbacks = [*(callbacks or [dt.EMA(0.5)]), dt.KeepBest("val_loss")]
    run = trainer(run_dir, max_epochs=4, callbacks=callbacks, **settings)
    model = model or Jumping()
    run.fit(model, numbers(2, 2 // run.world.size), numbers(2, 1))
    return run, model


def value(weight):
    return (weight.full_tensor() if hasattr(weight, "full_tensor") else weight)[0].item()


@pytest.mark.parametrize("parallel", [dt.DDP, dt.FSDP])
@pytest.mark.parametrize(("load_best", "expected"), [(True, BEST), (False, LAST)])
def test_fit_leaves_the_scored_weights_also_in_a_finished_run(two_ranks, tmp_path, parallel, load_best, expected):
    def launch_twice():
        model, seen = Jumping(), []
        export = hook("on_fit_end", lambda trainer: seen.append((value(model.weight), trainer.metrics["weight"])))
        for _ in range(2):
            fit(tmp_path, export, dt.EMA(0.5), model=model, parallel=parallel(), load_best_model_at_end=load_best)
        return seen

    assert two_ranks.run(launch_twice) == [[(expected, expected)] * 2] * 2


@pytest.mark.parametrize(("trains", "evaluates"), [(dt.DDP, dt.FSDP), (dt.FSDP, dt.DDP), (dt.FSDP, dt.FSDP)])
def test_a_checkpoint_is_evaluated_with_its_averages_even_without_the_callback(two_ranks, tmp_path, trains, evaluates):
    def evaluate():
        fit(tmp_path, parallel=trains())
        model = Jumping()
        metrics = trainer(tmp_path, parallel=evaluates()).validate(model, numbers(2, 1), checkpoint="best")
        return metrics["weight"], value(model.weight)

    assert two_ranks.run(evaluate) == [(BEST, BEST)] * 2
    assert value(dt.load_weights(tmp_path)["weight"]) == LAST


def test_weights_that_the_user_loads_are_the_ones_that_are_evaluated(tmp_path):
    run, model = fit(tmp_path)
    assert run.validate(model, numbers(2, 1))["weight"] == LAST
    model.load_state_dict({"weight": torch.full((2,), 7.0)})
    assert run.validate(model, numbers(2, 1))["weight"] == 7


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("make", [lambda: [CountingEMA(0.5)], lambda: [dt.EMA(0.9), dt.EMA(0.5)]])
def test_files_and_state_dicts_have_the_scored_weights_in_the_models_dtype(tmp_path, make, dtype):
    run, model = fit(tmp_path, *make(), model=Jumping(dtype), master_weights=False)
    assert main(["export", str(tmp_path)]) == 0
    found = [
        load_file(tmp_path / "model.safetensors"),
        dt.load_weights(tmp_path / "checkpoints/best.pt"),
        load_file(dt.export_weights(tmp_path, tmp_path / "last.safetensors")),
        load_file(dt.export_weights(tmp_path, tmp_path / "trained.safetensors", ema=False)),
        dt.load_weights(tmp_path, ema=False),
    ]
    assert [value(each["weight"]) for each in found] == [BEST, BEST, LAST, 0, 0]
    assert {each["weight"].dtype for each in found} == {dtype}
    assert run.validate(model, numbers(2, 1), checkpoint="best")["weight"] == BEST
    assert model.weight.dtype == dtype


def test_another_callbacks_averages_are_not_taken_for_weights(tmp_path):
    class Smoothing(dt.Callback):
        def state_dict(self):
            return {"averages": {"loss": torch.ones(2)}}

    fit(tmp_path, Smoothing())
    assert value(dt.load_weights(tmp_path)["weight"]) == 0


def test_a_replaced_parameter_is_handed_out_as_it_was_scored(tmp_path):
    def replace(trainer):
        trainer.model.weight = nn.Parameter(torch.full((2,), 7.0))

    run, model = fit(tmp_path, dt.EMA(0.5), At(4, replace))
    assert run.metrics["weight"] == value(model.weight) == value(dt.load_weights(tmp_path)["weight"]) == 7


def test_the_best_of_another_monitor_is_not_loaded(tmp_path):
    _, model = fit(tmp_path)
    run = trainer(tmp_path, max_epochs=4, callbacks=[dt.KeepBest("weight", "max")], load_best_model_at_end=True)
    with pytest.raises(ValueError, match="is not the best for KeepBest"):
        run.fit(model, numbers(2, 2), numbers(2, 1))
