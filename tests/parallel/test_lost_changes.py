"""Under FSDP and with master weights, a step method sees copies of the weights. A change to one must not get lost."""

from unittest import mock

import pytest
import torch
from tiny_run import TwoLayers, loader
from toys import trainer

import dtrainer as dt

MASTERS = {"precision": "bf16", "master_weights": True}
FSDP = {"parallel": dt.FSDP(wrap=[torch.nn.Linear])}


def clamp(weight):
    weight.data.clamp_(max=-1.0)


def zero_a_row(weight):
    weight[0].data.zero_()


def set_an_item(weight):
    weight.data[-1, 0] = 7.0


def assign(weight):
    weight.data = weight.data * 0.5


def write_to_out(weight):
    torch.neg(weight.data, out=weight.data)


def write_in_backward(weight):
    weight.register_hook(lambda gradient: clamp(weight))


def make_model(change, is_due):
    model = TwoLayers(torch.float32)
    model.head.register_forward_hook(lambda head, *_: change(head.weight) if is_due(model) else None)
    return model


def in_third_step(model):
    return model.training and model.trainer.step == 2


def in_validation(model):
    return not model.training and model.trainer.step == 2


def assert_refused(run_dir, model, settings):
    run = trainer(run_dir, max_steps=3, validate_every="2 steps", checkpoint_every="1 step", **settings)
    with pytest.raises(ValueError, match=r"(changed|data of) head\.weight"):
        run.fit(model, loader(), loader())
    assert run.step == 2
    assert not list(run_dir.glob("checkpoints/*3*"))
    assert "data" not in vars(torch.Tensor)


CHANGES = [
    *((each, in_third_step) for each in (clamp, zero_a_row, set_an_item, assign, write_to_out, write_in_backward)),
    (clamp, in_validation),
]


@pytest.mark.parametrize(("change", "is_due"), CHANGES)
def test_a_late_write_to_a_working_weight_is_an_error(tmp_path, change, is_due):
    assert_refused(tmp_path, make_model(change, is_due), MASTERS)


@pytest.mark.parametrize(("change", "is_due"), CHANGES)
def test_a_late_write_to_a_gathered_weight_is_an_error(two_ranks, tmp_path, change, is_due):
    def run():
        model = make_model(change, is_due)
        assert_refused(tmp_path, model, {"parallel": dt.FSDP(wrap=[])})

    two_ranks.run(run)


@pytest.mark.parametrize("settings", [MASTERS, FSDP], ids=["masters", "fsdp"])
def test_reading_data_and_changing_other_data_are_no_error(two_ranks, tmp_path, settings):
    def read(layer, inputs, output):
        layer.weight.data.clone().data.mul_(2)
        torch.ones(2).to_sparse().data.coalesce()
        output.data.add_(0)

    def fit(name, hook):
        model = TwoLayers(torch.float32)
        model.head.register_forward_hook(hook, prepend=True)
        # Values are compared only in the first pass, since that waits for the GPU.
        comparisons = mock.Mock(side_effect=torch.isnan)
        with mock.patch.object(torch.Tensor, "isnan", lambda tensor: comparisons(tensor)):
            trainer(tmp_path / name, max_steps=3, **settings).fit(model, loader(), loader())
        return comparisons.call_count

    for with_reads, without in two_ranks.run(lambda: (fit("reads", read), fit("plain", lambda *_: None))):
        assert with_reads == without <= 4
    torch.testing.assert_close(dt.load_weights(tmp_path / "reads"), dt.load_weights(tmp_path / "plain"), rtol=0, atol=0)


@pytest.mark.slow
@pytest.mark.parametrize("settings", [MASTERS, {"parallel": dt.FSDP(wrap=[])}], ids=["masters", "fsdp"])
def test_a_write_in_compiled_code_is_an_error(two_ranks, tmp_path, settings):
    class Clamped(TwoLayers):
        def __init__(self):
            super().__init__(torch.float32)
            self.limit = torch.tensor(9.0)

        def training_step(self, batch):
            return torch.compile(self.clamp_and_compute, backend="aot_eager")(batch)

        def clamp_and_compute(self, batch):
            self.head.weight.data.clamp_(max=self.limit)
            return self.loss(batch, 0, 0)

    class Tighten(dt.Callback):
        def on_step_end(self, trainer):
            trainer.model.limit.fill_(-1.0)

    def run():
        with pytest.raises(ValueError, match=r"changed head\.weight in place"):
            trainer(tmp_path, max_steps=3, callbacks=[Tighten()], **settings).fit(Clamped(), loader())

    two_ranks.run(run)
