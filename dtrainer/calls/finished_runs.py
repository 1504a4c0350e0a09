"""Catches a process that trains several models in one run folder."""

from __future__ import annotations

import weakref
from pathlib import Path

from torch import nn

from dtrainer.errors import UsageError
from dtrainer.storage import Storage

_models_finished_here: dict[Path, weakref.ref[nn.Module]] = {}
"""For each run folder whose run this process has finished, the model that it trained."""


def remember_finished(storage: Storage, model: nn.Module) -> None:
    _models_finished_here[storage.local_dir.resolve()] = weakref.ref(model)


def refuse_second_model(storage: Storage, model: nn.Module) -> None:
    """Catch a k-fold loop that reuses one `run_dir`. The second model would get the first one's weights and scores."""
    finished = _models_finished_here.get(storage.local_dir.resolve())
    if finished is not None and finished() is not model:
        raise UsageError(
            f"This process has already finished the run in {storage.address} with another model, and would train "
            'nothing now. Give each model its own run_dir or, as when you run a cell again, pass resume="restart" to '
            "set that run aside. To load its result, use dt.load_weights(run_dir)."
        )
