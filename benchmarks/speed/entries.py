"""Who runs what. To add a contestant, name its loop here, and add it to the workloads that run it by default."""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from importlib.util import find_spec
from typing import Any

from benchmarks import loops
from benchmarks.speed import language_loops


@dataclass(frozen=True)
class Contestant:
    train: Callable[[Any], None]
    package: str = "torch"
    needs_gpu: bool = False


_EVERYDAY = {
    "hand": Contestant(loops.by_hand),
    "lightning": Contestant(loops.lightning, "lightning"),
    "hf": Contestant(loops.hugging_face, "accelerate"),
    "dtrainer": Contestant(loops.dtrainer),
    "dtrainer-lightning": Contestant(partial(loops.lightning, use_dtrainer=True), "lightning"),
    "hand-compiled": Contestant(partial(loops.by_hand, compile=True)),
    "hf-compiled": Contestant(partial(loops.hugging_face, compile=True), "accelerate"),
    "dtrainer-compiled": Contestant(partial(loops.dtrainer, compile=True)),
    "lightning-reduce-overhead": Contestant(partial(loops.lightning, compile="reduce-overhead"), "lightning"),
    "dtrainer-reduce-overhead": Contestant(partial(loops.dtrainer, compile="reduce-overhead")),
    "dtrainer-graphs": Contestant(partial(loops.dtrainer, cuda_graphs=True), needs_gpu=True),
    "dtrainer-compiled-graphs": Contestant(partial(loops.dtrainer, cuda_graphs=True, compile=True), needs_gpu=True),
    "dtrainer-lightning-graphs": Contestant(
        partial(loops.lightning, use_dtrainer=True, cuda_graphs=True), "lightning", needs_gpu=True
    ),
}
_GRAPHS = ["dtrainer-graphs", "dtrainer-lightning-graphs"]
_RECIPES = {
    "dtrainer-defaults": Contestant(partial(language_loops.recipe, tuned=False)),
    "dtrainer": Contestant(language_loops.recipe),
    "dtrainer-compiled": Contestant(partial(language_loops.recipe, compile=True)),
}
_FINE_TUNING = _RECIPES | {
    "trl-defaults": Contestant(language_loops.trl_defaults, "trl"),
    "trl": Contestant(language_loops.trl, "trl"),
}
_LORA = _FINE_TUNING | {"unsloth": Contestant(language_loops.unsloth, "unsloth", needs_gpu=True)}
_PRETRAINING = _RECIPES | {
    "hf": Contestant(language_loops.hugging_face, "accelerate"),
    "hf-compiled": Contestant(partial(language_loops.hugging_face, compile=True), "accelerate"),
}


@dataclass(frozen=True)
class Lineup:
    """A workload's contestants."""

    contestants: dict[str, Contestant]
    on_cpu: Collection[str]
    """Those that run by default on the CPU. None of them compiles, which would take most of the time."""
    on_gpu: dict[str, float]
    """Those that run by default on a GPU, with the GiB to set aside for each. Any other gets twice the most."""


def _everyday(gib: float, others: Collection[str]) -> Lineup:
    eager = ["hand", "lightning", "hf", "dtrainer", "dtrainer-lightning"]
    return Lineup(_EVERYDAY, eager, dict.fromkeys([*eager, "lightning-reduce-overhead", *others], gib))


# The GiB are estimates. Where docs/performance.md gives a peak on an H100, they are that with a margin.
LINEUPS = {
    "mlp": _everyday(1, _GRAPHS),
    "resnet18": _everyday(2, [*_GRAPHS, "dtrainer-compiled-graphs"]),
    "resnet50": _everyday(9, ["dtrainer-compiled"]),
    "bert": _everyday(9, [*_GRAPHS, "dtrainer-compiled-graphs"]),
    "gpt2": _everyday(12, ["hand-compiled", "dtrainer-compiled"]),
    "qwen-lora": Lineup(
        _LORA,
        on_cpu=["dtrainer-defaults", "dtrainer", "trl-defaults", "trl"],
        on_gpu={"dtrainer-defaults": 44, "dtrainer-compiled": 13, "trl-defaults": 7, "trl": 11, "unsloth": 24},
    ),
    "qwen-full": Lineup(
        _FINE_TUNING,
        on_cpu=["dtrainer-defaults", "dtrainer", "trl"],
        on_gpu={"dtrainer-compiled": 22, "trl": 19},
    ),
    "llama8b-lora": Lineup(
        _LORA,
        on_cpu=["dtrainer", "trl"],
        on_gpu={"dtrainer-compiled": 52, "trl": 52, "unsloth": 78},
    ),
    "llama1b-pretrain": Lineup(
        _PRETRAINING,
        on_cpu=["dtrainer-defaults", "dtrainer", "hf"],
        on_gpu={"dtrainer-defaults": 48, "dtrainer-compiled": 44, "hf": 56},
    ),
}
CONTESTANT_NAMES = sorted({name for lineup in LINEUPS.values() for name in lineup.contestants})


@dataclass(frozen=True)
class Entry:
    """One contestant on one workload, which gives one row of the results."""

    workload: str
    contestant: str
    gpu_gib: float = 0

    def obstacle(self, device_type: str) -> str | None:
        """Return why this cannot run here, if it cannot."""
        contestant = LINEUPS[self.workload].contestants[self.contestant]
        if find_spec(contestant.package) is None:
            return f"{contestant.package} is not installed"
        if contestant.needs_gpu and device_type != "cuda":
            return "needs a GPU"
        return None


def choose(workloads: Collection[str], contestants: Collection[str] | None, device_type: str) -> list[Entry]:
    """Return the entries of these contestants, or else of the default ones, wherever the workload has them."""
    entries = []
    for workload in workloads:
        lineup = LINEUPS[workload]
        defaults = lineup.on_gpu if device_type == "cuda" else lineup.on_cpu
        for name in lineup.contestants:
            if name in (contestants or defaults):
                gib = lineup.on_gpu.get(name, 2 * max(lineup.on_gpu.values()))
                entries.append(Entry(workload, name, gib if device_type == "cuda" else 0))
    return entries
