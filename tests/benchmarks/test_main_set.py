"""The benchmark's arithmetic, and how it runs its contestants. No test asserts how long anything takes."""

import math
import os
import sys
import time
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
import torch
from jobs import wait_for

sys.path.insert(0, str(Path(__file__).parents[2]))  # The benchmarks are not installed.

from benchmarks.speed import chart, entries, flops, language_loops, rows, run, turns
from benchmarks.speed.language_workloads import LanguageWorkload, Shape
from benchmarks.workloads import EVERYDAY

WIDTH, MLP_WIDTH, VOCABULARY = 16, 24, 50
ONE_LAYER = LanguageWorkload(Shape("llama", WIDTH, MLP_WIDTH, 1, 2, 2, 8, VOCABULARY, tie_word_embeddings=True))
LIMITS = turns.Limits(jobs=2, gpu_gib=10, job_s=60, deadline=math.inf)


def test_a_weight_costs_six_flops_a_sample_or_four_if_its_input_needs_no_gradient():
    first_layer = 256 * 512
    later_layers = 2 * 512 * 512 + 512 * 10
    assert flops.everyday_cost(EVERYDAY["cpu"]["mlp"]) == flops.Cost(4 * first_layer + 6 * later_layers)


def test_lora_does_not_count_the_gradients_of_frozen_weights():
    weights = 4 * WIDTH * WIDTH + 3 * WIDTH * MLP_WIDTH + WIDTH * VOCABULARY
    full = flops.language_cost(ONE_LAYER)
    assert full.linear == pytest.approx(6 * weights, rel=0.001)
    assert full.quadratic == 12 * WIDTH

    adapters = 4 * (WIDTH + WIDTH) + 3 * (WIDTH + MLP_WIDTH)
    # The embedding is frozen, so the query, key and value, and their adapters, pass no gradient to their input.
    unneeded = 2 * 3 * (WIDTH * WIDTH + WIDTH)
    lora = flops.language_cost(replace(ONE_LAYER, lora_rank=1))
    assert lora.linear == pytest.approx(4 * weights + 6 * adapters - unneeded, rel=0.001)
    assert lora.quadratic == full.quadratic


def test_only_the_chats_of_the_timed_steps_count_however_they_are_packed():
    trial = language_loops.LanguageTrial(ONE_LAYER, None, torch.device("cpu"), None)
    collate = trial.counting(len)
    assert collate([{"input_ids": [7] * 9}]) == 1
    collate([{"input_ids": [7] * 2}, {"input_ids": [7] * 5, "seq_lengths": [4, 1]}])
    collate([{"input_ids": torch.ones(5), "position_ids": torch.tensor([0, 1, 2, 0, 1])}])
    collate([{"input_ids": [7] * 9}])
    assert trial.lengths(range(1, 3)) == [2, 4, 1, 3, 2]


def test_the_figures_of_a_row_and_its_markdown():
    outcome = turns.Outcome(None, {"steps": 4, "seconds": 2.0, "lengths": [100, 300], "peak_gib": 1.5}, None, 7.0)
    cost = flops.Cost(linear=1e9, quadratic=1e6)
    known = rows.make_row(entries.Entry("chats", "a"), "tokens", outcome, cost, peak_tflops=1)
    unknown = rows.make_row(entries.Entry("chats", "b"), "tokens", outcome, cost, peak_tflops=None)
    failed = rows.make_row(entries.Entry("text", "b"), "tokens", turns.Outcome(None, problem="failed"), cost, 1)
    assert (known.per_s, known.step_ms, known.per_step) == (200, 500, 100)
    assert rows.as_markdown([known, unknown, failed]).splitlines() == [
        "| | `a` | `b` |",
        "|---|---|---|",
        "| `chats`, tokens/s | 200 (25.0% MFU, 1.50 GiB, 7 s) | 200 (1.50 GiB, 7 s) |",
        "| `text`, tokens/s |  | failed |",
    ]


