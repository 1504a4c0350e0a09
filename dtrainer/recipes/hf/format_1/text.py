"""The documents of a file, and the tokens and the split of `TextData`."""

from __future__ import annotations

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dtrainer.recipes.hf import documents, files
from dtrainer.recipes.hf.format_1.sources import read_records


def read_documents(path: Path, field: str) -> Iterator[str]:
    if files.is_text(path):
        with files.open_text(path) as file:
            texts = iter([file.read()])
    else:
        texts = (documents.text_of(record, field) for record in read_records(path))
    return (text for text in texts if text.strip())


def tokenize(paths: list[Path], field: str, tokenizer: Any) -> Iterator[Tensor]:
    """Each document is tokenized in one piece."""
    for path in paths:
        for text in read_documents(path, field):
            ids = tokenizer.encode(text, split_special_tokens=True, verbose=False)
            if tokenizer.eos_token_id not in (None, *ids[-1:]):
                ids.append(tokenizer.eos_token_id)
            yield torch.tensor(ids, dtype=torch.int32)


def hold_out_end(sequences: list[Tensor], val_share: float) -> tuple[list[Tensor], list[Tensor]]:
    count = len(sequences) - math.ceil(val_share * len(sequences))
    return sequences[:count], sequences[count:]
