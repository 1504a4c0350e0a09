"""Turns a padded batch into one row without padding. `flat_attention.py` keeps its conversations apart.

    input_ids      a b c . .        input_ids      a b c d e f g h
                   d e f g h        position_ids   0 1 2 0 1 2 3 4

For the GPU's kernel, the row and its lists are filled up to one of few sizes, so that CUDA graphs can be replayed.
"""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from dtrainer.recipes.hf import IGNORE_INDEX

_KEPT_KEYS = {"label_counts", "samples"}
_KNOWN_KEYS = {"input_ids", "labels", "shift_labels", "attention_mask", "position_ids", "loss_positions", "lengths"}
_KNOWN_KEYS |= _KEPT_KEYS
_MIN_STEP = 512
_SIZES_IN_A_DOUBLING = 4
_CONVERSATIONS_STEP = 64
_MIN_LONGEST = 1024


class Share(NamedTuple):
    """One of the equal parts of a row that context parallelism gives to its ranks."""

    number: int = 0
    parts: int = 1

    def of(self, row: Tensor) -> Tensor:
        return row if self.parts == 1 else row.chunk(self.parts, 1)[self.number]


_ALL = Share()


def next_tokens(batch: Mapping[str, Tensor]) -> Tensor:
    """Return the label that each position of the batch predicts."""
    return batch["shift_labels"] if "shift_labels" in batch else F.pad(batch["labels"], (-1, 1), value=IGNORE_INDEX)


def is_token(batch: Mapping[str, Tensor]) -> Tensor:
    """Return whether each position has a token, and not padding."""
    ids, mask = batch["input_ids"], batch.get("attention_mask")
    if "lengths" in batch:
        return torch.arange(ids.shape[1], device=ids.device) < batch["lengths"][:, None]
    return mask.bool() if mask is not None and mask.shape == ids.shape else torch.ones_like(ids, dtype=torch.bool)


def lengths_at_ends(batch: Mapping[str, Tensor]) -> Tensor:
    """Return each conversation's length at its last token, and 0 elsewhere. This reads nothing from the device.

    A conversation begins with each row, and wherever `position_ids` do not go on by one.
    """
    tokens = is_token(batch)
    count = tokens.cumsum(1)
    ends = tokens & ~F.pad(tokens, (-1, 1))
    if "position_ids" in batch and batch["position_ids"].shape == tokens.shape:
        ends |= tokens & F.pad(batch["position_ids"].diff() != 1, (0, 1))
    before = F.pad((count * ends).cummax(1).values, (1, -1))
    return (count - before) * ends


def gains_from_flattening(batch: Mapping[str, Any]) -> bool:
    """Return whether it can be flattened, and has padding or packed conversations."""
    return can_be_flattened(batch) and ("position_ids" in batch or not is_token(batch).all())


def can_be_flattened(batch: Mapping[str, Any]) -> bool:
    """Return whether it is on the CPU, in a form whose meaning is known."""
    if not batch.keys() <= _KNOWN_KEYS or not batch["input_ids"].is_cpu:
        return False
    tokens = is_token(batch)
    if any(batch[name].shape != tokens.shape for name in ("attention_mask", "position_ids") if name in batch):
        return False
    if "position_ids" in batch and "attention_mask" in batch:  # transformers then lets the conversations mix.
        return False
    is_padded_on_the_right = bool((tokens[:, 1:] <= tokens[:, :-1]).all() and tokens[:, 0].all())
    predicts_from_padding = bool((next_tokens(batch)[~tokens] != IGNORE_INDEX).any())
    return is_padded_on_the_right and not predicts_from_padding


def flatten(
    batch: Mapping[str, Tensor], for_kernel: bool, min_step: int = _MIN_STEP, share: Share = _ALL
) -> dict[str, Any]:
    """Return the flat batch. `conversations` has the arguments for its attention.

    The row's length is a multiple of the shares. `loss_positions` are those in this one, counted from its start.
    """
    tokens = is_token(batch)
    positions = batch.get("position_ids", torch.arange(tokens.shape[1]).expand(tokens.shape))
    lengths = lengths_at_ends(batch)
    lengths = lengths[lengths > 0]
    count = int(lengths.sum())
    size = math.ceil((_round_up(count, min_step) if for_kernel else count) / share.parts) * share.parts

    def row(values: Tensor, padding: int) -> Tensor:
        return F.pad(values[tokens], (0, size - count), value=padding)[None]

    targets = row(next_tokens(batch), IGNORE_INDEX)
    has_no_loss = share.of(targets)[0] == IGNORE_INDEX
    with_loss = int((~has_no_loss).sum())
    with_loss = _round_up(with_loss, min_step) if for_kernel else with_loss
    flat: dict[str, Any] = {
        "input_ids": row(batch["input_ids"], 0),
        "position_ids": row(positions, 0),
        "shift_labels": targets,
        # Those that fill the list up have no loss.
        "loss_positions": has_no_loss.argsort(stable=True)[:with_loss],
        "lengths": torch.tensor([count]),
        "samples": torch.tensor(len(tokens)),
        **{name: value for name, value in batch.items() if name in _KEPT_KEYS},
    }
    if not for_kernel:
        return flat | {"conversations": {"conversation_lengths": (*lengths.tolist(), *[size - count] * (size > count))}}
    # The filling is a conversation of its own, and empty ones follow it.
    ends = F.pad(lengths.cumsum(0), (1, _CONVERSATIONS_STEP - len(lengths) % _CONVERSATIONS_STEP), value=size)
    ends[0] = 0
    longest = max(_MIN_LONGEST, 2 ** (int(ends.diff().max()) - 1).bit_length())
    return flat | {"conversations": {"cu_seq_lens_q": ends.int(), "max_length_q": min(longest, size)}}


def moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {name: moved(each, device) for name, each in value.items()}
    return value.to(device) if isinstance(value, Tensor) else value


def _round_up(count: int, min_step: int) -> int:
    step = max(min_step, 2 ** (count - 1).bit_length() // (2 * _SIZES_IN_A_DOUBLING))
    return max(1, -(-count // step)) * step
