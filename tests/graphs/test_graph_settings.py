"""Graphs with the trainer's other settings, on several ranks, and their ways back to eager steps."""

import re
import signal
import sys
import weakref
from unittest import mock

import pytest
import torch
from graph_runs import compare, fit, loader, share_one_gpu, watching
from step_modules import MODULES, Plain
from torch import nn
from toys import Net, Points, fit_until, trainer, weights

import dtrainer as dt
from dtrainer import devices
from dtrainer.cli.self_test.check import Context
from dtrainer.cli.self_test.training_checks import check_cuda_graphs
from dtrainer.distributed import bandwidth
from dtrainer.graphs import step_graphs
from dtrainer.graphs.graph import Graph
from dtrainer.graphs.operations import Operations
from dtrainer.graphs.python_state import PythonState
from dtrainer.graphs.step import Step, collecting_no_garbage
from dtrainer.train.passes import Passes, PassResult


class Weighted(Plain):
    """Its batches differ in their weight, and one of them has none."""

    def batch_weight(self, batch):
        return int((batch[1] == 0).sum())


class Adversaries(Plain):
    def training_step(self, batch, optimizer_idx):
        return self.loss(*batch) * (-0.1 if optimizer_idx else 1)

    def configure_optimizers(self):
        return [torch.optim.AdamW(part.parameters(), 0.02) for part in (self.net[:2], self.net[2:])]


class WithClosure(Plain):
    def configure_optimizers(self):
        return torch.optim.LBFGS(self.parameters(), 0.1, max_iter=2)


class Blocks(Plain):
    def build(self):
        blocks = [nn.Sequential(nn.Linear(4, 4), nn.Dropout(0.2), nn.Tanh()) for _ in range(2)]
        self.net = nn.Sequential(*blocks)


SETTINGS = {
    "accumulation with batch weights": (Weighted, {"accumulate_grad_batches": 3}),
    "bf16": (Plain, {"precision": "bf16"}),
    "fp16": (Plain, {"precision": "fp16", "accumulate_grad_batches": 2}),
    "master weights": (Plain, {"precision": "bf16", "master_weights": True}),
    "EMA": (Plain, {"make_callbacks": lambda: [dt.EMA(0.9)]}),
    "deterministic": (Plain, {"deterministic": True, "accumulate_grad_batches": 2}),
    "activation checkpointing": (
        Blocks,
        {"parallel": dt.DDP(activation_checkpointing=True), "precision": "bf16", "master_weights": True},
    ),
    "alternating updates": (Adversaries, {}),
    "a closure": (WithClosure, {}),
    "several shapes": (
        Plain,
        {"train": [*loader(8, 4), *loader(6, 3), *loader(10, 5)] * 2, "accumulate_grad_batches": 2},
    ),
}


@pytest.mark.parametrize("name", SETTINGS)
def test_the_bits_are_those_of_eager_steps(gpu, tmp_path, name):
    (seen,) = gpu.run(lambda: compare(tmp_path, SETTINGS[name][0], **SETTINGS[name][1]))
    assert seen["training"] >= 8 and seen["evaluation"] >= 6 and "without" not in seen["printed"], seen


@pytest.mark.parametrize(
    "settings",
    [{}, {"accumulate_grad_batches": 2}, {"parallel": dt.DDP(find_unused_parameters=True)}, {"deterministic": True}],
    ids=["DDP", "accumulation", "find_unused_parameters", "deterministic"],
)
def test_ranks_agree_whether_each_replays_or_not(two_gpu_ranks, tmp_path, settings):
    if "parallel" in settings and two_gpu_ranks.gpus == "simulated":
        pytest.skip("the simulated GPU has no allocator for pinned memory")

    class EagerOnRankOne(MODULES["UnusedLayer" if "parallel" in settings else "Plain"]):
        def loss(self, x, y):
            if self.trainer.world.rank:
                x.sum().item()
            return super().loss(x, y)

    def run():
        share_one_gpu()
        return compare(
            tmp_path, EagerOnRankOne, train=loader(68), **settings
        )  # Rank 1 is idle in an epoch's last step.

    first, second = two_gpu_ranks.run(run)
    assert first["training"] >= 14 and second["training"] == 0 and second["evaluation"]


