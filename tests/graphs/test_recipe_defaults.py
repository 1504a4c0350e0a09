"""What the language model recipes choose by themselves on a GPU, and what a run keeps of it."""

import contextlib
import io
import types
import warnings
from unittest import mock

import pytest
import torch
from toys import At, checkpoint, interrupt
from tuned_chats import chats, load, save_model, score

import dtrainer as dt
from dtrainer import devices
from dtrainer.launch import main
from dtrainer.recipes.causal_lm import CausalLM


def fit(tmp_path, run="run", options=None, stop_at=None, **settings):
    """Return the trainer, and what was printed."""
    torch.manual_seed(0)
    name = str(tmp_path / "base")
    model = CausalLM(name, lr=1e-2, schedule="constant", **options or {})
    settings = {"device": "cuda", "max_steps": 2, "cuda_graphs": False, "num_sanity_val_steps": 0, **settings}
    trainer = dt.Trainer(tmp_path / run, callbacks=[At(stop_at, interrupt)], checkpoint_every="1 step", **settings)
    with contextlib.redirect_stderr(io.StringIO()) as printed, contextlib.suppress(InterruptedError):
        trainer.fit(model, datamodule=chats(tmp_path, name))
    return trainer, printed.getvalue()


def failing_compiler():
    def backend(graph, inputs):
        raise RuntimeError("no C compiler")

    compile = torch.compile
    return mock.patch.object(torch, "compile", lambda function, **_: compile(function, backend=backend))


def test_only_a_long_run_compiles_and_a_failing_compiler_does_not_end_it(tmp_path, gpu):
    def run():
        with failing_compiler(), warnings.catch_warnings(record=True) as seen:
            warnings.simplefilter("always")
            long, _ = fit(tmp_path, "long", stop_at=2, max_steps=500)
            assert long.active_settings["compile"] == "blocks"
            assert any("blocks run uncompiled" in str(each.message) for each in seen)
            resumed, printed = fit(tmp_path, "long", max_steps=2)
            assert resumed.active_settings["compile"] == "blocks" and "compile changed" not in printed
        short, _ = fit(tmp_path, "short")
        assert short.active_settings["compile"] is False
        assert resumed.metrics["val_loss"] == pytest.approx(short.metrics["val_loss"], rel=0.01)
        assert fit(tmp_path, "short", stop_at=3, max_steps=500)[0].active_settings["compile"] is False
        for number, settings in enumerate([{"compile": False}, {"deterministic": True}, {"device": "cpu"}]):
            other, _ = fit(tmp_path, str(number), stop_at=1, max_steps=500, **settings)
            assert other.active_settings["compile"] is False

    save_model(tmp_path / "base")
    gpu.run(run)


def test_a_frozen_base_is_bf16_for_the_whole_run(tmp_path, gpu):
    def base_dtypes(trainer):
        return {each.dtype for each in trainer.model.parameters() if not each.requires_grad}

    def run():
        automatic, _ = fit(tmp_path, options=lora)
        assert base_dtypes(automatic) == {torch.bfloat16}
        given, _ = fit(tmp_path, "given", lora | {"base_dtype": "fp32"})
        assert base_dtypes(given) == {torch.float32}
        assert given.metrics["val_loss"] == automatic.metrics["val_loss"]
        resumed, _ = fit(tmp_path, options=lora, max_steps=3, device="cpu", precision="fp32")
        assert base_dtypes(resumed) == {torch.bfloat16}
        fit(tmp_path, "cpu", lora, device="cpu")
        assert base_dtypes(fit(tmp_path, "cpu", lora, max_steps=3)[0]) == {torch.float32}
        model, data = CausalLM(name, **lora), chats(tmp_path, name)
        scores = dt.Trainer(tmp_path / "given-again", device="cuda").validate(
            model, datamodule=data, checkpoint=tmp_path / "run/checkpoints/step-00000002.pt"
        )
        assert scores["val_loss"] == pytest.approx(automatic.metrics["val_loss"], rel=1e-3)
        return resumed.metrics["val_loss"]

    lora, name = {"lora_rank": 2}, save_model(tmp_path / "base")
    (val_loss,) = gpu.run(run)
    assert dt.load_weights(tmp_path / "run", base=(model := CausalLM(name, **lora))).keys() == model.state_dict().keys()
    main(["export", str(tmp_path / "run"), "--merge"])
    assert score(load(tmp_path / "run/merged"), name) == pytest.approx(val_loss, rel=0.01)


def test_checkpointing_turns_itself_on_when_a_batch_would_not_fit_and_stays_on(tmp_path, gpu):
    def is_on(run, memory_gib, options=None, **settings):
        properties = types.SimpleNamespace(total_memory=memory_gib * 2**30)
        with mock.patch.object(
            torch.get_device_module(devices.GPU_TYPE), "get_device_properties", lambda _: properties
        ):
            trainer, printed = fit(tmp_path, run, options, **settings)
        assert ("gradient_checkpointing is on" in printed) == trainer.model.net.is_gradient_checkpointing
        return trainer.model.net.is_gradient_checkpointing

    def run():
        assert not is_on("large", 80)
        assert not is_on("refused", 3, {"gradient_checkpointing": False})
        assert is_on("small", 3)
        torch.testing.assert_close(checkpoint(tmp_path / "small")["model"], checkpoint(tmp_path / "large")["model"])
        assert is_on("small", 80, max_steps=3)

    save_model(tmp_path / "base")
    gpu.run(run)
