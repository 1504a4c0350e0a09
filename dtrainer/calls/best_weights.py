"""`load_best_model_at_end`: the model gets the weights that had the best score, or `fit` raises an error."""

from __future__ import annotations

from dtrainer.calls.call import Call
from dtrainer.errors import UsageError
from dtrainer.fingerprints import OtherBaseError


def load_best_weights(call: Call) -> None:
    """Load the best checkpoint's weights into the model, and its scores into `trainer.metrics`."""
    location = call.world.run_on_main(lambda: _find_best(call))
    if location is None and call.state.finished:
        raise UsageError(
            "load_best_model_at_end found no best checkpoint. The monitored metric was never logged, was always NaN, "
            "or has had no value since monitor or mode changed, or its checkpoint was deleted. The last weights are "
            "saved. To use those, run again without load_best_model_at_end."
        )
    if location is None:
        call.progress.notice("The run is not finished and has no best checkpoint yet. The model has its last weights.")
        return
    loader = call.open_checkpoint(location, also=("state",))
    scores = loader.take("state")["metrics"]
    try:
        call.load_weights(loader)
    except OtherBaseError:
        raise UsageError(
            "load_best_model_at_end cannot load the best checkpoint. It leaves out weights that were frozen then, and "
            "training has changed them since. The run is saved. Build the model anew, and load "
            f'dt.load_weights("{location}", base=model) into it. For a run that unfreezes weights, set '
            "save_frozen_weights to True."
        ) from None
    call.state.metrics.update(scores)


def _find_best(call: Call) -> str | None:
    """Ask the callbacks, since `best.pt` may still point to what an earlier launch's callback ranked first."""
    saved_steps = call.checkpoints.steps()
    for steps, k in call.callbacks.get_checkpoint_ranking().values():
        for step in steps:
            if k and step in saved_steps:
                return call.storage.location(call.checkpoints.name_of(step))
    return None