def test_ddp_finds_unused_parameters_behind_a_replays_loss(two_ranks, tmp_path):
    """On the CPU, a backward pass inside the step takes the place of the replay."""

    class Routed(Net):
        def __init__(self):
            super().__init__()
            self.unused = nn.Linear(1, 1).double()

    def call_as_replay(self, micro_batch, loss_weight):
        def compute_loss():
            loss = self.compute_loss(micro_batch, True)
            loss.backward(loss_weight)
            return self.reducer.stand_in_for(loss.detach(), list(self.model.net.parameters()))

        self.reducer.backward(loss := self.reducer.forward(compute_loss), loss_weight)
        return PassResult(loss.detach(), [])

    def run(name, call):
        settings = {"parallel": dt.DDP(find_unused_parameters=True), "accumulate_grad_batches": 2, "max_epochs": 2}
        with mock.patch.object(Passes, "__call__", call or Passes.__call__):
            trainer(tmp_path / name, **settings).fit(model := Routed(), torch.utils.data.DataLoader(Points(32), 4))
        return weights(model).tolist()

    assert two_ranks.run(run, "replayed", call_as_replay) == two_ranks.run(run, "eager", None)


def test_by_default_ddp_replays_only_if_that_saves_more_than_the_all_reduce_takes(two_gpu_ranks, tmp_path):
    def run(name, all_reduce_s):
        share_one_gpu()
        model, measure = Plain(), bandwidth.all_reduce_s_per_byte
        model.prefers_cuda_graphs = True
        with mock.patch("dtrainer.calls.graphs.all_reduce_s_per_byte", lambda device: measure(device) and all_reduce_s):
            return fit(tmp_path / name, model, loader(64), max_epochs=1)[1]

    slow, _ = two_gpu_ranks.run(run, "slow", 1e9)
    assert slow["training"] == 0 and "would lose more by reducing its gradients" in slow["printed"]
    assert all(seen["training"] == 6 for seen in two_gpu_ranks.run(run, "fast", -1e9))


def test_a_step_that_communicates_is_not_rehearsed_that_far(two_gpu_ranks, tmp_path):
    class Communicates(Plain):
        def loss(self, x, y):
            mean = x.mean(0)
            torch.distributed.all_reduce(mean)
            return super().loss(x - mean, y)

    def run():
        share_one_gpu()
        return compare(tmp_path, Communicates)

    assert "because it communicates with other ranks" in two_gpu_ranks.run(run)[0]["printed"]


def test_compiled_code_is_rehearsed_uncompiled_and_replayed_compiled(gpu, tmp_path):
    class Compiled(MODULES["ChangedWeight"]):
        def build(self):
            # The compiler cannot generate kernels for the simulated GPU.
            backend = "inductor" if devices.GPU_TYPE == "cuda" else "eager"
            self.loss = torch.compile(self.loss, backend=backend)

    assert gpu.run(lambda: compare(tmp_path, Compiled, limit_val_batches=0))[0]["training"] == 12


def test_a_resume_changes_no_bit(gpu, tmp_path):
    def run():
        settings = {"device": "cuda", "cuda_graphs": True, "max_epochs": 2}
        trainer(tmp_path / "whole", **settings).fit(whole := Plain(), loader())
        fit_until(6, tmp_path / "resumed", Plain(), loader(), **settings)
        with watching() as seen:
            trainer(tmp_path / "resumed", **settings).fit(resumed := Plain(), loader())
        assert torch.equal(weights(whole), weights(resumed)) and seen["training"] == 8

    gpu.run(run)


