"""Builds the objects of a run, in order. On a resume, each one is restored before the next is built from it."""

from __future__ import annotations

import functools

from dtrainer import recipe_format
from dtrainer.calls import automatic
from dtrainer.calls.call import Call
from dtrainer.calls.loaders import Loaders
from dtrainer.calls.record import RunRecord, StepParts, Training
from dtrainer.calls.training_mode import PretrainedModes, enter_training_mode
from dtrainer.hosting import hooks_of
from dtrainer.metrics.recorder import Recorder
from dtrainer.metrics.saved_state import TrainingMetricsState
from dtrainer.metrics.timer import StepTimer
from dtrainer.parallel.saved_weights import FrozenWeights, SavedWeights
from dtrainer.train import resume, run_length
from dtrainer.train.closure import ClosureStep, check_closures
from dtrainer.train.data import TrainingData
from dtrainer.train.finite import FiniteCheck
from dtrainer.train.idle_ranks import IdleRanks
from dtrainer.train.loss_weights import LossWeights
from dtrainer.train.model_generators import ModelGenerators
from dtrainer.train.objective import AlternatingSteps, Objective, Train, make_objectives
from dtrainer.train.optim.optimizers import Optimizers
from dtrainer.train.passes import CopyingGradients, Passes, RunPasses
from dtrainer.train.spikes import SpikeCheck
from dtrainer.train.step import ObjectiveStep, TrainStep
from dtrainer.train.step_method import StepMethod, require_method
from dtrainer.train.step_totals import StepTotals
from dtrainer.train.update import WeightUpdate


def build_training(call: Call, loaders: Loaders, record: RunRecord, recorder: Recorder) -> Training:
    """Nothing that the record keeps changes here, so a resume that is refused leaves the run as it was."""
    model, state, world, attributes = call.model, call.state, call.world, call.attributes
    require_method(model, "training_step")
    saver = record.open()

    saver.register_and_restore("state", state)
    call.choose_seed(state.seed if saver.resumed_from else None)
    attributes.fit_seed = state.seed
    if saver.resumed_from:
        attributes.origin = recipe_format.origin_in(saver.peek("settings"))
        call.choose_settings(automatic.choices_in(saver.peek("settings")))
    else:
        attributes.origin = world.broadcast(recipe_format.Origin())
        call.choose_settings(earlier={})
    call.start_graphs()
    settings = resume.SavedSettings(
        config=call.config,
        automatic=attributes.automatic,
        origin=attributes.origin,
        cli_settings=attributes.cli_settings,
        hparams=call.hyperparameters(),
        owners={"model": model, "data": call.datamodule},
        state=state,
        device=world.device,
    )
    saver.register_and_restore("settings", settings)
    record.check_can_continue(settings)

    data, val_sources = loaders.open()
    record.position_data(data)
    saver.register_and_restore("data", data)
    data.check_intervals(validates=bool(val_sources))
    attributes.total_steps = data.total_steps
    attributes.why_no_total_steps = run_length.why_no_total_steps(call.config, data.source)
    if not saver.resumed_from:
        call.choose_default_compile(data.total_steps, data.batches_per_step)
        settings.config = call.config

    frozen = FrozenWeights(model, world)
    weights = SavedWeights(model, call.strategy, frozen)
    enter_training_mode(call)
    if not saver.resumed_from:
        call.initialize_lazy_modules("training_step", data.source, data.first_shard())
    call.prepare_model(trains=True, peek=saver.peek)
    saver.register_and_restore("left_out", frozen)
    saver.register_and_restore("model", weights, weights.load_targets)
    frozen.remember_first_values()
    saver.register_and_restore("generators", ModelGenerators(model, world))

    validation = call.make_evaluation("val", val_sources) if val_sources else None
    step = build_step(call, data, recorder)

    call.callbacks.reset_state_dict()
    targets = functools.partial(call.strategy.callback_load_targets, among=saver.sharded_tensors)
    saver.register_and_restore("callbacks", call.callbacks, targets, keys=call.callbacks.names())
    call.callbacks.forget_missing_checkpoints(saver.saved_steps())
    saver.register_and_restore("optimizers", step.optimizers, step.optimizers.load_targets)
    # Last, since a call that starts over after damage would add these to the model's metrics twice.
    saver.register_and_restore("metrics", TrainingMetricsState(recorder, model, world))
    pretrained_modes = PretrainedModes(call, step.optimizers.all, settings.saved)
    saver.check_saveable()

    changes = [*settings.changes, *data.changes, *frozen.changes, *call.callbacks.changes, *step.optimizers.changes]
    changes += record.changed_arguments(settings)
    return Training(
        saver=saver,
        settings=settings,
        data=data,
        validation=validation,
        step=step,
        pretrained_modes=pretrained_modes,
        changes=changes,
    )


