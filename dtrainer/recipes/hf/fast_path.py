"""Chooses the fastest way to the loss that gives the model's own loss and gradient. Every rank must call this.

Each way is tried on a few short conversations, with any sliding window made shorter than they are. The gradient is that
of the embedding's output, which has passed through every layer. Under FSDP, a backward pass belongs to a step, so the
last hidden states are compared in its place. The mean loss alone would hide a wrong mask in half precision's rounding.
"""

from __future__ import annotations

import dataclasses
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.head_loss import HeadShape
from dtrainer.recipes.hf import IGNORE_INDEX, attention_checks, flat_batches, nets, vocabulary
from dtrainer.recipes.hf.flat_attention import FlatAttention, NotImplementedForFlat
from dtrainer.recipes.hf.loss import LossPath

_LENGTHS = (7, 12, 9)
_FILLED_LENGTH = 40
"""No number of tokens here is a multiple of 16, so no product runs in float8, whose rounding would hide a fault."""
_WINDOW = 4
_LEAST_ROUNDING = {False: 5e-5, True: 1e-2}
"""By whether the model computes in half precision. Two of its own kernels may happen to round alike."""


class ChooseLossPath(dt.Callback):
    """This hook is the first that runs after a resume has loaded the weights."""

    def on_fit_start(self, trainer: Any) -> None:
        trainer.model.choose_loss_path()


def has_own_steps(model: Any, recipe: type, *more: str) -> bool:
    """Return whether a subclass of `recipe` has changed a method that gets the batches, or one of `more`."""
    names = ("training_step", "validation_step", "test_step", *more)
    return any(getattr(type(model), name, None) is not getattr(recipe, name, None) for name in names)


def choose(model: Any, own: LossPath, head: HeadShape, may_flatten: bool) -> LossPath:
    """Return the path. If it is not the fastest, say why.

    Args:
        model: A module on its device, whose `net` is a causal language model.
        own: The path that runs the model as it is.
        head: What the model does around its head.
        may_flatten: Try flat batches too.
    """
    # FlashAttention's backward pass adds in an order that varies.
    may_use_kernel = model.device.type != "cpu" and not torch.are_deterministic_algorithms_enabled()
    compiled = model.trainer.active_settings["compile"]
    wanted = dataclasses.replace(
        own,
        head=head,
        compiles=compiled == "blocks",
        uses_kernel=may_use_kernel and attention_checks.is_half_precision(model),
    )
    may_flatten = may_flatten and compiled in (False, "blocks")
    if model.trainer.world.context.size > 1:
        return _for_context_ranks(model, own, wanted, may_flatten)
    path, reason = _find_fastest(model, own, wanted, may_flatten)
    if reason and model.trainer.world.is_main:
        print(reason, file=sys.stderr)
    return path


def _for_context_ranks(model: Any, own: LossPath, wanted: LossPath, may_flatten: bool) -> LossPath:
    """Only flat batches can be split, so there is no other path to fall back on."""
    if not may_flatten:
        refuse_context_parallel('the whole step is compiled. Pass compile="blocks"')
    config = model.net.config.get_text_config()
    if any(kind in str(getattr(config, "rope_parameters", None)) for kind in ("'dynamic'", "'longrope'")):
        refuse_context_parallel("its rotary embedding depends on the largest position, which only one rank has")
    wanted = dataclasses.replace(wanted, context_ranks=model.trainer.world.context)
    try:
        flat = dataclasses.replace(wanted, attention=FlatAttention(nets.base_of(model.net)))
    except NotImplementedForFlat as error:
        refuse_context_parallel(str(error))
    if nets.has_no_values(model):
        return flat
    path, fault = _first_without_fault(model, own, flat)
    return path or refuse_context_parallel(fault)


def refuse_context_parallel(reason: str) -> NoReturn:
    raise UsageError(f"context_parallel does not work for this model, because {reason}.")


def _first_without_fault(model: Any, own: LossPath, flat: LossPath) -> tuple[LossPath | None, str]:
    """Try the path with its kernel and then without. Return the first that works, or None, and the last fault seen."""
    last_fault = ""
    for path in [flat, dataclasses.replace(flat, uses_kernel=False)] if flat.uses_kernel else [flat]:
        if not (fault := _find_fault(model, own, path)):
            return path, last_fault
        last_fault = fault
    return None, last_fault


