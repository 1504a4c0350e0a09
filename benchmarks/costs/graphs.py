"""The host's time around a replay, on the tests' simulated GPU: `python -m benchmarks.costs.graphs`.

The replay itself and the simulated kernels are left out. What remains is what dtrainer adds to a hand-made graph.
"""

from __future__ import annotations

import statistics
import sys
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn

import dtrainer as dt
from benchmarks.models import MLP, Bert, ResNet
from dtrainer.graphs.step_graphs import StepGraphs

STEPS = 40


class Wrapper(dt.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = self.model(batch)
        self.log("other_loss", loss)
        return loss

    def configure_optimizers(self) -> Any:
        return torch.optim.SGD(list(self.parameters())[-1:], 0.0)


def host_ms(model: nn.Module, inputs: Tensor, gpu: Any) -> float:
    """Return the median over the replayed steps."""
    times_s = []
    call = StepGraphs.__call__

    def timed(graphs: StepGraphs, *arguments: Any) -> Any:
        if not graphs.graphs:
            return call(graphs, *arguments)
        with (
            mock.patch.object(gpu.CUDAGraph, "replay", lambda graph: None),
            mock.patch.object(Tensor, "copy_", lambda tensor, source: tensor),
            mock.patch.object(Tensor, "zero_", lambda tensor: tensor),
            mock.patch.object(Tensor, "clone", lambda tensor: tensor),
        ):
            start_s = time.thread_time()
            output = call(graphs, *arguments)
            times_s.append(time.thread_time() - start_s)
        return output

    with tempfile.TemporaryDirectory() as folder, mock.patch.object(StepGraphs, "__call__", timed):
        trainer = dt.Trainer(folder, max_epochs=1, device="cuda", cuda_graphs=True, checkpoint_every=None)
        trainer.fit(Wrapper(model), [[inputs, torch.tensor([0, 1])]] * STEPS)
    return 1000 * statistics.median(times_s)


def main() -> None:
    sys.path.append(str(Path(__file__).parents[2] / "tests/support"))
    import simulated_gpu

    simulated_gpu.install()
    narrow_bert = Bert(hidden_size=12, intermediate_size=12, vocab_size=9)  # The time depends only on the depth.
    for name, model, inputs in (
        ("MLP", MLP(), torch.randn(2, 256)),
        ("ResNet-18", ResNet(18, channels_last=False), torch.randint(256, (2, 3, 32, 32), dtype=torch.uint8)),
        ("BERT-base", narrow_bert, torch.randint(9, (2, 8))),
    ):
        print(f"{name}: {host_ms(model, inputs, simulated_gpu):.2f} ms")


if __name__ == "__main__":
    main()
