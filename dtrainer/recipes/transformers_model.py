"""Trains any transformers model that returns a loss, as the Hugging Face Trainer would."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer import _compat
from dtrainer.errors import UsageError, UsageTypeError
from dtrainer.recipes import throughput
from dtrainer.recipes.head_loss import HeadShape
from dtrainer.recipes.hf import (
    IGNORE_INDEX,
    fast_path,
    flat_batches,
    flops,
    loss,
    nets,
    predicting,
    saving,
    tracing,
    vocabulary,
    writing,
)
from dtrainer.recipes.hf.loss import LossPath
from dtrainer.recipes.hf.optimization import AdamWSettings, OptimizerName, ScheduleName, all_but_biases_and_norms

import transformers  # isort: skip  # After the recipe's own imports, which say how to install it.

__all__ = ["TransformersModel"]

_KEYS_OF_TEXT = {"input_ids", "labels", "attention_mask", "position_ids"}


class TransformersModel(dt.Module):
    """Wraps a transformers model, or a peft model around one. It is saved to `run_dir/pretrained` when the run ends.

    Args:
        net: Its `forward` takes a batch as keywords, and returns a loss.
        tokenizer: A tokenizer or a processor. It is saved with the model, and a tokenizer pads `dataloader`'s batches.
        lr: The peak learning rate of AdamW.
        warmup_steps: The number of steps over which the learning rate rises to its peak. Below 1, a fraction of all.
        weight_decay: AdamW's weight decay. It does not apply to biases or norms.
        schedule: How the learning rate falls to zero after the warmup. "wsd" does so in the last tenth of the run.
        compute_metrics: Gets an `EvalPrediction` of all validation or test samples, and returns a dict of numbers.
        preprocess_logits_for_metrics: Gets each batch's logits and labels, and returns what `compute_metrics` needs.
        optimizer: "adamw_8bit" keeps AdamW's state in 8 bits. "muon" uses Muon for the blocks' matrices.
        predict_with_generate: The predictions are generated ids, for `compute_metrics` and from `trainer.predict`.
        generation_options: Arguments of transformers' `generate`, such as {"num_beams": 4}.
    """

    preferred_precision = "bf16"
    prefers_cuda_graphs = True

    def __init__(
        self,
        net: torch.nn.Module,
        tokenizer: Any = None,
        *,
        lr: float = 5e-5,
        warmup_steps: int | float = 0,
        weight_decay: float = 0.0,
        schedule: ScheduleName = "linear",
        compute_metrics: Callable[[Any], Mapping[str, Any]] | None = None,
        preprocess_logits_for_metrics: Callable[[Any, Any], Any] | None = None,
        optimizer: OptimizerName = "adamw",
        predict_with_generate: bool = False,
        generation_options: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        inner = nets.base_of(net)
        if not isinstance(inner, transformers.PreTrainedModel):
            raise UsageTypeError(f"net is a {type(net).__name__}; expected a model of transformers, or of peft.")
        if predict_with_generate and not inner.can_generate():
            raise UsageError(
                f"predict_with_generate is set, and a {type(inner).__name__} cannot generate. Leave it out."
            )
        if generation_options and not predict_with_generate:
            raise UsageError("generation_options has no effect without predict_with_generate. Set that too.")
        self.predict_with_generate = predict_with_generate
        self.generation_options = generation_options or {}
        self.net: Any = net.train()  # `from_pretrained` returns a model in eval mode.
        self.tokenizer, self.compute_metrics = tokenizer, compute_metrics
        self.preprocess_logits_for_metrics = preprocess_logits_for_metrics
        self.settings = AdamWSettings(lr, weight_decay, schedule, warmup_steps, optimizer=optimizer)
        self.own_callbacks = [saving.SavePretrained(), fast_path.ChooseLossPath(), throughput.Throughput()]
        self.may_skip_parameters = nets.has_layerdrop(inner.config)
        self.changed_embeddings: dict[str, Tensor] = {}
        """The frozen weights that are saved with an adapter, because they are not those of its base."""
        if nets.is_adapter(net) and _has_resized_embeddings(inner):
            self.changed_embeddings = writing.copy_embeddings(net)

        arguments = inspect.signature(inner.forward).parameters
        self._input_names = {*arguments, "label", "label_ids"}
        self._label_names = transformers.utils.find_labels(type(inner))
        self._options = {"use_cache": False} if "use_cache" in arguments else {}
        self._generates = inner.can_generate()
        self._predicts_next_token = self._generates and not inner.config.is_encoder_decoder
        self._averages_over_samples = "ForCTC" in type(inner).__name__
        self._not_predictions = {"loss", "past_key_values", *getattr(inner.config, "keys_to_ignore_at_inference", ())}
        self._head = _head_of_plain_language_model(net)
        self.prefers_compile = self.prefers_compile or self._head is not None
        self._path: LossPath | None = None
        self._flops: flops.Flops | None = None

    def dataloader(self, dataset: Any, batch_size: int = 8, collate_fn: Any = None, **options: Any) -> DataLoader[Any]:
        """Return a `DataLoader` that drops the columns that the model does not take, and then collates the rest.

        Args:
            dataset: Its samples are dicts, as those of a tokenized `datasets.Dataset` are.
            batch_size: The number of samples in one rank's batch.
            collate_fn: By default `DataCollatorWithPadding` if there is a tokenizer, else `default_data_collator`.
            options: Other arguments of `DataLoader`, such as `shuffle=True`.
        """
        if collate_fn is None:
            can_pad = isinstance(
                self.tokenizer, transformers.PreTrainedTokenizerBase | transformers.SequenceFeatureExtractor
            )
            padding = can_pad and transformers.DataCollatorWithPadding(self.tokenizer)
            collate_fn = padding or transformers.default_data_collator
        return DataLoader(dataset, batch_size, collate_fn=_Collate(self._input_names, collate_fn), **options)

    def on_data_ready(self) -> None:
        self._path = None
        tokenizer = getattr(self.tokenizer, "tokenizer", self.tokenizer)  # A processor may have one.
        if isinstance(tokenizer, transformers.PreTrainedTokenizerBase) and self.trainer.recipe_format > 1:
            vocabulary.follow_special_ids(nets.base_of(self.net), tokenizer)

    def forward(self, **inputs: Any) -> Any:
        return self.net(**inputs)

    def batch_weight(self, batch: Mapping[str, Any]) -> float:
        """Return the number of tokens that have a label, if each token has one, and else the number of samples."""
        labels = batch.get("labels")
        has_token_labels = isinstance(labels, Tensor) and labels.ndim == 2 and not labels.is_floating_point()
        if not has_token_labels or self._averages_over_samples:
            return len(next(value for value in batch.values() if isinstance(value, Tensor)))
        assert labels is not None
        return int((labels[:, int(self._predicts_next_token) :] != IGNORE_INDEX).sum())

    def choose_loss_path(self) -> None:
        """Every rank must call this. A causal language model gets the fast path of `CausalLM`, if its loss stays."""
        self._flops = flops.Flops(self.net) if self._predicts_next_token else None
        has_own_steps = fast_path.has_own_steps(self, TransformersModel, "forward")
        if self._head is None or has_own_steps or self.trainer.recipe_format == 1:
            return
        # `compute_metrics` needs the logits of each sample, so its batches must keep their shape.
        path = fast_path.choose(self, LossPath(auxiliary={}), self._head, may_flatten=self.compute_metrics is None)
        self._path = path if path.head else None

    def before_transfer(self, batch: Any) -> Any:
        return self._path.prepare(batch) if self._path and self._is_for_path(batch) else batch

    def training_step(self, batch: Mapping[str, Any]) -> Tensor:
        if self._path and self._is_for_path(batch):
            return self._run_path(self._path, batch, prefix="")
        output = self._run(batch)
        self._log_tokens(batch, self._log_accuracy(batch, output, prefix=""))
        return output.loss

    def validation_step(self, batch: Mapping[str, Any]) -> Any:
        return self._evaluate(batch, "val")

    def test_step(self, batch: Mapping[str, Any]) -> Any:
        return self._evaluate(batch, "test")

    def predict_step(self, batch: Mapping[str, Any]) -> Any:
        if self.predict_with_generate:
            return self._generate(batch)
        return self._predictions(self(**{**self._options, **batch}))

    def on_validation_end(self, outputs: Sequence[Any] = ()) -> None:
        if not (self.compute_metrics and outputs):
            return
        phases, predictions, labels = zip(*outputs, strict=True)
        if self.predict_with_generate and not self.preprocess_logits_for_metrics:
            predictions = (predicting.join(list(predictions), self._pad_id()),)
        metrics = self.compute_metrics(transformers.EvalPrediction(_concatenate(predictions), _concatenate(labels)))
        if not isinstance(metrics, Mapping):
            raise UsageTypeError(
                f'compute_metrics returned {metrics!r:.40}; expected a dict, like {{"accuracy": 0.9}}.'
            )
        self.log_dict({f"{phases[0]}_{name}": value for name, value in metrics.items()})

    def configure_optimizers(self) -> list[Any]:
        return self.settings.build(self, all_but_biases_and_norms(self))

    def save_pretrained(self, folder: str | Path, checkpoint: str | Path | None = None) -> None:
        """Write the model and the tokenizer to `folder`, from which `from_pretrained` can load them.

        Args:
            folder: Where to write.
            checkpoint: A checkpoint or a run folder, whose weights are written in the place of the model's own. A model
                that FSDP has sharded needs this, since no rank has its weights.
        """
        writing.save_net_and_tokenizer(self, Path(folder), checkpoint)

    def _run(self, batch: Mapping[str, Any]) -> Any:
        output = self(**{**self._options, **batch})
        if getattr(output, "loss", None) is None:
            labels = " and ".join(self._label_names) or "a model with a head, such as ...ForSequenceClassification"
            raise UsageError(f"The model returned no loss for a batch with {', '.join(batch)}. It needs {labels}.")
        return output

    def _is_for_path(self, batch: Mapping[str, Any]) -> bool:
        return "conversations" in batch or {"input_ids", "labels"} <= batch.keys() <= _KEYS_OF_TEXT

    def _run_path(self, path: LossPath, batch: Mapping[str, Any], prefix: str) -> Tensor:
        losses = path(self.net, batch)
        self.log(f"{prefix}token_accuracy", losses.accuracy, weight=losses.tokens)
        if not prefix:
            self._log_tokens(batch, losses.tokens)
        return losses.loss

    def _log_accuracy(self, batch: Mapping[str, Any], output: Any, prefix: str) -> Tensor | None:
        """If the model generates text, log its token accuracy, and return the number of tokens that have a loss."""
        labels, logits = batch.get("labels"), getattr(output, "logits", None)
        if not (self._generates and isinstance(labels, Tensor) and isinstance(logits, Tensor)):
            return None
        if logits.shape[:-1] != labels.shape:
            return None
        targets = flat_batches.next_tokens(batch) if self._predicts_next_token else labels
        tokens = (targets != IGNORE_INDEX).sum()
        self.log(f"{prefix}token_accuracy", (logits.argmax(-1) == targets).sum() / tokens.clamp(min=1), weight=tokens)
        return tokens

    def _log_tokens(self, batch: Mapping[str, Any], tokens_with_loss: Tensor | None) -> None:
        ids = batch.get("input_ids")
        if not (isinstance(ids, Tensor) and ids.ndim == 2):
            return
        if self._flops and tokens_with_loss is not None:
            self._flops.log(self, batch, tokens_with_loss)
        else:
            throughput.log_work(self, len(ids), flat_batches.is_token(batch).sum())

    def _evaluate(self, batch: Mapping[str, Any], phase: str) -> Any:
        if self._path and self._is_for_path(batch) and self.compute_metrics is None:
            self.log(f"{phase}_loss", self._run_path(self._path, batch, prefix=f"{phase}_"))
            return None
        output = self._run(batch)
        self.log(f"{phase}_loss", output.loss)
        self._log_accuracy(batch, output, prefix=f"{phase}_")
        if self.compute_metrics is None:
            return None
        predictions = self._generate(batch) if self.predict_with_generate else self._predictions(output)
        labels = _single_or_tuple([batch[name] for name in self._label_names if name in batch])
        if self.preprocess_logits_for_metrics:
            predictions = self.preprocess_logits_for_metrics(predictions, labels)
        return phase, predictions, labels

    def _generate(self, batch: Mapping[str, Any]) -> Tensor:
        return predicting.generate(self.net, batch, self.generation_options, self._pad_id())

    def _pad_id(self) -> int:
        base = nets.base_of(self.net)
        given = [self.generation_options.get("pad_token_id"), base.generation_config.pad_token_id]
        return next(each for each in (*given, *vocabulary.stop_ids_of(base), 0) if each is not None)

    def _predictions(self, output: Any) -> Any:
        return _single_or_tuple([value for name, value in output.items() if name not in self._not_predictions])


@dataclass
class _Collate:
    names: set[str]
    collate: Callable[[list[dict[str, Any]]], Any]

    def __call__(self, samples: list[Mapping[str, Any]]) -> Any:
        kept = [{name: value for name, value in sample.items() if name in self.names} for sample in samples]
        if not kept[0].keys() - {"label", "label_ids", "labels"}:
            raise UsageError(f"The model takes none of the columns {list(samples[0])} as input. Tokenize the dataset.")
        return self.collate(kept)


def _head_of_plain_language_model(net: Any) -> HeadShape | None:
    """Return None unless the model's loss is transformers' own for the next token, with at most ordinary LoRA."""
    inner = nets.base_of(net)
    is_unchanged = type(inner).__module__.startswith("transformers.models.") and "forward" not in vars(inner)
    if not (is_unchanged and transformers.MODEL_FOR_CAUSAL_LM_MAPPING.get(type(inner.config), None) is type(inner)):
        return None
    if nets.is_adapter(net):
        adapter = net.active_peft_config
        if adapter.peft_type != "LORA" or getattr(adapter, "alora_invocation_tokens", None):
            return None
    if _compat.has_own_loss_function(inner) or loss.needs_all_logits(net):
        return None
    return tracing.trace(inner).head


def _has_resized_embeddings(net: Any) -> bool:
    """Return whether the model has another number of tokens than the saved model that it was loaded from."""
    size = getattr(net.config.get_text_config(), "vocab_size", None)
    if not (size and net.name_or_path):
        return False
    try:
        saved = type(net.config).from_pretrained(net.name_or_path)
    except OSError:  # The base is no longer there to compare with, and saving too much loses nothing.
        return True
    return saved.get_text_config().vocab_size != size


def _single_or_tuple(values: list[Any]) -> Any:
    return values[0] if len(values) == 1 else tuple(values)


def _concatenate(batches: Sequence[Any]) -> Any:
    """Join the batches' tensors as NumPy arrays. Shorter sequences are padded with -100."""
    first = batches[0]
    if isinstance(first, Mapping):
        return {name: _concatenate([batch[name] for batch in batches]) for name in first}
    if isinstance(first, list) and first and isinstance(first[0], Mapping):  # A detection model's labels.
        return [sample for batch in batches for sample in batch]
    if isinstance(first, tuple | list):
        return tuple(_concatenate(column) for column in zip(*batches, strict=True))
    arrays = [np.atleast_1d((each.float() if each.dtype == torch.bfloat16 else each).numpy()) for each in batches]
    shape = np.max([each.shape for each in arrays], axis=0)
    paddings = ([(0, 0), *((0, size) for size in (shape - each.shape)[1:])] for each in arrays)
    return np.concatenate(
        [np.pad(each, padding, constant_values=IGNORE_INDEX) for each, padding in zip(arrays, paddings, strict=True)]
    )