def _find_fastest(model: Any, own: LossPath, wanted: LossPath, may_flatten: bool) -> tuple[LossPath, str | None]:
    reason = None
    if may_flatten:
        try:
            flat = dataclasses.replace(wanted, attention=FlatAttention(nets.base_of(model.net)))
        except NotImplementedForFlat as error:
            reason = str(error)
        else:
            path, reason = _first_without_fault(model, own, flat)
            if path:
                return path, reason and f"The attention runs for one conversation at a time, because {reason}."
    if own.auxiliary is not None and (fault := _find_fault(model, own, wanted)):
        return own, f"The model makes all of its logits, and batches are padded, because {fault}."
    return wanted, reason and f"Batches are padded for this model, because {reason}."


def _find_fault(model: Any, own: LossPath, path: LossPath) -> str | None:
    """All ranks get the same answer."""
    try:
        fault = _compare(model, own, path)
    except NotImplementedForFlat as error:
        fault = str(error)
    except (RuntimeError, TypeError, ValueError, AttributeError, LookupError) as error:
        fault = f"the faster path fails with {type(error).__name__}: {error!s:.150}"
    return next(filter(None, model.trainer.world.gather_from_each(fault)), None)


def _compare(model: Any, own: LossPath, path: LossPath) -> str | None:
    padded = example_conversations(vocabulary.count_rows(model.net))
    batch = flat_batches.flatten(padded, path.uses_kernel, _FILLED_LENGTH, path.share) if path.attention else padded
    gpus = [] if model.device.type == "cpu" else [model.device]
    with attention_checks.evaluating(model), torch.random.fork_rng(gpus, device_type=model.device.type):
        with _short_windows(model.net):
            found = _measure(model, path, batch)
            expected = _measure(model, own, padded)
            with sdpa_kernel(SDPBackend.MATH):
                rounded_otherwise = _measure(model, own, padded)
        if path.uses_kernel:  # Only in training mode does the attention ask for dropout.
            model.train()
            attention_checks.in_forward(model, lambda: path(model.net, flat_batches.moved(batch, model.device)).loss)
    least_rounding = _LEAST_ROUNDING[attention_checks.is_half_precision(model)]
    for name, wanted in expected.items():
        rounding = max(_difference(rounded_otherwise[name], wanted), least_rounding)
        if not (difference := _difference(found[name], wanted)) <= 2 * rounding:
            return f"its {name} would differ by {difference:.1e}"
    return None


def example_conversations(rows: int) -> dict[str, Tensor]:
    """The ids are from the first half of the vocabulary, but not the lowest, which are often reserved and untrained."""
    lengths = torch.tensor(_LENGTHS)
    ids = (5 + torch.arange(len(lengths) * max(_LENGTHS)).view(len(lengths), -1) * 7 % 11) * max(rows // 32, 1) % rows
    batch = {"input_ids": ids, "lengths": lengths}
    has_loss = flat_batches.is_token(batch) & (torch.arange(ids.shape[1]) > 1)
    return batch | {"labels": ids.where(has_loss, IGNORE_INDEX)}


def _measure(model: Any, path: LossPath, batch: dict[str, Any]) -> dict[str, Tensor]:
    is_token = flat_batches.is_token(batch)
    batch = flat_batches.moved(batch, model.device)
    if nets.is_sharded(model):
        loss = attention_checks.in_forward(model, lambda: path(model.net, batch).loss)
        hidden, _ = attention_checks.in_forward(model, lambda: path.hidden_states(model.net, batch))
        if path.context_ranks:
            hidden = path.context_ranks.stack(hidden[0]).flatten(0, 1)[None]
        return {"loss": loss, "hidden states": hidden.cpu()[is_token]}
    embedded: list[Tensor] = []

    def keep(module: Any, arguments: Any, output: Tensor) -> Tensor:
        embedded.append(output.detach().requires_grad_())
        return embedded[-1].clone()  # Some models change it in place.

    with torch.enable_grad(), model.net.get_input_embeddings().register_forward_hook(keep):
        loss = path(model.net, batch).loss
        (gradient,) = torch.autograd.grad(loss, embedded[0])
    return {"loss": loss.detach(), "gradient": gradient.cpu()[is_token]}


def _difference(value: Tensor, wanted: Tensor) -> float:
    return float((value.float() - wanted.float()).norm() / wanted.float().norm().clamp(min=1e-30))


@contextmanager
def _short_windows(net: Any) -> Iterator[None]:
    """Masks take the window from the configuration, and layers keep a copy of it."""
    modules = list(net.modules())
    owners: dict[int, Any] = {
        id(each): each for module in modules for each in (module, getattr(module, "config", None))
    }
    windows = [(each, vars(each).get("sliding_window")) for each in owners.values() if hasattr(each, "__dict__")]
    windows = [(owner, window) for owner, window in windows if isinstance(window, int) and window > _WINDOW]
    try:
        for owner, _ in windows:
            owner.sliding_window = _WINDOW
        yield
    finally:
        for owner, window in windows:
            owner.sliding_window = window