def test_a_module_turns_them_on_and_the_opening_lines_say_so(gpu, tmp_path):
    def run(name, prefers, **settings):
        model = Plain()
        model.prefers_cuda_graphs = prefers
        seen = fit(tmp_path / name, model, max_epochs=1, **settings)[1]
        return seen["training"], re.search("CUDA graphs +(.*)", seen["printed"])[1]

    assert gpu.run(lambda: run("a", True)) == [(6, "on, if the first steps show that they are safe")]
    assert gpu.run(lambda: run("b", False))[0][0] == gpu.run(lambda: run("c", True, cuda_graphs=False))[0][0] == 0


def test_test_steps_are_replayed_and_their_outputs_are_copies(gpu, tmp_path):
    class Outputs(Plain):
        def test_step(self, batch):
            self.log("test_loss", self.loss(*batch))
            return {"logits": self.net(batch[0]), "kind": "logits"}

        def on_validation_end(self, outputs):
            self.logits = torch.cat([each["logits"] for each in outputs])

    def run(cuda_graphs):
        with watching() as seen:
            scores = trainer(tmp_path, device="cuda", cuda_graphs=cuda_graphs).test(model := Outputs(), loader())
        return scores, model.logits.tolist(), seen["evaluation"]

    assert gpu.run(run, True)[0] == (*gpu.run(run, False)[0][:2], 6)


def test_shapes_beyond_the_limit_run_eagerly(gpu, tmp_path):
    def run():
        with mock.patch.object(step_graphs, "MAX_GRAPHS", 2):
            return compare(
                tmp_path, Plain, train=[*loader(5, 5), *loader(4, 4), *loader(3, 3)], max_epochs=5, limit_val_batches=0
            )

    assert gpu.run(run)[0]["training"] == 6


def test_a_batch_with_an_object_runs_eagerly(gpu, tmp_path):
    class TakesAnObject(Plain):
        def training_step(self, batch):
            return self.loss(*batch[:2])

    (seen,) = gpu.run(lambda: compare(tmp_path, TakesAnObject, train=[[*batch, object()] for batch in loader()]))
    assert "because it gets a batch with" in seen["printed"] and not seen["training"]


def test_a_step_that_changes_a_tensor_which_its_batch_has_twice_runs_eagerly(gpu, tmp_path):
    class ChangesBoth(Plain):
        def training_step(self, batch):
            batch[2].mul_(2)
            return self.loss(*batch[:2])

    def run(name, cuda_graphs):
        train = [[moved := x.to(devices.current_gpu()), y, moved] for x, y in loader()]
        return fit(tmp_path / name, ChangesBoth(), train, cuda_graphs=cuda_graphs, max_epochs=1, limit_val_batches=0)[0]

    assert gpu.run(run, "graphs", True) == gpu.run(run, "eager", False)


def test_a_later_rehearsal_finds_what_nothing_else_shows(gpu, tmp_path):
    class ChangesLate(MODULES["HiddenCounter"]):
        def after_step(self, step):
            self.count[0] = step >= 7

    def run():
        with mock.patch.object(step_graphs, "_FIRST_CHECKS", (5,)):
            return compare(tmp_path, ChangesLate)

    (seen,) = gpu.run(run)
    assert seen["training"] == 5 and "does other work from one batch to the next" in seen["printed"]


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        (lambda loss: loss.item() and loss, "could not be captured"),
        (lambda loss: loss * 1.001, "gives another result in a graph"),
    ],
    ids=["a capture that fails", "a replay that differs"],
)
def test_a_fault_of_the_capture_itself_leaves_no_trace(gpu, tmp_path, fault, reason):
    def run():
        capturing, state = devices.capturing, {"is_on": False}
        own_run = Step.run

        def faulty_run(step, *arguments):
            call = step.call
            if state["is_on"] and step.model.training:
                step.call = lambda *given: fault(call(*given))
            try:
                return own_run(step, *arguments)
            finally:
                step.call, state["is_on"] = call, False

        def noting(*arguments):
            state["is_on"] = True
            return capturing(*arguments)

        with mock.patch.object(Step, "run", faulty_run), mock.patch.object(devices, "capturing", noting):
            seen = compare(tmp_path, Plain)
        assert not getattr(torch.get_device_module(devices.GPU_TYPE), "unfinished_pools", None)
        return seen

    (seen,) = gpu.run(run)
    assert reason in seen["printed"] and not seen["training"] and seen["evaluation"]


