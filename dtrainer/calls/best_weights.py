"""At the end of `fit`, the best checkpoint is the one that had the best score, or `fit` raises an error."""

from __future__ import annotations

from dtrainer.calls.call import Call
from dtrainer.checkpoint.late_checks import starting_over_after_damage
from dtrainer.errors import UsageError
from dtrainer.fingerprints import OtherBaseError


@starting_over_after_damage
def load_best_weights(call: Call) -> None:
    """Load the best checkpoint's weights into the model, and its scores into `trainer.metrics`."""
    has_best = call.world.run_on_main(call.checkpoints.has_best)
    if not has_best and call.state.finished:
        raise UsageError(
            "load_best_model_at_end found no best checkpoint. The monitored metric was never logged, was always NaN, "
            "or has had no value since monitor or mode changed, or its checkpoint was deleted. The last weights are "
            "saved. To use those, run again without load_best_model_at_end."
        )
    if not has_best:
        call.progress.notice("The run is not finished and has no best checkpoint yet. The model has its last weights.")
        return
    loader = call.open_checkpoint("best", also=("state",))
    assert loader.checkpoint is not None
    location = loader.checkpoint.location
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


def refuse_other_ranking(call: Call) -> None:
    """A finished run saves nothing more, so its best checkpoint must be the one that these callbacks would choose."""
    rankings = {name: steps for name, (steps, k) in call.callbacks.get_checkpoint_ranking().items() if k}
    if not rankings:
        return
    saved_best, saved_steps = call.world.run_on_main(
        lambda: (call.checkpoints.ranked_best_step(), call.checkpoints.steps())
    )
    own_best = next((step for steps in rankings.values() for step in steps if step in saved_steps), None)
    if saved_best not in (None, own_best):
        raise UsageError(
            f"The run in {call.storage.location()} has finished, and its best checkpoint, of step {saved_best}, is not "
            f'the best for {next(iter(rankings))}. It was chosen by another metric or mode, such as mode="min" for an '
            "accuracy. Pass the monitor and mode that it had, or remove the callback. To get a best checkpoint, raise "
            'the run\'s limit, choose a new run_dir, or pass resume="restart".'
        )
