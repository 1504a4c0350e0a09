"""A run folder of format 2 opens in every later release. Never rewrite the fixture: add a migration."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from block_model import whole_weights
from test_format_1 import SETTINGS, Model, callbacks, key_paths, loaders
from toys import assert_close, fit_until, rows, samples_seen, trainer

import dtrainer as dt

FIXTURE = Path(__file__).parents[1] / "fixtures/format-2"


@pytest.mark.parametrize(("size", "parallel"), [(1, dt.DDP), (2, dt.FSDP)])
def test_a_folder_stopped_inside_an_epoch_resumes_to_the_uninterrupted_result(pools, tmp_path, size, parallel):
    """Two ranks wrote the folder and were stopped at step 7. `expected.json` is from their uninterrupted run."""
    shutil.copytree(FIXTURE / "run", run_dir := tmp_path / "run", symlinks=True)
    expected = json.loads((FIXTURE / "expected.json").read_text())

    def resume():
        resumed = trainer(run_dir, callbacks=callbacks(), parallel=parallel(), **SETTINGS)
        resumed.fit(model := Model(), *loaders())
        return model.seen

    seen = pools[size].run(resume)
    (trained := Model()).load_state_dict(dt.load_weights(run_dir, ema=False))
    assert samples_seen(seen) == expected["samples"]
    assert_close(whole_weights(trained), torch.tensor(expected["weights"], dtype=torch.float64))
    # Later releases may add columns. The recorded ones keep their values.
    for row, recorded in zip(rows(run_dir), expected["rows"], strict=True):
        assert {name: row[name] for name in recorded} == pytest.approx(recorded, abs=1e-6)
    assert (run_dir / "checkpoints/best.pt").resolve().stem == f"step-{expected['best_step']:08d}"


def test_a_checkpoint_of_today_has_every_key_of_the_fixture(two_ranks, tmp_path):
    def keys(run_dir):
        (state,) = run_dir.glob("checkpoints/last.pt/state-*.pt")
        manifest = json.loads(state.with_name("manifest.json").read_text())
        return set(key_paths([manifest, torch.load(state, weights_only=True)]))

    def fit():
        fit_until(7, tmp_path, Model(), *loaders(), callbacks=callbacks(), parallel=dt.FSDP(), **SETTINGS)

    two_ranks.run(fit)
    assert keys(FIXTURE / "run") <= keys(tmp_path)
