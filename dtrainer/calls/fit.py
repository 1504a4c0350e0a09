"""One launch of `fit`: everything before its first step and after its last."""

from __future__ import annotations

import signal
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager

import torch

from dtrainer.calls import best_weights, determinism, model_warnings, summary
from dtrainer.calls.call import Call
from dtrainer.calls.loaders import Loaders
from dtrainer.calls.record import RunRecord, Training
from dtrainer.calls.training import build_training
from dtrainer.checkpoint.format import LateDamageError
from dtrainer.distributed import signals
from dtrainer.errors import USING_NEW_VALUE, UsageError
from dtrainer.hosting import hooks_of
from dtrainer.metrics.recorder import Recorder
from dtrainer.train.changes import Notice, made_by_user
from dtrainer.train.checks import DriftCheck, MissingUpdates, SlowRanks, UnoptimizedParameters
from dtrainer.train.evaluate import Evaluation
from dtrainer.train.fit import FitLoop
from dtrainer.train.monitored import MonitoredMetrics
from dtrainer.train.rows import TrainingRows
from dtrainer.train.validation_setup import ValidationSetup


def fit(call: Call, loaders: Loaders, record: RunRecord) -> None:
    """Build and restore everything that `FitLoop` needs, run it, and report how the launch ended."""
    config = call.config
    if not (config.has_length or config.max_time is not None or call.host):  # A host may end the run with `stop`.
        raise UsageError("fit needs a limit. Set max_epochs, max_steps or max_time on the Trainer.")
    call.attributes.state = call.state
    recorder = Recorder(call.model, call.world, call.row_writer.receiver("train"), with_epoch=True)
    with (
        ExitStack() as signal_handlers,
        call.callbacks.reporting_exceptions(),
        call.world.watch(call.state),
        recorder.recording(),
        record.saving_rows(),
        torch.enable_grad(),
    ):
        call.check_ranks_agree("fit")
        if 0 in (config.max_epochs, config.max_steps):
            _only_check_sanity(call, loaders)
            return
        if config.load_best_model_at_end and not any(k for _, k in call.callbacks.get_checkpoint_ranking().values()):
            raise UsageError('load_best_model_at_end needs a best checkpoint. Add dt.KeepBest("val_loss").')
        try:
            training = build_training(call, loaders, record, recorder)
        except LateDamageError:
            call.attributes.optimizers = []  # The call starts over, and needs their memory.
            raise
        if call.state.finished:
            _skip_training(call, training.changes)
        else:
            signal_handlers.enter_context(_catching_signals(call))
            _train(call, training, record, recorder)
            _exit_if_signalled(call, signal_handlers)
        call.callbacks.set_final_weights()
        if config.load_best_model_at_end:
            record.load_best_weights()
    # The watchdog has stopped, so one rank may take any time here, as for an export.
    call.callbacks.call("on_fit_end")


def _train(call: Call, training: Training, record: RunRecord, recorder: Recorder) -> None:
    config, state, progress, world = call.config, call.state, call.progress, call.world
    data = training.data
    first_step = state.step
    last_step = config.last_step(data.total_steps)
    record.start_launch(training)
    progress.info(summary.opening(call, data, last_step, record.location))
    if training.saver.resumed_from:
        progress.notice(f"Resuming from {training.saver.resumed_from}: step {state.step}, epoch {state.epoch}.")
    for change in training.changes:
        progress.notice(str(change))
    if config.deterministic:
        determinism.warn_of_training(call.model, data.source, data.needs_all_ranks, world)
    validation_setup = _build_validation_setup(call, training)
    if world.is_main:
        model_warnings.warn_of_uncalled_hooks(call.model, call.callback_list)
    call.callbacks.call("on_fit_start")
    data.repeat_earlier_orders()
    if world.is_main and call.attributes.automatic.get("master_weights") is False:
        model_warnings.warn_of_half_precision_weights(call.model)
    # A callback may have left its set-up unfinished, because the ranks have agreed to stop.
    sanity_names = None if first_step or world.sync.signal else _check_sanity(call, training.validation)
    loop = _build_loop(call, training, recorder, validation_setup, sanity_names)
    record.before_loop(loop)

    training.step.timer.start()
    with progress.training(state.step, last_step):
        progress.start_epoch(state.epoch, config.max_epochs)
        loop.run()
        if config.limit_reached(state):
            progress.complete()

    times = training.step.timer.summarize()
    lines = [summary.closing(times, state.step - first_step, world.size)]
    if record.earlier:
        lines.append(summary.over_all_launches(record.earlier, times, world.sync.elapsed_s))
    progress.info("\n".join(lines))
    if state.finished:
        record.after_last_step()
    else:
        number = world.sync.signal
        progress.notice(record.describe_stop(signal.Signals(number).name if number else "max_time"))
    # torchrun ends all ranks as soon as one exits with a signal's status, so all wait until rank 0 has printed.
    world.barrier()


