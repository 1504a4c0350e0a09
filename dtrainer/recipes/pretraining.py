"""Pre-trains a causal language model on a mixture of text corpora.

dtrainer --model dtrainer.recipes.pretraining.LanguageModel --model.name openai-community/gpt2 \\
    --data dtrainer.recipes.pretraining.Corpus --data.tokenizer openai-community/gpt2 \\
    --data.sources corpus.jsonl --data.tokens 1e9 --trainer.run_dir runs/pretrain
"""

from __future__ import annotations

import functools
import math
import random
import sys
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader
from tqdm import tqdm

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.causal_lm import NextTokenModule
from dtrainer.recipes.hf import cache, flops, loading, token_shards
from dtrainer.recipes.hf.mixture import Mixture, Sequences
from dtrainer.recipes.hf.optimization import AdamWSettings, ScheduleName, matrices
from dtrainer.recipes.hf.records import find_files
from dtrainer.recipes.hf.saving import SavePretrained
from dtrainer.recipes.hf.token_shards import TokenShards

__all__ = ["Corpus", "LanguageModel"]

_MAX_VAL_SHARE = 0.05


class LanguageModel(NextTokenModule):
    """A causal language model that is built from a transformers config, and trained with AdamW.

    Args:
        name: A config.json, a folder that has one, or a model on the Hugging Face Hub.
        config: Changes to that configuration, such as {"num_hidden_layers": 4}.
        pretrained: Start from the weights of name, and not from random ones.
        lr: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak. Below 1, a fraction of all.
        decay_steps: With "wsd", the number of last steps over which it falls to zero. Below 1, a fraction of all.
        schedule: "wsd" is warmup, stable and decay. The others decay during the whole run, or not at all.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
        betas: AdamW's betas.
        gradient_checkpointing: Compute each layer's activations again in the backward pass, to save their memory.
        peak_tflops: One device's peak speed, for the MFU. It is known for common GPUs in bf16 and fp16.
    """

    def __init__(
        self,
        name: str,
        config: dict[str, Any] | None = None,
        pretrained: bool = False,
        lr: float = 6e-4,
        warmup_steps: int | float = 100,
        decay_steps: int | float = 0.1,
        schedule: ScheduleName = "wsd",
        weight_decay: float = 0.1,
        betas: tuple[float, float] = (0.9, 0.95),
        gradient_checkpointing: bool = False,
        peak_tflops: float | None = None,
    ) -> None:
        super().__init__()
        loading.check_at_least(0, peak_tflops=peak_tflops)
        self.settings = AdamWSettings(lr, weight_decay, schedule, warmup_steps, decay_steps, betas)
        self.peak_tflops = peak_tflops
        self._name = name
        self._changes = config or {}
        self._is_pretrained = pretrained
        build = loading.load_causal_lm if pretrained else loading.new_causal_lm
        self._set_net(build(name, torch.float32, self._changes), gradient_checkpointing)
        self._counter = CountTokens()
        self.own_callbacks = [SavePretrained(), self._counter]

    @functools.cached_property
    def tokenizer(self) -> Any:
        """The data's tokenizer once a call of the trainer has one. Until then, that of `name` or None."""
        return loading.find_tokenizer(self._name)

    def on_data_ready(self) -> None:
        if isinstance(corpus := self._data(), Corpus):
            self._check_length(corpus.sequence_length)
        if self._is_pretrained and self._known_tokens is None and self.tokenizer is not None:
            self._known_tokens = self.tokenizer.get_vocab()
        super().on_data_ready()
        # A saved configuration has the load-balancing loss off, since it is meant for inference.
        has_router_loss = bool(getattr(self.net.config.get_text_config(), "router_aux_loss_coef", None))
        is_chosen = "output_router_logits" in self._changes
        self._balances_experts = has_router_loss and not is_chosen and not self._is_format_1

    def configure_optimizers(self) -> list[Any]:
        self._check_attention()
        if isinstance(corpus := self.trainer.datamodule, Corpus):
            version = str(self.trainer.data_version)
            self._counter.data = {"length": corpus.sequence_length, "mixture": corpus.mixture, "version": version}
        return self.settings.build(self, matrices(self))

    def _check_length(self, sequence_length: int) -> None:
        if sequence_length > (self.max_positions or sequence_length):
            raise UsageError(
                f"sequence_length is {sequence_length}, and the model has {self.max_positions} positions. Lower it, or "
                "raise max_position_embeddings in config."
            )

    def _add_tokens(self, ids: Collection[int], rows: int) -> None:
        if "vocab_size" in self._changes:
            raise UsageError(
                f"The model's vocab_size is {self._changes['vocab_size']}, and the tokenizer needs {rows}. Raise it, "
                "or leave it out of config."
            )
        super()._add_tokens(ids, rows)


