"""The log-probabilities that the model gave each answer before it was trained on preferences.

They are computed before the first step and kept in the checkpoints, so no second model is in memory. A long first pass
also writes them to `reference.npz` in the run folder, for a job that is stopped before its first checkpoint.

The **probe** is the log-probability of a fixed conversation. It shows whether some weights are the reference's.
"""

from __future__ import annotations

import functools
import math
import time
import zipfile
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from tqdm import tqdm

import dtrainer as dt
from dtrainer import shards
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import attention_checks, cache, fast_path, nets, vocabulary
from dtrainer.recipes.hf.chat.batches import collate_conversations
from dtrainer.recipes.hf.preference_data import Pairs

_FILE = "reference.npz"
_WRITE_EVERY_S = 300
_BATCHES_IN_A_ROUND = 4
"""After each round, the ranks exchange their results and look for a signal."""
_PROBE_TOLERANCE = {False: 1e-4, True: 1e-2}
"""By whether either probe was computed in half precision. A resume may run on other hardware."""


class Reference(dt.Callback):
    """Knows the log-probability of each answer, by its key."""

    load_for_evaluation = True

    def __init__(self) -> None:
        self.reset_state_dict()

    def of(self, keys: Tensor) -> Tensor:
        return torch.tensor([self._values[key] for key in keys.tolist()], dtype=torch.float64)

    def on_fit_start(self, trainer: Any) -> None:
        if not trainer.finished:
            trainer.model.prepare_reference()

    def reset_state_dict(self) -> None:
        self._values: dict[int, float] = {}
        self._probe: float | None = None
        self._is_probe_rounded = False
        self._state: dict[str, Any] = {}

    def state_dict(self) -> dict[str, Any]:
        is_current = "keys" in self._state and len(self._state["keys"]) == len(self._values)
        if self._probe is not None and not is_current:
            keys = torch.tensor(sorted(self._values), dtype=torch.int64)
            self._state = {"keys": keys, "log_probabilities": self.of(keys), "probe": self._probe}
            self._state["half_precision"] = self._is_probe_rounded
        return self._state

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if state:
            self._values = dict(zip(state["keys"].tolist(), state["log_probabilities"].tolist(), strict=True))
            self._probe = float(state["probe"])
            self._is_probe_rounded = bool(state.get("half_precision"))
            self._state = {}

    def complete(self, model: Any, datasets: Sequence[Pairs], batch_size: int) -> None:
        """Compute what is missing for these datasets, unless a signal comes first. Every rank must call this."""
        trainer = model.trainer
        if self._probe is None:
            self._probe = _probe(model)
            self._is_probe_rounded = attention_checks.is_half_precision(model)
            file = trainer.local_dir / _FILE if trainer.fitting and not trainer.fast_dev_run else None
            if file:
                self._values = trainer.world.broadcast(_read(file, self._probe) if trainer.world.is_main else {})
            self._compute(model, self._missing(datasets, batch_size), file)
        elif batches := self._missing(datasets, batch_size):
            with _initial_weights(model):
                tolerance = _PROBE_TOLERANCE[self._is_probe_rounded or attention_checks.is_half_precision(model)]
                if not math.isclose(_probe(model), self._probe, rel_tol=tolerance):
                    raise UsageError(
                        "The data has new pairs, which need the model that the run started from, and the model's name "
                        "no longer gives that one. Put it back, or start a new run from this run's saved model."
                    )
                self._compute(model, batches, file=None)

    def _missing(self, datasets: Sequence[Pairs], batch_size: int) -> list[list[tuple[Pairs, int]]]:
        """Return batches of answers. Those of a batch, and of the ranks' batches in a round, have similar lengths."""
        found = {
            pairs.key(number): (length, pairs, number)
            for pairs in datasets
            for number, length in pairs.answer_lengths().items()
        }
        missing = sorted((each for key, each in found.items() if key not in self._values), key=lambda each: -each[0])
        answers = [(pairs, number) for _, pairs, number in missing]
        return [answers[start : start + 2 * batch_size] for start in range(0, len(answers), 2 * batch_size)]

    def _compute(self, model: Any, batches: list[list[tuple[Pairs, int]]], file: Path | None) -> None:
        world = model.trainer.world
        is_shown = world.is_main and model.trainer.progress
        size = _BATCHES_IN_A_ROUND * world.data.size
        written_at = time.monotonic()
        with tqdm(desc="Reference", total=len(batches), disable=None if is_shown else True, leave=False) as bar:
            for start in range(0, len(batches), size):
                in_round = batches[start : start + size]
                for values in world.gather(_run_own_share(model, in_round)):
                    self._values |= values
                bar.update(len(in_round))
                if file and world.is_main and (world.sync.signal or time.monotonic() > written_at + _WRITE_EVERY_S):
                    with cache.replacing(file) as opened:
                        np.savez(opened, **self.state_dict())
                    written_at = time.monotonic()
                if world.sync.signal:  # The trainer then ends the launch before any step.
                    return