def _check_sanity(call: Call, validation: Evaluation | None) -> set[str] | None:
    """Return the names that the sanity check logged, or None if the settings ask for no check."""
    if validation is None or not call.config.num_sanity_val_steps:
        return None
    call.attributes.num_sanity_val_batches = validation.planned_sanity_batches()
    call.attributes.sanity_checking = True
    try:
        names, call.attributes.num_sanity_val_batches = validation.check_sanity()
    finally:
        call.attributes.sanity_checking = False
    return names


def _build_validation_setup(call: Call, training: Training) -> ValidationSetup:
    return ValidationSetup(
        sources=training.validation.sources if training.validation else {},
        limit=call.config.limit_val_batches,
        saved_limit=training.settings.saved.get("limit_val_batches"),
        state=call.state,
        callbacks=call.callbacks,
        schedulers=training.step.optimizers.schedulers,
        saver=training.saver,
        progress=call.progress,
        world=call.world,
    )


def _build_loop(
    call: Call, training: Training, recorder: Recorder, validation_setup: ValidationSetup, sanity_names: set[str] | None
) -> FitLoop:
    step, validation = training.step, training.validation
    optimizers = step.optimizers
    own_names = [name for each in step.objectives for name in (each.loss_name, each.norm_name)]
    monitored = MonitoredMetrics(
        callbacks=call.callbacks,
        schedulers=optimizers.schedulers,
        saver=training.saver,
        higher_is_better=call.row_writer.higher_is_better,
        known=[*own_names, *optimizers.learning_rates(), *optimizers.group_learning_rates(), *(sanity_names or ())],
        needs_validation=validation is not None and sanity_names is None,
        state=call.state,
        recorder=recorder,
        world=call.world,
    )
    expects_losses = not hooks_of(call.model).optimizes_itself
    return FitLoop(
        state=call.state,
        config=call.config,
        world=call.world,
        data=training.data,
        before_step=training.pretrained_modes.update,
        train_step=step.run,
        validation=validation,
        validation_setup=validation_setup,
        schedulers=optimizers.schedulers,
        optimizer_modes=optimizers.modes,
        callbacks=call.callbacks,
        rows=TrainingRows(call.model, call.world, recorder, step.timer, optimizers, call.callbacks, call.row_writer),
        saver=training.saver,
        finite=step.finite,
        spikes=step.spikes,
        slow_ranks=SlowRanks(call.world, call.state.step, call.progress.notice),
        drift=DriftCheck(call.strategy, call.world),
        monitored=monitored,
        missing_updates=MissingUpdates(call.world.is_main and not call.state.step and expects_losses),
        unoptimized=UnoptimizedParameters(call.model, optimizers.all, call.world),
        timer=step.timer,
        progress=call.progress,
    )


@contextmanager
def _catching_signals(call: Call) -> Iterator[None]:
    with call.world.signals.catch():
        try:
            yield
        except BaseException:
            # When one rank exits with an error, torchrun sends SIGTERM to the others. So the call's clean-up runs
            # now, while the handlers are installed, and can finish a write and close the loggers.
            with call.cleanup:  # Unlike close(), this passes the error on to the contexts in it.
                raise


def _exit_if_signalled(call: Call, signal_handlers: ExitStack) -> None:
    if not call.world.sync.signal:
        # Remove the handlers first, and then check once more. A signal is then either recorded or handled normally.
        signal_handlers.close()
    if number := call.world.sync.signal or call.world.signals.received:
        signals.raise_exit(number)


def _skip_training(call: Call, notices: list[Notice]) -> None:
    limits = "the data's budget or max_steps" if call.config.sample_budget else "max_steps or max_epochs"
    finished = f"The run in {call.storage.location()} finished at step {call.state.step}"
    advice = f'Raise {limits} to continue it, choose a new run_dir, or pass resume="restart" to set it aside.'
    if changes := call.world.broadcast(made_by_user(notices)):
        raise UsageError(f"{finished}, so nothing would be trained with these new settings:{_lines(changes)}\n{advice}")
    best_weights.refuse_other_ranking(call)
    call.progress.notice(f"{finished}, so its weights are loaded and nothing is trained. {advice}")
    if notices:
        call.progress.notice(f"Those weights were trained with other settings than this launch has:{_lines(notices)}")
    # on_fit_start and on_fit_end still run, since the last launch may have died during an export in on_fit_end.
    call.callbacks.call("on_fit_start")
    call.world.barrier()


def _lines(notices: Sequence[Notice]) -> str:
    return "".join(f"\n  {str(notice).removesuffix(USING_NEW_VALUE)}" for notice in notices)


def _only_check_sanity(call: Call, loaders: Loaders) -> None:
    """With a limit of 0, run the sanity check, and leave the run folder alone."""
    call.choose_seed(None)
    call.attributes.total_steps = 0
    call.choose_settings(earlier={})
    sources = loaders.open_only_validation()
    if sources:
        call.initialize_lazy_modules("validation_step", next(iter(sources.values())))
    call.prepare_model(trains=False)
    _check_sanity(call, call.make_evaluation("val", sources) if sources else None)
    call.world.barrier()
