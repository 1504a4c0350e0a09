"""A run gives one process's weights and metrics however it is sharded, and however that changes at a resume."""

import contextlib

import pytest
import torch
from block_model import Stack, assert_all_close, fit, loader, whole, whole_weights
from rank_pool import Ranks
from toys import rows, trainer

import dtrainer as dt


class Model(Stack):
    """It has dropout, a schedule, a tie, a scalar, a frozen weight and one that never gets a gradient."""

    def __init__(self, dtype=torch.float64):
        super().__init__(dtype, dropout=0.2)

    def add_members(self):
        self.blocks[2].down.bias = self.first.bias
        self.scale, self.unused = torch.nn.Parameter(torch.tensor(1.5)), torch.nn.Linear(2, 2)
        self.blocks[0].norm.requires_grad_(False)

    def features(self, x):
        return super().features(x) * self.scale

    def configure_optimizers(self):
        optimizer = torch.optim.NAdam(self.parameters(), 0.02)
        return optimizer, dt.Schedule(torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9), every="step")


class Sums(dt.Callback):
    """A user's callback whose state is made from the parameters, in a list, and so is sharded."""

    def reset_state_dict(self):
        self.sums, self.counts = None, torch.zeros(5)

    def on_step_end(self, trainer):
        weights = [parameter.detach() for parameter in trainer.model.parameters()]
        self.sums = [a + b for a, b in zip(self.sums, weights, strict=True)] if self.sums else [w + 0 for w in weights]
        self.counts += torch.ones(5)  # It has a parameter's shape, and must stay an ordinary tensor.

    def state_dict(self):
        return {"sums": self.sums, "counts": self.counts}

    def load_state_dict(self, state):
        self.sums, self.counts = state["sums"], state["counts"]


def launch(run_dir, parallel, stop_at=None, dtype=torch.float64):
    """Return the weights, followed by the callback's sums and counts."""
    callbacks = [dt.EMA(0.5), dt.KeepBest("val_loss"), sums := Sums()]
    settings = {"max_steps": 8, "log_every": "2 steps", "validate_every": "3 steps", "gradient_clip_norm": 0.5}
    settings |= {"parallel": parallel, "stop_at": stop_at, "callbacks": callbacks}
    model = fit(run_dir, lambda: Model(dtype), loader(shuffle=True), loader(), **settings)
    return torch.cat([whole_weights(model), *(whole(each).flatten() for each in sums.sums), sums.counts.to(dtype)])


@pytest.fixture(scope="module")
def one_process(tmp_path_factory):
    run_dir = tmp_path_factory.mktemp("one")
    return launch(run_dir, dt.DDP()), rows(run_dir), run_dir


def assert_same_run(by_rank, run_dir, one_process):
    expected, expected_rows, expected_dir = one_process
    assert_all_close(by_rank, expected)
    assert rows(run_dir) == [pytest.approx(row, abs=1e-10) for row in expected_rows]
    for name in ("", "checkpoints/best.pt"):
        actual, wanted = (dt.load_weights(folder / name) for folder in (run_dir, expected_dir))
        torch.testing.assert_close(actual, wanted, rtol=0, atol=1e-10)


FSDP, DDP = dt.FSDP(), dt.DDP(find_unused_parameters=True)


@pytest.mark.parametrize(
    "launches",
    [
        [(2, FSDP)],
        [(3, FSDP)],
        [(2, FSDP), (3, FSDP), (1, FSDP), (2, FSDP)],
        [(2, DDP), (3, FSDP), (2, DDP)],
        [(3, FSDP), (0, FSDP), (2, dt.FSDP(cpu_offload=True, wrap=["Linear"])), (2, dt.FSDP(replicas=2))],
    ],
    ids=["2 ranks", "3 ranks", "2, 3, 1, 2 ranks", "DDP, FSDP, DDP", "through one process and other options"],
)
def test_the_weights_metrics_and_callbacks_are_those_of_one_process(pools, tmp_path, one_process, launches):
    for (size, parallel), stop_at in zip(launches, [*(1, 3, 5)[: len(launches) - 1], None], strict=True):
        by_rank = pools[size].run(launch, tmp_path, parallel, stop_at) if size else launch(tmp_path, parallel, stop_at)
    assert_same_run(by_rank, tmp_path, one_process)