@pytest.mark.parametrize("workload", entries.LINEUPS)
def test_the_default_contestants_exist(workload):
    lineup = entries.LINEUPS[workload]
    assert {*lineup.on_cpu, *lineup.on_gpu} <= lineup.contestants.keys()


def job(folder, code, gpu_gib=0):
    return turns.Job([sys.executable, "-c", code], folder, os.environ, gpu_gib)


def when_timed(expression):
    """Return a job's code, whose result is the value of `expression` during its turn."""
    return (
        f"import json, pathlib; pathlib.Path({turns.READY!r}).touch(); input();"
        f"pathlib.Path({turns.RESULT!r}).write_text(json.dumps({expression}))"
    )


def problems(jobs, limits):
    return {outcome.job.folder.name: outcome.problem for outcome in turns.run(jobs, limits)}


def test_a_job_that_fails_or_hangs_does_not_stop_the_others(tmp_path):
    hang = "import subprocess; child = subprocess.Popen(['sleep', '999']); print('started', flush=True); child.wait()"
    jobs = [
        job(tmp_path / "fails", "raise ValueError('too large')"),
        job(tmp_path / "hangs", hang),
        job(tmp_path / "works", when_timed("1")),
    ]
    assert problems(jobs, replace(LIMITS, job_s=4)) == {
        "fails": "failed: ValueError: too large",
        "hangs": "stopped: over its limit of 4 s",
        "works": None,
    }
    assert (tmp_path / "hangs" / turns.LOG).read_text() == "started\n"
    # A killed process takes a moment to end.
    wait_for(lambda: all(each.info["cwd"] != str(tmp_path / "hangs") for each in psutil.process_iter(["cwd"])))


def test_the_budget_stops_a_running_job_and_starts_no_other(tmp_path):
    jobs = [job(tmp_path / name, "import time; time.sleep(100)", gib) for name, gib in [("small", 4), ("large", 7)]]
    assert problems(jobs, replace(LIMITS, deadline=time.monotonic() + 0.5)) == {
        "large": "stopped: the budget was spent",
        "small": "not run: the budget was spent",  # The two do not fit into the GPU together.
    }


def test_the_other_jobs_are_suspended_during_a_turn(tmp_path):
    twins = "[each for each in me.parent().children() if each != me and each.status() != 'zombie']"
    statuses = f"[each.status() for each in {twins} if each.cmdline() == me.cmdline()]"
    code = "import psutil; me = psutil.Process();" + when_timed(statuses)
    outcomes = turns.run([job(tmp_path / "a", code), job(tmp_path / "b", code)], LIMITS)
    assert [outcome.result for outcome in outcomes] == [[psutil.STATUS_STOPPED], []]


@pytest.mark.slow
def test_a_contestant_is_measured_beside_one_that_cannot_run(tmp_path):
    settings = run.Settings(
        torch.device("cpu"), tmp_path, jobs=1, timed_s=1e-6, limit_s=200, deadline=math.inf, peak_tflops=1
    )
    measured, missing = run.run([entries.Entry("mlp", "dtrainer"), entries.Entry("qwen-lora", "unsloth")], settings)
    assert (measured.problem, measured.unit, measured.per_step, measured.timed_steps) == (None, "samples", 256, 3)
    assert measured.mfu == pytest.approx(measured.per_s * flops.everyday_cost(EVERYDAY["cpu"]["mlp"]).linear / 1e12)
    assert measured.peak_gib > 0
    assert measured.first_step_s is not None
    assert missing.problem in ("unsloth is not installed", "needs a GPU")


def test_the_chart_has_each_timed_contestants_figures(tmp_path):
    timed = rows.Row("mlp", "dtrainer", "samples", per_s=1234.0, peak_gib=0.5)
    chart.draw([timed, rows.Row("mlp", "lightning", "samples", "not installed")], "a CPU", tmp_path / "chart.svg")
    text = (tmp_path / "chart.svg").read_text()
    assert "1,234 (0.50 GiB)" in text and "a CPU" in text and "lightning" not in text
