"""Fine-tunes a Hugging Face causal language model on text or JSONL.

dtrainer --model dtrainer.recipes.causal_lm.CausalLM --model.name distilbert/distilgpt2 \\
    --data dtrainer.recipes.causal_lm.TextData --data.tokenizer distilbert/distilgpt2 \\
    --data.train train.jsonl --trainer.max_epochs 1 --trainer.run_dir runs/lm
"""

from __future__ import annotations

import json
import math
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

import dtrainer as dt
from dtrainer.errors import UsageError

try:
    import transformers
except ModuleNotFoundError as error:
    raise UsageError(
        f"This recipe needs {error.name}. Install dtrainer's hf extra: in its source folder, run pip install '.[hf]'."
    ) from None

Batch = dict[str, Tensor]

_IGNORED = -100
"""The label that Hugging Face models leave out of their loss."""
_TEXT_SUFFIXES = (".txt", ".md")
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")


class CausalLM(dt.Module):
    """A pretrained model, trained with AdamW at a rate that warms up and then falls in a line to zero.

    Args:
        name: A model on the Hugging Face Hub, or a folder from save_pretrained.
        lr: The highest learning rate.
        warmup_steps: How many steps the rate takes to get there.
        weight_decay: For matrices; biases and norms have none.
        config: Changes to the model's configuration, such as {"resid_pdrop": 0.0}.
    """

    def __init__(
        self,
        name: str,
        lr: float = 5e-5,
        warmup_steps: int = 0,
        weight_decay: float = 0.0,
        config: dict[str, Any] | None = None,
    ) -> None:
        super().__init__()
        self.lr, self.warmup_steps, self.weight_decay = lr, warmup_steps, weight_decay
        self.tokenizer = _load(transformers.AutoTokenizer, name)
        # Weights stored in half precision would round small updates away; the trainer's precision autocasts.
        self.net = _load(transformers.AutoModelForCausalLM, name, dtype=torch.float32, **(config or {})).train()
        self.own_callbacks = [SavePretrained()]

    def batch_weight(self, batch: Batch) -> int:
        """The loss is a mean over predicted tokens, and nothing predicts a sequence's first."""
        return int((batch["labels"][:, 1:] != _IGNORED).sum())

    def training_step(self, batch: Batch) -> Tensor:
        return self.net(**batch, use_cache=False).loss

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self.net(**batch, use_cache=False).loss)

    def on_validation_end(self) -> None:
        # Of the mean over all tokens: a mean of the batches' perplexities would depend on the batch size.
        self.log("val_perplexity", torch.tensor(self.trainer.metrics["val_loss"], dtype=torch.float64).exp())

    def configure_optimizers(self) -> list[Any]:
        # parameters() yields tied weights once.
        matrices = {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.weight_decay}
        others = {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0}
        optimizer = torch.optim.AdamW([matrices, others], self.lr)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, self.warmup_steps, self.trainer.total_steps)
        return [optimizer, dt.Schedule(scheduler, every="step")]

    def save_pretrained(self, folder: str | Path) -> None:
        self.net.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)


class SavePretrained(dt.Callback):
    """Leaves a finished run's model in `run_dir/pretrained`. The folder has that name only once it is whole."""

    def on_fit_end(self, trainer: Any) -> None:
        if trainer.finished and trainer.world.is_main:
            folder = Path(trainer.run_dir).expanduser() / "pretrained"
            partial = folder.with_suffix(".partial")
            trainer.model.save_pretrained(partial)
            shutil.rmtree(folder, ignore_errors=True)
            partial.rename(folder)


