"""Passes the trainer's callback hooks on to a LightningModule's hooks."""

from __future__ import annotations

import json
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any, cast

from dtrainer.callbacks.base import Callback
from dtrainer.lightning.adapter.logs import Logs
from dtrainer.lightning.hooks import HookCaller
from dtrainer.lightning.hyperparameters import without_secrets
from dtrainer.lightning.support import defines
from dtrainer.metrics.saved_state import gather_row, restore_row
from dtrainer.trainer_view import TrainerView


class LightningHooks(Callback):
    """Each adapted module has one in its `own_callbacks`. Checkpoints store its state under this class name."""

    def __init__(self, hooks: HookCaller) -> None:
        self._hooks, self._original = hooks, hooks.original

    @property
    def _logs(self) -> Logs:
        return cast(Logs, self._hooks.logs)

    def on_fit_start(self, trainer: TrainerView) -> None:
        self._original.on_fit_start()
        # In a new run, on_train_start waits for the sanity check. A resumed run has none.
        if trainer.step:
            self._original.on_train_start()

    def on_epoch_start(self, trainer: TrainerView) -> None:
        if not trainer.step:
            self._original.on_train_start()
        self._original.on_train_epoch_start()

    def on_before_update(self, trainer: TrainerView) -> None:
        self._step_plateau_schedulers(trainer, "step")
        self._logs.in_step, self._logs.batch = True, None
        self._original.on_before_optimizer_step(trainer.optimizers[0])

    def on_step_end(self, trainer: TrainerView) -> None:
        self._hooks.end_training_batch()
        self._hooks.end_step()
        self._logs.in_step, self._logs.batch = False, None
        self._logs.epoch.flush()

    @contextmanager
    def wrap_evaluation(self, trainer: TrainerView) -> Iterator[None]:
        self._hooks.trainer._evaluating = True
        with self._hooks.evaluating():
            yield
        self._hooks.trainer._evaluating = False

    def on_validation_end(self, trainer: TrainerView) -> None:
        self._hooks.call(f"on_{self._hooks.phase}_end")

    def on_epoch_end(self, trainer: TrainerView) -> None:
        if defines(self._original, "on_train_epoch_end"):
            self._logs.reduce_epoch()  # So that the hook finds the epoch's values in callback_metrics.
            self._original.on_train_epoch_end()
        self._logs.end_epoch()
        self._step_plateau_schedulers(trainer, "epoch")

    def on_fit_end(self, trainer: TrainerView) -> None:
        self._original.on_train_end()
        self._original.on_fit_end()

    def forget_scores(self, metrics: Collection[str]) -> None:
        for config in self._hooks.trainer.lr_scheduler_configs:
            config.forget_scores(metrics)

    def state_dict(self) -> dict[str, Any]:
        proxy, logs = self._hooks.trainer, self._logs
        hparams = json.loads(json.dumps(dict(self._original.hparams), default=str, skipkeys=True))
        return {
            "hparams": without_secrets(hparams),
            "ranks": [{"row": states} for states in gather_row(logs.epoch, logs.world)],
            "forked": sorted(logs.forked),
            "epoch_metrics": proxy._epoch_metrics,
            "scores": [config.scores for config in proxy.lr_scheduler_configs],
            "forgot_after": [config.forgot_after for config in proxy.lr_scheduler_configs],
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        proxy, logs = self._hooks.trainer, self._logs
        restore_row(logs.epoch, [rank["row"] for rank in state["ranks"]], logs.world)
        logs.forked, proxy._epoch_metrics = set(state["forked"]), state["epoch_metrics"]
        for config, scores in zip(proxy.lr_scheduler_configs, state["scores"], strict=False):
            config.scores = scores
        for config, ticks in zip(proxy.lr_scheduler_configs, state.get("forgot_after", []), strict=False):
            config.forgot_after = ticks

    def _step_plateau_schedulers(self, trainer: TrainerView, interval: str) -> None:
        proxy = self._hooks.trainer
        for config in proxy.lr_scheduler_configs:
            if config.reduce_on_plateau and config.interval == interval:
                metrics = trainer.metrics | proxy._epoch_metrics
                self._logs.modes.check(proxy, metrics)
                config.step_on_plateau(metrics)