@pytest.mark.parametrize(
    ("owner", "name"),
    [(PythonState, "first_change"), (PythonState, "add_globals"), (Operations, "_describe"), (Graph, "_time")],
    ids=["between steps", "in the profiling hook", "in an operation", "in the comparison"],
)
def test_an_error_in_the_watching_code_means_eager_steps(gpu, tmp_path, owner, name):
    class CatchesErrors(Plain):
        def loss(self, x, y):
            try:
                return super().loss(x, y)
            except KeyError:
                return self.net[0].weight.sum()

    def run():
        with mock.patch.object(owner, name, side_effect=KeyError("a fault")):
            return compare(tmp_path, CatchesErrors, max_epochs=1, limit_val_batches=0)

    (seen,) = gpu.run(run)
    assert "KeyError: 'a fault'" in seen["printed"] and not seen["training"]


def test_noise_that_shows_only_in_a_later_eager_run_is_allowed(gpu, tmp_path):
    def run():
        # The first is of an eager run, the second of the replay, and the others again of eager runs.
        differences = iter([0.0, 1e-7, 0.0, 1e-7])
        with mock.patch("dtrainer.graphs.graph._difference", lambda *_: next(differences)):
            return fit(tmp_path, Plain(), cuda_graphs=True, max_epochs=1, limit_val_batches=0)[1]

    assert gpu.run(run)[0]["training"] == 6


def test_a_second_capture_spares_a_gradient_that_a_callback_has_kept(gpu, tmp_path):
    class KeepsOne(MODULES["KeepsGradients"]):
        def after_step(self, step):
            if step == 5:
                super().after_step(step)

    train = [*loader(4, 4), *loader(3, 3)] * 4
    (seen,) = gpu.run(lambda: compare(tmp_path, KeepsOne, train=train, max_epochs=1, limit_val_batches=0))
    assert seen["training"] == 1 and KeepsOne.why in seen["printed"]


def test_a_graph_outlives_those_of_another_step_method(gpu, tmp_path):
    class ChangesValidation(Plain):
        scale = 1

        def validation_step(self, batch):
            self.log("val_loss", self.scale * self.loss(*batch))

        def after_step(self, step):
            self.scale = 1 if step < 10 else 2

    def run():
        return compare(tmp_path, ChangesValidation, max_epochs=3)

    (seen,) = gpu.run(run)
    assert seen["training"] == 22 and seen["evaluation"] == 8


def test_a_graph_is_freed_without_the_garbage_collector(gpu, tmp_path):
    """The next eager pass may need its memory, and a collection during another capture would break that."""

    def run():
        graphs, counts = weakref.WeakSet(), []
        new_graph = devices.new_graph

        def noting():
            graphs.add(graph := new_graph())
            return graph

        class Count(dt.Callback):
            def on_step_end(self, trainer):
                counts.append(len(graphs))

        with mock.patch.object(devices, "new_graph", noting), collecting_no_garbage():
            fit(tmp_path, MODULES["ChangedWeight"](), callbacks=[Count()], cuda_graphs=True, limit_val_batches=0)
        return counts[:10], len(graphs)

    assert gpu.run(run) == [([0, 0, 1, 1, 1, 1, 1, 0, 0, 1], 0)]


