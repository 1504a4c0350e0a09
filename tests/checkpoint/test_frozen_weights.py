"""With save_frozen_weights off, checkpoints are small, and still lose nothing."""

import copy
import shutil
from pathlib import Path

import pytest
import torch
from block_model import Stack
from safetensors.torch import load_file
from torch.utils.data import DataLoader
from toys import At, Points, checkpoint, contents, fit_until, rows, trainer

import dtrainer as dt
from dtrainer import fingerprints
from dtrainer.launch import main

FROZEN = ["first.weight", "first.bias", *(f"blocks.0.{name}" for name, _ in Stack().blocks[0].named_parameters())]
SETTINGS = {"max_steps": 6, "global_batch_size": 6, "log_every": "1 step", "validate_every": None}


class Tuned(Stack):
    save_frozen_weights = False

    def __init__(self, dtype=torch.float64):
        super().__init__(dtype)
        self.first.requires_grad_(False)
        self.blocks[0].requires_grad_(False)


class Whole(Tuned):
    save_frozen_weights = True


def loader():
    return DataLoader(Points(24), 2, shuffle=True)


def fit(run_dir, model, **settings):
    trainer(run_dir, **SETTINGS | settings).fit(model, loader())
    return model


def assert_equal(actual, expected, atol=0):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=atol)


def test_a_best_checkpoint_from_before_unfreezing_needs_a_new_model(tmp_path):
    class Worsening(Tuned):
        def validation_step(self, batch):
            self.log("score", float(self.trainer.step))

    callbacks = [dt.KeepBest("score", "min"), At(4, lambda run: run.model.first.requires_grad_(True))]
    run = trainer(tmp_path, max_steps=8, validate_every="2 steps", callbacks=callbacks, load_best_model_at_end=True)
    with pytest.raises(ValueError, match="frozen then, and training has changed them since"):
        run.fit(Worsening(), loader(), loader())
    assert run.validate(Worsening(), loader(), checkpoint="best") == {"score": 2}


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_a_resume_gives_the_bits_of_a_run_with_whole_checkpoints(tmp_path, dtype):
    expected = fit(tmp_path / "whole", Whole(dtype)).state_dict()
    fit_until(3, tmp_path / "small", Tuned(dtype), loader(), **SETTINGS)
    assert_equal(fit(tmp_path / "small", Tuned(dtype)).state_dict(), expected)
    assert rows(tmp_path / "small") == rows(tmp_path / "whole")

    small, whole = checkpoint(tmp_path / "small"), checkpoint(tmp_path / "whole")
    assert (small["format"], list(small["left_out"])) == (3, FROZEN)
    assert small["model"].keys() == expected.keys() - set(FROZEN)
    assert whole["format"] == 1 and "left_out" not in whole
    trainer(tmp_path / "small").validate(model := Tuned(dtype), loader(), checkpoint="last")
    assert_equal(model.state_dict(), expected)


@pytest.mark.slow
@pytest.mark.parametrize(("first", "second"), [(dt.FSDP, dt.DDP), (dt.DDP, dt.FSDP), (dt.FSDP, dt.FSDP)])
def test_a_resume_with_another_strategy_on_other_ranks(tmp_path, pools, first, second):
    def launch(parallel, stop_at):
        with dt.defer_init():
            model = Tuned()
        if stop_at:
            fit_until(stop_at, tmp_path / "run", model, loader(), parallel=parallel(), **SETTINGS)
        else:
            fit(tmp_path / "run", model, parallel=parallel())

    pools[2].run(launch, first, 3)
    pools[3].run(launch, second, None)
    with pytest.warns(UserWarning, match="leaves out 8 of the weights"):
        assert not dt.load_weights(tmp_path / "run").keys() & set(FROZEN)
    expected = fit(tmp_path / "whole", Whole()).state_dict()
    assert_equal(dt.load_weights(tmp_path / "run", base=Tuned()), expected, atol=1e-10)


def change_one_value(model):
    model.first.weight[4, 3] += 1e-12


def swap_two_rows(model):
    model.first.weight.copy_(model.first.weight[[1, 0, 2, 3, 4]])


def drop_a_bias(model):
    model.first.bias = None


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (change_one_value, "its first.weight has other values"),
        (swap_two_rows, "its first.weight has other values"),
        (drop_a_bias, "it lacks first.bias"),
        (lambda model: model.first.float(), r"its first.weight is float32 \[5, 4\], not float64"),
    ],
)
def test_another_base_is_refused_and_nothing_changes(tmp_path, change, message):
    fit_until(3, tmp_path, Tuned(), loader(), **SETTINGS)
    change(model := Tuned())
    files, weights = contents(tmp_path), copy.deepcopy(model.state_dict())
    for call in (
        lambda: fit(tmp_path, model),
        lambda: trainer(tmp_path).validate(model, loader(), checkpoint="last"),
        lambda: dt.load_weights(tmp_path, base=model),
    ):
        with pytest.raises(ValueError, match=message):
            call()
    assert contents(tmp_path) == files
    assert_equal(model.state_dict(), weights)


