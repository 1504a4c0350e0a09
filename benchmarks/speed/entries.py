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
    revision: str | None = None
    """Run the dtrainer of this commit."""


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
    "dtrainer": Contestant(language_loops.recipe),
    "dtrainer-fp8": Contestant(
        partial(language_loops.recipe, packing=True, precision="fp8"), "torchao", needs_gpu=True
    ),
    "dtrainer-released": Contestant(language_loops.recipe, revision="f67f80f"),
}
_FINE_TUNING = _RECIPES | {
    "dtrainer-packed": Contestant(partial(language_loops.recipe, packing=True)),
    "trl-defaults": Contestant(language_loops.trl_defaults, "trl"),
    "trl": Contestant(partial(language_loops.trl, packing=False), "trl"),
    "trl-packed": Contestant(language_loops.trl, "trl"),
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


_CHATS_ON_CPU = ["dtrainer", "dtrainer-packed", "trl", "trl-packed"]


def _not_tuned_for(contestants: dict[str, Contestant], gib: float) -> Lineup:
    names = [name for name in (*_CHATS_ON_CPU, "unsloth") if name in contestants]
    return Lineup(contestants, _CHATS_ON_CPU, dict.fromkeys(names, gib))


# The GiB are estimates. Where docs/performance.md gives a peak on an H100, they are that with a margin.
LINEUPS = {
    "mlp": _everyday(1, _GRAPHS),
    "resnet18": _everyday(2, [*_GRAPHS, "dtrainer-compiled-graphs"]),
    "resnet50": _everyday(9, ["dtrainer-compiled"]),
    "bert": _everyday(9, [*_GRAPHS, "dtrainer-compiled-graphs"]),
    "gpt2": _everyday(12, ["hand-compiled", "dtrainer-compiled"]),
    "qwen-lora": Lineup(
        _LORA,
        on_cpu=["dtrainer", "dtrainer-packed", "trl-defaults", "trl", "trl-packed"],
        on_gpu={"dtrainer": 14, "dtrainer-packed": 13, "trl-defaults": 7, "trl-packed": 11, "unsloth": 24},
    ),
    "qwen-full": Lineup(_FINE_TUNING, _CHATS_ON_CPU, on_gpu={"dtrainer-packed": 22, "trl-packed": 19}),
    "llama8b-lora": Lineup(
        _LORA, _CHATS_ON_CPU, on_gpu={"dtrainer-packed": 56, "dtrainer-fp8": 56, "trl-packed": 52, "unsloth": 78}
    ),
    "llama1b-pretrain": Lineup(_PRETRAINING, ["dtrainer", "hf"], on_gpu={"dtrainer": 50, "dtrainer-fp8": 50, "hf": 56}),
    "short-chats": _not_tuned_for(_LORA, 14),
    "long-chats": _not_tuned_for(_LORA, 78),
    "experts-full": _not_tuned_for(_FINE_TUNING, 45),
    "gemma-lora": _not_tuned_for(_LORA, 30),
    "smollm-lora": Lineup(_LORA, ["dtrainer", "dtrainer-released", "trl", "trl-packed"], {"dtrainer": 4, "trl": 4}),
}
ONLY_BY_NAME = ("short-chats", "long-chats", "experts-full", "gemma-lora", "smollm-lora")
"""These do not fit into the default set's time."""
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