class CountTokens(dt.Callback):
    """Adds the tokens so far, their speed and the MFU to the rows, and refuses a resume that would miscount them."""

    def __init__(self) -> None:
        self.data: dict[str, Any] = {}
        """Describes this launch's `Corpus`. With any other data it is empty."""

    def get_training_columns(self, trainer: Any, values: Mapping[str, float]) -> dict[str, float]:
        if not self.data:
            return {}
        model, length = trainer.model, self.data["length"]
        columns = {"tokens": trainer.samples_seen * length, "sys/tokens_per_s": values["sys/samples_per_s"] * length}
        if peak := model.peak_tflops or flops.peak_tflops(trainer.world.device, trainer.active_settings["precision"]):
            done = columns["sys/tokens_per_s"] * flops.flops_per_token(model.net, length)
            columns["sys/mfu"] = done / (peak * 1e12 * trainer.world.size)
        return columns

    def state_dict(self) -> dict[str, Any]:
        return self.data

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if not (state and (now := self.data)):
            return
        if state["length"] != now["length"]:
            raise UsageError(
                f"The run counts its tokens in sequences of {state['length']}, and sequence_length is now "
                f"{now['length']}. For another length, start a new run from its weights, with pretrained."
            )
        if state["mixture"] != now["mixture"] and state["version"] == now["version"]:
            raise UsageError(
                "The sources, their text, their weights or val_sequences are not those of the checkpoint, so its "
                "position in them means nothing. To keep the weights, the optimizer and the step, and start on the new "
                "mixture, give the trainer a new data_version (--trainer.data_version)."
            )


