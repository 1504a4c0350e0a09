"""Writes the README.md that the Hub shows for a model: its scores and the settings that it was trained with."""

from __future__ import annotations

import json
import os
import re
import textwrap
from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any

import yaml

from dtrainer.redaction import redact

_OF_THE_TRAINER = {"max_epochs", "max_steps", "global_batch_size", "accumulate_grad_batches", "gradient_clip_norm"}
_OF_THE_TRAINER |= {"precision", "seed"}


def write_card(folder: Path, name: str, step: int, settings: Mapping[str, Any], metrics: Mapping[str, float]) -> None:
    """`folder` has the export. Of a path in the settings, the card has only the last part."""
    settings = redact({**settings, **settings.get("hparams", {}), **settings.get("automatic", {})})
    shown = {
        key: _without_folders(value)
        for key, value in settings.items()
        if value is not None and (key in _OF_THE_TRAINER or key.startswith(("model.", "data.", "hparams.")))
    }
    scores = {key: float(f"{value:.6g}") for key, value in metrics.items() if not key.startswith("sys/")}
    metadata: dict[str, Any] = {"tags": ["dtrainer"]}
    base = settings.get("model.name")
    if (adapter := folder / "adapter_config.json").exists():
        metadata["library_name"] = "peft"
        base = json.loads(adapter.read_text("utf-8"))["base_model_name_or_path"]
    elif (folder / "config.json").exists():
        metadata["library_name"] = "transformers"
    is_from_config = settings.get("model.pretrained") is False
    if isinstance(base, str) and re.fullmatch(r"[\w.-]+/[\w.-]+", base) and not (is_local(base) or is_from_config):
        metadata["base_model"] = base
    parts = [
        f"---\n{yaml.safe_dump(metadata)}---",
        f"# {name}",
        f"These are the weights of step {step:,} of a run of dtrainer.",
        "## Scores",
        _as_code(scores),
        "## Settings",
        _as_code(shown),
    ]
    (folder / "README.md").write_text("\n\n".join(parts) + "\n", "utf-8")


def _as_code(values: Mapping[str, Any]) -> str:
    """No text can end a block that is indented."""
    return textwrap.indent(yaml.safe_dump(dict(values), allow_unicode=True).rstrip(), "    ")


def _without_folders(value: Any) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_folders(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_without_folders(each) for each in value]
    is_path = isinstance(value, str) and (is_local(value) or "://" in value or value.startswith(("~", ".")))
    return PurePath(value).name if is_path else value


def is_local(name: str) -> bool:
    return os.path.isabs(name) or os.path.exists(name)
