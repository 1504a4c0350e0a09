"""Fine-tunes a Hugging Face causal language model on text or JSONL.

dtrainer --model dtrainer.recipes.causal_lm.CausalLM --model.name distilbert/distilgpt2 \\
    --data dtrainer.recipes.causal_lm.TextData --data.tokenizer distilbert/distilgpt2 \\
    --data.train train.jsonl --trainer.max_epochs 1 --trainer.run_dir runs/lm
"""

from __future__ import annotations

import hashlib
import itertools
import json
import math
import shutil
import warnings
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

_IGNORE_INDEX = -100
"""The label that Hugging Face models leave out of their loss."""
_TEXT_SUFFIXES = (".txt", ".md")
_JSONL_SUFFIXES = (".jsonl", ".ndjson", ".json")
_CHECKSUM_FILE = ".dtrainer-sha256"


class CausalLM(dt.Module):
    """Fine-tunes a pretrained causal language model with AdamW, a linear warmup and a linear decay to zero.

    Args:
        name: A model on the Hugging Face Hub, or a folder from save_pretrained.
        lr: The peak learning rate.
        warmup_steps: The number of steps over which the learning rate rises to its peak.
        weight_decay: AdamW's weight decay. It applies to matrices, and not to biases or norms.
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
        self.lr = lr
        self.warmup_steps = warmup_steps
        self.weight_decay = weight_decay
        self.tokenizer = _from_pretrained(transformers.AutoTokenizer, name)
        # The weights are float32, because half precision would round small updates away. The trainer's `precision`
        # sets the autocast type. `from_pretrained` returns a model in eval mode, hence `.train()`.
        self.net = _from_pretrained(
            transformers.AutoModelForCausalLM, name, dtype=torch.float32, **(config or {})
        ).train()
        self.own_callbacks = [SavePretrained()]

    def batch_weight(self, batch: Batch) -> int:
        """Return the number of tokens that the batch's loss averages over: all but padding and each sequence's first.

        The trainer weights each batch by this, so a step's loss is the mean over all of its tokens.
        """
        return int((batch["labels"][:, 1:] != _IGNORE_INDEX).sum())

    def training_step(self, batch: Batch) -> Tensor:
        return self.net(**batch, use_cache=False).loss

    def validation_step(self, batch: Batch) -> None:
        self.log("val_loss", self.net(**batch, use_cache=False).loss)

    def on_validation_end(self) -> None:
        # This uses the loss over all tokens, because a mean of each batch's perplexity would depend on the batch size.
        self.log("val_perplexity", torch.tensor(self.trainer.metrics["val_loss"], dtype=torch.float64).exp())

    def configure_optimizers(self) -> list[Any]:
        # parameters() yields tied weights once.
        matrices = {"params": [p for p in self.parameters() if p.ndim > 1], "weight_decay": self.weight_decay}
        others = {"params": [p for p in self.parameters() if p.ndim <= 1], "weight_decay": 0.0}
        optimizer = torch.optim.AdamW([matrices, others], self.lr)
        scheduler = transformers.get_linear_schedule_with_warmup(optimizer, self.warmup_steps, self.trainer.total_steps)
        return [optimizer, dt.Schedule(scheduler, every="step")]

    def save_pretrained(self, folder: str | Path, checkpoint: str | Path | None = None) -> None:
        """Write the model and its tokenizer to `folder`, from which `from_pretrained` can load them.

        Args:
            folder: Where to write.
            checkpoint: A checkpoint or a run folder, whose weights are written in the place of the model's own. A model
                that FSDP has sharded needs this, since no rank has its weights.
        """
        if checkpoint is not None:
            self._save_from_checkpoint(Path(folder), checkpoint)
        elif _is_sharded(self):
            raise UsageError(
                "FSDP has sharded this model, so its weights must come from a checkpoint. Pass one, as in "
                'save_pretrained(folder, checkpoint="runs/lm/checkpoints/best.pt").'
            )
        else:
            self.net.save_pretrained(folder)
        self.tokenizer.save_pretrained(folder)

    def _save_from_checkpoint(self, folder: Path, source: str | Path) -> None:
        # As transformers does, this keeps a tied weight under its first name only.
        first_names = {id(tensor): name for name, tensor in reversed(self.net.state_dict(keep_vars=True).items())}
        names = {f"net.{name}": name for name in reversed(first_names.values())}
        dt.export_weights(source, folder / "model.safetensors", names=names)
        self.net.config.architectures = [type(self.net).__name__]
        self.net.config.save_pretrained(folder)
        self.net.generation_config.save_pretrained(folder)


class SavePretrained(dt.Callback):
    """Saves the model and its tokenizer to `run_dir/pretrained` when the run has finished.

    The files are written to another folder that is then renamed, so `pretrained` is never half written. An existing
    `pretrained` is deleted only if it is exactly as this callback wrote it. Otherwise it gets another name.
    """

    def on_fit_end(self, trainer: Any) -> None:
        if not (trainer.finished and trainer.world.is_main) or trainer.fast_dev_run:
            return
        folder = trainer.local_dir / "pretrained"
        partial = folder.with_name(".dtrainer-pretrained.partial")
        shutil.rmtree(partial, ignore_errors=True)
        if _is_sharded(trainer.model):
            # A finished run that was given as `resume` trains nothing, and so writes no checkpoint of its own.
            has_own_checkpoint = any(trainer.local_dir.glob("checkpoints/*"))
            source = trainer.local_dir if has_own_checkpoint else trainer.resume
            if trainer.load_best_model_at_end and (best := trainer.local_dir / "checkpoints/best.pt").exists():
                source = best
            trainer.model.save_pretrained(partial, source)
        else:
            trainer.model.save_pretrained(partial)
        (partial / _CHECKSUM_FILE).write_bytes(_checksum(partial))
        if _is_as_written(folder):
            shutil.rmtree(folder)
        elif folder.exists():
            names = (folder.with_name(f"pretrained.old-{number}") for number in itertools.count(1))
            kept = folder.rename(next(name for name in names if not name.exists()))
            warnings.warn(f"{folder} may contain files of yours, so it was renamed to {kept.name}.", stacklevel=2)
        partial.rename(folder)


def _is_sharded(model: dt.Module) -> bool:
    return any(hasattr(parameter, "to_local") for parameter in model.parameters())


def _is_as_written(folder: Path) -> bool:
    saved = folder / _CHECKSUM_FILE
    return not folder.is_symlink() and saved.is_file() and saved.read_bytes() == _checksum(folder)


def _checksum(folder: Path) -> bytes:
    """Return a checksum of the names and the contents of the files in a folder."""
    digest = hashlib.sha256()
    for path in sorted(set(folder.rglob("*")) - {folder / _CHECKSUM_FILE}):
        digest.update(bytes(path.relative_to(folder)))
        if path.is_file():
            with path.open("rb") as file:
                while chunk := file.read(2**20):
                    digest.update(chunk)
    return digest.hexdigest().encode()


class TextData(dt.DataModule):
    """Tokenizes a text or JSONL file, and keeps the tokens in memory.

    Each document gets an end-of-text token, and a long one is split into several sequences.

    Args:
        tokenizer: The name on the Hugging Face Hub, or the folder, to load the tokenizer from.
        train: The UTF-8 file to train on. A .txt file is one document, and a .jsonl file has one on each line.
        val: A file to validate on. By default the end of train is held out.
        val_share: The fraction of train's sequences to hold out if there is no val. 0 turns validation off.
        field: The key of the text in a JSONL record.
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
        self.tokenizer = _from_pretrained(transformers.AutoTokenizer, tokenizer)
        limit = self.tokenizer.model_max_length
        if not 2 <= max_length <= limit:
            raise UsageError(f"max_length is {max_length}; expected from 2 to {limit}, the limit of {tokenizer}.")
        if not 0 <= val_share < 1:
            raise UsageError(f"val_share is {val_share}; expected a fraction of at least 0 and below 1, such as 0.05.")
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
        for document in read_documents(_local_path(path), self.field):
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


