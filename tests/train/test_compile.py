"""Compiled step methods, with `log`, accumulation and DDP."""

import pytest
import torch
from torch.utils.data import DataLoader
from toys import Net, Points, assert_close, rows, trainer, weights

import dtrainer as dt


class Logging(Net):
    def training_step(self, batch, batch_idx):
        loss = self.loss(batch)
        self.log("double", 2 * loss, weight=len(batch[0]))
        self.log_dict({"size": batch[0].abs().max(), "constant": 3}, reduce="max")
        return loss


class CountGraphs(dt.Callback):
    def __init__(self):
        self.counts = []

    def on_step_end(self, trainer):
        counters = torch._dynamo.utils.counters
        self.counts.append((counters["stats"]["unique_graphs"], sum(counters["graph_break"].values())))


def compiled_and_eager(run_dir, mode, device="cpu"):
    """The weights of both. Two epochs of four steps, with no new graph after the first validation."""
    torch.compiler.reset()
    torch._dynamo.utils.counters.clear()
    results = []
    for name, compile in (("compiled", mode), ("eager", False)):
        settings = {"max_epochs": 2, "global_batch_size": 8, "log_every": "1 step", "validate_every": "1 step"}
        run = trainer(run_dir / name, compile=compile, device=device, callbacks=[graphs := CountGraphs()], **settings)
        run.fit(model := Logging(), DataLoader(Points(32), 2), DataLoader(Points(8), 2))
        assert graphs.counts[1] == graphs.counts[-1] and graphs.counts[1][0] > 0 == graphs.counts[1][1], graphs.counts
        results.append(weights(model))
    return results


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
@pytest.mark.slow
def test_compiled_steps_give_the_same_run_and_stop_compiling(two_ranks, tmp_path, mode):
    for compiled, eager in two_ranks.run(compiled_and_eager, tmp_path, mode, timeout_s=580):
        assert_close(compiled, eager)
    assert rows(tmp_path / "compiled") == [pytest.approx(row, abs=1e-10) for row in rows(tmp_path / "eager")]


def test_a_module_from_torch_compile_has_its_steps_compiled_with_its_own_options(two_ranks, tmp_path):
    def fit():
        torch.compiler.reset()
        graphs = []
        compiled = torch.compile(model := Logging(), backend=lambda graph, _: graphs.append(graph) or graph.forward)
        for name, given in (("compiled", compiled), ("eager", Logging())):
            run = trainer(tmp_path / name, max_epochs=1)
            run.fit(given, DataLoader(Points(8), 2), DataLoader(Points(4), 2))
            assert run.model is (model if given is compiled else given)
        return len(graphs)

    assert min(two_ranks.run(fit)) >= 2
    assert rows(tmp_path / "compiled") == rows(tmp_path / "eager")
    torch.testing.assert_close(dt.load_weights(tmp_path / "compiled"), dt.load_weights(tmp_path / "eager"))
