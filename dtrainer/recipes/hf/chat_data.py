"""Conversations for fine-tuning, tokenized once and memory-mapped."""

from __future__ import annotations

import datetime
import functools
import itertools
import math
import warnings
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset
from tqdm import tqdm

from dtrainer import recipe_format
from dtrainer.errors import UsageError
from dtrainer.recipes import held_out
from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.chat import choosing, showing
from dtrainer.recipes.hf.chat import tokens as cached_tokens
from dtrainer.recipes.hf.chat.batches import as_row, collate
from dtrainer.recipes.hf.chat.encoder import EncodedRecord
from dtrainer.recipes.hf.chat.tokenizing import Tokenizing
from dtrainer.recipes.hf.chat.tokens import Summary, Tokens
from dtrainer.recipes.hf.format_1 import chat as format_1
from dtrainer.recipes.hf.format_1 import sources as format_1_sources
from dtrainer.recipes.hf.loading import check_at_least, check_val_share
from dtrainer.recipes.hf.packing import pack
from dtrainer.recipes.hf.records import Record, read_records
from dtrainer.recipes.hf.sources import find_files
from dtrainer.recipes.hf.tokenized_data import Packing, TokenizedData, most_tokens_in_a_batch

_CHARACTERS_TO_SHOW = 600
_NO_LIMIT = 10**9
"""A tokenizer that knows no limit has a huge `model_max_length`."""


