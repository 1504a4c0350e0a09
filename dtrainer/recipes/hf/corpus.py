"""The data of the pre-training recipe."""

from __future__ import annotations

import functools
import math
import random
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

from dtrainer import recipe_format
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import cache, corpus_split, documents, files, loading, token_shards
from dtrainer.recipes.hf.document_encoder import DocumentEncoder
from dtrainer.recipes.hf.format_1 import corpus as format_1
from dtrainer.recipes.hf.mixture import Mixture, Turns
from dtrainer.recipes.hf.shard_writer import ShardWriter
from dtrainer.recipes.hf.sources import find_files
from dtrainer.recipes.hf.token_shards import TokenShards
from dtrainer.recipes.hf.tokenized_data import Packing, TokenizedData


class Corpus(TokenizedData):
    """Tokenizes text once into shards, and mixes sequences of equal length from them.

    Args:
        tokenizer: A name on the Hugging Face Hub, or a folder. By default the model's tokenizer is used.
        sources: One source, or several by their names. A source is a text, JSONL, CSV or parquet file, a folder or a
            pattern of those, a dataset such as org/name:train, or a folder of shards from an earlier run.
        weights: Each source's share of the sequences, by its name. By default they are in proportion to their sizes.
        tokens: The budget. The run finishes with the step that reaches it.
        sequence_length: The number of tokens in a sequence.
        batch_size: The number of sequences in one rank's batch.
        val_sequences: How many sequences to hold out from each source, up to about 5% of it.
        field: The key of the text in a record.
        cache_dir: Where the shards are kept. By default in Hugging Face's cache.
        separate_documents: Keep attention inside each document of a sequence, and start each at position 0.
    """

    def __init__(
        self,
        tokenizer: str | None = None,
        sources: dict[str, str] | str | None = None,
        weights: dict[str, float] | None = None,
        tokens: float | None = None,
        sequence_length: int = 1024,
        batch_size: int = 8,
        val_sequences: int = 256,
        field: str = "text",
        cache_dir: Path | None = None,
        *,
        separate_documents: bool = False,
    ) -> None:
        loading.check_at_least(1, tokens=tokens, sequence_length=sequence_length, batch_size=batch_size)
        loading.check_at_least(0, val_sequences=val_sequences)
        if not sources:
            raise UsageError("sources is empty; expected a file, or names with files, such as {web: web.jsonl}.")
        self.sources = dict(sorted(sources.items())) if isinstance(sources, Mapping) else {"text": sources}
        _check_weights(weights, self.sources)
        super().__init__(tokenizer)
        self.weights = weights
        self.sequence_length = sequence_length
        self.batch_size = batch_size
        self.val_sequences = val_sequences
        self.field = field
        self.cache_dir = cache_dir
        self.separate_documents = separate_documents
        self.sample_budget = None if tokens is None else math.ceil(tokens / sequence_length)

    def prepare_data(self) -> None:
        writer = None
        for name, source in self.sources.items():
            paths, folder = self._locate(name)
            if paths and not token_shards.is_complete(folder):
                writer = writer or self._make_writer()
                writer.write(paths, folder, str(source))
            TokenShards(folder, self.cache_dir).add_checksums()

    def setup(self) -> None:
        is_format_1 = recipe_format.of(self) == 1
        shards = self._open_shards()
        if is_format_1:
            splits = [corpus_split.at_end(each, self.sequence_length, self.val_sequences) for each in shards]
        else:
            splits = corpus_split.by_hash(shards, self.sequence_length, self.val_sequences)
        self.val_sets = {name: split.val for name, split in zip(self.sources, splits, strict=True)}
        for source, tokens, split in zip(self.sources.values(), shards, splits, strict=True):
            if not split.train:
                raise UsageError(
                    f"{source} has only {len(tokens):,} tokens, which leaves no sequence of {self.sequence_length} to "
                    "train on. Add text, or lower sequence_length."
                )
        weights: list[float] = [len(split.train) for split in splits]
        if self.weights:
            weights = [self.weights[name] for name in self.sources]
        total = sum(weights)
        shares = [weight / total for weight in weights]
        self.mixture = list(map(_describe, shards, splits, shares))
        """Everything that decides the order, besides the seed."""
        # The trainer has seeded `random` from the run's seed.
        seed = f"{random.getrandbits(64)}/{self.trainer and self.trainer.data_version}"
        turns = format_1.Turns(shares) if is_format_1 else Turns(weights)
        self.train_set = Mixture([split.train for split in splits], turns, seed)
        if self.trainer and self.trainer.fitting:
            for name, tokens, share in zip(self.sources, shards, shares, strict=True):
                self._report(name, tokens, share)

    def train_dataloader(self) -> DataLoader[Tensor]:
        trainer: Any = self.trainer
        if trainer and not (self.sample_budget or trainer.max_steps or trainer.max_time or trainer.fast_dev_run):
            raise UsageError("The mixture is one endless epoch, so max_epochs cannot end the run. Set tokens.")
        if trainer and trainer.limit_train_batches is not None:
            raise UsageError("With limit_train_batches, the same batches would fill the budget. Set max_steps instead.")
        return DataLoader(self.train_set, self.batch_size, collate_fn=self._collate())

    def val_dataloader(self) -> Any:
        to_batch = self._collate()
        loaders = {name: DataLoader(each, self.batch_size, collate_fn=to_batch) for name, each in self.val_sets.items()}
        if not self.val_sequences:
            return None
        return loaders if len(loaders) > 1 else next(iter(loaders.values()))

    def packing_in_use(self) -> Packing | None:
        return Packing("separate_documents", self.batch_size, self.sequence_length) if self.separate_documents else None

    def most_tokens(self, is_padded: bool) -> int:
        return self.batch_size * self.sequence_length

    def _collate(self) -> Callable[[list[Tensor]], dict[str, Tensor]]:
        if not self.separate_documents:
            return collate
        self._check_documents_are_separated()
        encoder = DocumentEncoder(self.tokenizer)
        return functools.partial(_collate_with_positions, start=encoder.start, end=encoder.end)

    def _locate(self, name: str) -> tuple[list[Path], Path]:
        """Return a source's files of text, and the folder of its shards. A folder of shards has no such files."""
        source = self.sources[name]
        folder = Path(source).expanduser()
        if (folder / token_shards.INDEX).exists():
            return [], folder
        if recipe_format.of(self) == 1:
            paths = find_files(source, 1)
            return paths, format_1.folder_for(self.cache_dir, paths, self.tokenizer, self.field)
        paths = find_files(source, recipe_format.NEWEST, without=self._only_validated(name))
        if len(paths) > 1 or not files.is_text(paths[0]):
            self._check_documents_are_separated()
        return paths, cache.folder_for(self.cache_dir, "text", paths, self.tokenizer, self.field)

    def _only_validated(self, name: str) -> list[str]:
        """Return the sources of weight 0, whose files the source of this name must leave out."""
        if not (self.weights and self.weights[name]):
            return []
        others = [self.sources[other] for other, weight in self.weights.items() if not weight]
        return [other for other in others if not (Path(other).expanduser() / token_shards.INDEX).exists()]

    def _check_documents_are_separated(self) -> None:
        if self.tokenizer.eos_token_id is None and not self.tokenizer.num_special_tokens_to_add():
            raise UsageError(
                f"{self.tokenizer.name_or_path} has no eos_token, so nothing would mark where a document ends. Set "
                "tokenizer.eos_token, and save the tokenizer again."
            )

    def _make_writer(self) -> ShardWriter:
        if recipe_format.of(self) == 1:
            read_pieces = functools.partial(format_1.read_pieces, field=self.field)
            return ShardWriter(read_pieces, format_1.encoder_for(self.tokenizer))
        return ShardWriter(functools.partial(documents.read_pieces, field=self.field), DocumentEncoder(self.tokenizer))

    def _open_shards(self) -> list[TokenShards]:
        vocabulary = token_shards.vocabulary_checksum(self.tokenizer)
        opened = []
        for name, source in self.sources.items():
            shards = TokenShards(self._locate(name)[1], self.cache_dir)
            if shards.index["vocabulary"] != vocabulary:
                raise UsageError(f"{source} was made with another tokenizer than {self.tokenizer.name_or_path}.")
            opened.append(shards)
        return opened

    def _report(self, name: str, shards: TokenShards, share: float) -> None:
        text = f"{name}: {tqdm.format_sizeof(len(shards))} tokens, {share:.1%} of the mixture"
        if self.sample_budget:
            text += f", {share * self.sample_budget * self.sequence_length / len(shards):.2g} passes"
        if shards.index["blank"]:
            text += f", without {shards.index['blank']:,} documents that are blank or null"
        self._say(f"{text}. Shards: {shards.folder}")


