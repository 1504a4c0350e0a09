"""Conversations for fine-tuning, tokenized once and memory-mapped."""

from __future__ import annotations

import array
import json
import math
import sys
import warnings
from collections.abc import Collection, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import IGNORE_INDEX, cache
from dtrainer.recipes.hf.chat_template import ChatEncoder
from dtrainer.recipes.hf.loading import check_at_least, check_max_length, check_val_share, load_tokenizer
from dtrainer.recipes.hf.packing import pack
from dtrainer.recipes.hf.records import find_files, read_records

_COUNTS = "counts.json"
"""The last file to be written."""


class ChatData(dt.DataModule):
    """Applies the tokenizer's chat template. The loss is on the assistant's tokens, and on those that end its turns.

    A record has `messages`, or `prompt` and `completion`.

    Args:
        tokenizer: The name on the Hugging Face Hub, or the folder, to load the tokenizer from.
        train: A JSONL, JSON or parquet file, a folder or a pattern of those, or a dataset such as org/name:train.
        val: The same, to validate on. By default the end of train is held out.
        val_share: The fraction of train's records to hold out if there is no val. 0 turns validation off.
        max_length: The maximum number of tokens in a sequence. A longer conversation loses its end.
        batch_size: The number of sequences in one rank's batch.
        packing: Fill each sequence with several conversations, which do not attend to each other.
        shuffle: Train on the sequences in a new order in each epoch.
        cache_dir: Where the tokens are kept. By default in Hugging Face's cache.
    """

    _sources: Collection[_Tokens] = ()

    def __init__(
        self,
        tokenizer: str,
        train: str,
        val: str | None = None,
        val_share: float = 0.05,
        max_length: int = 1024,
        batch_size: int = 8,
        packing: bool = False,
        shuffle: bool = True,
        cache_dir: Path | None = None,
    ) -> None:
        self.tokenizer = load_tokenizer(tokenizer)
        check_max_length(max_length, self.tokenizer)
        check_val_share(val_share)
        check_at_least(1, batch_size=batch_size)
        self.train, self.val, self.val_share = train, val, val_share
        self.max_length, self.batch_size = max_length, batch_size
        self.packing, self.shuffle, self.cache_dir = packing, shuffle, cache_dir

    def prepare_data(self) -> None:
        for source in filter(None, (self.train, self.val)):
            files, folder = self._locate(source)
            if not (folder / _COUNTS).exists():
                with cache.writing_to(folder):
                    if not (folder / _COUNTS).exists():  # Another machine may have made it meanwhile.
                        self._tokenize(source, files, folder)
            if self.trainer is None or self.trainer.world.is_main:
                self._report(source, json.loads((folder / _COUNTS).read_text()))

    def setup(self) -> None:
        train = val = _Tokens(self._locate(self.train)[1])
        if self.val:
            val = _Tokens(self._locate(self.val)[1])
            train_indices, val_indices = range(len(train)), range(len(val))
        else:
            num_train = len(train) - math.ceil(self.val_share * len(train))
            train_indices, val_indices = range(num_train), range(num_train, len(train))
        if not train_indices:
            raise UsageError(
                f"{self.train} has only {len(train)} record, and val_share leaves none to train on. "
                "Add records, or set val_share to 0."
            )
        self._sources = {train, val}
        self.train_set, self.val_set = self._sequences(train, train_indices), self._sequences(val, val_indices)

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=self.shuffle, collate_fn=collate)

    def val_dataloader(self) -> DataLoader[Any] | None:
        return DataLoader(self.val_set, self.batch_size, collate_fn=collate) if len(self.val_set) else None

    def _largest_ids(self) -> list[int]:
        """Return the largest token id of each source. This reads all tokens."""
        return [int(source.tokens.max()) for source in self._sources]

    def _locate(self, source: str) -> tuple[list[Path], Path]:
        files, settings = find_files(source), (self.tokenizer.chat_template, self.max_length)
        return files, cache.folder_for(self.cache_dir, "chat", files, self.tokenizer, *settings)

    def _tokenize(self, source: str, files: list[Path], folder: Path) -> None:
        encoder, tokens, has_loss, offsets = ChatEncoder(self.tokenizer), array.array("i"), array.array("b"), [0]
        counts = {"records": 0, "truncated": 0, "left_out": 0}
        records = (record for file in files for record in read_records(file))
        for record in tqdm(records, "Tokenizing", unit=" records", disable=None, leave=False):
            ids, mask = encoder.encode(record)
            counts["records"] += 1
            counts["truncated"] += len(ids) > self.max_length
            if any(mask[1 : self.max_length]):  # Nothing predicts the first token.
                tokens.extend(ids[: self.max_length])
                has_loss.extend(mask[: self.max_length])
                offsets.append(len(tokens))
            else:
                counts["left_out"] += 1
        if not counts["records"]:
            raise UsageError(f"{source} contains no records; expected at least one conversation.")
        if not tokens:
            raise UsageError(f"No answer in {source} begins within {self.max_length} tokens. Raise max_length.")
        for name, values in {"tokens": tokens, "has_loss": has_loss, "offsets": offsets}.items():
            with cache.replacing(folder / f"{name}.npy") as file:
                np.save(file, np.asarray(values))
        with cache.replacing(folder / _COUNTS) as file:
            file.write(json.dumps(counts).encode())

    def _report(self, source: str, counts: dict[str, int]) -> None:
        text = f"{source}: {counts['truncated']:,} of {counts['records']:,} records were truncated"
        text += f" to max_length, which is {self.max_length} tokens."
        if counts["left_out"]:
            text += f" Left out, since they have no token of an answer within that length: {counts['left_out']:,}."
        if counts["truncated"] or counts["left_out"]:
            warnings.warn(text, stacklevel=2)
        elif getattr(self.trainer, "progress", True):
            print(text, file=sys.stderr)

    def _sequences(self, tokens: _Tokens, indices: range) -> _Sequences:
        if not self.packing:
            return _Sequences(tokens, np.asarray(indices)[:, None])
        lengths = np.diff(tokens.offsets)[indices.start : indices.stop].tolist()
        return _Sequences(tokens, [[indices[each] for each in group] for group in pack(lengths, self.max_length)])


class _Tokens:
    """The tokenized conversations of one source."""

    def __init__(self, folder: Path) -> None:
        self.tokens, self.has_loss, self.offsets = (
            np.load(folder / f"{name}.npy", mmap_mode="r") for name in ("tokens", "has_loss", "offsets")
        )

    def __len__(self) -> int:
        return len(self.offsets) - 1

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        start, end = self.offsets[index : index + 2]
        ids = torch.tensor(self.tokens[start:end], dtype=torch.int64)
        labels = ids.where(torch.tensor(self.has_loss[start:end], dtype=torch.bool), IGNORE_INDEX)
        labels[0] = IGNORE_INDEX  # Or, with packing, the conversation before it would predict it.
        return {"input_ids": ids, "labels": labels, "position_ids": torch.arange(len(ids))}


class _Sequences(Dataset[dict[str, Tensor]]):
    """Each sequence is a group of conversations, one after the other."""

    def __init__(self, tokens: _Tokens, groups: Any) -> None:
        self._tokens, self._groups = tokens, groups

    def __len__(self) -> int:
        return len(self._groups)

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        parts = [self._tokens[each] for each in self._groups[index]]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}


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
    return batch
