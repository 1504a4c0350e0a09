"""Writes folders that `from_pretrained` opens, and never replaces a folder with files of the user's."""

from __future__ import annotations

import hashlib
import itertools
import shutil
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import dtrainer as dt
from dtrainer.errors import UsageError

_CHECKSUM_FILE = ".dtrainer-sha256"


def save_net_and_tokenizer(model: Any, folder: Path, checkpoint: str | Path | None) -> None:
    _save_net(model, folder, checkpoint)
    if model.tokenizer is not None:
        model.tokenizer.save_pretrained(folder)


def _save_net(model: Any, folder: Path, checkpoint: str | Path | None) -> None:
    """Write `model.net`, which is a transformers or a peft model, with its own weights or those of a checkpoint."""
    net, options = model.net, {}
    is_adapter = hasattr(net, "get_base_model")
    if is_adapter and not model.save_frozen_weights:
        options["save_embedding_layers"] = False
    if checkpoint is None:
        if is_sharded(model):
            raise UsageError(
                "FSDP has sharded this model, so its weights must come from a checkpoint. Pass one, as in "
                'save_pretrained(folder, checkpoint="runs/lm/checkpoints/best.pt").'
            )
        net.save_pretrained(folder, **options)
    elif is_adapter:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", ".* which are frozen")  # An adapter has none of those.
            weights = _of_net(dt.load_weights(checkpoint))
        with _prompts_from(net, weights):
            net.save_pretrained(folder, state_dict=weights, **options)
    elif is_sharded(model):
        _export_in_parts(net, folder, checkpoint)
    else:
        net.save_pretrained(folder, state_dict=_of_net(dt.load_weights(checkpoint, base=model)))


@contextmanager
def _prompts_from(net: Any, weights: dict[str, Any]) -> Iterator[None]:
    """peft takes a learned prompt from the model, whatever `state_dict` it is given."""
    own = {name: value.clone() for name, value in net.state_dict().items() if name.startswith("prompt_encoder.")}
    if own:
        net.load_state_dict({name: weights[name] for name in own if name in weights}, strict=False)
    try:
        yield
    finally:
        if own:
            net.load_state_dict(own, strict=False)


def _of_net(weights: dict[str, Any]) -> dict[str, Any]:
    return {name.removeprefix("net."): value for name, value in weights.items() if name.startswith("net.")}


def _export_in_parts(net: Any, folder: Path, checkpoint: str | Path) -> None:
    """The whole model may not fit into one machine's memory."""
    # As transformers does, this keeps a tied weight under its first name only.
    first_names = {id(tensor): name for name, tensor in reversed(net.state_dict(keep_vars=True).items())}
    names = {f"net.{name}": name for name in reversed(first_names.values())}
    dt.export_weights(checkpoint, folder / "model.safetensors", names=names)
    net.config.dtype = net.dtype  # It may have been loaded in bf16, and been trained with float32 masters.
    net.config.architectures = [type(net).__name__]
    net.config.save_pretrained(folder)
    if net.can_generate():
        net.generation_config.save_pretrained(folder)


class SavePretrained(dt.Callback):
    """Saves the model and its tokenizer to `run_dir/pretrained` when the run has finished.

    The files are written to another folder that is then renamed, so `pretrained` is never half written. An existing
    `pretrained` is deleted only if it is exactly as this callback wrote it. Otherwise it gets another name.

    Args:
        best: Save the weights of the best checkpoint, if a callback such as dt.KeepBest has kept one.
        lora: What `dtrainer export` needs to build a LoRA model again. It is stored in each checkpoint.
    """

    best: bool = True
    lora: dict[str, Any] | None = None

    def __init__(self, best: bool = True, lora: dict[str, Any] | None = None) -> None:
        self.best, self.lora = best, lora

    def state_dict(self) -> dict[str, Any]:
        return {"causal_lm_with_lora": self.lora} if self.lora else {}

    def on_fit_start(self, trainer: Any) -> None:
        """Refuse now what could not be saved at the end."""
        model = trainer.model
        net = getattr(model, "net", None)
        if is_sharded(model) and hasattr(net, "prompt_encoder"):
            raise UsageError("peft cannot save a learned prompt that FSDP has sharded. Use dt.DDP.")
        if is_sharded(model) and not (model.save_frozen_weights or hasattr(net, "get_base_model")):
            raise UsageError(
                "Under FSDP the model is saved from a checkpoint, which must have all weights. Set "
                "save_frozen_weights to True, or use dt.DDP."
            )

    def on_fit_end(self, trainer: Any) -> None:
        if not (trainer.finished and trainer.world.is_main) or trainer.fast_dev_run:
            return
        arguments = [checkpoint] if (checkpoint := self._choose_checkpoint(trainer)) else []
        write_folder(trainer.local_dir / "pretrained", lambda folder: trainer.model.save_pretrained(folder, *arguments))

    def _choose_checkpoint(self, trainer: Any) -> Any:
        """Return None if the model itself has the weights to save."""
        needs_checkpoint = is_sharded(trainer.model)
        wants_best = needs_checkpoint if trainer.load_best_model_at_end else self.best
        # A removed KeepBest leaves its best checkpoint behind, which later training may have long overtaken.
        is_ranked = any(each.get_checkpoint_ranking()[1] for each in (*trainer.model.own_callbacks, *trainer.callbacks))
        if wants_best and is_ranked and (best := trainer.find_checkpoint("best")):
            return best
        if not needs_checkpoint:
            return None
        # A finished run that was given as `resume` trains nothing, and so writes no checkpoint of its own.
        return trainer.find_checkpoint("last") or trainer.resume


def is_sharded(model: dt.Module) -> bool:
    return any(hasattr(parameter, "to_local") for parameter in model.parameters())


def write_folder(folder: Path, write: Callable[[Path], None]) -> None:
    """Have `write` fill a new folder, and give that the name `folder`."""
    partial = folder.with_name(f".dtrainer-{folder.name}.partial")
    shutil.rmtree(partial, ignore_errors=True)
    write(partial)
    (partial / _CHECKSUM_FILE).write_bytes(_checksum(partial))
    if is_replaceable(folder):
        shutil.rmtree(folder, ignore_errors=True)
    else:
        names = (folder.with_name(f"{folder.name}.old-{number}") for number in itertools.count(1))
        kept = folder.rename(next(name for name in names if not name.exists()))
        warnings.warn(f"{folder} may contain files of yours, so it was renamed to {kept.name}.", stacklevel=2)
    partial.rename(folder)


def is_replaceable(folder: Path) -> bool:
    """Return whether the folder is missing, empty, or exactly as `write_folder` left it."""
    if folder.is_symlink() or folder.is_file():
        return False
    saved = folder / _CHECKSUM_FILE
    return not any(folder.glob("*")) or (saved.is_file() and saved.read_bytes() == _checksum(folder))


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