def _local_path(path: str) -> Path:
    if "://" in str(path):
        raise UsageError(f"{str(path).partition(':')[0]}://... is a URL; expected a local file. Download it first.")
    return Path(path).expanduser()


def pad(sequences: list[Tensor]) -> Batch:
    """Collate sequences of token ids into a batch, padded on the right.

    Padding is masked and has no label, so it can use id 0, and the tokenizer needs no padding token.
    """
    labels = pad_sequence(sequences, batch_first=True, padding_value=_IGNORE_INDEX).long()
    return {"input_ids": labels.clamp(min=0), "attention_mask": (labels != _IGNORE_INDEX).long(), "labels": labels}


def read_documents(path: Path, field: str = "text") -> Iterator[str]:
    """Yield a file's documents, and skip blank ones.

    Args:
        path: A UTF-8 file. A text file is one document, and a JSONL file has one on each line.
        field: The key of the text in a JSONL record.
    """
    suffix = path.suffix.lower()
    if suffix not in (*_TEXT_SUFFIXES, *_JSONL_SUFFIXES):
        raise UsageError(f"{path} has an unknown extension; expected a text file (.txt) or a JSONL file (.jsonl).")
    try:
        with path.open(encoding="utf-8-sig") as file:
            if suffix in _TEXT_SUFFIXES:
                documents = iter([file.read()])
            else:
                lines = ((number, line) for number, line in enumerate(file, 1) if line.strip())
                documents = (_parse_line(line, field, f"Line {number} of {path}") for number, line in lines)
            yield from (document for document in documents if document.strip())
    except UnicodeDecodeError as error:
        raise UsageError(f"{path} is not UTF-8 ({error.reason}). Save it again as UTF-8.") from None
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror}.") from None


def _parse_line(line: str, field: str, place: str) -> str:
    """Return the text in one line of JSONL. `place` names the line in error messages."""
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
    text = record[field]
    if not isinstance(text, str):
        raise UsageError(f"{place} has {json.dumps(text):.40} under {field!r}; expected a string. Fix or remove it.")
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise UsageError(
            f"{place} contains {text[error.start]!r}, an unpaired surrogate that is not valid Unicode. Remove it."
        ) from None
    return text


def _from_pretrained(auto_class: Any, name: str, **options: Any) -> Any:
    try:
        return auto_class.from_pretrained(name, **options)
    except OSError as error:
        raise UsageError(f"Cannot load {name!r}; expected a model's name on the Hub, or a folder. {error}") from None