class TextData(dt.DataModule):
    """Documents, each ended with the end-of-text token and cut into sequences. All tokens are held in memory.

    Args:
        tokenizer: The model's name or folder.
        train: A UTF-8 file: .txt, which is one document, or .jsonl, with one on each line.
        val: A file to validate on. By default the end of train is held out.
        val_share: How much of train that is; 0 for no validation.
        field: The key of the text in a JSONL record.
        max_length: The most tokens in a sequence.
        batch_size: Sequences in a batch.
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
        self.tokenizer = _load(transformers.AutoTokenizer, tokenizer)
        if not 2 <= max_length <= self.tokenizer.model_max_length:
            most = self.tokenizer.model_max_length
            raise UsageError(f"max_length is {max_length}; expected from 2 to {most}, the most that {tokenizer} takes.")
        if not 0 <= val_share < 1:
            raise UsageError(f"val_share is {val_share}; expected a share from 0 to below 1, such as 0.05.")
        self.train, self.val, self.val_share, self.field = train, val, val_share, field
        self.max_length, self.batch_size = max_length, batch_size

    def setup(self) -> None:
        sequences = self._read_sequences(self.train)
        if self.val:
            self.train_set, self.val_set = sequences, self._read_sequences(self.val)
            return
        kept = len(sequences) - math.ceil(self.val_share * len(sequences))
        if not kept:
            raise UsageError(
                f"{self.train} makes {len(sequences)} sequences, and val_share leaves none to train on. "
                "Add text, lower max_length, or set val_share to 0."
            )
        self.train_set, self.val_set = sequences[:kept], sequences[kept:]

    def train_dataloader(self) -> DataLoader[Tensor]:
        return self._loader(self.train_set, shuffle=True)

    def val_dataloader(self) -> DataLoader[Tensor] | None:
        return self._loader(self.val_set, shuffle=False) if self.val_set else None

    def _loader(self, sequences: Any, shuffle: bool) -> DataLoader[Tensor]:
        return DataLoader(sequences, self.batch_size, shuffle=shuffle, collate_fn=pad)

    def _read_sequences(self, path: str) -> list[Tensor]:
        sequences, end = [], self.tokenizer.eos_token_id
        for document in read_documents(Path(path).expanduser(), self.field):
            # Text that spells a special token is still text.
            ids = self.tokenizer.encode(document, split_special_tokens=True, verbose=False)
            tokens = torch.tensor(ids if end is None or ids[-1:] == [end] else [*ids, end], dtype=torch.int32)
            # Neighbours share one token, so that each token after the first is predicted exactly once.
            starts = range(0, len(tokens) - 1, self.max_length - 1)
            sequences += [tokens[start : start + self.max_length] for start in starts]
        if not sequences:
            raise UsageError(f"{path} holds no text; expected at least one document.")
        return sequences


def pad(sequences: list[Tensor]) -> Batch:
    """Padding is masked and has no label, so any id will do, and the tokenizer needs no padding token."""
    labels = pad_sequence(sequences, batch_first=True, padding_value=_IGNORED).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != _IGNORED).long(), "labels": labels}


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    """The file's documents, without those that are blank."""
    suffix = path.suffix.lower()
    if suffix not in (*_TEXT_SUFFIXES, *_JSONL_SUFFIXES):
        raise UsageError(f"{path} is neither text nor JSONL by its name; expected a file ending in .txt or .jsonl.")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix in _TEXT_SUFFIXES:
                documents = iter([file.read()])
            else:
                lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                documents = (_text_of(line, field, f"Line {number} of {path}") for number, line in lines)
            yield from (document for document in documents if document.strip())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error.reason}). Save it again as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _text_of(line: str, field: str, place: str) -> str:
    try:
        record = json.loads(line)
    except json.JSONDecodeError as error:
        raise UsageError(
            f"{place}, which begins {line.strip()[:20]!r}, is not JSON ({error.msg}). "
            "Write one whole object on each line, with no array, commas or comments around them."
        ) from None
    if not isinstance(record, dict):
        raise UsageError(f'{place} is a {type(record).__name__}; expected an object, such as {{"{field}": "..."}}.')
    if field not in record:
        raise UsageError(f"{place} has the keys {list(record)}; expected {field!r}. Set field to the text's key.")
    if not isinstance(text := record[field], str):
        raise UsageError(f"{place} has {json.dumps(text):.40} under {field!r}; expected a string. Mend or remove it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(f"{place} holds {text[error.start]!r}, which is half a character. Remove it.") from None
    return text


def _load(kind: Any, name: str, **options: Any) -> Any:
    try:
        return kind.from_pretrained(name, **options)
    except OSError as error:
        raise UsageError(f"Cannot load {name!r}; expected a model's name on the Hub, or a folder. {error}") from None