class ChatData(TokenizedData):
    """Applies the chat template. The loss is on what the assistant generates, up to the token that stops it.

    A record has `messages`, or `prompt` and `completion`, or the layout of ShareGPT or Alpaca.

    Args:
        tokenizer: The name on the Hugging Face Hub, or the folder, to load the tokenizer from. By default the model's.
        train: A JSONL, JSON, CSV or parquet file, a folder or a pattern of those, or a dataset such as org/name:train.
        val: The same, to validate on. By default a part of train is held out.
        val_share: The fraction of train's records to hold out if there is no val. 0 turns validation off.
        max_length: A conversation with more tokens loses its end. By default this is the model's own limit.
        batch_size: The number of sequences in one rank's batch.
        packing: Fill each sequence with several conversations, which do not attend to each other.
        shuffle: Train on the sequences in a new order in each epoch.
        cache_dir: Where the tokens are kept. By default in Hugging Face's cache.
        packed_length: With packing, the number of tokens in a sequence. A longer conversation gets one of its own.
        chat_template: A model or a .jinja file whose template to use, in place of the tokenizer's own.
        chat_template_kwargs: Arguments for the template, such as {"enable_thinking": false}.
    """

    defaults_of_format_1: ClassVar = {"max_length": format_1.MAX_LENGTH}
    _first_shown = "The first record"
    _tokenizing_class = Tokenizing
    _collate = staticmethod(collate)

    def __init__(
        self,
        tokenizer: str | None = None,
        train: str | None = None,
        val: str | None = None,
        val_share: float = 0.05,
        max_length: int | None = None,
        batch_size: int = 8,
        packing: bool = False,
        shuffle: bool = True,
        cache_dir: Path | None = None,
        *,
        packed_length: int = 1024,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
    ) -> None:
        if train is None:
            raise UsageError("ChatData has no conversations. Set train to a file of them.")
        check_val_share(val_share)
        check_at_least(1, batch_size=batch_size)
        check_at_least(2, max_length=max_length, packed_length=packed_length)
        super().__init__(tokenizer)
        self.train = train
        self.val = val
        self.val_share = val_share
        self.max_length = max_length
        self.batch_size = batch_size
        self.packing = packing
        self.shuffle = shuffle
        self.cache_dir = cache_dir
        self.packed_length = packed_length
        self.chat_template = chat_template
        self.chat_template_kwargs = chat_template_kwargs
        self._sources: list[Tokens] = []

    @functools.cached_property
    def tokenizer(self) -> Any:
        tokenizer = super().tokenizer
        return choosing.with_template(tokenizer, str(self.chat_template)) if self.chat_template else tokenizer

    def prepare_data(self) -> None:
        tokenizing = self._tokenizing()
        for source, files in self._find_files():
            folder = self._folder(files, tokenizing)
            if not cached_tokens.is_intact(folder):
                with cache.writing_to(folder):
                    if not cached_tokens.is_intact(folder):  # Another machine may have made it meanwhile.
                        records = tqdm(self._read(files), "Tokenizing", unit=" records", disable=None, leave=False)
                        added_ids = self.tokenizer.added_tokens_decoder
                        cached_tokens.write(
                            tokenizing.run(records), folder, source, added_ids, tokenizing.recipe_format > 1
                        )
            if self.trainer is None or self.trainer.world.is_main:
                self._report(source, Tokens(folder).summary, tokenizing.max_length)

    def setup(self) -> None:
        tokenizing = self._tokenizing()
        self._sources = [Tokens(self._folder(files, tokenizing)) for _, files in self._find_files()]
        train = self._sources[0]
        val = self._sources[-1]
        if self.val:
            train_indices = np.arange(len(train))
            val_indices = np.arange(len(val))
        else:
            is_held_out = self._hold_out(train)
            train_indices = np.flatnonzero(~is_held_out)
            val_indices = np.flatnonzero(is_held_out)
        if not len(train_indices):
            raise UsageError(
                f"{self.train} has too few different records, and val_share leaves none to train on. Add records, or "
                "set val_share to 0."
            )
        self.packed_length_in_use = tokenizing.max_length or self.packed_length
        if tokenizing.recipe_format > 1:
            self.packed_length_in_use = min(self.packed_length_in_use, self.packed_length)
        self.train_set = self._sequences(train, train_indices)
        self.val_set = self._sequences(val, val_indices)
        if self.trainer and self.trainer.fitting and not self.trainer.step:
            span = train.span(train_indices[0])
            ids = train.tokens[span].tolist()
            text = showing.mark_trained(self.tokenizer, ids, train.has_loss[span].tolist(), _CHARACTERS_TO_SHOW)
            if not self.val:
                self._say(f"{len(val_indices):,} of {len(train):,} sequences are held out for validation (val_share).")
            title = f"{self._first_shown}, as the model sees it."
            self._say(f"{title} {showing.LEGEND} dtrainer preview shows more.\n{text}")

    def train_dataloader(self) -> DataLoader[Any]:
        return DataLoader(self.train_set, self.batch_size, shuffle=self.shuffle, collate_fn=self._collate)

    def val_dataloader(self) -> DataLoader[Any] | None:
        return DataLoader(self.val_set, self.batch_size, collate_fn=self._collate) if len(self.val_set) else None

    def used_ids(self) -> Collection[int]:
        return sorted({each for source in self._sources for each in source.summary.added_ids})

    def stop_ids(self) -> Collection[int]:
        return sorted({each for source in self._sources for each in source.summary.stop_ids})

    def template_arguments(self) -> dict[str, Any] | None:
        switches = {name: True for source in self._sources for name in source.summary.switches}
        return switches | (self.chat_template_kwargs or {})

    def packing_in_use(self) -> Packing | None:
        return Packing("packing", self.batch_size, self.packed_length_in_use) if self.packing else None

    def most_tokens(self, is_padded: bool) -> int:
        return most_tokens_in_a_batch(self.train_set.lengths(), self.batch_size, is_padded)

    def preview(self, count: int) -> Iterator[str]:
        """Yield the first records of `train` as text, for `dtrainer preview`."""
        tokenizing = self._tokenizing()
        yield showing.LEGEND
        _, files = self._find_files()[0]
        has_usable = False
        for record in itertools.islice(self._read(files), count):
            outcome = tokenizing.outcome(record)
            if outcome.encoded is None:
                yield f"Left out: {outcome.reason}"
                continue
            has_usable = True
            for number, (ids, has_loss) in enumerate(outcome.encoded.sequences, 1):
                part = self._name_of_part(number, outcome.encoded)
                sizes = f"{len(ids):,} tokens, {sum(has_loss):,} with a loss"
                title = f"{record.place.rstrip(',')}{part}: {sizes}{', truncated' if outcome.is_truncated else ''}"
                yield f"{title}\n{showing.mark_trained(self.tokenizer, ids, has_loss)}"
        if not has_usable:
            raise UsageError(f"None of the first records of {self.train} can be trained on. The reasons are above.")

    def _name_of_part(self, number: int, record: EncodedRecord) -> str:
        return f", sequence {number} of {len(record.sequences)}" if len(record.sequences) > 1 else ""

    def _tokenizing(self) -> Tokenizing:
        version = recipe_format.of(self)
        if version == 1 and (self.chat_template or self.chat_template_kwargs):
            raise UsageError(
                "This run began with a release that had no chat_template or chat_template_kwargs, and it keeps its "
                "tokens. Leave them out, or choose a new run_dir."
            )
        choosing.check_arguments(self.tokenizer, self.chat_template_kwargs or {})
        date = datetime.date.today() if self.trainer is None else self.trainer.start_date
        max_length = (self.max_length or format_1.MAX_LENGTH) if version == 1 else self._max_length()
        return self._tokenizing_class(self.tokenizer, self.chat_template_kwargs or {}, date, max_length, version)

    def _max_length(self) -> int | None:
        model = self._model()
        if hasattr(model, "max_positions"):
            limit = model.max_positions
        else:
            limit = self.tokenizer.model_max_length if self.tokenizer.model_max_length < _NO_LIMIT else None
        if self.max_length and limit and self.max_length > limit:
            raise UsageError(f"max_length is {self.max_length}; expected from 2 to {limit}, the limit of the model.")
        return self.max_length or limit

    def _find_files(self) -> list[tuple[str, list[Path]]]:
        """Return the files of `train` and, if it is given, of `val`."""
        version = recipe_format.of(self)
        found = [(self.train, find_files(self.train, version, without=self.val))]
        return [*found, (self.val, find_files(self.val, version))] if self.val else found

    def _read(self, files: list[Path]) -> Iterator[Record]:
        read = format_1_sources.read_records if recipe_format.of(self) == 1 else read_records
        return (record for file in files for record in read(file))

    def _folder(self, files: list[Path], tokenizing: Tokenizing) -> Path:
        return cache.folder_for(self.cache_dir, "chat", files, self.tokenizer, *tokenizing.settings())

    def _hold_out(self, tokens: Tokens) -> np.ndarray:
        if recipe_format.of(self) == 1:
            return np.arange(len(tokens)) >= len(tokens) - math.ceil(self.val_share * len(tokens))
        return held_out.choose(np.asarray(tokens.hashes), self.val_share)

    def _report(self, source: str, summary: Summary, max_length: int | None) -> None:
        lines = [f"{source}: {summary.records:,} records."]
        if summary.split:
            lines.append(f"{summary.split:,} became several sequences, since the template rewrites earlier turns.")
        for name, count in summary.switches.items():
            lines.append(f"{count:,} have reasoning, so they get {name}=true. Pass that at inference too.")
        if summary.truncated:
            lines.append(f"{summary.truncated:,} were truncated to {max_length:,} tokens.")
        if summary.left_out:
            lines.append(f"{summary.left_out:,} were left out. The first: {summary.first_reason}")
        if summary.truncated or summary.left_out:
            warnings.warn(" ".join(lines), stacklevel=2)
        else:
            self._say(" ".join(lines))

    def _sequences(self, tokens: Tokens, indices: np.ndarray) -> Any:
        if not self.packing:
            return _Sequences(tokens, indices[:, None])
        groups = pack(np.diff(tokens.offsets)[indices].tolist(), self.packed_length_in_use)
        return _Sequences(tokens, [indices[group].tolist() for group in groups])


class _Sequences(Dataset[dict[str, Tensor]]):
    """Each sequence is a group of conversations, one after the other."""

    def __init__(self, tokens: Tokens, groups: Any) -> None:
        self._tokens = tokens
        self._groups = groups
        self._hashes = tokens.hashes[[group[0] for group in groups]]
        """A resume inside an epoch compares a dataset's arrays, to notice other data."""

    def __len__(self) -> int:
        return len(self._groups)

    def lengths(self) -> np.ndarray:
        of_conversations = np.diff(self._tokens.offsets)
        if isinstance(self._groups, np.ndarray):
            return of_conversations[self._groups].sum(1)
        return np.array([of_conversations[group].sum() for group in self._groups])

    def __getitem__(self, index: int) -> dict[str, Tensor]:
        parts = [self._conversation(each) for each in self._groups[index]]
        return {name: torch.cat([part[name] for part in parts]) for name in parts[0]}

    def _conversation(self, index: int) -> dict[str, Tensor]:
        span = self._tokens.span(index)
        return as_row(self._tokens.tokens[span], self._tokens.has_loss[span])
