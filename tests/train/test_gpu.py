"""The GPU path. Each test runs on the simulated GPU, and on CUDA if the machine has it.

One GPU is enough: NCCL with one rank, and gloo with two.
"""

import contextlib
import dataclasses
import faulthandler
import json
import os
import re
import time
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torchmetrics
from rank_pool import Ranks
from test_closures import Quasi, by_hand
from test_compile import Logging, compiled_and_eager
from test_lazy_modules import Lazy
from test_named_batches import nonfinite_message
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import Net, Points, assert_close, checkpoint, fit_until, plain_loop, rows, trainer, weights

import dtrainer as dt
from dtrainer import devices
from dtrainer.cli import self_test as self_test_checks
from dtrainer.launch import main
from dtrainer.parallel import DDPStrategy, make_strategy

POOLS = [
    pytest.param((size, gpus), id=f"{gpus}-{size}", marks=[pytest.mark.gpu] * (gpus == "cuda"))
    for gpus in ("simulated", "cuda")
    for size in (1, 2)
]


@pytest.fixture(scope="module", params=POOLS)
def gpu_pool(request):
    with contextlib.closing(Ranks(*request.param)) as ranks:
        yield ranks


@pytest.fixture
def gpu_ranks(gpu_pool):
    def share_one_gpu():
        if gpu_pool_size > gpu().device_count() and not dist.is_initialized():
            dist.init_process_group(devices.backend_for(devices.current_gpu()) if is_simulated() else "gloo")

    gpu_pool_size = gpu_pool.size
    gpu_pool.run(share_one_gpu)
    return gpu_pool


def gpu():
    """On a rank: `torch.cuda`, or the simulated GPU's module."""
    return torch.get_device_module(devices.GPU_TYPE)


def is_simulated():
    return devices.GPU_TYPE != "cuda"


def on_gpu(run_dir, **settings):
    return trainer(run_dir, device="cuda", **settings)


def only_on(gpus, ranks, reason):
    if ranks.gpus != gpus:
        pytest.skip(reason)


@pytest.mark.parametrize("workers", [0, 2])
def test_weights_match_a_plain_loop(gpu_ranks, tmp_path, workers):
    def fit():
        run = on_gpu(tmp_path, max_epochs=3, global_batch_size=16, gradient_clip_norm=0.5)
        run.fit(model := Net(), DataLoader(Points(43), 4, num_workers=workers), DataLoader(Points(9), 4))
        assert model.device.type == devices.GPU_TYPE
        return weights(model)

    for actual in gpu_ranks.run(fit):
        assert_close(actual, plain_loop(Net(), list(DataLoader(Points(43), 16)) * 3, clip=0.5))
    assert all(tensor.is_cpu for tensor in checkpoint(tmp_path)["model"].values())


class Single(Logging):
    def __init__(self):
        super().__init__(dropout=0.2)
        self.float()


def float_points(count):
    points = Points(count)
    return DataLoader(TensorDataset(points.x.float(), points.y.float()), 4, shuffle=True)


@pytest.mark.parametrize("precision", ["fp32", "bf16", "fp16"])
def test_a_resume_with_dropout_changes_no_bit(gpu_ranks, tmp_path, precision):
    def compare():
        settings = {"device": "cuda", "precision": precision, "max_epochs": 2}
        trainer(tmp_path / "uninterrupted", **settings).fit(uninterrupted := Single(), float_points(50))
        fit_until(3, tmp_path / "resumed", Single(), float_points(50), **settings)
        trainer(tmp_path / "resumed", **settings).fit(resumed := Single(), float_points(50))
        assert torch.equal(weights(resumed), weights(uninterrupted)) and not torch.equal(
            weights(resumed), weights(Single())
        )

    gpu_ranks.run(compare)
    assert rows(tmp_path / "resumed") == rows(tmp_path / "uninterrupted")