def build_step(call: Call, data: TrainingData, recorder: Recorder) -> StepParts:
    """Call `configure_optimizers`, and put the step together. The model must be prepared."""
    model, config, strategy, state, world = call.model, call.config, call.strategy, call.state, call.world
    world.heartbeat("in configure_optimizers")
    call.reseed("configure_optimizers")
    optimizers = Optimizers(model, strategy, config, state, data.total_steps, world, not call.attributes.is_trial)
    call.attributes.optimizers = optimizers.all
    strategy.masters.follow_model()  # configure_optimizers may have added layers.
    strategy.give_masters_to_unfrozen()

    finite = FiniteCheck(model, config, state, world)
    spikes = SpikeCheck(state, world, call.progress.notice) if config.on_spike == "skip" else None
    if spikes is None:  # A later launch that skips again must not judge by steps that are no longer recent.
        state.spikes.clear()
    timer = StepTimer(world, strategy.take_reduce_wait_s)
    training_step = StepMethod(model, "training_step", config, world.device)
    is_mixed_precision = config.autocast_dtype is not None or strategy.masters.has_half_precision
    loss_weights = LossWeights(strategy.gradient_divisor, is_mixed_precision, optimizers.scaler, world.device)
    update = WeightUpdate(
        model=model,
        optimizers=optimizers,
        strategy=strategy,
        loss_weights=loss_weights,
        finite=finite,
        spikes=spikes,
        callbacks=call.callbacks,
        max_norm=config.gradient_clip_norm,
        state=state,
        world=world,
    )
    alternates = "optimizer_idx" in training_step.keywords
    objectives = make_objectives(model, optimizers.all, alternates, strategy, data.batches_per_step)
    check_closures(objectives, config, strategy)
    totals = StepTotals(objectives[0].reducer.stats_dtype, world)
    idle_ranks = IdleRanks(model, data, strategy, objectives[0].reducer, world)

    def train_for(objective: Objective) -> Train:
        graphs = None
        if call.graphs:
            graphs = call.graphs.for_training(objective, not alternates, data.batches_per_step, state)
        compute_loss = idle_ranks.compute_loss(training_step, objective, graphs)
        passes: RunPasses = Passes(
            model=model, strategy=strategy, reducer=objective.reducer, compute_loss=compute_loss, graphs=graphs
        )
        if training_step.uses_cuda_graphs:
            passes = CopyingGradients(passes, model)
        ordinary = ObjectiveStep(
            objective=objective,
            passes=passes,
            idle_ranks=idle_ranks,
            totals=totals,
            loss_weights=loss_weights,
            update=update,
            hooks=hooks_of(model),
            recorder=recorder,
            state=state,
            world=world,
        )
        return ClosureStep(ordinary) if objective.needs_closure else ordinary

    steps = [train_for(objective) for objective in objectives]
    train_step = TrainStep(
        train=AlternatingSteps(objectives, steps) if alternates else steps[0],
        idle_ranks=idle_ranks,
        totals=totals,
        loss_weights=loss_weights,
        schedulers=optimizers.schedulers,
        timer=timer,
    )
    return StepParts(
        run=train_step, objectives=objectives, optimizers=optimizers, finite=finite, spikes=spikes, timer=timer
    )