def _describe(shards: TokenShards, split: corpus_split.Split, share: float) -> list[float]:
    description = [shards.index["crc32"], len(split.train), round(share, 12)]
    if split.checksum is not None:
        description.append(split.checksum)
    return description


def collate(sequences: list[Tensor]) -> dict[str, Tensor]:
    """`shift_labels` lets the last position predict a token too. A model that does not know it uses `labels`."""
    tokens = torch.stack(sequences)
    inputs = tokens[:, :-1].contiguous()
    return {"input_ids": inputs, "labels": inputs, "shift_labels": tokens[:, 1:].contiguous()}


def _collate_with_positions(sequences: list[Tensor], start: list[int], end: list[int]) -> dict[str, Tensor]:
    """`start` and `end` are the tokens around each document."""
    batch = collate(sequences)
    ids = batch["input_ids"]
    if end:
        follows_end = F.pad(ids == end[-1], (1, -1))
        begins = follows_end & ~F.pad(follows_end, (1, -1))  # With some tokenizers, that token also starts the next.
    else:
        begins = ids == start[0]
    index = torch.arange(ids.shape[1]).expand(ids.shape)
    return batch | {"position_ids": index - (index * begins).cummax(1).values}


def _check_weights(weights: dict[str, float] | None, sources: dict[str, str]) -> None:
    if weights is None:
        return
    if weights.keys() != sources.keys():
        raise UsageError(f"weights has the names {sorted(weights)}; expected those of sources, {list(sources)}.")
    loading.check_at_least(0, **{f"The weight of {name}": weight for name, weight in weights.items()})
    if not any(weights.values()):
        raise UsageError("All weights are 0; expected at least one source to train on.")
