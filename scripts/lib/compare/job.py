"""One launch of scripts/compare on one rank. It uses only dtrainer's public API, so it runs with any revision."""

import os
import signal
import traceback
from pathlib import Path
from typing import Any

import torch

import dtrainer as dt
from compare.configs import Launch, LoaderConfig, Request
from compare.data import make_loader, random_number
from compare.model import Net, make_model
from compare.results import plain


class Observer(dt.Callback):
    """Records each hook call, logs from the hooks that the launch names, and makes the launch's requests."""

    def __init__(self, launch: Launch, calls: list[tuple]) -> None:
        self.launch, self.calls = launch, calls
        self.pending = list(launch.requests)
        self.first_step = self.steps_seen = 0

    def report(self, trainer: dt.Trainer, hook: str, *details: Any) -> None:
        self.calls.append((hook, f"step {trainer.step}", f"epoch {trainer.epoch}", *plain(details)))
        if reduce := self.launch.logs_in_hooks.get(hook):
            trainer.model.log(f"from_{hook}", random_number() + trainer.world.rank, reduce=reduce)
        if trainer.fitting and not trainer.sanity_checking:
            for request in list(self.pending):
                if request.hook == hook and trainer.step >= self.first_step + request.after_steps:
                    self.pending.remove(request)
                    self.calls.append(("request", request.action))
                    make_request(trainer, request)

    def on_fit_start(self, trainer: dt.Trainer) -> None:
        self.first_step = trainer.step
        self.report(trainer, "on_fit_start", self.steps_seen, trainer.metrics)

    def on_epoch_start(self, trainer: dt.Trainer) -> None:
        self.report(trainer, "on_epoch_start")

    def on_step_end(self, trainer: dt.Trainer) -> None:
        self.steps_seen += 1
        self.report(trainer, "on_step_end")

    def on_validation_start(self, trainer: dt.Trainer) -> None:
        self.report(trainer, "on_validation_start")

    def on_validation_end(self, trainer: dt.Trainer) -> None:
        self.report(trainer, "on_validation_end", trainer.metrics)

    def on_metrics(self, trainer: dt.Trainer, row: dict) -> None:
        self.report(trainer, "on_metrics", row)

    def on_epoch_end(self, trainer: dt.Trainer) -> None:
        self.report(trainer, "on_epoch_end")

    def on_fit_end(self, trainer: dt.Trainer) -> None:
        self.report(trainer, "on_fit_end", trainer.finished)

    def on_exception(self, trainer: dt.Trainer, error: BaseException) -> None:
        self.report(trainer, "on_exception", public_type(error))

    def state_dict(self) -> dict:
        return {"steps_seen": self.steps_seen}

    def load_state_dict(self, state: dict) -> None:
        self.steps_seen = state["steps_seen"]


class UpdateObserver(Observer):
    """Only some launches use `on_before_update`, because a step takes another path when a callback has it."""

    def on_before_update(self, trainer: dt.Trainer) -> None:
        gradients = [parameter.grad for parameter in trainer.model.parameters() if parameter.grad is not None]
        self.report(trainer, "on_before_update", sum(gradient.sum().item() for gradient in gradients))
        gradients[0].mul_(0.5)


def make_request(trainer: dt.Trainer, request: Request) -> None:
    world = trainer.world
    if request.action == "SIGTERM":
        os.kill(os.getpid(), signal.SIGTERM)
        # Only rank 0 runs that validation step, so it cannot wait for the others.
        depends_on_timing = request.hook != "validation_step"
    else:
        if world.rank == request.rank % world.size:
            getattr(trainer, request.action)()
        # After a row or a validation a request must act at once, and a barrier would hide it if it did not.
        depends_on_timing = request.hook in ("on_step_end", "on_epoch_start")
    if depends_on_timing and world.size > 1:
        world.barrier()


def public_type(error: BaseException) -> str:
    """The name of the exception's nearest documented class. dtrainer is free to rename its other subclasses."""
    for error_class in type(error).__mro__:
        if error_class.__name__ == "UsageError" or not error_class.__module__.startswith("dtrainer"):
            return error_class.__name__
    raise AssertionError("Every exception derives from BaseException.")


def make_trainer_and_model(launch: Launch, run_dir: Path, calls: list[tuple]) -> tuple[dt.Trainer, Net]:
    observer = (UpdateObserver if launch.uses_on_before_update else Observer)(launch, calls)
    callbacks = [observer]
    for name, arguments in launch.callbacks.items():
        monitor = {} if name == "EMA" else {"monitor": launch.monitor}
        callbacks.append(getattr(dt, name)(**monitor, **arguments))
    dt.seed_everything(launch.seed)
    trainer = dt.Trainer(run_dir, device="cpu", progress=False, callbacks=callbacks, **launch.settings)
    # Each rank starts with other weights, and the trainer must replace them with rank 0's.
    torch.manual_seed(launch.seed + trainer.world.rank)
    return trainer, make_model(launch.model, launch.monitor, observer.report)


def make_loaders(launch: Launch, configs: dict[str, LoaderConfig], trainer: dt.Trainer) -> Any:
    """`None`, one loader, or a dict or list of several."""
    dtype, world = getattr(torch, launch.model.dtype), trainer.world
    loaders = {name: make_loader(config, dtype, world.rank, world.size) for name, config in configs.items()}
    if len(loaders) <= 1:
        return next(iter(loaders.values()), None)
    return loaders if launch.val_as_dict else list(loaders.values())


def weights_to_compare(launch: Launch, model: Net) -> Any:
    """With EMA, releases differ in which weights they leave in the model. Checkpoints have both kinds."""
    return None if "EMA" in launch.callbacks else model.state_dict()


def fit_and_evaluate(launch: Launch, run_dir: Path, result: dict[str, Any]) -> None:
    """Fills `result` as it goes, so that what came before an exception is compared too."""
    trainer, model = make_trainer_and_model(launch, run_dir, result["calls"])
    train = make_loaders(launch, {"train": launch.train}, trainer)
    try:
        trainer.fit(model, train, make_loaders(launch, launch.val, trainer))
    except SystemExit as stop:
        result["exit status"] = stop.code
    result["after fit"] = plain(
        {
            "position": (trainer.step, trainer.epoch, trainer.finished),
            "weights": weights_to_compare(launch, model),
            "metrics": trainer.metrics,
            "num_sanity_val_batches": trainer.num_sanity_val_batches,
            "the caller's next random number": random_number(),
        }
    )
    if not launch.evaluates:
        return

    if launch.evaluates_with_new_objects:
        trainer, model = make_trainer_and_model(launch, run_dir, result["calls"])
    for method in ("validate", "test", "predict"):
        loaders = make_loaders(launch, launch.val or {"train": launch.train}, trainer)
        result[method] = plain(getattr(trainer, method)(model, loaders, checkpoint=launch.evaluates))
    result["weights after evaluation"] = plain(weights_to_compare(launch, model))


def run_launch(launch: Launch, run_dir: Path) -> dict[str, Any]:
    """What this rank saw, as plain values. "raised" is the type of the exception that ended the launch, if any."""
    result: dict[str, Any] = {"raised": None, "calls": []}
    # Every result has the same keys, so that a difference is reported by its cause and not as a missing key.
    result |= dict.fromkeys(["exit status", "after fit", "validate", "test", "predict", "weights after evaluation"])
    try:
        fit_and_evaluate(launch, run_dir, result)
    except Exception as error:
        traceback.print_exc()
        result["raised"] = public_type(error)
    return result