def test_a_deterministic_run_has_the_bits_of_one_rank(gpu_ranks, tmp_path):
    def fit(name):
        settings = {"precision": "bf16", "max_epochs": 2, "global_batch_size": 12, "gradient_clip_norm": 0.5}
        on_gpu(tmp_path / name, deterministic=True, **settings).fit(model := Single(), float_points(50))
        return weights(model)

    with contextlib.closing(Ranks(1, gpu_ranks.gpus)) as one_rank:
        (expected,) = one_rank.run(fit, "one")
    assert all(torch.equal(actual, expected) for actual in gpu_ranks.run(fit, "pool"))
    assert rows(tmp_path / "pool") == rows(tmp_path / "one") and not torch.equal(expected, weights(Single()))


class ForbidWaits(dt.Callback):
    """From the end of one step to the end of the next, unless a row lies between them."""

    def on_step_end(self, trainer):
        # DDP regroups its buckets in the second step, and waits there.
        gpu().set_sync_debug_mode("error" if trainer.step > 2 and trainer.step % 10 else "default")


def deterministic(parallel, model, world, config):
    world.is_deterministic = True
    return make_strategy(parallel, model, world, dataclasses.replace(config, deterministic=True))


def always_ddp(parallel, model, world, config):
    """One rank needs no wrapper, but this is the only way to run the wrapper over NCCL on one GPU."""
    return DDPStrategy(model, world, parallel.options)


class Weighted(Single):
    def __init__(self):
        super().__init__()
        self.error = torchmetrics.MeanSquaredError()

    def batch_weight(self, batch):
        return (batch[0] > 0).sum() + 1

    def training_step(self, batch, batch_idx):
        self.error.update(self.net(batch[0]), batch[1])
        self.log("error", self.error)
        return super().training_step(batch, batch_idx)


@pytest.mark.parametrize(
    ("strategy", "precision", "as_list", "make_model"),
    [
        (make_strategy, "fp32", False, Single),
        (make_strategy, "bf16", True, Weighted),
        (always_ddp, "bf16", True, Single),
        (always_ddp, "fp32", False, Weighted),
        (deterministic, "bf16", False, Weighted),
    ],
)
def test_an_ordinary_step_never_waits_for_the_gpu(gpu_ranks, tmp_path, strategy, precision, as_list, make_model):
    if gpu_ranks.gpus == "cuda" and gpu_ranks.size > torch.cuda.device_count():
        pytest.skip("gloo sums gradients on the host")

    def fit():
        settings = {"device": "cuda", "precision": precision, "accumulate_grad_batches": 2, "gradient_clip_norm": 1.0}
        run = trainer(tmp_path, max_steps=20, log_every="10 steps", callbacks=[ForbidWaits(), dt.EMA()], **settings)
        with mock.patch("dtrainer.calls.call.make_strategy", strategy):
            run.fit(make_model(), list(float_points(400)) if as_list else float_points(400))

    gpu_ranks.run(fit)
    assert [row["step"] for row in rows(tmp_path)] == [10, 20]


@pytest.mark.parametrize("strategy", [make_strategy, always_ddp])
def test_a_fused_optimizer_skips_spikes_without_a_wait(gpu_ranks, tmp_path, strategy):
    if gpu_ranks.gpus == "cuda" and gpu_ranks.size > torch.cuda.device_count():
        pytest.skip("gloo sums gradients on the host")

    class Spiking(Single):
        def training_step(self, batch, batch_idx):
            return self.net(batch[0]).square().mean() * (1e6 if self.trainer.step == 74 else 1)

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 1e-4, fused=True)

    def fit():
        run = on_gpu(tmp_path, max_steps=80, log_every="10 steps", on_spike="skip", callbacks=[ForbidWaits()])
        with mock.patch("dtrainer.calls.call.make_strategy", strategy):
            run.fit(Spiking(), float_points(400))

    gpu_ranks.run(fit)
    assert rows(tmp_path)[-1]["skipped_steps"] == 1


