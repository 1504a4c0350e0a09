"""Decides from the sizes of a language model's layers whether a batch's activations fit on the GPU.

A token keeps about one value for each input and each output of each linear layer that it passes through. That is within
a fifth of the peaks of three compiled models on an H100. Uncompiled blocks keep half as much again. `dtrainer estimate`
is more exact, but it takes half a minute and uses up the model.
"""

from __future__ import annotations

import sys
from typing import Any

import torch
from torch import Tensor

import dtrainer as dt
from dtrainer import shards
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import attention_checks, nets, nf4, vocabulary

_USABLE_SHARE = 0.9
_FOR_THE_LOSS_AND_CUDA = 3 * 2**30
_MORE_IF_UNCOMPILED = 1.5
_BYTES_FOR_A_LOGIT = 14
"""If all are made at once: the logit, and in float32 a copy, its log-probability and its gradient."""
_OPTIMIZER_BYTES = {"adamw": 8, "adamw_8bit": 2, "muon": 8}


class CheckpointIfNeeded(dt.Callback):
    """With "auto", turns activation checkpointing on if a batch would not fit. It then stays on for the run.

    A resume without it decides again, since its GPUs may be fewer or smaller. That changes no number.
    """

    def __init__(self, setting: bool | str) -> None:
        if setting not in ("auto", True, False):
            raise UsageError(f'gradient_checkpointing is {setting!r}; expected "auto", True or False.')
        self._is_automatic = setting == "auto"
        self._is_needed = False

    def on_fit_start(self, trainer: Any) -> None:
        model = trainer.model
        net = nets.base_of(model.net)
        is_on = any(getattr(each, "gradient_checkpointing", False) for each in net.modules())
        is_on |= bool(trainer.parallel.activation_checkpointing)
        if is_on or not (self._is_automatic and model.device.type != "cpu" and net.supports_gradient_checkpointing):
            return
        self._is_needed |= not all(trainer.world.gather_from_each(model.fits_without_checkpointing()))
        if self._is_needed:
            nets.checkpoint_activations(net)
            if trainer.world.is_main and trainer.progress:
                print("gradient_checkpointing is on, since the largest batch would not fit without.", file=sys.stderr)

    def state_dict(self) -> dict[str, Any]:
        return {"is_needed": True} if self._is_needed else {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self._is_needed = state.get("is_needed", False)


def fits(model: Any, tokens: int, optimizer: str, makes_all_logits: bool) -> bool:
    """Return whether a batch of so many tokens fits without activation checkpointing. The model is on its GPU."""
    value_bytes = 2 if attention_checks.is_half_precision(model) else 4
    is_compiled = bool(model.trainer.active_settings["compile"])
    for_a_token = activation_bytes(model.net, value_bytes, is_compiled, model.trainer.world.tensor.size)
    if makes_all_logits:
        for_a_token += _BYTES_FOR_A_LOGIT * vocabulary.count_rows(model.net)
    lasting = sum(_lasting_bytes(each, optimizer, value_bytes) for each in model.parameters())
    if nets.is_adapter(model.net):  # peft keeps a changed copy of the experts until the backward pass.
        stacks = [each for name, each in model.named_parameters() if nets.is_stack_of_experts(name, each)]
        lasting += value_bytes * sum(each.numel() for each in stacks)
    needed = lasting + tokens / model.trainer.world.context.size * for_a_token + _FOR_THE_LOSS_AND_CUDA
    gpu = torch.get_device_module(model.device).get_device_properties(model.device)
    return needed <= _USABLE_SHARE * gpu.total_memory


def activation_bytes(net: Any, value_bytes: int, is_compiled: bool, tensor_parallel: int = 1) -> float:
    """Return what the blocks keep for one token's backward pass."""
    config = net.config.get_text_config()
    of_tokens = {each for layer in vocabulary.token_layers(net) for each in layer.parameters()}
    values = 0.0
    for name, weight in nf4.named_weights(net).items():
        # An adapter shares its input and its output with its layer.
        if weight.ndim > 1 and weight not in of_tokens and "lora_" not in name:
            matrices = len(weight) if nets.is_stack_of_experts(name, weight) else 1
            split = shards.tensor_parallel_dim(weight)
            widths = [size / (tensor_parallel if dim == split else 1) for dim, size in enumerate(weight.shape)]
            values += sum(widths[-2:]) * matrices * nets.share_in_use(name, weight, config)
    return values * value_bytes * (1 if is_compiled else _MORE_IF_UNCOMPILED)


def _lasting_bytes(parameter: Tensor, optimizer: str, value_bytes: int) -> int:
    """This rank's part of the weight, with its working copy, its gradient and the optimizer's state."""
    local: Tensor = parameter.to_local() if hasattr(parameter, "to_local") else parameter
    if local.is_cpu:  # FSDP has offloaded it.
        return 0
    for_an_element = local.itemsize
    if local.itemsize > value_bytes and local is parameter:
        for_an_element += value_bytes
    if parameter.requires_grad:
        for_an_element += local.itemsize + _OPTIMIZER_BYTES[optimizer]
    return local.numel() * for_an_element
