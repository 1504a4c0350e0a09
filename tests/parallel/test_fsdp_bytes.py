"""What FSDP sends, and what a rank keeps of the weights between the forward and the backward pass."""

import collections
import contextlib

import pytest
import torch
import transformers
from block_model import Stack, assert_all_close, fitted_weights, plain_weights
from rank_pool import Ranks
from tiny_transformers import SIZES
from torch import nn
from torch.utils.data import DataLoader
from toys import Points, trainer

import dtrainer as dt

WIDTH, BLOCKS = 256, 4
WEIGHTS = BLOCKS * WIDTH * WIDTH


class Wide(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(WIDTH, WIDTH, bias=False)

    def forward(self, x):
        return x + self.linear(x).tanh()


class Measured(dt.Module):
    """Its activations are tiny beside its weights."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.scale = nn.Parameter(torch.ones(()))  # So that the first block's input needs a gradient too.
        self.blocks = nn.Sequential(*(Wide() for _ in range(BLOCKS)))

    def training_step(self, batch):
        with torch.profiler.record_function("forward"):
            return self.blocks(batch * self.scale).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


class ProfileStep(dt.Callback):
    """Profiles the third step, when nothing is compiled any more."""

    def on_step_end(self, trainer):
        if trainer.step == 2:
            self.profile = torch.profiler.profile(record_shapes=True, profile_memory=True)
            self.profile.start()
        if trainer.step == 3:
            self.profile.stop()

    def events(self):
        return self.profile.profiler.kineto_results.events()


@contextlib.contextmanager
def counting_bytes(sent):
    """Count the unsharded size of FSDP's collectives, by their kind."""
    collectives = torch.distributed.fsdp._fully_shard._fsdp_collectives

    def counting(cls, name, argument):
        call = cls.__call__

        def count(self, **arguments):
            sent[name] += arguments[argument].nbytes
            return call(self, **arguments)

        patch.setattr(cls, "__call__", count)

    with pytest.MonkeyPatch.context() as patch:
        counting(collectives.DefaultAllGather, "gathered", "output_tensor")
        counting(collectives.DefaultReduceScatter, "reduced", "input_tensor")
        yield


def bytes_of_a_step(run_dir, model, batch, **settings):
    """Return the bytes gathered and reduced, and those that the forward pass has allocated and not freed."""
    import torch.distributed.fsdp  # noqa: F401

    sent, totals, profiler = collections.Counter(), [], ProfileStep()
    note = type("Note", (dt.Callback,), {"on_step_end": lambda *_: totals.append(sent.copy())})()
    run = trainer(run_dir, max_steps=3, parallel=dt.FSDP(), callbacks=[note, profiler], **settings)
    with counting_bytes(sent):
        run.fit(model, DataLoader(batch.repeat(6, 1), 1))
    (forward,) = [event for event in profiler.events() if event.name() == "forward"]
    allocations = [event for event in profiler.events() if event.name() == "[memory]"]
    kept = sum(each.nbytes() for each in allocations if forward.start_ns() <= each.start_ns() <= forward.end_ns())
    step = totals[2] - totals[1]
    return step["gathered"], step["reduced"], kept


@pytest.mark.timeout(600)
@pytest.mark.parametrize("compile", [False, pytest.param(True, marks=pytest.mark.slow)])
@pytest.mark.parametrize(("master_weights", "gathered_size"), [(True, 2), (False, 4)])
def test_the_bytes_that_are_gathered_and_kept(two_ranks, tmp_path, compile, master_weights, gathered_size):
    def measure():
        settings = {"precision": "bf16", "master_weights": master_weights, "compile": compile}
        return bytes_of_a_step(tmp_path, Measured(), torch.ones(1, WIDTH), **settings)

    for gathered, reduced, kept in two_ranks.run(measure, timeout_s=580):
        assert gathered == 2 * WEIGHTS * gathered_size, "once for each pass"
        assert reduced == 4 * WEIGHTS
        # FSDP holds on to its last all-gather's buffer until the end of the pass. A copy of each block would be more.
        one_block = WEIGHTS // BLOCKS * gathered_size
        assert 0 < kept < 1.2 * one_block


class Untied(dt.Module):
    prefers_master_weights = True

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES, tie_word_embeddings=False))

    def training_step(self, batch):
        with torch.profiler.record_function("forward"):
            loss = self.net(input_ids=batch, labels=batch).loss
        self.embedding_is_sharded = hasattr(self.net.get_input_embeddings().weight, "to_local")
        return loss

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def test_an_untied_embedding_and_head_are_units_that_are_gathered_once(two_ranks, tmp_path):
    def measure():
        model = Untied()
        in_blocks = sum(each.numel() for each in model.net.model.layers.parameters())
        total = sum(each.numel() for each in model.parameters())
        gathered, _, _ = bytes_of_a_step(tmp_path, model, torch.arange(8)[None], precision="bf16")
        assert gathered == 2 * (total + in_blocks)
        return model.embedding_is_sharded, hasattr(model.net.lm_head, "unshard")

    assert two_ranks.run(measure) == [(True, True)] * 2


class Skipping(Stack):
    """The last block runs only for a step's first four batches, so in its first pass on four ranks."""

    def loss(self, batch, step, batch_idx):
        self.depth = 3 if batch_idx < 4 else 2
        return super().loss(batch, step, batch_idx)

    def features(self, x):
        for block in self.blocks[: self.depth]:
            x = block(x)
        return x


@pytest.mark.slow
def test_hsdp_crosses_the_replicas_once_in_a_step(tmp_path):
    def train(make_model, name):
        groups, all_reduce = [], torch.distributed.all_reduce

        def count(tensor, *arguments, group=None, **options):
            groups.append(group and group.size())
            return all_reduce(tensor, *arguments, group=group, **options)

        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(torch.distributed, "all_reduce", count)
            settings = {"max_steps": 2, "global_batch_size": 16, "parallel": dt.FSDP(replicas=2)}
            weights = fitted_weights(tmp_path / name, make_model, DataLoader(Points(16), 2), **settings)
        return weights, groups.count(2)

    with contextlib.closing(Ranks(4)) as four_ranks:
        for make_model in (Stack, Skipping):
            weights, counts = zip(*four_ranks.run(train, make_model, make_model.__name__), strict=True)
            assert counts == (2 * 4,) * 4, "two steps, with three blocks and the root"
            with pytest.MonkeyPatch.context() as patch:
                patch.setattr("block_model.loader", lambda: DataLoader(Points(16), 2))
                assert_all_close(weights, plain_weights(make_model(), steps=2, batches_per_step=8))