@pytest.mark.timeout(600)
@pytest.mark.parametrize("mode", [True, "reduce-overhead"])
def test_compiled_steps_give_the_same_run_and_stop_compiling(gpu_ranks, tmp_path, mode):
    only_on("cuda", gpu_ranks, "the compiler does not know the simulated GPU")
    for compiled, eager in gpu_ranks.run(compiled_and_eager, tmp_path, mode, "cuda", timeout_s=580):
        assert_close(compiled, eager)
    assert rows(tmp_path / "compiled") == [pytest.approx(row, abs=1e-10) for row in rows(tmp_path / "eager")]


def test_the_device_notices_a_wait_and_a_tensor_on_the_cpu(gpu_ranks):
    def misuse():
        tensor = torch.ones(2, device=devices.GPU_TYPE)
        with pytest.raises(RuntimeError, match="same device"):
            tensor + torch.ones(2)
        gpu().set_sync_debug_mode("error")
        copies = [lambda: torch.ones(2).to(tensor.device), lambda: tensor.new_tensor(1.0)]
        indexing = [lambda: tensor[torch.tensor([0])], lambda: tensor[tensor > 0]]
        for wait in (tensor.sum().item, tensor.tolist, tensor.nonzero, *copies, *indexing):
            with pytest.raises(RuntimeError, match=r"waited for|synchronizing"):
                wait()
        gpu().set_sync_debug_mode("default")

    gpu_ranks.run(misuse)


class Complete(Net):
    """Has buffers, torchmetrics objects with both kinds of state, and all the step methods."""

    def __init__(self):
        super().__init__()
        self.register_buffer("scale", torch.full((1,), 2.0, dtype=torch.float64))
        self.train_error = torchmetrics.MeanSquaredError().set_dtype(torch.float64)
        self.ranking = torchmetrics.SpearmanCorrCoef()

    def training_step(self, batch):
        self.train_error.update(self.net(batch[0]), batch[1])
        self.log("train_error", self.train_error)
        self.log("largest", batch[0].max(), reduce="max")
        return self.loss(batch)

    def validation_step(self, batch):
        self.ranking.update(self.net(batch[0])[:, 0], batch[1][:, 0])
        self.log_dict({"val_loss": self.loss(batch), "ranking": self.ranking})

    test_step = validation_step

    def predict_step(self, batch):
        return {"y": self.net(batch[0]) * self.scale}


@pytest.mark.parametrize("devices_by_launch", [("cuda", "cuda"), ("cuda", "cpu"), ("cpu", "cuda")], ids="-".join)
def test_a_whole_workflow_gives_the_numbers_of_the_cpu(gpu_ranks, pools, tmp_path, devices_by_launch):
    def workflow(run_dir, first, second):
        def settings(device):
            callbacks = [dt.EMA(0.5), dt.KeepBest("val_loss")]
            return {"device": device, "max_epochs": 2, "global_batch_size": 8, "callbacks": callbacks}

        train, val = DataLoader(Points(27), 4, shuffle=True), DataLoader(Points(9), 4)
        fit_until(6, run_dir, Complete(), train, val, **settings(first))
        (run := trainer(run_dir, **settings(second))).fit(model := Complete(), train, val)
        trained = weights(model)
        run.test(model, val, checkpoint="best")
        outputs = run.predict(model, val, checkpoint="last") or []
        assert all(output["y"].is_cpu for output in outputs)
        return torch.cat([trained, *(output["y"].flatten() for output in outputs)])

    actual = gpu_ranks.run(workflow, tmp_path / "gpu", *devices_by_launch)
    (expected,) = pools[1].run(workflow, tmp_path / "cpu", "cpu", "cpu")
    assert_close(actual[0], expected)
    assert rows(tmp_path / "gpu") == [pytest.approx(row, abs=1e-6) for row in rows(tmp_path / "cpu")]


