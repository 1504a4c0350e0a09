"""Settings that the trainer chooses: at step 0, and then never again for that run."""

import contextlib
import shutil
from pathlib import Path

import pytest
import torch
from rank_pool import Ranks
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from toys import checkpoint, column, fit_until, trainer, weights

import dtrainer as dt
from dtrainer import devices

RELEASED = Path(__file__).parents[1] / "fixtures/half-precision"


class Prefers(dt.Module):
    preferred_precision, prefers_master_weights = "bf16", True

    def __init__(self, dtype=torch.float32):
        super().__init__()
        torch.manual_seed(0)
        self.linear = nn.Linear(4, 1, dtype=dtype)
        self.seen = set()

    def training_step(self, batch):
        output = self.linear(batch[0].to(self.linear.weight.dtype))
        self.seen.add((self.linear.weight.dtype, output.dtype))
        return output.float().square().mean()

    def validation_step(self, batch):
        self.log("val_loss", self.training_step(batch))

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01, momentum=0.9)


def data():
    return DataLoader(TensorDataset(torch.linspace(-1, 1, 64).view(16, 4)), 2)


HALF, SINGLE = {(torch.bfloat16, torch.bfloat16)}, {(torch.float32, torch.float32)}


@pytest.fixture(scope="module")
def gpu():
    with contextlib.closing(Ranks(1, "simulated")) as rank:
        yield lambda function: rank.run(function)[0]


def seen_in_fit(run_dir, model=None, **settings):
    trainer(run_dir, **{"max_steps": 4, **settings}).fit(model := model or Prefers(), data(), data())
    return model.seen


def test_a_preference_applies_on_a_gpu_that_has_the_type(gpu, tmp_path):
    def fit_on_gpus():
        plain = Prefers()
        plain.preferred_precision = dt.Module.preferred_precision
        seen = [
            seen_in_fit(tmp_path / "prefers", device="cuda"),
            seen_in_fit(tmp_path / "given", device="cuda", precision="fp32"),
            seen_in_fit(tmp_path / "plain", plain, device="cuda"),
        ]
        with pytest.MonkeyPatch.context() as patch:
            patch.setattr(devices, "has_bf16", lambda: False)
            return [*seen, seen_in_fit(tmp_path / "old gpu", device="cuda")]

    assert gpu(fit_on_gpus) == [HALF, SINGLE, SINGLE, SINGLE]
    assert seen_in_fit(tmp_path / "cpu") == SINGLE


def test_a_run_keeps_its_choices_on_other_hardware(gpu, tmp_path):
    gpu(lambda: seen_in_fit(tmp_path / "gpu", device="cuda"))
    seen_in_fit(tmp_path / "cpu")
    assert gpu(lambda: seen_in_fit(tmp_path / "cpu", device="cuda", max_steps=5)) == SINGLE

    evaluator = trainer(tmp_path / "gpu")
    scores = evaluator.validate(model := Prefers(), data(), checkpoint="last")
    evaluator.validate(model, data())
    assert model.seen == HALF and scores["val_loss"] == column(tmp_path / "gpu", "val", "val_loss")[0]
    evaluator.validate(other := Prefers(), data())
    assert other.seen == SINGLE

    assert seen_in_fit(tmp_path / "gpu", max_steps=5) == HALF
    assert seen_in_fit(tmp_path / "gpu", max_steps=6) == HALF
    assert seen_in_fit(tmp_path / "gpu", max_steps=7, precision="fp32") == SINGLE


def test_a_precision_that_the_user_gave_is_not_the_default_of_a_later_evaluation(tmp_path):
    seen_in_fit(tmp_path, precision="bf16")
    trainer(tmp_path).validate(model := Prefers(), data(), checkpoint="last")
    assert model.seen == SINGLE


@pytest.mark.filterwarnings("ignore:These trainable weights are in bf16")
@pytest.mark.parametrize(
    ("name", "dtype", "settings"), [("pure", torch.bfloat16, {}), ("autocast", torch.float32, {"precision": "bf16"})]
)
def test_a_run_of_an_earlier_release_goes_on_without_master_weights(tmp_path, capsys, name, dtype, settings):
    """Release f67f80f stopped each stored run at step 3 of 6, and saved the weights of an uninterrupted one."""
    shutil.copytree(RELEASED / name, tmp_path / "run", symlinks=True)
    for max_steps in (4, 6):
        trainer(tmp_path / "run", max_steps=max_steps, **settings).fit(model := Prefers(dtype), data())
    torch.testing.assert_close(weights(model), torch.load(RELEASED / f"{name}.pt"))
    assert model.seen == {(dtype, torch.bfloat16)}
    assert "master_weights changed" not in capsys.readouterr().err


def test_such_a_run_is_told_of_master_weights_and_can_get_them(tmp_path):
    shutil.copytree(RELEASED / "pure", tmp_path / "run", symlinks=True)
    with pytest.warns(UserWarning, match="Pass master_weights=True"):
        trainer(tmp_path / "run", max_steps=4).fit(Prefers(torch.bfloat16), data())
    trainer(tmp_path / "run", max_steps=6, master_weights=True).fit(Prefers(torch.bfloat16), data())
    saved = checkpoint(tmp_path / "run")
    assert saved["model"]["linear.weight"].dtype == saved["optimizers"][0]["state"][0]["momentum_buffer"].dtype
    assert saved["model"]["linear.weight"].dtype == torch.float32


def test_tf32_and_autotuning_last_for_the_call(tmp_path):
    def flags():
        return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.benchmark

    during, watch = [], type("Watch", (dt.Callback,), {"on_step_end": lambda *_: during.append(flags())})()
    seen = seen_in_fit(tmp_path, max_steps=1, precision="tf32", cudnn_benchmark=True, callbacks=[watch])
    assert (seen, during, flags()) == (SINGLE, [(True, True)], (False, False))


class Convolutions(dt.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.net = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Conv2d(4, 2, 3))

    def training_step(self, batch):
        output = self.net(batch)
        self.is_channels_last = output.is_contiguous(memory_format=torch.channels_last)
        return output.square().mean()

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), 0.01, fused=True)


def test_a_channels_last_run_resumes_exactly_and_exports(two_ranks, tmp_path):
    def fit():
        images = DataLoader(torch.randn(24, 3, 8, 8, generator=torch.Generator().manual_seed(0)), 2)
        settings = {"max_steps": 6, "channels_last": True}
        trainer(tmp_path / "a", **settings).fit(uninterrupted := Convolutions(), images)
        fit_until(3, tmp_path / "b", Convolutions(), images, **settings)
        trainer(tmp_path / "b", **settings).fit(resumed := Convolutions(), images)
        assert resumed.is_channels_last and torch.equal(weights(resumed), weights(uninterrupted))
        return resumed.net[0].weight.detach()

    from safetensors.torch import load_file

    weight = two_ranks.run(fit)[0]
    dt.export_weights(tmp_path / "b", tmp_path / "model.safetensors")
    assert torch.equal(load_file(tmp_path / "model.safetensors")["net.0.weight"], weight)


def test_the_image_recipe_uses_channels_last_on_a_gpu(gpu, tmp_path):
    def is_channels_last(device):
        from dtrainer.recipes.images import ImageClassifier

        run = trainer(tmp_path, max_steps=0, device=device)
        run.fit(model := ImageClassifier())
        return model.net[0][0].weight.is_contiguous(memory_format=torch.channels_last), run.active_settings["precision"]

    assert is_channels_last("cpu") == (False, "fp32")
    assert gpu(lambda: is_channels_last("cuda")) == (True, "bf16")
