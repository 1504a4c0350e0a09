"""Documents for fine-tuning, tokenized at each launch and kept in memory."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import IGNORE_INDEX
from dtrainer.recipes.hf.loading import check_max_length, check_val_share, load_tokenizer
from dtrainer.recipes.hf.records import find_files, read_documents

Batch = dict[str, Tensor]


class TextData(dt.DataModule):
    """Tokenizes documents, and keeps the tokens in memory.

    Each document gets an end-of-text token, and a long one is split into several sequences.

    Args:
        tokenizer: The name on the Hugging Face Hub, or the folder, to load the tokenizer from.
        train: A text file, which is one document, or a JSONL, JSON or parquet file, which has one in each record. Or a
            folder or a pattern of those, or a dataset such as org/name:train.
        val: The same, to validate on. By default the end of train is held out.
        val_share: The fraction of train's sequences to hold out if there is no val. 0 turns validation off.
        field: The key of the text in a record.
        max_length: The maximum number of tokens in a sequence.
        batch_size: The number of sequences in one rank's batch.
    """

    def __init__(
        self,
        tokenizer: str,
        train: str,
        val: str | None = None,
        val_share: float = 0.05,
        field: str = "text",
        max_length: int = 512,
        batch_size: int = 8,
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        check_max_length(max_length, self.tokenizer)
        check_val_share(val_share)
        self.train = train
        self.val = val
        self.val_share = val_share
        self.field = field
        self.max_length = max_length
        self.batch_size = batch_size

    def setup(self) -> None:
        sequences = self._read_sequences(self.train)
        if self.val:
            self.train_set, self.val_set = sequences, self._read_sequences(self.val)
            return
        num_train = len(sequences) - math.ceil(self.val_share * len(sequences))
        if num_train == 0:
            raise UsageError(
                f"{self.train} has only {len(sequences)} sequences, and val_share leaves none to train on. "
                "Add text, lower max_length, or set val_share to 0."
            )
        self.train_set, self.val_set = sequences[:num_train], sequences[num_train:]

    def train_dataloader(self) -> DataLoader[Tensor]:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor] | None:
        return self._loader(self.val_set, shuffle=False) if self.val_set else None

    def _loader(self, sequences: Any, shuffle: bool) -> DataLoader[Tensor]:
        return DataLoader(sequences, self.batch_size, shuffle=shuffle, collate_fn=pad)

    def _read_sequences(self, path: str) -> list[Tensor]:
        sequences = []
        eos_id = self.tokenizer.eos_token_id
        for document in (text for file in find_files(path) for text in read_documents(file, self.field)):
            # A literal "<|endoftext|>" in a document is tokenized as ordinary text.
            ids = self.tokenizer.encode(document, split_special_tokens=True, verbose=False)
            if eos_id is not None and ids[-1:] != [eos_id]:
                ids = [*ids, eos_id]
            tokens = torch.tensor(ids, dtype=torch.int32)
            # Consecutive sequences overlap by one token, so that each token after the first is predicted exactly once.
            starts = range(0, len(tokens) - 1, self.max_length - 1)
            sequences += [tokens[start : start + self.max_length] for start in starts]
        if not sequences:
            raise UsageError(f"{path} contains no text; expected at least one document.")
        return sequences


def pad(sequences: list[Tensor]) -> Batch:
    """Collate sequences of token ids into a batch, padded on the right.

    Padding is masked and has no label, so it can use id 0, and the tokenizer needs no padding token.
    """
    labels = pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORE_INDEX).long(), "labels": labels}
