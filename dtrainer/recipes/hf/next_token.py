"""The module that fine-tuning and pre-training share."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal

import torch
from torch import Tensor

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes import throughput
from dtrainer.recipes.head_loss import HeadShape
from dtrainer.recipes.hf import (
    IGNORE_INDEX,
    attention_checks,
    fast_path,
    flat_batches,
    flops,
    generation,
    loss,
    memory,
    nets,
    saving,
    tracing,
    vocabulary,
    writing,
)
from dtrainer.recipes.hf.chat.batches import as_row, collate_conversations
from dtrainer.recipes.hf.generation import Answers, Prompt, Prompting
from dtrainer.recipes.hf.loss import Losses, LossPath
from dtrainer.recipes.hf.memory import CheckpointIfNeeded
from dtrainer.recipes.hf.optimization import OptimizerName
from dtrainer.recipes.hf.samples import LogSamples
from dtrainer.recipes.hf.tokenized_data import TokenizedData

Batch = dict[str, Tensor]


class NextTokenModule(dt.Module):
    """Trains the transformers model `net` to predict the next token, fits it to the data's tokenizer, and saves it."""

    preferred_precision = "bf16"
    prefers_master_weights = True
    prefers_cuda_graphs = True
    prefers_compile = True
    splits_tokens = True
    defaults_of_format_1: ClassVar = {"gradient_checkpointing": False, "base_dtype": "fp32"}

    net: Any
    tokenizer: Any
    optimizer: OptimizerName

    _is_pretrained = True
    _known_tokens: Mapping[str, int] | None = None
    """The vocabulary that the weights were trained with, if that is known."""
    _balances_experts = False
    """Whether to ask for the load-balancing loss, although the model's configuration does not."""
    _is_format_1 = False
    """Whether the run keeps the rules of recipe format 1, which `docs/formats.md` lists."""
    _is_checked = False
    _has_seen_data = False
    _is_trained = False
    _trace = tracing.Trace()
    _path: LossPath | None = None
    _flops: flops.Flops | None = None
    _prompting: Prompting | None = None

    def _set_net(self, net: Any, gradient_checkpointing: bool | Literal["auto"]) -> None:
        self.net = net.train()  # `from_pretrained` returns a model in eval mode.
        self._trace = tracing.trace(net)
        self.may_skip_parameters = not self._trace.uses_all_weights or nets.has_layerdrop(net.config)
        self._new_tokens: set[int] = set()
        self._checkpointing = CheckpointIfNeeded(gradient_checkpointing)
        if gradient_checkpointing is True:
            nets.checkpoint_activations(net)

    def _recipe_callbacks(self, samples: int | list[str], sample_tokens: int) -> list[dt.Callback]:
        log_samples = LogSamples(samples, sample_tokens)
        return [fast_path.ChooseLossPath(), self._checkpointing, throughput.Throughput(), log_samples]

    @property
    def max_positions(self) -> int | None:
        """The number of tokens in the longest sequence that the model takes, or None if it states no limit."""
        return nets.max_positions(self.net)

    # The tokenizer

    def on_data_ready(self) -> None:
        self._is_format_1 = self.trainer.recipe_format == 1
        self._is_checked = False
        self._has_seen_data = True
        self._is_trained |= self.trainer.fitting
        self._path = None
        self._check_context_parallel()
        data = self._data()
        if isinstance(data, TokenizedData):
            is_only_evaluated = self._is_trained and not self.trainer.fitting
            if is_only_evaluated and vocabulary.has_same_ids(data.tokenizer, self.tokenizer):
                return  # The model keeps the template that it was trained with.
            self._adopt_tokenizer(data.tokenizer)
            self._prompting = Prompting(self.tokenizer, data.template_arguments(), self.trainer.start_date)
        elif not self._is_pretrained or self.tokenizer is None:
            return  # Nothing says which tokenizer has made the batches.
        if not self._is_format_1:
            self._fit_to_tokenizer(data)
        stop_ids = data.stop_ids() if isinstance(data, TokenizedData) else ()
        vocabulary.follow_special_ids(nets.base_of(self.net), self.tokenizer, stop_ids, self._has_own_vocabulary())

    def _check_context_parallel(self) -> None:
        world = self.trainer.world
        if world.context.size == 1:
            return
        if self._is_format_1 or self._head_shape() is None:
            reason = "its run has recipe format 1" if self._is_format_1 else "its loss needs all of its logits"
            fast_path.refuse_context_parallel(reason)
        heads = getattr(self.net.config.get_text_config(), "num_attention_heads", None) or 1
        own_heads = heads // world.tensor.size
        if own_heads % world.context.size and heads % world.tensor.size == 0:
            sizes = ", ".join(str(size) for size in range(1, own_heads + 1) if own_heads % size == 0)
            whose = "that tensor_parallel leaves to each rank" if world.tensor.size > 1 else "of the model"
            raise UsageError(
                f"context_parallel is {world.context.size}, which does not divide the {own_heads} heads {whose}. "
                f"These sizes do: {sizes}."
            )

    def _has_own_vocabulary(self) -> bool:
        """Return whether the ids in the model's configurations mean the same tokens in the tokenizer."""
        if not self._is_pretrained or self._known_tokens is None:
            return self._is_pretrained
        moved = vocabulary.changed_ids(self.tokenizer, self._known_tokens) & set(self._known_tokens.values())
        return not moved.difference(self.tokenizer.added_tokens_decoder)

    def _data(self) -> Any:
        return self.trainer.datamodule or self.own_datamodule

    def _adopt_tokenizer(self, tokenizer: Any) -> None:
        self.tokenizer = tokenizer

    def _fit_to_tokenizer(self, data: Any) -> None:
        if new_tokens := self._find_new_tokens(data) - self._new_tokens:
            if nets.is_sharded(self):
                raise UsageError(
                    "The tokenizer has new tokens, and FSDP has already sharded the model. Build it again."
                )
            rows = vocabulary.count_rows(self.net)
            self._add_tokens(new_tokens, vocabulary.size_of(self.tokenizer) if max(new_tokens) >= rows else rows)
            self._new_tokens |= new_tokens

        # The row of `padding_idx` gets no gradient, and in this vocabulary it may be that of an ordinary token.
        embedding = self.net.get_input_embeddings()
        padding_idx = getattr(embedding, "padding_idx", None)
        if not self._is_pretrained and padding_idx not in (None, self.tokenizer.pad_token_id):
            embedding.padding_idx = None
            self._initialize_rows(embedding.weight, slice(padding_idx, padding_idx + 1))

    def _find_new_tokens(self, data: Any) -> set[int]:
        """Return the ids that the model has no row for, or whose rows it has trained for no token or for another."""
        rows = vocabulary.count_rows(self.net)
        without_row = {number for number in self.tokenizer.get_vocab().values() if number >= rows}
        if without_row:  # A model for text alone may come with a tokenizer that has a special token for images.
            used = data.used_ids() if isinstance(data, TokenizedData) else ()
            without_row -= vocabulary.special_ids(self.tokenizer).difference(used)
        if self._known_tokens is None:
            return without_row
        return without_row | vocabulary.changed_ids(self.tokenizer, self._known_tokens)

    def _add_tokens(self, ids: Collection[int], rows: int) -> None:
        """Make the model learn these tokens, and give it so many rows."""
        before = vocabulary.count_rows(self.net)
        if rows == before:
            return
        vocabulary.add_rows(self.net, rows)
        for weight in dict.fromkeys(layer.weight for layer in vocabulary.token_layers(self.net)):
            self._initialize_rows(weight, slice(before, rows))

    @torch.no_grad()
    def _initialize_rows(self, weight: Tensor, rows: slice) -> None:
        if self._is_pretrained:
            weight[rows] = vocabulary.mean_row(weight, rows.start)
        else:
            weight[rows].normal_(std=getattr(self.net.config.get_text_config(), "initializer_range", None) or 0.02)

    # The steps

    def forward(self, **inputs: Any) -> Any:
        return self.net(**inputs)

    def batch_weight(self, batch: Batch) -> int:
        """Return the number of tokens that the batch's loss averages over.

        The trainer weights each batch by this, so a step's loss is the mean over all of its tokens.
        """
        return int((flat_batches.next_tokens(batch) != IGNORE_INDEX).sum())

    def before_transfer(self, batch: Batch) -> Batch:
        """Turn a padded or packed batch into one row, if the model takes that."""
        return self._path.prepare(batch) if self._path and self._takes_flat_batches() else batch

    def training_step(self, batch: Batch) -> Tensor:
        losses = self._losses(batch)
        self.log("token_accuracy", losses.accuracy, weight=losses.tokens)
        if self._flops:
            self._flops.log(self, batch, losses.tokens)
        return losses.loss

    def on_validation_start(self) -> None:
        self._check_attention()
        if not self.trainer.fitting:
            self.choose_loss_path()

    def validation_step(self, batch: Batch) -> None:
        losses = self._losses(batch)
        self.log("val_loss", losses.loss)
        if self._has_auxiliary_loss() and not self._is_format_1:
            self.log("val_cross_entropy", losses.cross_entropy, weight=losses.tokens)
        self.log("val_token_accuracy", losses.accuracy, weight=losses.tokens)

    def on_validation_end(self) -> None:
        # This uses the mean over all tokens, because a mean of each batch's perplexity would depend on the batch size.
        metrics = self.trainer.metrics
        has_own_column = self._has_auxiliary_loss() and "val_cross_entropy" in metrics
        cross_entropy = metrics["val_cross_entropy" if has_own_column else "val_loss"]
        self.log("val_perplexity", torch.tensor(cross_entropy, dtype=torch.float64).exp())

    # For an objective of one's own

    @property
    def prompting(self) -> Prompting:
        """Tokenizes as the data does. With other data than the recipes', the model chats if it has a template."""
        if self._prompting is None or self._prompting.tokenizer is not self.tokenizer:
            self._prompting = Prompting.for_tokenizer(self.tokenizer)
        return self._prompting

    def encode(self, conversations: Sequence[Any]) -> Batch:
        """Return a batch for `log_probabilities`. Each conversation is a list of messages, or a chat record."""
        rows = []
        for number, each in enumerate(conversations, 1):
            fields = each if isinstance(each, Mapping) else {"messages": each}
            rows.append([as_row(*one) for one in self.prompting.encode_record(fields, f"Conversation {number}")])
        return collate_conversations(rows)

    def log_probabilities(self, batch: Batch) -> Tensor:
        """Return the sum of the log-probabilities of each conversation's labels, with gradients, in float64.

        Args:
            batch: From `encode` or `generate`, or else `input_ids` and `labels` with a conversation in each row.
        """
        return self._score(batch).log_probabilities

    def generate(self, prompts: Sequence[Prompt], **options: Any) -> Answers:
        """Answer each prompt, without dropout or gradients. Under FSDP, every rank must call this.

        Args:
            prompts: Each is a user's text, or a list of messages.
            options: Those of transformers' `generate`. `max_new_tokens` is 256 by default.
        """
        if isinstance(prompts, str) or not prompts:
            raise UsageError(f"generate got {prompts!r:.40}; expected a list of prompts.")
        return self.generate_from_ids([self.prompting.encode_prompt(each) for each in prompts], **options)

    def generate_from_ids(self, prompts: Sequence[list[int]], **options: Any) -> Answers:
        answer = functools.partial(generation.answer, self.net, self.tokenizer, prompts, self.device, **options)
        with attention_checks.evaluating(self):
            if nets.is_sharded(self):
                return attention_checks.in_forward(self, functools.partial(answer, synced_gpus=True))
            return answer()

    def _score(self, batch: Batch) -> loss.Scores:
        path = self._path or self._unchecked_path()
        if "label_counts" not in batch:
            batch = {**batch, "label_counts": (flat_batches.next_tokens(batch) != IGNORE_INDEX).sum(1)}
        return path.score(self.net, flat_batches.moved(path.prepare(batch), self.device))

    # The way to the loss

    def choose_loss_path(self) -> None:
        """Every rank must call this, once the model has its weights. It chooses once in each call of the trainer."""
        if self._path:
            return
        self._flops = flops.Flops(self.net)
        own, head = self._own_path(), self._head_shape()
        if head is None or self._is_format_1:
            self._path = self._unchecked_path()
            return
        self._path = fast_path.choose(self, own, head, may_flatten=True)

    def _takes_flat_batches(self) -> bool:
        return not fast_path.has_own_steps(self, NextTokenModule)

    def fits_without_checkpointing(self) -> bool:
        """After `choose_loss_path`, on a GPU. It is taken to fit if the data does not know its batches."""
        path, data = self._path, self._data()
        if path is None or self._is_format_1:
            return True
        is_padded = path.attention is None or not self._takes_flat_batches()
        tokens = data.most_tokens(is_padded) if isinstance(data, TokenizedData) else None
        return tokens is None or memory.fits(self, tokens, self.optimizer, makes_all_logits=path.head is None)

    def _losses(self, batch: Batch) -> Losses:
        path = self._path or self._unchecked_path()
        if path.context_ranks:  # A subclass's own step gets the loader's batch.
            batch = flat_batches.moved(path.prepare(batch), self.device)
        return path(self.net, batch)

    def _unchecked_path(self) -> LossPath:
        """The trace alone shows that this one is right."""
        own = self._own_path()
        return dataclasses.replace(own, head=self._head_shape()) if own.auxiliary is None else own

    def _own_path(self) -> LossPath:
        # As an argument it stays out of the saved configuration, where it would slow down generation.
        options = {"output_router_logits": True} if self._balances_experts else {}
        return LossPath(auxiliary=options if self._has_auxiliary_loss() else None, masks_padding=not self._is_format_1)

    def _head_shape(self) -> HeadShape | None:
        return None if loss.needs_all_logits(self.net) else self._trace.head

    def _has_auxiliary_loss(self) -> bool:
        if self._is_format_1:
            return bool(getattr(self.net.config, "output_router_logits", False))
        return self._balances_experts or loss.has_auxiliary_loss(self.net.config)

    def _check_attention(self) -> None:
        """Every rank must call this, with the model on its device. It checks once in each call of the trainer."""
        if self._is_checked or self._is_format_1:
            return
        self._is_checked = True
        attention_checks.check_is_causal(self)
        data = self._data()
        if isinstance(data, TokenizedData) and (packing := data.packing_in_use()):
            attention_checks.check_keeps_apart(self, packing)
        if self.trainer.world.context.size > 1:  # Also where no callback runs, as in `estimate`.
            self.choose_loss_path()

    def save_pretrained(self, folder: str | Path, checkpoint: str | Path | None = None) -> None:
        """Write the model, or with LoRA its adapter, and the tokenizer to `folder`, for `from_pretrained`.

        Args:
            folder: Where to write.
            checkpoint: A checkpoint or a run folder, whose weights are written in the place of the model's own. A model
                that FSDP has sharded needs this, since no rank has its weights.
        """
        if checkpoint is None or self._has_seen_data:
            writing.save_net_and_tokenizer(self, Path(folder), checkpoint)
        else:
            saving.save_as_trained(self, Path(folder), checkpoint)