@pytest.mark.slow
def test_hsdp_on_two_by_two_ranks_and_resumes_to_and_from_it(two_ranks, tmp_path, one_process):
    with contextlib.closing(Ranks(4)) as four_ranks:
        four_ranks.run(launch, tmp_path, dt.FSDP(replicas=2), 2)
        assert len(list(tmp_path.glob("checkpoints/step-00000002/shard-*"))) == 2
        two_ranks.run(launch, tmp_path, DDP, 4)
        four_ranks.run(launch, tmp_path, dt.FSDP(replicas=2), 5)
        assert_same_run(four_ranks.run(launch, tmp_path, dt.FSDP(replicas=2)), tmp_path, one_process)


def test_a_resume_changes_no_bit_in_float32(two_ranks, tmp_path):
    expected = two_ranks.run(launch, tmp_path / "whole", FSDP, None, torch.float32)[0]
    two_ranks.run(launch, tmp_path / "resumed", FSDP, 4, torch.float32)
    assert torch.equal(two_ranks.run(launch, tmp_path / "resumed", FSDP, None, torch.float32)[0], expected)
    assert rows(tmp_path / "resumed") == rows(tmp_path / "whole")


@pytest.mark.parametrize("trained_with", [DDP, FSDP], ids=["DDP", "FSDP"])
def test_validate_loads_the_best_checkpoint_and_its_averages(pools, tmp_path, trained_with):
    def validate():
        run = trainer(tmp_path, parallel=FSDP, callbacks=[dt.EMA(0.5)])
        return run.validate(Model(), loader(), checkpoint="best")["val_loss"]

    pools[2].run(launch, tmp_path, trained_with)
    best = min(row["val_loss"] for row in rows(tmp_path, "val"))
    assert pools[3].run(validate) == [pytest.approx(best, rel=0, abs=1e-10)] * 3


def test_a_model_that_is_already_sharded_resumes(two_ranks, tmp_path):
    def train(name, *limits):
        model = Stack()
        for max_steps in limits:
            fit(tmp_path / name, lambda: model, max_steps=max_steps)
            with torch.no_grad():
                weights = whole_weights(model)
                model.head.weight.zero_()
        return weights

    assert_all_close(two_ranks.run(train, "twice", 2, 7), two_ranks.run(train, "once", 7)[0])


def test_a_sharded_model_loads_a_plain_state_dict(two_ranks, tmp_path):
    def reload():
        model = fit(tmp_path, Model, max_steps=1)
        model.load_state_dict(Model().state_dict())
        return whole_weights(model)

    assert_all_close(two_ranks.run(reload), whole_weights(Model()))


def test_a_checkpoint_of_another_model_is_refused_before_anything_is_sharded(two_ranks, tmp_path):
    def train():
        fit(tmp_path, max_steps=1)
        model = Model()
        with pytest.raises(ValueError, match="saved from another model than this Model: it lacks scale"):
            fit(tmp_path, lambda: model)
        return type(model.head.weight)

    assert two_ranks.run(train) == [torch.nn.Parameter] * 2


def test_a_deferred_model_starts_from_the_weights_of_an_ordinary_one(ranks, tmp_path):
    from dtrainer.deferred import is_deferred

    class Wide(Stack):
        def add_members(self):
            self.blocks[1].up, self.blocks[1].down = torch.nn.Linear(5, 4000), torch.nn.Linear(4000, 5)

    def build():
        with dt.defer_init():
            model = Wide()
        assert is_deferred(model.blocks[1].up.weight)
        return model

    def train(name, make_model):
        fit(tmp_path / name, make_model, stop_at=2, max_steps=3)
        return whole_weights(fit(tmp_path / name, make_model, max_steps=3))

    assert_all_close(ranks.run(train, "deferred", build), train("ordinary", Wide))