class Corpus(dt.DataModule):
    """Tokenizes text once into shards, and mixes sequences of equal length from them.

    Args:
        tokenizer: The name on the Hugging Face Hub, or the folder, to load the tokenizer from.
        sources: One source, or several by their names. A source is a text, JSONL or parquet file, a folder or a pattern
            of those, a dataset such as org/name:train, or a folder of shards from an earlier run.
        weights: Each source's share of the sequences, by its name. By default they are in proportion to their sizes.
        tokens: The budget. The run finishes with the step that reaches it.
        sequence_length: The number of tokens in a sequence.
        batch_size: The number of sequences in one rank's batch.
        val_sequences: How many sequences to hold out from the end of each source, up to 5% of it.
        field: The key of the text in a record.
        cache_dir: Where the shards are kept. By default in Hugging Face's cache.
    """

    def __init__(
        self,
        tokenizer: str,
        sources: dict[str, str] | str,
        weights: dict[str, float] | None = None,
        tokens: float | None = None,
        sequence_length: int = 1024,
        batch_size: int = 8,
        val_sequences: int = 256,
        field: str = "text",
        cache_dir: Path | None = None,
    ) -> None:
        loading.check_at_least(1, tokens=tokens, sequence_length=sequence_length, batch_size=batch_size)
        loading.check_at_least(0, val_sequences=val_sequences)
        self.sources = dict(sorted(sources.items())) if isinstance(sources, Mapping) else {"text": sources}
        _check_weights(weights, self.sources)
        self.tokenizer = loading.load_tokenizer(tokenizer)
        self.weights, self.sequence_length, self.batch_size = weights, sequence_length, batch_size
        self.val_sequences, self.field, self.cache_dir = val_sequences, field, cache_dir
        self.sample_budget = None if tokens is None else math.ceil(tokens / sequence_length)

    def prepare_data(self) -> None:
        for source in self.sources.values():
            files, folder = self._locate(source)
            if files and not token_shards.is_complete(folder):
                token_shards.tokenize(files, self.field, self.tokenizer, folder, str(source))

    def setup(self) -> None:
        shards = {name: self._open(source) for name, source in self.sources.items()}
        train, self.val_sets = {}, {}
        for name, tokens in shards.items():
            count = (len(tokens) - 1) // self.sequence_length
            held_out = min(self.val_sequences, math.ceil(_MAX_VAL_SHARE * count))
            if count <= held_out:
                raise UsageError(
                    f"{self.sources[name]} has only {len(tokens):,} tokens, which leaves no sequence of "
                    f"{self.sequence_length} to train on. Add text, or lower sequence_length."
                )
            train[name] = Sequences(tokens, self.sequence_length, range(count - held_out))
            self.val_sets[name] = Sequences(tokens, self.sequence_length, range(count - held_out, count))
        weights = [self.weights[name] if self.weights else len(train[name]) for name in shards]
        shares = [weight / sum(weights) for weight in weights]
        self.mixture = [
            [shards[name].checksum, len(train[name]), round(share, 12)]
            for name, share in zip(shards, shares, strict=True)
        ]
        """Everything that decides the order, besides the seed."""
        # The trainer has seeded `random` from the run's seed.
        seed = f"{random.getrandbits(64)}/{self.trainer and self.trainer.data_version}"
        self.train_set = Mixture(list(train.values()), shares, seed)
        self._report(shards, shares)

    def train_dataloader(self) -> DataLoader[Tensor]:
        trainer: Any = self.trainer
        if trainer and not (self.sample_budget or trainer.max_steps or trainer.max_time or trainer.fast_dev_run):
            raise UsageError("The mixture is one endless epoch, so max_epochs cannot end the run. Set tokens.")
        if trainer and trainer.limit_train_batches is not None:
            raise UsageError("With limit_train_batches, the same batches would fill the budget. Set max_steps instead.")
        return DataLoader(self.train_set, self.batch_size, collate_fn=collate)

    def val_dataloader(self) -> Any:
        loaders = {name: DataLoader(each, self.batch_size, collate_fn=collate) for name, each in self.val_sets.items()}
        if not self.val_sequences:
            return None
        return loaders if len(loaders) > 1 else next(iter(loaders.values()))

    def _locate(self, source: str) -> tuple[list[Path], Path]:
        """Return a source's files of text, and the folder of its shards. A folder of shards has no such files."""
        if ((folder := Path(source).expanduser()) / token_shards.INDEX).exists():
            return [], folder
        files = find_files(source)
        return files, cache.folder_for(self.cache_dir, "text", files, self.tokenizer, self.field)

    def _open(self, source: str) -> TokenShards:
        shards = TokenShards(self._locate(source)[1])
        if shards.vocabulary != token_shards.vocabulary_checksum(self.tokenizer):
            raise UsageError(f"{source} was made with another tokenizer than {self.tokenizer.name_or_path}.")
        return shards

    def _report(self, shards: dict[str, TokenShards], shares: list[float]) -> None:
        trainer: Any = self.trainer
        if not (trainer and trainer.fitting and trainer.world.is_main and trainer.progress):
            return
        for (name, tokens), share in zip(shards.items(), shares, strict=True):
            budget = (self.sample_budget or 0) * self.sequence_length
            passes = f", {share * budget / len(tokens):.2g} passes" if budget else ""
            size = tqdm.format_sizeof(len(tokens))
            print(
                f"{name}: {size} tokens, {share:.1%} of the mixture{passes}. Shards: {tokens.folder}", file=sys.stderr
            )


def collate(sequences: list[Tensor]) -> dict[str, Tensor]:
    """`shift_labels` lets the last position predict a token too. A model that does not know it uses `labels`."""
    tokens = torch.stack(sequences)
    inputs = tokens[:, :-1].contiguous()
    return {"input_ids": inputs, "labels": inputs, "shift_labels": tokens[:, 1:].contiguous()}


def _check_weights(weights: dict[str, float] | None, sources: dict[str, str]) -> None:
    if not sources:
        raise UsageError("sources is empty; expected a file, or names with files, such as {web: web.jsonl}.")
    if weights is None:
        return
    if weights.keys() != sources.keys():
        raise UsageError(f"weights has the names {sorted(weights)}; expected those of sources, {list(sources)}.")
    loading.check_at_least(0, **{f"The weight of {name}": weight for name, weight in weights.items()})
    if not any(weights.values()):
        raise UsageError("All weights are 0; expected at least one source to train on.")
