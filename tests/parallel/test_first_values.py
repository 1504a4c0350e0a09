"""Which ranks compute a model's initial weights, and models that were built on the meta device."""

import contextlib
import os
from unittest import mock

import pytest
import torch
import transformers
from torch import nn
from toys import trainer

import dtrainer as dt
from dtrainer import deferred, shards
from dtrainer.errors import UsageError

WIDTH = 128
BATCHES = [torch.ones(2, WIDTH)] * 6


class Net(dt.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(*(nn.Linear(WIDTH, WIDTH) for _ in range(6)))
        self.register_buffer("is_used", torch.ones(WIDTH, dtype=torch.bool), persistent=False)

    def training_step(self, batch):
        return (self.layers(batch) * self.is_used).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.0)


class SelfInitializing(Net):
    forgets = None

    def init_weights(self):
        for name, tensor in self.named_parameters():
            if name != self.forgets:
                nn.init.normal_(tensor, std=0.02)
        if self.forgets != "is_used":
            self.is_used.fill_(True)


def fit(model, folder, parallel=None, **settings):
    """Return the weights, and how many large tensors this rank has replayed."""
    dimensions, compute = [], deferred.compute
    with mock.patch.object(deferred, "compute", lambda tensor: dimensions.append(tensor.ndim) or compute(tensor)):
        trainer(folder, max_steps=1, parallel=parallel or dt.FSDP(wrap=[nn.Linear]), **settings).fit(model, BATCHES)
    weights = [each.full_tensor() if shards.is_distributed(each) else each for each in model.parameters()]
    return [each.detach() for each in weights], dimensions.count(2)


@pytest.mark.parametrize(("seeds", "replays"), [((1, 1, 1), [2, 2, 2]), ((1, 2, 1), [3, 0, 3]), ((1, 2, 2), [6, 0, 0])])
def test_the_ranks_that_would_give_rank_0s_bits_share_the_replay(pools, tmp_path, seeds, replays):
    def build_and_fit():
        torch.manual_seed(seeds[int(os.environ["RANK"])])
        with dt.defer_init():
            model = Net()
        return fit(model, tmp_path)

    by_rank = pools[3].run(build_and_fit)
    torch.manual_seed(seeds[0])
    torch.testing.assert_close(by_rank[-1][0], [each.detach() for each in Net().parameters()], rtol=0, atol=0)
    assert [count for _, count in by_rank] == replays


def on_meta(make=SelfInitializing):
    with torch.device("meta"):
        return make()


def test_a_meta_model_initializes_itself_alike_on_any_number_of_ranks(pools, two_ranks, tmp_path):
    alone, _ = fit(on_meta(), tmp_path / "alone")
    sharded = pools[3].run(lambda: fit(on_meta(), tmp_path / "fsdp"))
    replicated = two_ranks.run(lambda: fit(on_meta(), tmp_path / "ddp", dt.DDP()))
    torch.testing.assert_close([sharded[1][0], replicated[1][0]], [alone, alone], rtol=0, atol=0)
    assert [count for _, count in sharded] == [2, 2, 2]
    values = torch.cat([each.flatten() for each in alone])
    assert values.std().item() == pytest.approx(0.02, rel=0.02)
    assert len(values.unique()) > 0.99 * len(values), "the layers have drawn the same numbers"


@pytest.mark.parametrize("name", ["layers.2.weight", "layers.2.bias", "is_used"])
def test_a_tensor_that_init_weights_forgets_is_named(tmp_path, name):
    model = on_meta()
    model.forgets = name
    with pytest.raises(UsageError, match=rf"^{name} were made on the meta device, and SelfInitializing.init_weights"):
        fit(model, tmp_path)


def test_a_transformers_model_on_the_meta_device_gets_its_weights_ties_and_buffers(tmp_path):
    sizes = {"hidden_size": WIDTH, "intermediate_size": WIDTH, "num_hidden_layers": 1, "num_attention_heads": 2}
    config = transformers.LlamaConfig(vocab_size=256, tie_word_embeddings=True, **sizes)

    class Language(dt.Module):
        def __init__(self):
            super().__init__()
            self.net = transformers.LlamaForCausalLM(config)

        def training_step(self, batch):
            return self.net(batch.long(), labels=batch.long()).loss

        configure_optimizers = Net.configure_optimizers

    model, ordinary = on_meta(Language), Language()
    fit(model, tmp_path)
    assert model.net.lm_head.weight is model.net.model.embed_tokens.weight
    assert model.net.lm_head.weight.std().item() == pytest.approx(config.initializer_range, rel=0.05)
    torch.testing.assert_close(dict(model.named_buffers()), dict(ordinary.named_buffers()))


def test_a_rank_that_has_built_its_model_in_another_way_follows_rank_0s_plan(pools, tmp_path):
    def build_and_fit():
        torch.manual_seed(1)
        with contextlib.nullcontext() if os.environ["RANK"] == "1" else dt.defer_init():
            model = Net()
        return fit(model, tmp_path, timeout="20 s")[0]

    torch.manual_seed(1)
    expected = [each.detach() for each in Net().parameters()]
    torch.testing.assert_close(pools[3].run(build_and_fit), [expected] * 3, rtol=0, atol=0)


def test_a_constant_of_one_element_has_a_digest_whatever_its_stride():
    def digest(scale):
        torch.manual_seed(0)
        with dt.defer_init():
            weight = torch.randn(WIDTH, WIDTH).mul_(scale)
        return deferred.digest_of_replay(weight)

    column = torch.arange(5.0)[None, :][:, 2]
    assert digest(column) == digest(torch.tensor([2.0])) != digest(torch.tensor([3.0]))