def test_a_stop_signal_during_a_rehearsal_is_obeyed(gpu, tmp_path):
    class Interrupted(Plain):
        def loss(self, x, y):
            if sys.getprofile():
                signal.raise_signal(signal.SIGUSR1)
            return super().loss(x, y)

    def run():
        with watching() as seen, pytest.raises(SystemExit):
            trainer(tmp_path, device="cuda", cuda_graphs=True, max_epochs=1, progress=True).fit(Interrupted(), loader())
        return seen["printed"]

    (printed,) = gpu.run(run)
    assert "2 steps" in printed and "without CUDA graphs" not in printed


def test_a_replayed_step_makes_the_host_wait_for_nothing(gpu, tmp_path):
    class ForbidWaits(dt.Callback):
        def on_step_end(self, trainer):
            mode = "error" if 4 <= trainer.step < 7 else "default"
            torch.get_device_module(devices.GPU_TYPE).set_sync_debug_mode(mode)

    def run():
        return fit(tmp_path, Plain(), callbacks=[ForbidWaits()], cuda_graphs=True, max_epochs=1, log_every=None)[1]

    assert gpu.run(run)[0]["training"] == 6


@pytest.mark.parametrize("family", ["bert", "llama"])
def test_transformers_models_are_replayed(gpu, tmp_path, family):
    def run():
        import transformers

        class Wrapper(Plain):
            def build(self):
                sizes = {
                    "vocab_size": 9,
                    "hidden_size": 8,
                    "intermediate_size": 8,
                    "num_hidden_layers": 1,
                    "num_attention_heads": 2,
                }
                config = transformers.AutoConfig.for_model(
                    family, **sizes, num_labels=3, pad_token_id=0, use_cache=False
                )
                self.net = transformers.AutoModelForSequenceClassification.from_config(config).train()

            def loss(self, x, y):
                ids = (4 * x.abs()).long().clamp(1, 8)
                return self.net(
                    input_ids=ids, attention_mask=(x > -1).cumprod(1).index_fill(1, y[:1] * 0, 1), labels=y
                ).loss

        return compare(tmp_path, Wrapper, max_epochs=1, limit_val_batches=0)

    (seen,) = gpu.run(run)
    assert seen["training"] == 6, seen["printed"]


@pytest.mark.parametrize("recipe", ["gpt", "images"])
def test_the_recipes_use_them_by_default(gpu, tmp_path, recipe):
    def run():
        from dtrainer.recipes.gpt import GPT
        from dtrainer.recipes.images import ImageClassifier

        if recipe == "gpt":
            model, batch = GPT(layers=1, heads=1, width=8, context=8), torch.randint(256, (2, 9))
        else:
            model, batch = ImageClassifier(3, width=2), [torch.rand(2, 3, 8, 8), torch.tensor([0, 2])]
        with watching() as seen:
            trainer(tmp_path, device="cuda", max_epochs=1, precision="fp32", progress=True).fit(
                model, [batch] * 4, [batch] * 3
            )
        return seen

    (seen,) = gpu.run(run)
    assert seen["training"] == 2 and seen["evaluation"] == 3, seen["printed"]


def test_the_self_test_checks_them(gpu, tmp_path):
    def run():
        return check_cuda_graphs(Context(trainer(tmp_path, device="cuda").world, tmp_path, "cuda", "60 s"))

    assert re.fullmatch(r"\d+ replays give the bits of eager steps", gpu.run(run)[0])


def test_without_a_gpu_nothing_changes_and_fsdp_is_an_error(tmp_path):
    data = torch.utils.data.DataLoader(Points(16), 4)
    models = [Net(0.2), Net(0.2)]
    for model, cuda_graphs in zip(models, (False, True), strict=True):
        trainer(tmp_path / str(cuda_graphs), max_epochs=2, cuda_graphs=cuda_graphs).fit(model, data)
    assert torch.equal(*map(weights, models))
    with pytest.raises(ValueError, match="cuda_graphs=True does not work with FSDP"):
        trainer(tmp_path, max_epochs=1, cuda_graphs=True, parallel=dt.FSDP()).fit(Net(), data)
