"""Documents for fine-tuning, tokenized once and kept in memory."""

from __future__ import annotations

from pathlib import Path
from typing import Any, ClassVar, NamedTuple

import numpy as np
import torch
import transformers
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

from dtrainer import recipe_format
from dtrainer.errors import UsageError
from dtrainer.recipes import held_out
from dtrainer.recipes.hf import IGNORE_INDEX, text_tokens
from dtrainer.recipes.hf.format_1 import text as format_1
from dtrainer.recipes.hf.loading import check_at_least, check_max_length, check_val_share
from dtrainer.recipes.hf.sources import find_files
from dtrainer.recipes.hf.tokenized_data import TokenizedData, most_tokens_in_a_batch

Batch = dict[str, Tensor]

_DEFAULT_LENGTH = 512


class _Document(NamedTuple):
    tokens: Tensor
    is_record: bool


class TextData(TokenizedData):
    """Tokenizes documents, and keeps the tokens in memory.

    Each document gets an end-of-text token, and a long one is split into several sequences.

    Args:
        tokenizer: A name on the Hugging Face Hub, or a folder. By default the model's tokenizer is used.
        train: A text file, which is one document, or a JSONL, JSON, CSV or parquet file, which has one in each record.
            Or a folder or a pattern of those, or a dataset such as org/name:train.
        val: The same, to validate on. By default a part of train is held out.
        val_share: The fraction of train to hold out if there is no val. 0 turns validation off.
        field: The key of the text in a record.
        max_length: The maximum number of tokens in a sequence. By default 512, or the model's limit if that is lower.
        batch_size: The number of sequences in one rank's batch.
        cache_dir: Where the tokens are kept between launches. By default in Hugging Face's cache.
    """

    defaults_of_format_1: ClassVar = {"max_length": _DEFAULT_LENGTH}

    def __init__(
        self,
        tokenizer: str | None = None,
        train: str | None = None,
        val: str | None = None,
        val_share: float = 0.05,
        field: str = "text",
        max_length: int | None = None,
        batch_size: int = 8,
        cache_dir: Path | None = None,
    ) -> None:
        if train is None:
            raise UsageError("TextData has no train; expected a file, a folder, a pattern or a dataset's name.")
        check_val_share(val_share)
        check_at_least(1, batch_size=batch_size)
        super().__init__(tokenizer)
        if tokenizer is not None and max_length is not None:
            check_max_length(max_length, self.tokenizer)
        self.train = train
        self.val = val
        self.val_share = val_share
        self.field = field
        self.max_length = max_length
        self.batch_size = batch_size
        self.cache_dir = cache_dir

    def prepare_data(self) -> None:
        version = recipe_format.of(self)
        if version > 1 and self.tokenizer.is_fast:
            self._load(find_files(self.train, version, self.val))
            if self.val:
                self._load(find_files(self.val, version))

    def setup(self) -> None:
        self._format = recipe_format.of(self)
        self._length = self._choose_length()
        train = self._read(self.train, without=self.val)
        if self.val:
            self.train_set = self._sequences(train)
            self.val_set = self._sequences(self._read(self.val))
        elif self._format == 1:
            self.train_set, self.val_set = format_1.hold_out_end(self._sequences(train), self.val_share)
        else:
            self.train_set, self.val_set = self._hold_out(train, keeps_records_whole=True)
            if not self.train_set:
                self.train_set, self.val_set = self._hold_out(train, keeps_records_whole=False)
        if not self.train_set:
            raise UsageError(
                f"{self.train} has so few different sequences that val_share leaves none to train on. "
                "Add text, lower max_length, or set val_share to 0."
            )

    def train_dataloader(self) -> DataLoader[Tensor]:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor] | None:
        return self._loader(self.val_set, shuffle=False) if self.val_set else None

    def most_tokens(self, is_padded: bool) -> int:
        return most_tokens_in_a_batch([len(each) for each in self.train_set], self.batch_size, is_padded)

    def _loader(self, sequences: Any, shuffle: bool) -> DataLoader[Tensor]:
        return DataLoader(sequences, self.batch_size, shuffle=shuffle, collate_fn=pad)

    def _choose_length(self) -> int:
        if self.max_length is not None:
            check_max_length(self.max_length, self.tokenizer)
            return self.max_length
        if self._format == 1:
            return _DEFAULT_LENGTH
        limits = [_DEFAULT_LENGTH, self.tokenizer.model_max_length]
        config = getattr(getattr(self._model(), "net", None), "config", None)
        if isinstance(config, transformers.PretrainedConfig):
            limits.append(getattr(config.get_text_config(), "max_position_embeddings", None))
        return min(limit for limit in limits if limit and limit > 1)

    def _read(self, source: str, without: str | None = None) -> list[_Document]:
        paths = find_files(source, self._format, without)
        if self._format == 1:
            found = [_Document(tokens, False) for tokens in format_1.tokenize(paths, self.field, self.tokenizer)]
        else:
            found = self._documents(source, paths)
        if not any(len(document.tokens) > 1 for document in found):
            raise UsageError(f"{source} contains no text; expected at least one document that is not blank or null.")
        return found

    def _load(self, paths: list[Path]) -> text_tokens.TextTokens:
        return text_tokens.load(paths, self.field, self.tokenizer, self.cache_dir)

    def _documents(self, source: str, paths: list[Path]) -> list[_Document]:
        loaded = self._load(paths)
        if loaded.blank:
            self._say(f"{source}: left out {int(loaded.blank):,} documents that are blank or null.")
        tokens = torch.from_numpy(loaded.tokens[: loaded.lengths.sum()].astype(np.int32))
        return list(map(_Document, tokens.split(loaded.lengths.tolist()), loaded.are_records.tolist()))

    def _sequences(self, found: list[_Document]) -> list[Tensor]:
        """Consecutive sequences overlap by one token, so that each token after the first is predicted exactly once."""
        return [
            tokens[start : start + self._length]
            for tokens, _ in found
            for start in range(0, len(tokens) - 1, self._length - 1)
        ]

    def _hold_out(self, found: list[_Document], keeps_records_whole: bool) -> tuple[list[Tensor], list[Tensor]]:
        """Return the sequences to train on and to validate on. Those of a text file are chosen one by one."""
        sequences = []
        hashes = []
        for document in found:
            parts = self._sequences([document])
            sequences += parts
            if document.is_record and keeps_records_whole:
                hashes += [_hash_of(document.tokens)] * len(parts)
            else:
                hashes += [_hash_of(part) for part in parts]
        is_held_out = held_out.choose(np.array(hashes), self.val_share)
        train = [sequences[index] for index in np.flatnonzero(~is_held_out)]
        val = [sequences[index] for index in np.flatnonzero(is_held_out)]
        return train, val


def _hash_of(tokens: Tensor) -> float:
    return held_out.hash_of(tokens.numpy().astype("<i4").tobytes())


def pad(sequences: list[Tensor]) -> Batch:
    """Collate sequences of token ids into a batch, padded on the right.

    Padding is masked and has no label, so it can use id 0, and the tokenizer needs no padding token.
    """
    labels = pad_sequence(sequences, batch_first=True, padding_value=IGNORE_INDEX).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != IGNORE_INDEX).long(), "labels": labels}
