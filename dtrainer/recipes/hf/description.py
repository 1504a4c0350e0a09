"""What a checkpoint holds besides the weights, so that `dtrainer export` needs neither the data nor the program.

The description has `files`, a zip archive in base64 of the configurations and the tokenizer, and `sources`, the names
that the model was loaded from. If the model can be built from those files, it also has the `class_name` in
transformers, and for LoRA peft's configuration as `adapter`. A language model's has `template_arguments` as JSON, which
are null if it was trained on plain text.
"""

from __future__ import annotations

import base64
import io
import json
import os
import tempfile
import zipfile
from collections.abc import Collection, Iterable, Mapping
from pathlib import Path
from typing import Any

import transformers

from dtrainer.errors import UsageError
from dtrainer.recipes.hf import nets, writing


def describe(model: Any) -> dict[str, Any] | None:
    """Describe `model.net` and `model.tokenizer`. Return None if that is no model of transformers or of peft."""
    net = nets.base_of(getattr(model, "net", None))
    if not isinstance(net, transformers.PreTrainedModel):
        return None
    archive = io.BytesIO()
    with tempfile.TemporaryDirectory() as temporary, zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as files:
        folder = Path(temporary)
        writing.save_config(net, folder)
        writing.save_for_generation(net, getattr(model, "tokenizer", None), folder)
        for path in sorted(filter(Path.is_file, folder.rglob("*"))):
            entry = zipfile.ZipInfo(path.relative_to(folder).as_posix())  # Without a date, equal runs stay equal.
            files.writestr(entry, path.read_bytes(), zipfile.ZIP_DEFLATED)
    description = {
        "files": base64.b64encode(archive.getvalue()).decode(),
        "sources": [os.path.abspath(net.name_or_path)] if os.path.isdir(net.name_or_path) else [],
    }
    if hasattr(type(model), "prompting") and model.tokenizer is not None:
        description["template_arguments"] = json.dumps(model.prompting.template_arguments, default=str)
    class_name = writing.class_name_of(net)
    if not isinstance(net, getattr(transformers, class_name, ())):
        return description
    if not nets.is_adapter(model.net):
        return description | {"class_name": class_name}
    if _is_plain_lora(model):
        settings = json.dumps(model.net.active_peft_config.to_dict(), default=sorted)  # It has sets and enums.
        return description | {"class_name": class_name, "adapter": json.loads(settings)}
    return description


def _is_plain_lora(model: Any) -> bool:
    """Return whether the adapter can be built and written without the values of its base."""
    config = model.net.active_peft_config
    is_lora = list(model.net.peft_config) == ["default"] and config.peft_type == "LORA"
    if not is_lora or getattr(model, "changed_embeddings", None):
        return False
    return config.init_lora_weights in (True, False, "gaussian")


def write_files(description: Mapping[str, Any], folder: Path, without: Collection[str] = ()) -> None:
    with zipfile.ZipFile(io.BytesIO(base64.b64decode(description["files"]))) as files:
        files.extractall(folder, [name for name in files.namelist() if name not in without])


def check_is_no_source(folder: Path, sources: Iterable[str], advice: str) -> None:
    """Raise an error if writing `folder` would replace what the run's model is loaded from."""
    for source in sources:
        is_folder = os.path.isabs(source) or os.path.isdir(source)  # A restart may have moved it aside.
        if is_folder and Path(source).resolve().is_relative_to(folder.resolve()):
            raise UsageError(f"Writing {folder} would replace {source}, the model that the run starts from. {advice}")
