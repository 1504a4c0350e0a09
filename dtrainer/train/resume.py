"""What a resume does about changed settings, and about the rows that the last launch wrote."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Mapping
from typing import Any

import torch

from dtrainer.config import INTERVALS, TrainerConfig
from dtrainer.devices import describe_arithmetic
from dtrainer.errors import UsageError
from dtrainer.intervals import as_typed
from dtrainer.metrics.rows import Row
from dtrainer.recipe_format import Origin
from dtrainer.redaction import redact_saved
from dtrainer.state import TrainingState
from dtrainer.train.changes import Change, Notice, left_at_default, may_affect_weights

_NEWER_SETTINGS = {
    "deterministic": False,
    "overfit_batches": 0,
    "data_version": None,
    "sample_budget": None,
    "master_weights": False,
    "channels_last": False,
    "cudnn_benchmark": False,
    "cuda_graphs": False,
    "on_spike": "train",
}
"""What a checkpoint that lacks one of these settings was made with."""
_AFFECT_WEIGHTS = frozenset(
    [
        "accumulate_grad_batches",
        "global_batch_size",
        "limit_train_batches",
        "precision",
        "master_weights",
        "gradient_clip_norm",
        "on_spike",
        "data_version",
    ]
)


class SavedSettings:
    """Saves the trainer's settings. On a resume it compares them: the new ones are used, except for the seed.

    Args:
        config: The trainer's settings.
        automatic: Those of them that the trainer chose. See `calls/automatic.py`.
        origin: The run's recipe format and first day.
        cli_settings: The command line's settings, by their dotted names. It is empty for a script.
        hparams: The hyperparameters of the model, the datamodule and the script, by their dotted names.
        owners: The model and the datamodule, under the first parts of those names.
        state: On a resume, it must already be restored.
        device: This rank's device.
    """

    def __init__(
        self,
        config: TrainerConfig,
        automatic: dict[str, Any],
        origin: Origin,
        cli_settings: Mapping[str, Any],
        hparams: dict[str, Any],
        owners: Mapping[str, object],
        state: TrainingState,
        device: torch.device,
    ) -> None:
        self.saved: dict[str, Any] = {}
        """After a resume: the checkpoint's settings."""
        self.changes: list[Notice] = []
        """After a resume: notices of the settings that differ from the checkpoint's."""
        self.config = config
        self._arguments = _model_and_data(cli_settings)
        self._state = state
        self._hparams = hparams
        self._automatic = automatic
        self._origin = origin
        self._at_default = left_at_default(hparams | self._arguments, owners)
        kept_defaults = origin.kept_defaults(owners)
        self._arguments |= {name: kept_defaults[name] for name in self._at_default if name in kept_defaults}
        self._arithmetic = {"arithmetic": describe_arithmetic(device)} if config.deterministic else {}

    def state_dict(self) -> dict[str, Any]:
        return {
            **self.config.as_dict(),
            **self._arguments,
            **self._arithmetic,
            "hparams": self._hparams,
            "automatic": self._automatic,
            "at_default": self._at_default,
            **self._origin.as_settings(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        state = redact_saved({**_NEWER_SETTINGS, "hparams": self._hparams, **state}, self.state_dict())
        self.saved, now = state, self.config.as_dict()
        self.changes = [
            Change(name, _as_typed(name, state[name]), _as_typed(name, value), self._affects_weights(name))
            for name, value in now.items()
            if name != "seed" and state.get(name, value) != value
        ]
        self.changes += [
            self._changed_argument(name, state["hparams"], self._hparams)
            for name in state["hparams"] | self._hparams
            if name not in self._arguments
            and _show(state["hparams"], name) != _show(self._hparams, name)
            and not self._is_new_and_unset(name, state["hparams"])
        ]
        if now["seed"] not in (None, self._state.seed):
            if self._state.finished and not self._reopens(state):
                self.changes.append(Change("seed", self._state.seed, now["seed"], now["seed"] != state.get("seed")))
            else:
                self.changes.append(f"seed changed from {self._state.seed} to {now['seed']}. Using the saved value.")
        before, current = state.get("arithmetic"), self._arithmetic.get("arithmetic")
        if before and current and before != current:
            self.changes.append(
                f"The checkpoint was made with {before}, and this is {current}. That may change the rounding."
            )

        if self._state.finished and self._reopens(state):
            self._state.finished = self._state.stopped = False

    def _reopens(self, saved: Mapping[str, Any]) -> bool:
        """Raising or removing a limit reopens a finished run, even one that stopped early."""
        limits = [(saved[name], getattr(self.config, name)) for name in ("max_epochs", "max_steps", "sample_budget")]
        is_raised = any(before and (now is None or now > before) for before, now in limits)
        return is_raised and not self.config.limit_reached(self._state)

    def _affects_weights(self, name: str) -> bool:
        """A limit does so if the run has gone past it."""
        state = self._state
        reached = {"max_steps": state.step, "max_epochs": state.epoch, "sample_budget": state.samples_seen}
        if name in reached:
            limit = getattr(self.config, name)
            return limit is not None and limit < min(reached[name], self.saved[name] or reached[name])
        return name in _AFFECT_WEIGHTS

    def _is_new_and_unset(self, name: str, saved: Mapping[str, Any]) -> bool:
        """An argument that the code has gained since the checkpoint is no change, unless the user sets it."""
        return name not in saved and name in self._at_default

    def _changed_argument(
        self, name: str, saved: Mapping[str, Any], now: Mapping[str, Any], dashes: str = ""
    ) -> Change:
        """An argument that only one launch has comes from other code. Earlier releases did not save `at_default`."""
        is_new_default = name in self._at_default and name in self.saved.get("at_default", [name])
        affects_weights = name in saved and name in now and may_affect_weights(name)
        shown = _show(saved, name), _show(now, name)
        label = f"The default of {dashes}{name}" if is_new_default and "at_default" in self.saved else dashes + name
        return Change(label, *shown, affects_weights=affects_weights, is_new_default=is_new_default)

    def refuse_to_mix_overfitting(self, run_dir: str) -> None:
        """In one folder, the checkpoints of an attempt to overfit would replace those of the real run."""
        before, now = self.saved["overfit_batches"], self.config.overfit_batches
        if bool(before) != bool(now):
            raise UsageError(
                f"The run in {run_dir} has overfit_batches={before}, and this launch has {now}. Overfitting and real "
                "training must not share a folder, or one's checkpoints would replace the other's. Choose a new "
                'run_dir, or pass resume="restart" to set that run aside.'
            )

    def changed_arguments(self, read_launches: Callable[[], list[dict[str, Any]]]) -> list[Change]:
        """Return notices of the `--model.*` and `--data.*` arguments that differ from the checkpoint's."""
        saved, now = _model_and_data(self.saved), self._arguments
        if now and not saved:  # Not every checkpoint has them. The launch that wrote it has recorded them too.
            earlier = [launch for launch in read_launches() if launch.get("step", 0) < self._state.step]
            saved = _model_and_data(earlier[-1].get("config", {})) if earlier else {}
            saved = saved and redact_saved(saved, now)
        if not (now and saved):
            return []
        return [
            self._changed_argument(name, saved, now, dashes="--")
            for name in saved | now
            if not _is_same_argument(saved.get(name), now.get(name)) and not self._is_new_and_unset(name, saved)
        ]


def _show(hparams: Mapping[str, Any], name: str) -> str:
    return json.dumps(hparams[name], ensure_ascii=False) if name in hparams else "nothing"


def _model_and_data(settings: Mapping[str, Any]) -> dict[str, Any]:
    """Only a launch from the command line has the key "data"."""
    is_from_command_line = "data" in settings
    return {name: settings[name] for name in settings if is_from_command_line and name.startswith(("model", "data"))}


def _is_same_argument(saved: Any, new: Any) -> bool:
    """The run folder's config.yaml has the absolute form of a path that was typed as a relative one."""
    if isinstance(saved, str) and isinstance(new, str) and os.path.isabs(saved) != os.path.isabs(new):
        return os.path.abspath(os.path.expanduser(saved)) == os.path.abspath(os.path.expanduser(new))
    if isinstance(saved, list) and isinstance(new, list):
        return len(saved) == len(new) and all(map(_is_same_argument, saved, new))
    return saved == new or repr(saved) == repr(new)  # NaN does not equal itself.


def _as_typed(name: str, stored: Any) -> Any:
    if name in INTERVALS:
        return as_typed(stored)
    return as_typed(f"{stored} s") if name in ("max_time", "timeout") and stored is not None else stored


def keeps_row(row: Row, state: TrainingState, config: TrainerConfig) -> bool:
    """Return whether a row in the metrics files stays. A resume removes the rows that it will write again.

    A killed launch may have written rows after its last checkpoint, even at the checkpoint's own step.
    """
    if row["step"] != state.step:
        return row["step"] < state.step
    if row["phase"] == "train":
        return _keeps_training_row(row, state)
    if row["phase"] == "val":
        is_due = state.validation_due or state.stopped or config.limit_reached(state)
        return state.validated_step == state.step or not is_due
    return True


def _keeps_training_row(row: Row, state: TrainingState) -> bool:
    """For a row of the checkpoint's own step: return whether it was written before the checkpoint."""
    if state.logged_step != state.step:
        return False
    # Every regular training row has the learning rate. The extra row of what on_epoch_end logs does not.
    if "lr" in row:
        return True
    return not state.in_epoch or row["epoch"] < state.epoch
