"""Saves the model when a run ends, and puts what `dtrainer export` needs into each checkpoint."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any

import transformers

import dtrainer as dt
from dtrainer.errors import UsageError
from dtrainer.recipes.hf import description, nets, vocabulary, writing
from dtrainer.recipes.hf.folders import write_folder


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
    _description: dict[str, Any] | None = None

    def __init__(self, best: bool = True, lora: dict[str, Any] | None = None) -> None:
        self.best = best
        self.lora = lora

    def state_dict(self) -> dict[str, Any]:
        state = {"causal_lm_with_lora": self.lora, "transformers_model": self._description}
        return {name: value for name, value in state.items() if value}

    def on_fit_start(self, trainer: Any) -> None:
        """Refuse now what could not be saved at the end."""
        model = trainer.model
        net = getattr(model, "net", None)
        if nets.is_sharded(model) and hasattr(net, "prompt_encoder"):
            raise UsageError("peft cannot save a learned prompt that FSDP has sharded. Use dt.DDP.")
        if nets.is_sharded(model) and not (model.save_frozen_weights or nets.is_adapter(net)):
            raise UsageError(
                "Under FSDP the model is saved from a checkpoint, which must have all weights. Set "
                "save_frozen_weights to True, or use dt.DDP."
            )
        if trainer.fast_dev_run or not trainer.world.is_main:
            return
        if nets.is_adapter(net):
            folder = trainer.local_dir / "pretrained"
            description.check_is_no_source(folder, [nets.base_of(net).name_or_path], "Choose another run_dir.")
        self._description = description.describe(model)

    def on_fit_end(self, trainer: Any) -> None:
        if not (trainer.finished and trainer.world.is_main) or trainer.fast_dev_run:
            return
        arguments = [checkpoint] if (checkpoint := self._choose_checkpoint(trainer)) else []
        write_folder(trainer.local_dir / "pretrained", lambda folder: trainer.model.save_pretrained(folder, *arguments))
        if self.lora and trainer.progress:
            _say_how_to_stop(trainer.model, trainer.local_dir / "pretrained")

    def _choose_checkpoint(self, trainer: Any) -> Any:
        """Return None if the model itself has the weights to save."""
        needs_checkpoint = nets.is_sharded(trainer.model)
        wants_best = needs_checkpoint if trainer.load_best_model_at_end else self.best
        if wants_best and (best := trainer.find_checkpoint("best")):
            return best
        if not needs_checkpoint:
            return None
        # A finished run that was given as `resume` trains nothing, and so writes no checkpoint of its own.
        return trainer.find_checkpoint("last") or trainer.resume


def _say_how_to_stop(model: Any, folder: Path) -> None:
    """Nothing in an adapter's folder can change the generation config that its loaders take from the base."""
    stop_ids = vocabulary.stop_ids_of(nets.base_of(model.net))
    if unknown := [each for each in stop_ids if each not in getattr(model, "stop_ids_of_base", stop_ids)]:
        print(
            f"The base model does not stop at {model.tokenizer.decode(unknown[0])}, and peft takes an adapter's stop "
            "tokens from its base. For a model that stops by itself, run dtrainer export with --merge. With the "
            f'adapter, pass generate generation_config=GenerationConfig.from_pretrained("{folder}").',
            file=sys.stderr,
        )


def save_as_trained(model: Any, folder: Path, checkpoint: str | Path) -> None:
    """Save a checkpoint through a language model that has seen no data.

    The run's data gave the run's model its template, its new tokens and its stop ids. They come from the checkpoint.
    """
    states = dt.load_callback_states(checkpoint).values()
    state = next((each for each in states if isinstance(each, dict) and "transformers_model" in each), None)
    if not state:  # Release f67f80f stored no description, and took nothing from the data.
        writing.save_net_and_tokenizer(model, folder, checkpoint)
        return
    is_adapter = nets.is_adapter(model.net)
    if is_adapter and (new_tokens := state.get("causal_lm_with_lora", {}).get("new_tokens")):
        model._add_tokens(new_tokens["ids"], new_tokens["rows"])
    writing.save_net(model, folder, checkpoint)
    description.write_files(state["transformers_model"], folder, [transformers.CONFIG_NAME] if is_adapter else [])
