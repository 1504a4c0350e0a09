"""Turns sequences of tokens into batches."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from dtrainer.recipes.hf import IGNORE_INDEX

Row = dict[str, Tensor]


def as_row(ids: Any, has_loss: Any) -> Row:
    input_ids = torch.tensor(ids, dtype=torch.int64)
    labels = input_ids.where(torch.tensor(has_loss, dtype=torch.bool), IGNORE_INDEX)
    labels[0] = IGNORE_INDEX  # Or, with packing, the conversation before it would predict it.
    return {"input_ids": input_ids, "labels": labels, "position_ids": torch.arange(len(input_ids))}


def collate(sequences: Sequence[dict[str, Tensor]]) -> dict[str, Tensor]:
    """Pad the sequences on the right. No token attends to those after it, so the padding needs no attention mask.

    `loss_positions` are the places in the flattened batch whose next token has a loss.
    """
    batch = {
        name: pad_sequence([each[name] for each in sequences], batch_first=True, padding_value=padding)
        for name, padding in {"input_ids": 0, "labels": IGNORE_INDEX, "position_ids": 0}.items()
    }
    # Without position_ids, transformers needs no mask at all, and can use its quickest attention kernel.
    if all(each["position_ids"][-1] == len(each["position_ids"]) - 1 for each in sequences):
        del batch["position_ids"]
    batch["loss_positions"] = (batch["labels"].roll(-1, dims=1) != IGNORE_INDEX).flatten().nonzero().flatten()
    batch["lengths"] = torch.tensor([len(each["input_ids"]) for each in sequences])
    return batch


def collate_conversations(conversations: Sequence[Sequence[Row]]) -> dict[str, Tensor]:
    """A template may have split a conversation into several rows. `label_counts` has each one's tokens with a loss."""
    counts = [sum(int((row["labels"] != IGNORE_INDEX).sum()) for row in rows) for rows in conversations]
    return collate([row for rows in conversations for row in rows]) | {"label_counts": torch.tensor(counts)}