def test_objects_with_gpu_tensors_arrive_on_each_ranks_own_gpu(gpu_ranks, tmp_path):
    def exchange():
        world = on_gpu(tmp_path).world
        own = {"gpu": torch.full((2,), world.rank + 1.0, device=world.device), "cpu": torch.ones(1)}
        own["layer"] = nn.Linear(1, 1).to(world.device)
        received = [world.broadcast(own), *world.gather(own)]
        for each in received:
            assert each["gpu"].device == each["layer"].weight.device == world.device and each["cpu"].is_cpu
            assert isinstance(each["layer"].weight, nn.Parameter)
        return [each["gpu"][0].item() for each in received]

    assert gpu_ranks.run(exchange) == [[1.0, 1.0, 2.0][: gpu_ranks.size + 1]] * gpu_ranks.size


@pytest.mark.parametrize("option", ["fused", "capturable"])
@pytest.mark.parametrize("is_turned_on", [True, False])
def test_an_option_that_moves_the_optimizers_step_can_change_at_a_resume(gpu_ranks, tmp_path, option, is_turned_on):
    class Model(Net):
        def __init__(self, is_on):
            super().__init__()
            self.is_on = is_on

        def configure_optimizers(self):
            return torch.optim.AdamW(self.parameters(), 0.02, **{option: self.is_on})

    def fit():
        fit_until(2, tmp_path, Model(not is_turned_on), DataLoader(Points(16), 4), device="cuda", max_steps=4)
        (run := on_gpu(tmp_path, max_steps=4)).fit(Model(is_turned_on), DataLoader(Points(16), 4))
        return {(state["step"].is_cpu, state["step"].item()) for state in run.optimizers[0].state.values()}

    assert gpu_ranks.run(fit) == [{(not is_turned_on, 4)}] * gpu_ranks.size


@pytest.mark.parametrize("kind", ["BatchEncoding", "BatchFeature"])
def test_a_hugging_face_batch_is_copied_ahead_without_a_wait(gpu_ranks, tmp_path, kind):
    if gpu_ranks.size > 1:
        pytest.skip("one rank shows it")

    class Model(Net):
        def loss(self, batch):
            assert type(batch).__name__ == kind
            return super().loss((batch["x"], batch["y"]))

    def fit():
        import transformers

        batches = [getattr(transformers, kind)({"x": x, "y": y}) for x, y in DataLoader(Points(40), 4)]
        on_gpu(tmp_path, max_steps=10, callbacks=[ForbidWaits()]).fit(model := Model(), batches)
        assert all(batch["x"].is_cpu and not batch["x"].is_pinned() for batch in batches)
        return weights(model)

    assert_close(gpu_ranks.run(fit)[0], plain_loop(Net(), DataLoader(Points(40), 4)))


@pytest.mark.parametrize(("gpu_s", "expected"), [(30_000, [10_000, 0, 120_000]), (0, [40_000, 0, 0])])
def test_a_wait_of_the_host_counts_only_while_the_gpu_is_idle(gpu_ranks, tmp_path, gpu_s, expected):
    """A row has four steps, and each batch takes 10,000 s to load. After a row, the GPU is idle during one load."""
    only_on("simulated", gpu_ranks, "it sets the GPU's clock")

    def fit():
        clock, skipped_s = time.perf_counter, []

        class Slow(Points):
            def __getitem__(self, index):
                skipped_s.append(10_000)
                return super().__getitem__(index)

        class Busy(Net):
            def training_step(self, batch):
                gpu().keep_busy(gpu_s)
                return self.loss(batch)

        def skip(seconds):
            skipped_s.append(seconds) if seconds > 100 else sleep(seconds)

        sleep, size = time.sleep, int(os.environ["WORLD_SIZE"])
        with mock.patch("time.perf_counter", lambda: clock() + sum(skipped_s)), mock.patch("time.sleep", skip):
            on_gpu(tmp_path, max_steps=8, log_every="4 steps").fit(Busy(), DataLoader(Slow(20 * size), 1))
        gpu().current_stream().busy_until_s = devices.side_stream(devices.current_gpu()).busy_until_s = 0.0

    gpu_ranks.run(fit)
    row = json.loads((tmp_path / "metrics.jsonl").read_text().splitlines()[1])
    assert [round(row[f"sys/{activity}_s"], -4) for activity in ("data", "ranks", "compute")] == expected


