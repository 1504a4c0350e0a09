"""`precision="fp8"` on a GPU: its check before the first step, and CUDA graphs."""

from unittest import mock

import pytest
import torch
from graph_runs import watching
from toys import rows, weights
from wide_model import Wide, wide_loader

import dtrainer as dt
from dtrainer import devices


def fit(folder, **settings):
    model = Wide()
    trainer = dt.Trainer(folder, device="cuda", max_epochs=2, precision="fp8", master_weights=True, **settings)
    with watching() as seen:
        trainer.fit(model, wide_loader(), wide_loader())
    return weights(model), rows(folder), seen


def has_float8():
    return devices.GPU_TYPE != "cuda" or torch.cuda.get_device_capability() >= (8, 9)


def test_replays_give_the_results_of_eager_steps(tmp_path, gpu):
    def run():
        eager_weights, eager_rows, _ = fit(tmp_path / "eager", cuda_graphs=False)
        replayed_weights, replayed_rows, seen = fit(tmp_path / "graphs", cuda_graphs=True)
        assert seen["training"] > 3 and seen["evaluation"] > 3, seen["printed"]
        assert torch.equal(replayed_weights, eager_weights)
        assert replayed_rows == eager_rows

    if not gpu.run(has_float8)[0]:
        pytest.skip("needs a GPU with float8")
    gpu.run(run)


def test_a_gpu_without_float8_or_with_wrong_products_is_refused(tmp_path, gpu):
    def run():
        def unscaled(first, second, out_dtype, **scales):
            return (first.float() @ second.float()).to(out_dtype)

        missing = RuntimeError("only supported on newer devices")
        faults = {"could not multiply in float8.*newer devices": missing, "differs from the bf16 one": unscaled}
        for message, fault in faults.items():
            with mock.patch.object(torch, "_scaled_mm", side_effect=fault), pytest.raises(ValueError, match=message):
                fit(tmp_path)

    gpu.run(run)
