"""Validation, prediction, generation and direct calls of a sharded model."""

import pytest
import torch
from block_model import Stack, assert_all_close, fit, loader, plain_weights, whole_weights
from torch.utils.data import DataLoader
from toys import At, Points, trainer

import dtrainer as dt


@pytest.mark.parametrize("samples", [13, 1], ids=["uneven batches", "fewer batches than ranks"])
def test_validate_and_predict_count_each_sample_once(ranks, tmp_path, samples):
    def evaluate():
        run, model, data = trainer(tmp_path, parallel=dt.FSDP()), Stack(), DataLoader(Points(samples), 2)
        return run.validate(model, data)["val_loss"], run.predict(model, data)

    points, by_rank = Points(samples), ranks.run(evaluate)
    expected = Stack()(points.x).detach()
    assert [loss for loss, _ in by_rank] == [pytest.approx(float((expected - points.y).square().mean()))] * ranks.size
    assert_all_close([torch.cat(by_rank[0][1])], expected)


@pytest.mark.parametrize("reshard_after_forward", [True, False])
def test_a_validation_under_inference_mode_does_not_change_training(two_ranks, tmp_path, reshard_after_forward):
    class Model(Stack):
        @torch.inference_mode()
        def validation_step(self, batch):
            super().validation_step(batch)

    def train():
        parallel = dt.FSDP(reshard_after_forward=reshard_after_forward)
        return whole_weights(fit(tmp_path, Model, loader(), loader(), validate_every="2 steps", parallel=parallel))

    assert_all_close(two_ranks.run(train), plain_weights(Stack()))


def test_all_ranks_can_call_the_model_and_its_parts_in_a_hook_and_after_fit(two_ranks, tmp_path):
    x = Points(3).x

    def train():
        outputs = []
        model = fit(tmp_path, callbacks=[At(step, lambda trainer: outputs.append(trainer.model(x))) for step in (2, 7)])
        assert hasattr(model.head.weight, "to_local")
        return torch.cat([outputs[1], model(x), model.head(model.features(model.first(x)))])

    plain_weights(plain := Stack())
    assert_all_close(two_ranks.run(train), plain(x).detach().repeat(3, 1))


class Table(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.rows = torch.nn.Parameter(torch.randn(8, 5))

    def forward(self):
        return self.rows[:1]


def test_a_view_of_a_gathered_parameter_outlives_it(two_ranks, tmp_path):
    class Model(Stack):
        def add_members(self):
            self.table, self.tables = Table(), torch.nn.ModuleList([Table()])

        def predict_step(self, batch):
            return {"block": self.tables[0]() + 0, "root": self.table.rows[1]}

    def outputs():
        predicted = trainer(tmp_path, parallel=dt.FSDP()).predict(model := Model(), loader())
        return predicted and predicted[0], model.table()

    torch.testing.assert_close(two_ranks.run(outputs)[0], outputs())


def test_outputs_that_a_step_collects_itself_have_each_sample_once(two_ranks, tmp_path):
    class Model(Stack):
        def add_members(self):
            self.outputs, self.by_name, self.count, self.total = [], {"y": []}, 0, torch.zeros(())

        def validation_step(self, batch):
            self.outputs += self(batch[0]).tolist()
            self.by_name["y"].extend(batch[1].tolist())
            self.count += len(batch[0])
            self.total += len(batch[0])

    def counts():
        trainer(tmp_path, parallel=dt.FSDP()).validate(model := Model(), loader())
        return {len(model.outputs), len(model.by_name["y"]), model.count, int(model.total)}

    assert two_ranks.run(counts) == [{7}, {6}]


def test_a_filler_runs_as_much_of_the_model_as_the_batches_beside_it(two_ranks, tmp_path):
    class Model(Stack):
        def validation_step(self, batch, batch_idx):
            super().validation_step(batch)
            if batch_idx < 2:
                self(batch[0])

    def validate():
        return trainer(tmp_path, parallel=dt.FSDP()).validate(Model(), loader())

    assert two_ranks.run(validate) == [pytest.approx(validate())] * 2


def tiny_llama():
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "hidden_size": 8, "intermediate_size": 12, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, tie_word_embeddings=True, eos_token_id=None)
    return transformers.LlamaForCausalLM(config).double()


class Llama(dt.Module):
    def __init__(self):
        super().__init__()
        self.net = tiny_llama()

    def training_step(self, batch):
        return self.net(batch).logits.log_softmax(-1)[..., 3].mean().neg()

    def validation_step(self, batch, batch_idx):
        tokens = self.net.generate(batch, max_new_tokens=1 + 2 * batch_idx, do_sample=False, pad_token_id=0)
        self.log("tokens", tokens.sum(), reduce="sum")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


@pytest.mark.slow
def test_a_transformers_model_trains_with_checkpointing_and_generates_texts_of_different_lengths(two_ranks, tmp_path):
    def train(name, parallel):
        calls, model = [], Llama()
        model.net.model.layers[0].mlp.register_forward_pre_hook(lambda *_: calls.append(torch.is_grad_enabled()))
        batches = list(torch.randint(12, (3, 2, 4), generator=torch.Generator().manual_seed(0)))
        run = trainer(tmp_path / name, max_epochs=2, accumulate_grad_batches=3, parallel=parallel)
        run.fit(model, batches, batches)
        assert not model.net.model.layers[0].gradient_checkpointing
        blocks = [type(each).__name__ for each in model.modules() if hasattr(each, "unshard")]
        return whole_weights(model), run.metrics["tokens"], blocks, sum(calls)

    expected, expected_tokens, _, _ = train("one", dt.DDP())
    for weights, tokens, blocks, calls in two_ranks.run(train, "fsdp", dt.FSDP(activation_checkpointing=True)):
        assert_all_close([weights], expected)
        assert (tokens, blocks, calls) == (expected_tokens, ["FSDPLlamaDecoderLayer"] * 2, 2 * 2 * 2)