@pytest.mark.parametrize("first_trained_step", [0, 2])
def test_sparse_gradients_are_refused_on_several_gpus(gpu_ranks, tmp_path, first_trained_step):
    if gpu_ranks.size == 1 or (gpu_ranks.gpus == "cuda" and torch.cuda.device_count() == 1):
        pytest.skip("nothing is summed over NCCL")

    class Model(Net):
        def __init__(self):
            super().__init__()
            self.table = nn.Embedding(3, 2, sparse=True).requires_grad_(first_trained_step == 0)

        def training_step(self, batch):
            if self.trainer.step == first_trained_step:
                self.table.requires_grad_()
            return self.loss(batch) + self.table.weight.sum() * 0

    def fit():
        with pytest.raises(ValueError, match=r"table.weight is sparse.*sparse=False"):
            (run := on_gpu(tmp_path, max_steps=5)).fit(Model(), DataLoader(Points(40), 4))
        return run.step

    assert gpu_ranks.run(fit) == [first_trained_step] * 2


@contextlib.contextmanager
def output_in(path):
    """Write what is printed to a file that outlives a crash, and after a crash the stack of each thread."""
    with path.open("w", buffering=1) as file, contextlib.redirect_stdout(file), contextlib.redirect_stderr(file):
        faulthandler.enable(file)
        try:
            yield
        finally:
            faulthandler.disable()


def test_the_self_test_passes(gpu_ranks, tmp_path):
    logs = [tmp_path / f"rank-{rank}.log" for rank in range(gpu_ranks.size)]

    def self_test():
        # PyTorch's FSDP needs more of a device than the simulated GPU has.
        left_out = {"check_fsdp", "check_tensor_parallel"} if is_simulated() else set()
        if len(logs) > gpu().device_count():  # Split layers need the all-gather that crashes gloo on a GPU.
            left_out.add("check_tensor_parallel")
        checks = [check for check in self_test_checks.CHECKS if check.__name__ not in left_out]
        with mock.patch.object(self_test_checks, "CHECKS", checks), output_in(logs[int(os.environ["RANK"])]):
            return main(["doctor", "--self-test", str(tmp_path), "--device", "cuda"])

    try:
        statuses = gpu_ranks.run(self_test)
    finally:
        for log in filter(Path.exists, logs):  # pytest shows this if the test fails.
            print(f"{log.name}:\n{log.read_text()}")
    assert statuses == [0] * gpu_ranks.size
    assert re.search(r"^fp16 +ok", logs[0].read_text(), re.MULTILINE)


def test_a_non_finite_loss_names_its_batch_although_it_is_found_later(gpu_ranks, tmp_path):
    (message, *_) = gpu_ranks.run(lambda: nonfinite_message(tmp_path, "loss", device="cuda"))
    assert "at step 3" in message and message.endswith("non-finite in batch 6 (dataset indices 12, 13).")


def test_lazy_modules_and_lbfgs_train_on_the_gpu(gpu_ranks, tmp_path):
    def fit(make_model, device):
        run = trainer(tmp_path / f"{make_model.__name__}-{device}", device=device, max_epochs=1, global_batch_size=12)
        run.fit(model := make_model(), DataLoader(Points(29), 3))
        return weights(model)

    if gpu_ranks.gpus == "cuda":  # A parameter that moves to the simulated GPU is no longer lazy.
        lazy = gpu_ranks.run(fit, Lazy, "cuda")
        assert len(lazy[0]) == 49 and torch.equal(lazy[0], lazy[-1])
    torch.testing.assert_close(gpu_ranks.run(fit, Quasi, "cuda")[0], by_hand(torch.float64, None)[0], rtol=0, atol=1e-8)
