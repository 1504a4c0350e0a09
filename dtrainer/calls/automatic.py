"""The settings that the trainer chooses by itself, and that affect a run's numbers.

Each is chosen once, at step 0, and saved with the run under "automatic". A resume, or an evaluation of a checkpoint,
uses the saved choice, also on other hardware or with a release that would choose otherwise. An argument that the user
gives always wins. To add such a setting, give it a row in `_RULES`. The module's own choices are saved under "module".
"""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from dtrainer import first_dtypes
from dtrainer.config import PRECISIONS, TrainerConfig, check_choice
from dtrainer.module import Module
from dtrainer.parallel.blocks import Classes, find_blocks, transformers_models

DEFAULT_COMPILE = "default_compile"
"""The name under which the choice for compile="auto" is saved. That for compile=True is saved under "compile"."""
_BATCHES_THAT_REPAY_COMPILING = 500
"""On an H100, compiling a language model's blocks takes about 45 s, and saves 40 to 140 ms on each batch."""


@dataclass(kw_only=True)
class Situation:
    """What a choice may depend on. It is the same on all ranks."""

    model: Module
    config: TrainerConfig
    is_gpu: bool
    has_bf16: bool
    is_fsdp: bool
    wrap: Classes | None


def _choose_precision(situation: Situation) -> str:
    model = situation.model
    choices = tuple(each for each in PRECISIONS if each != "fp8")  # It costs accuracy, so only the user chooses it.
    preferred = check_choice(f"{type(model).__name__}.preferred_precision", model.preferred_precision, choices)
    if situation.is_gpu and preferred != "fp32" and (preferred != "bf16" or situation.has_bf16):
        return preferred
    # Without fp16's loss scale, the small gradients of float16 weights would be rounded to zero.
    first = first_dtypes.find(model)
    has_fp16 = any(each.requires_grad and first.get(each, each.dtype) == torch.float16 for each in model.parameters())
    return "fp16" if has_fp16 and situation.config.master_weights else "fp32"


def _choose_master_weights(situation: Situation) -> bool | str:
    return True if situation.model.prefers_master_weights else "half"


def _choose_channels_last(situation: Situation) -> bool:
    return bool(situation.model.prefers_channels_last) and situation.is_gpu


def _choose_cuda_graphs(situation: Situation) -> bool:
    """They change no bit by themselves, but transformers takes another attention kernel for a batch without padding."""
    return bool(situation.model.prefers_cuda_graphs) and situation.is_gpu and not situation.is_fsdp


def _choose_compile(situation: Situation) -> bool | str:
    """Tracing a transformers model's whole step gives its attention a dense mask, and takes minutes."""
    prefers_blocks = situation.is_fsdp or transformers_models(situation.model)
    if prefers_blocks and not situation.config.compiler and find_blocks(situation.model, "wrap", situation.wrap):
        return "blocks"
    return True


def choose_default_compile(situation: Situation, batches: float | None) -> bool | str:
    """Choose for a new run, once it is known how many `batches` each rank will train on."""
    if not (situation.model.prefers_compile and situation.is_gpu) or situation.config.deterministic:
        return False
    if batches is not None and batches < _BATCHES_THAT_REPAY_COMPILING:
        return False
    return "blocks" if find_blocks(situation.model, "wrap", situation.wrap) else False


class _Rule(NamedTuple):
    argument: str
    automatic: Any
    """The argument's value that leaves the choice to the trainer."""
    choose: Callable[[Situation], Any]
    of_earlier_releases: Any
    """What a run that was saved without "automatic" has used."""


_RULES = {
    "precision": _Rule("precision", "auto", _choose_precision, "fp32"),
    "master_weights": _Rule("master_weights", "auto", _choose_master_weights, False),
    "channels_last": _Rule("channels_last", "auto", _choose_channels_last, False),
    "cuda_graphs": _Rule("cuda_graphs", "auto", _choose_cuda_graphs, False),
    "compile": _Rule("compile", True, _choose_compile, True),
    DEFAULT_COMPILE: _Rule("compile", "auto", lambda situation: False, False),  # Until `choose_default_compile`.
}


def choices_in(saved_settings: Mapping[str, Any]) -> Mapping[str, Any]:
    """Return the choices of the run that has saved these settings."""
    if "automatic" in saved_settings:
        return {"module": {}, **saved_settings["automatic"]}
    earlier = {name: rule.of_earlier_releases for name, rule in _RULES.items()}
    # What the user set is no choice of that release's.
    return {"module": {}} | {name: value for name, value in earlier.items() if saved_settings.get(name, value) == value}


def choose(situation: Situation, earlier: Mapping[str, Any]) -> dict[str, Any]:
    """Return a value for each setting that is left to the trainer: the `earlier` choice, or else a new one."""
    return {
        name: earlier[name] if name in earlier else rule.choose(situation)
        for name, rule in _RULES.items()
        if getattr(situation.config, rule.argument) == rule.automatic
    }


def apply(choices: Mapping[str, Any], config: TrainerConfig) -> TrainerConfig:
    return replace(config, **{rule.argument: choices[name] for name, rule in _RULES.items() if name in choices})


def active_settings(choices: Mapping[str, Any], config: TrainerConfig) -> dict[str, Any]:
    """Return the values of all settings that can be automatic. `config` has the `choices` applied."""
    return {**choices.get("module", {}), **{rule.argument: getattr(config, rule.argument) for rule in _RULES.values()}}