def _run_own_share(model: Any, batches: list[list[tuple[Pairs, int]]]) -> dict[int, float]:
    world = model.trainer.world
    keys, results = [], []
    for first in range(0, len(batches), world.data.size):
        world.heartbeat("computing the reference")
        # Under FSDP, a rank without a batch must run the model too.
        is_own = first + world.data.rank < len(batches)
        answers = [
            pairs.answer(number) for pairs, number in (batches[first + world.data.rank] if is_own else batches[-1][-1:])
        ]
        result = _run(model, collate_conversations([answer.rows for answer in answers]))
        if is_own:
            keys += [answer.key for answer in answers]
            results.append(result)
    return dict(zip(keys, torch.cat(results).tolist(), strict=True)) if results else {}


def _run(model: Any, batch: dict[str, Tensor]) -> Tensor:
    with attention_checks.evaluating(model):
        score = functools.partial(model.log_probabilities, batch)
        return attention_checks.in_forward(model, score, _weights_of_the_steps(model))


def _weights_of_the_steps(model: Any) -> dict[str, Tensor]:
    """Return the half-precision copies that a step has in the place of master weights. FSDP makes its own.

    With the masters, the reference would round otherwise than the steps, and an unchanged model would earn rewards.
    """
    settings = model.trainer.active_settings
    dtype = attention_checks.HALF_DTYPES.get(settings["precision"])
    if dtype is None or settings["master_weights"] is not True or nets.is_sharded(model):
        return {}
    return {name: each.to(dtype) for name, each in model.named_parameters() if each.is_floating_point() and each.ndim}


def _probe(model: Any) -> float:
    batch = fast_path.example_conversations(vocabulary.count_rows(model.net))
    return model.trainer.world.broadcast(float(_run(model, batch).sum()))


def _read(file: Path, probe: float) -> dict[int, float]:
    """Return what an earlier launch has computed with the very same weights."""
    with suppress(OSError, ValueError, KeyError, EOFError, zipfile.BadZipFile), np.load(file) as saved:
        if saved["probe"] == probe:
            return dict(zip(saved["keys"].tolist(), saved["log_probabilities"].tolist(), strict=True))
    return {}


@contextmanager
def _initial_weights(model: Any) -> Iterator[None]:
    """Put the weights of `model.build_initial()` in the place of the trained ones, which wait on the CPU."""
    with dt.defer_init():
        initial = model.build_initial()
    trained = {name: each for name, each in model.named_parameters() if each.requires_grad}
    kept = {name: shards.local(each).detach().to("cpu", copy=True) for name, each in trained.items()}
    try:
        for name, parameter in trained.items():
            values = initial.get_parameter(name).detach()
            shards.local(parameter).detach().copy_(shards.own_box(parameter).of(values))
        yield
    finally:
        for name, parameter in trained.items():
            shards.local(parameter).detach().copy_(kept[name])
