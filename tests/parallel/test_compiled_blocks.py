"""`compile="blocks"`: what is compiled, how often, and that the run stays the same."""

import contextlib
import io

import pytest
import torch
import transformers
from block_model import Stack, assert_all_close, fit, loader, plain_weights, whole_weights
from tiny_transformers import SIZES
from torch.utils.data import DataLoader
from toys import Scalar, numbers, trainer

import dtrainer as dt


@contextlib.contextmanager
def counting_graphs():
    """Yield the list of the graphs that are compiled. They are traced in full, but no code is generated for them."""
    from dtrainer.parallel import compiled_blocks

    graphs, compile = [], torch.compile

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend("aot_eager")(graph, inputs)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(torch, "compile", lambda function, **_: compile(function, backend=backend))
        torch.compiler.reset()
        compiled_blocks._compiled.cache_clear()
        try:
            yield graphs
        finally:
            compiled_blocks._compiled.cache_clear()


class Language(dt.Module):
    """It leaves `use_cache` to the model, as most users do."""

    def __init__(self, layers=4):
        super().__init__()
        torch.manual_seed(0)
        self.net = transformers.LlamaForCausalLM(transformers.LlamaConfig(**SIZES | {"num_hidden_layers": layers}))

    def training_step(self, batch):
        return self.net(input_ids=batch, labels=batch).loss

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def tokens():
    return DataLoader(torch.randint(258, (16, 12), generator=torch.Generator().manual_seed(0)), 2)


STRATEGIES = {
    "ddp": dt.DDP(),
    "ddp, checkpointed": dt.DDP(activation_checkpointing=True),
    "fsdp": dt.FSDP(),
    "fsdp, checkpointed": dt.FSDP(activation_checkpointing=True),
}


@pytest.mark.slow
@pytest.mark.parametrize("parallel", STRATEGIES.values(), ids=STRATEGIES)
def test_a_transformers_model_compiles_one_block_for_training_and_one_for_validation(two_ranks, tmp_path, parallel):
    def run():
        settings = {"max_steps": 4, "validate_every": "1 step", "parallel": parallel, "master_weights": True}
        settings |= {"precision": "bf16", "checkpoint_every": None}
        trainer(tmp_path / "eager", **settings).fit(eager := Language(), tokens(), tokens())
        with counting_graphs() as graphs:
            (run := trainer(tmp_path / "compiled", compile=True, **settings)).fit(model := Language(), *[tokens()] * 2)
        assert run.active_settings["compile"] == "blocks"
        assert not any("forward" in vars(module) for module in model.modules())
        assert model.state_dict().keys() == eager.state_dict().keys()
        torch.testing.assert_close(whole_weights(model), whole_weights(eager), rtol=0, atol=2e-3)
        attention = [node for graph in graphs for node in graph.graph.nodes if "scaled_dot" in str(node.target)]
        return len(graphs), [(node.kwargs["attn_mask"], node.kwargs["is_causal"]) for node in attention]

    assert two_ranks.run(run) == [(2, [(None, True)] * 2)] * 2


@pytest.mark.timeout(600)
@pytest.mark.slow
@pytest.mark.parametrize("name", ["ddp, checkpointed", "fsdp"])
def test_compiled_blocks_give_a_plain_loops_weights(two_ranks, tmp_path, name):
    def run():
        return whole_weights(fit(tmp_path, Stack, compile="blocks", parallel=STRATEGIES[name]))

    assert_all_close(two_ranks.run(run, timeout_s=580), plain_weights(Stack()))


@pytest.mark.slow
def test_a_line_says_what_is_being_compiled(tmp_path):
    even = [batch for batch in loader() if len(batch[0]) == 2]
    with counting_graphs() as graphs, contextlib.redirect_stderr(io.StringIO()) as output:
        settings = {"max_steps": 4, "validate_every": "2 steps", "progress": True}
        parallel = dt.DDP(activation_checkpointing=True)
        trainer(tmp_path, compile="blocks", parallel=parallel, **settings).fit(Stack(), even, even)
    assert len(graphs) == 2
    assert [line for line in output.getvalue().splitlines() if "Compiling" in line] == [
        "Compiling the model's blocks for evaluation. This can take a minute.",
        "Compiling the model's blocks for training step 1. This can take a minute.",
    ]


@pytest.mark.slow
def test_generation_keeps_its_cache_and_a_cache_that_was_not_asked_for_is_an_error(tmp_path):
    class Generating(Language):
        def predict_step(self, batch):
            return self.net.generate(batch, max_new_tokens=4, do_sample=False)

        def test_step(self, batch):
            self.net(input_ids=batch[:, 6:], past_key_values=self.net(input_ids=batch[:, :6]).past_key_values)

    expected = trainer(tmp_path).predict(Generating(), tokens())
    with counting_graphs() as graphs:
        torch.testing.assert_close(trainer(tmp_path, compile=True).predict(Generating(), tokens()), expected)
        assert not graphs
        with pytest.raises(AttributeError, match="pass use_cache=True"):
            trainer(tmp_path, compile=True).test(Generating(), tokens())


def test_a_hook_that_only_one_block_has_is_called(tmp_path):
    def score(**settings):
        model = Language(layers=2)
        model.net.model.layers[1].mlp.register_forward_hook(lambda layer, inputs, output: output + 1)
        return trainer(tmp_path, **settings).validate(model, tokens())["val_loss"]

    with counting_graphs():
        assert score(compile="blocks") == pytest.approx(score(), rel=1e-6)


def test_a_model_without_blocks_is_refused(tmp_path):
    with pytest.raises(ValueError, match="no ModuleList or Sequential of blocks"):
        trainer(tmp_path, max_steps=1, compile="blocks").fit(Scalar(), numbers(2, 1))
