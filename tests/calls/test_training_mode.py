"""`from_pretrained` returns a model in eval mode. It trains in training mode, and what the user chose stays."""

import warnings

import pytest
import torch
from torch import nn
from toys import At, fit_until, trainer

import dtrainer as dt

pytestmark = pytest.mark.slow
BATCHES = list(torch.arange(32).reshape(4, 2, 4) % 8)


@pytest.fixture(scope="module")
def load(tmp_path_factory):
    import transformers

    folder = tmp_path_factory.mktemp("bert")
    sizes = {"hidden_size": 4, "num_hidden_layers": 1, "num_attention_heads": 1, "intermediate_size": 4}
    transformers.BertForSequenceClassification(transformers.BertConfig(vocab_size=8, **sizes)).save_pretrained(folder)
    return lambda: transformers.AutoModelForSequenceClassification.from_pretrained(folder)


class Tuned(dt.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net
        self.in_eval_mode = []

    def training_step(self, batch):
        self.in_eval_mode.append({name for name, each in self.named_modules() if not each.training})
        return self.net(batch).logits.square().mean()

    def validation_step(self, batch):
        self.log("val_loss", 0.0)

    def configure_optimizers(self):
        return torch.optim.SGD(self.net.parameters(), 0.1)


def fit(run_dir, model, **settings):
    """Return the submodules that were in eval mode in the steps, and the warnings about that."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer(run_dir, max_steps=3, validate_every="1 step", **settings).fit(model, BATCHES, BATCHES[:1])
    assert all(each == model.in_eval_mode[0] for each in model.in_eval_mode)
    return model.in_eval_mode[0], [str(each.message) for each in caught if "eval mode" in str(each.message)]


def names_in(model, path):
    return {name for name, _ in model.get_submodule(path).named_modules(prefix=path)}


def with_new_head(net):
    net.classifier = nn.Linear(4, 3)
    return net


def with_lora(net):
    import peft

    return peft.get_peft_model(net, peft.LoraConfig(r=1, target_modules=["query"]))


@pytest.mark.parametrize("change", [lambda net: net, with_new_head, with_lora])
def test_a_pretrained_model_trains_in_training_mode(tmp_path, load, change):
    assert fit(tmp_path, Tuned(change(load()))) == (set(), [])


def test_it_gets_the_weights_of_a_model_that_the_user_put_in_training_mode_also_across_a_resume(tmp_path, load):
    fit(tmp_path / "by hand", expected := Tuned(load().train()), seed=0)
    fit_until(1, tmp_path / "run", Tuned(load()), BATCHES, BATCHES[:1], max_steps=3, seed=0)
    fit(tmp_path / "run", actual := Tuned(load()), seed=0)
    torch.testing.assert_close(actual.state_dict(), expected.state_dict(), rtol=0, atol=0)


def test_a_frozen_backbone_a_teacher_and_the_users_own_layer_stay_in_eval_mode(tmp_path, load):
    model = Tuned(load())
    model.net.bert.requires_grad_(False)
    model.teacher, model.drop = load(), nn.Dropout().eval()
    assert fit(tmp_path, model) == (names_in(model, "net.bert") | names_in(model, "teacher") | {"drop"}, [])


def test_a_part_that_the_user_put_in_eval_mode_stays_so(tmp_path, load):
    model = Tuned(load().train())
    model.net.gradient_checkpointing_enable()
    model.net.bert.eval()
    in_eval_mode, (warning,) = fit(tmp_path / "eval", model)
    assert in_eval_mode == names_in(model, "net.bert")
    assert "stay so: net.bert. The gradient checkpointing that you enabled is off too." in warning

    model = Tuned(load())
    model.net.dropout.train()
    assert fit(tmp_path / "train", model)[0] == names_in(model, "net") - {"net.dropout"}


def test_an_override_of_train_is_followed(tmp_path, load):
    class Overrides(Tuned):
        def train(self, mode=True):
            super().train(mode)
            self.net.dropout.eval()
            return self

    assert fit(tmp_path, Overrides(load())) == ({"net.dropout"}, [])


def test_a_run_that_was_saved_without_the_choice_goes_on_in_eval_mode(tmp_path, load, monkeypatch):
    with monkeypatch.context() as patch, pytest.warns(UserWarning, match="eval mode"):
        patch.setattr("dtrainer.calls.training_mode.transformers_models", lambda model: [])
        fit_until(1, tmp_path, Tuned(load()), BATCHES, max_steps=3)
    with pytest.warns(UserWarning, match="eval mode"):
        fit_until(2, tmp_path, Tuned(load()), BATCHES, max_steps=3)
    in_eval_mode, (warning,) = fit(tmp_path, model := Tuned(load()))
    assert in_eval_mode == names_in(model, "net") and "stay so: net." in warning


def test_both_halves_of_an_encoder_decoder_train_in_training_mode(tmp_path, load):
    import transformers

    class Translating(Tuned):
        def training_step(self, batch):
            self.in_eval_mode.append({name for name, each in self.named_modules() if not each.training})
            return self.net(batch, decoder_input_ids=batch).logits.square().mean()

    folder = load().name_or_path
    net = transformers.EncoderDecoderModel.from_encoder_decoder_pretrained(folder, folder)
    assert net.training and not net.encoder.training and not net.decoder.training
    assert fit(tmp_path, Translating(net)) == (set(), [])


@pytest.mark.parametrize("stop", [2, 4])
def test_a_backbone_is_in_training_mode_while_it_is_unfrozen_also_across_a_resume(tmp_path, load, stop):
    def launch():
        model = Tuned(load())
        model.net.bert.requires_grad_(False)
        return model

    callbacks = [
        At(1, lambda trainer: trainer.model.net.bert.requires_grad_(True)),
        At(3, lambda trainer: trainer.model.net.bert.requires_grad_(False)),
    ]
    settings = {"max_steps": 5, "seed": 0, "callbacks": callbacks}
    trainer(tmp_path / "unbroken", **settings).fit(unbroken := launch(), BATCHES)
    frozen = names_in(unbroken, "net.bert")
    assert unbroken.in_eval_mode == [frozen, set(), set(), frozen, frozen]
    fit_until(stop, tmp_path / "resumed", launch(), BATCHES, **settings)
    trainer(tmp_path / "resumed", **settings).fit(resumed := launch(), BATCHES)
    assert resumed.in_eval_mode == unbroken.in_eval_mode[stop:]
    torch.testing.assert_close(resumed.state_dict(), unbroken.state_dict(), rtol=0, atol=0)
