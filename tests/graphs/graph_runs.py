"""Runs a module with and without graphs, on a rank that has a real or a simulated GPU."""

import contextlib
import io
from unittest import mock

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, TensorDataset
from toys import rows

import dtrainer as dt
from dtrainer import devices
from dtrainer.graphs.graph import Graph


class AfterStep(dt.Callback):
    def on_step_end(self, trainer):
        trainer.model.after_step(trainer.step)


def loader(samples=32, batch_size=4):
    generator = torch.Generator().manual_seed(samples)
    x = torch.randn(samples, 4, generator=generator)
    return DataLoader(TensorDataset(x, x[:, :3].argmax(1)), batch_size)


def share_one_gpu():
    if torch.get_device_module(devices.GPU_TYPE).device_count() < 2 and not dist.is_initialized():
        dist.init_process_group("gloo" if devices.GPU_TYPE == "cuda" else devices.backend_for(devices.current_gpu()))


@contextlib.contextmanager
def watching():
    """Yield a dict that gets what is printed, and the number of replays in training and in evaluation."""
    seen, replay = {"training": 0, "evaluation": 0}, Graph.replay

    def counting(graph):
        seen["training" if graph.rehearsal.trained else "evaluation"] += 1
        return replay(graph)

    with mock.patch.object(Graph, "replay", counting), contextlib.redirect_stderr(io.StringIO()) as printed:
        yield seen
    seen["printed"] = printed.getvalue()


def fit(folder, model, train=None, callbacks=(), **settings):
    """Return all that must not depend on graphs, and what `watching` saw."""
    settings = {
        "max_epochs": 2,
        "log_every": "3 steps",
        "gradient_clip_norm": 1.0,
        "checkpoint_every": None,
        **settings,
    }
    trainer = dt.Trainer(folder, device="cuda", callbacks=[AfterStep(), *callbacks], **settings)
    with watching() as seen:
        trainer.fit(model, train or loader(), loader(16))
    trainer.world.barrier()
    weights = {name: value.tolist() for name, value in model.state_dict().items()}
    logged = [{name: value for name, value in row.items() if not name.startswith("sys/")} for row in rows(folder)]
    return {"weights": weights, "rows": logged, "outcome": model.outcome()}, seen


def compare(folder, make_model, make_callbacks=tuple, **settings):
    eager, _ = fit(folder / "eager", make_model(), callbacks=make_callbacks(), cuda_graphs=False, **settings)
    replayed, seen = fit(folder / "graphs", make_model(), callbacks=make_callbacks(), cuda_graphs=True, **settings)
    assert replayed == eager, seen["printed"]
    return seen