@pytest.mark.slow
def test_another_base_is_refused_on_all_sharded_ranks(tmp_path, two_ranks):
    def launch():
        fit_until(3, tmp_path, Tuned(), loader(), parallel=dt.FSDP(), **SETTINGS)
        change_one_value(model := Tuned())  # That row is rank 1's.
        with pytest.raises(ValueError, match=r"its first\.weight has other values"):
            fit(tmp_path, model, parallel=dt.FSDP())

    two_ranks.run(launch)


def test_a_frozen_weight_that_changes_is_saved(tmp_path):
    def callbacks():
        return [
            At(1, lambda trainer: trainer.model.first.bias.data.mul_(0.5)),  # As a teacher follows its student.
            At(2, lambda trainer: trainer.model.head.requires_grad_(False)),  # It has been trained.
            At(4, lambda trainer: trainer.model.first.weight.data.mul_(0.5)),
        ]

    fit_until(3, tmp_path / "small", Tuned(), loader(), callbacks=callbacks(), **SETTINGS)
    assert list(checkpoint(tmp_path / "small")["left_out"]) == [FROZEN[0], *FROZEN[2:]]
    fit(tmp_path / "small", Tuned(), callbacks=callbacks())
    assert list(checkpoint(tmp_path / "small")["left_out"]) == FROZEN[2:]
    expected = fit(tmp_path / "whole", Whole(), callbacks=callbacks()).state_dict()
    assert_equal(dt.load_weights(tmp_path / "small", base=Tuned()), expected)


def test_weights_from_a_whole_checkpoint_stay_in_later_ones(tmp_path, capsys):
    change_one_value(model := Whole())
    fit_until(3, tmp_path, model, loader(), **SETTINGS)
    fit(tmp_path, Tuned())
    assert "later ones will too" in capsys.readouterr().err
    assert torch.equal(dt.load_weights(tmp_path)["first.weight"], model.first.weight)


def test_inspect_and_export_say_what_is_left_out(tmp_path, capsys):
    fit(tmp_path, Tuned())
    main(["inspect", str(tmp_path)])
    assert "8 frozen tensors: first.weight" in capsys.readouterr().out
    main(["export", str(tmp_path)])
    assert "leaves out 8 of the weights" in capsys.readouterr().err
    assert load_file(tmp_path / "model.safetensors").keys() == checkpoint(tmp_path)["model"].keys()
    with pytest.raises(ValueError, match="which are frozen"):
        dt.export_weights(tmp_path, tmp_path / "first.safetensors", names={"first.weight": "weight"})


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float32, torch.float64, torch.uint8])
def test_a_fingerprint_is_the_documented_sum(monkeypatch, dtype):
    monkeypatch.setattr(fingerprints, "_CHUNK_ON_CPU", 4)
    tensor = (torch.randn(3, 5, generator=torch.Generator().manual_seed(0)) * 50).to(dtype).T
    data, size = tensor.contiguous().view(torch.uint8).numpy().tobytes(), dtype.itemsize
    bits = [int.from_bytes(data[start : start + size], "little", signed=True) for start in range(0, len(data), size)]

    def signed(number):
        return (number + 2**63) % 2**64 - 2**63

    def hashed(odd_number, value):
        result = odd_number * 0x2545F4914F6CDD1D + value
        for factor in (0x5851F42D4C957F2D, 0x369DEA0F31A53F85):
            result = signed(result * factor)
            result ^= result >> 32
        return result

    for version, term in ((1, int.__mul__), (2, hashed)):
        expected = sum(term(2 * position + 1, value) for position, value in enumerate(bits)) % 2**64
        entry = fingerprints.describe(tensor, fingerprints.own_part(tensor, version=version))
        assert int(entry["fingerprint"], 16) == expected


def test_a_fingerprint_notices_changes_that_are_alike_in_all_elements():
    weight = torch.randn(2048, 2048, generator=torch.Generator().manual_seed(0))
    small = torch.tensor([1.0, 2.0, 2.0, 1.0])
    pairs = [
        (weight, weight / 2),
        (torch.ones(2048, 2048), torch.zeros(2048, 2048)),
        (weight[0].double(), -weight[0].double()),
        (small, small[[1, 0, 3, 2]]),
    ]
    assert all(fingerprints.own_part(first) == fingerprints.own_part(first.clone()) for first, _ in pairs)
    assert all(fingerprints.own_part(first) != fingerprints.own_part(second) for first, second in pairs)


def test_the_stored_run_of_format_3_resumes(tmp_path):
    shutil.copytree(Path(__file__).parents[1] / "fixtures/format-3", tmp_path / "stored")
    assert checkpoint(tmp_path / "stored", "step-00000003.pt")["format"] == 3
    resumed = fit(tmp_path / "stored", with_exact_base(Tuned()))
    assert_equal(resumed.state_dict(), fit(tmp_path / "whole", with_exact_base(Whole())).state_dict(), atol=1e-10)


def with_exact_base(model):
    """Random numbers may differ between releases of torch, and these do not."""
    for parameter in model.parameters():
        parameter.data = (torch.arange(parameter.numel(), dtype=torch.float64) % 7 - 3).view_as(parameter) / 8
    return model
