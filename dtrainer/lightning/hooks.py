"""Calls the hooks of a LightningModule, its datamodule and Lightning's callbacks."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, NamedTuple

from dtrainer.errors import add_note
from dtrainer.lightning.code_names import finds_own_rows
from dtrainer.lightning.log_calls import LogReceiver
from dtrainer.lightning.profiling import Profiling
from dtrainer.lightning.repeats import Repeats
from dtrainer.lightning.support import base_class, defines, is_users_own, transfer_hook_owner

_REPEAT_NOTE = (
    "This rank had no batch left, and repeated one, which all_gather leaves out. If that is the cause, set "
    "needs_all_ranks = True on the LightningModule."
)
_PHASES = {"fit": "validation", "validate": "validation", "test": "test", "predict": "predict"}
_TRANSFER_HOOKS = ("on_before_batch_transfer", "transfer_batch_to_device", "on_after_batch_transfer")


class OpenBatch(NamedTuple):
    """A training batch, from when its step method returns until `on_train_batch_end` is called."""

    outputs: Any
    batch: Any
    batch_idx: int
    is_repeat: bool


class HookCaller:
    """Owns the user's LightningModule, and what the adapter keeps for the current call of the trainer."""

    trainer: Any
    """What the module sees as `self.trainer`."""
    logs: LogReceiver
    phase: str
    """The word in the names of the call's evaluation hooks: "validation", "test" or "predict"."""

    def __init__(self, original: Any) -> None:
        self.original = original
        self.open_batch: OpenBatch | None = None
        self.has_several_loaders: bool | None = None
        self.repeats: Repeats | None = None
        """Set during a `fit` in which a rank may repeat a batch."""
        self._gathers_repeats: bool | None = None
        self._known_callbacks: list[Any] = []
        self._listeners: dict[tuple[str, tuple[str, ...]], list[Any]] = {}
        self._parameters: dict[tuple[int, str], list[inspect.Parameter] | None] = {}
        self.profiling: Profiling = Profiling(None)

    @contextmanager
    def during_call(self, call: str, trainer: Any, logs: LogReceiver) -> Iterator[None]:
        """Both refer to the model, so they are dropped afterwards. Else only the garbage collector would free it."""
        self.phase, self.trainer, self.logs = _PHASES[call], trainer, logs
        self._transfer_owners = {
            hook: transfer_hook_owner(hook, self.original, trainer.datamodule) for hook in _TRANSFER_HOOKS
        }
        self.moves_batches = any(defines(self._transfer_owners[hook], hook) for hook in _TRANSFER_HOOKS[:2])
        try:
            yield
        finally:
            del self.trainer, self.logs, self._transfer_owners
            self.open_batch = self.repeats = self._gathers_repeats = None
            self._parameters.clear()

    def call(self, name: str, *arguments: Any, leave_out: tuple[str, ...] = ()) -> Any:
        """Call a hook of the callbacks and then that of the module, whose result is returned."""
        self.call_callbacks(name, *arguments, leave_out=leave_out)
        with self.profiling.hook(self.original, name):
            return getattr(self.original, name)(*arguments)

    def call_callbacks(self, name: str, *arguments: Any, leave_out: tuple[str, ...] = ()) -> None:
        """`leave_out` has the names of Lightning's classes whose instances are not called."""
        for callback in self.listeners(name, leave_out):
            with self.profiling.hook(callback, name):
                getattr(callback, name)(self.trainer, self.original, *arguments)

    def call_with_batch(self, name: str, *arguments: Any, with_callbacks: bool = True) -> None:
        """Like `call`, for a hook whose last argument is `dataloader_idx`, which it need not take."""
        for callback in self.listeners(name) if with_callbacks else ():
            with self.profiling.hook(callback, name):
                getattr(callback, name)(*self.taken_by(callback, name, self.trainer, self.original, *arguments))
        with self.profiling.hook(self.original, name):
            getattr(self.original, name)(*self.taken_by(self.original, name, *arguments))

    def listeners(self, name: str, leave_out: tuple[str, ...] = ()) -> list[Any]:
        """Return the callbacks that override a hook, so that an unused one costs a step nothing."""
        if self.trainer.callbacks != self._known_callbacks:
            self._known_callbacks, self._listeners = list(self.trainer.callbacks), {}
        if (name, leave_out) not in self._listeners:
            self._listeners[name, leave_out] = [
                callback
                for callback in self._known_callbacks
                if defines(callback, name) and not any(base_class(callback, kind) for kind in leave_out)
            ]
        return self._listeners[name, leave_out]

    def taken_by(self, owner: Any, name: str, *arguments: Any) -> tuple[Any, ...]:
        """Return as many of the arguments as the method takes. The last one is `dataloader_idx`.

        As in Lightning, the index of the only loader is left out, since that place may have another argument.
        """
        key = id(owner), name
        if key not in self._parameters:
            self._parameters[key] = _positional_parameters(getattr(owner, name))
        parameters = self._parameters[key]
        is_one_of_several = name != "training_step" and (arguments[-1] or self.has_several_loaders)
        if parameters is None:
            return arguments if is_one_of_several else arguments[:-1]
        if len(parameters) < len(arguments):
            return arguments[: len(parameters)]
        last = parameters[len(arguments) - 1]
        return arguments if is_one_of_several or self._asks_for_index(last) else arguments[:-1]

    def _asks_for_index(self, parameter: inspect.Parameter) -> bool:
        """Only `adapt` does not know whether there are several loaders."""
        is_named = self.has_several_loaders is None and "loader" in parameter.name
        return is_named or parameter.default is parameter.empty

    def transfer(self, batch: Any, device: Any, dataloader_idx: int) -> Any:
        """Call the three transfer hooks. The trainer has moved the batch, unless `moves_batches` is True."""
        owners = self._transfer_owners
        if self.moves_batches:
            batch = owners["on_before_batch_transfer"].on_before_batch_transfer(batch, dataloader_idx)
            batch = owners["transfer_batch_to_device"].transfer_batch_to_device(batch, device, dataloader_idx)
        return owners["on_after_batch_transfer"].on_after_batch_transfer(batch, dataloader_idx)

    def end_training_batch(self) -> None:
        """Call `on_train_batch_end`, if it is still due. The batch's backward pass and any update must be done."""
        if self.open_batch:
            (outputs, batch, batch_idx, is_repeat), self.open_batch = self.open_batch, None
            with self.repeating() if is_repeat else nullcontext():
                self.logs.batch = batch
                self.call("on_train_batch_end", outputs, batch, batch_idx, leave_out=("Checkpoint",))
            self.logs.batch = None
            if self.repeats:
                self.repeats.after_batch()

    def watch_repeats(self) -> None:
        """Have `end_step` take repeated batches back out of the module and the user's callbacks."""
        self.repeats = Repeats(self.logs.world, lambda: [self.original, *filter(is_users_own, self.trainer.callbacks)])

    def end_step(self) -> None:
        """Every rank must call this, after `end_training_batch`."""
        if self.repeats:
            self.repeats.after_step()

    @contextmanager
    def repeating(self) -> Iterator[None]:
        """Keep a repeated batch out of the logs, the torchmetrics objects and what the ranks gather.

        A step that finds its own rows by its rank needs every rank's, so it gathers the repeat, as under Lightning.
        """
        if self._gathers_repeats is None:
            self._gathers_repeats = finds_own_rows(self.original)
        try:
            with self.logs.discarding(), self.logs.world.running_filler(not self._gathers_repeats):
                yield
        except Exception as error:
            add_note(error, _REPEAT_NOTE)
            raise

    @contextmanager
    def evaluating(self) -> Iterator[None]:
        """This begins before the trainer puts the model in eval mode, and ends after it has undone that."""
        original = self.original
        self._modes = {module: module.training for module in original.modules()}
        self.logs.set_epoch_aside()
        try:
            yield
        finally:
            self.logs.bring_epoch_back()
            self._restore_modes()
            del self._modes
        if defines(original, hook := f"on_{self.phase}_model_train"):
            getattr(original, hook)()

    def start_evaluation(self) -> None:
        if defines(self.original, hook := f"on_{self.phase}_model_eval"):  # It takes the place of `eval()`.
            self._restore_modes()
            getattr(self.original, hook)()
        self.call(f"on_{self.phase}_start")
        self.call(f"on_{self.phase}_epoch_start")

    def _restore_modes(self) -> None:
        for module, training in self._modes.items():
            module.training = training


def _positional_parameters(method: Callable[..., Any]) -> list[inspect.Parameter] | None:
    """Return None if the method takes any number."""
    parameters = inspect.signature(method).parameters.values()
    if any(each.kind is each.VAR_POSITIONAL for each in parameters):
        return None
    return [each for each in parameters if each.kind <= each.POSITIONAL_OR_KEYWORD]
