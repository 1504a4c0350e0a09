"""Draws the random configurations of scripts/compare.

A configuration is a list of launches. A launch is one call of `fit`, and each launch resumes the run of the one before.
"""

import copy
import math
import random
from dataclasses import dataclass
from typing import Any

INDEXED_KINDS = ("tensors", "augmented", "sampler", "batch sampler", "distributed sampler", "list")
STREAM_KINDS = ("stream", "sharded stream")
LOGGING_HOOKS = (
    *("on_fit_start", "on_epoch_start", "on_before_update", "on_step_end", "on_metrics", "on_epoch_end"),
    *("on_validation_start", "on_validation_end", "module.on_validation_start", "module.on_validation_end"),
)
STOP_HOOKS = ("on_step_end", "on_metrics", "on_validation_end", "on_epoch_end", "on_epoch_start")
VALIDATION_SIGNAL_HOOKS = ("on_validation_start", "validation_step", "validation_step", "module.on_validation_end")


@dataclass
class LoaderConfig:
    kind: str
    samples: int
    batch_size: int
    shuffle: bool
    drop_last: bool
    workers: int
    has_length: bool
    """Whether a stream has `len()`."""
    has_state: bool
    """Whether a stream's loader has `state_dict()`."""

    @property
    def is_stream(self) -> bool:
        return self.kind in STREAM_KINDS

    @property
    def length_is_known(self) -> bool:
        return self.has_length or not self.is_stream


@dataclass
class ModelConfig:
    dtype: str
    dropout: float
    batch_norm: bool
    weighs_tokens: bool
    """`batch_weight` counts the tokens that are not masked, which may be none."""
    needs_all_ranks: bool
    none_every: int | None
    """One batch in this many returns no loss."""
    nan_every: int | None
    """One batch in this many returns a NaN loss."""
    optimizer: str
    lr: float
    updates: str
    """One optimizer ("single"), or two that update "together" or "alternating"."""
    schedulers: list[str]
    torchmetrics: bool
    logs_train_loss: bool


@dataclass
class Request:
    """Something that is done once, at the first call of `hook` after `after_steps` steps of a launch."""

    action: str
    """Either "SIGTERM", or the name of a method of the trainer: "stop" or "request_save"."""
    hook: str
    after_steps: int
    rank: int
    """The rank that calls the method, modulo the number of ranks."""


@dataclass
class Launch:
    seed: int
    ranks: int
    always_joins_group: bool
    """Whether a single rank makes a process group, as under torchrun."""
    model: ModelConfig
    train: LoaderConfig
    val: dict[str, LoaderConfig]
    val_as_dict: bool
    """Whether several validation loaders are passed as a dict or as a list."""
    settings: dict[str, Any]
    """Arguments of `dt.Trainer`."""
    monitor: str
    """The metric that callbacks and a plateau scheduler follow."""
    callbacks: dict[str, dict[str, Any]]
    """The arguments of each built-in callback, by its name."""
    logs_in_hooks: dict[str, str]
    """The hooks that log a random value, each with its `reduce`."""
    uses_on_before_update: bool
    requests: list[Request]
    evaluates: str | None = None
    """The checkpoint that `validate`, `test` and `predict` use after `fit`."""
    evaluates_with_new_objects: bool = False


class Dice(random.Random):
    def chance(self, probability: float) -> bool:
        return self.random() < probability

    def maybe(self, probability: float, value: Any) -> Any:
        """`value` with that probability, and otherwise `None`."""
        return value if self.chance(probability) else None

    def some(self, probability: float, values: tuple) -> list:
        return [value for value in values if self.chance(probability)]


def make_configuration(seed: int, number: int) -> list[Launch]:
    dice = Dice(f"{seed}/{number}")
    launches = [draw_first_launch(dice)]
    for _ in range(dice.choice([0, 0, 1, 1, 1, 2])):
        resume = draw_resume(dice, launches[-1])
        ending = dice.choice(["signal", "signal", "signal in validation", "signal in validation", "stop", "budget"])
        add_ending(dice, launches[-1], ending)
        if dice.chance(0.85 if ending in ("stop", "budget") else 0.25):
            raise_budget(dice, resume)
        launches.append(resume)

    last = launches[-1]
    add_ending(dice, last, dice.choice(["stop", "budget"]))
    last.evaluates = "best" if "KeepBest" in last.callbacks and dice.chance(0.7) else "last"
    last.evaluates_with_new_objects = dice.chance(0.5)
    return launches


def draw_first_launch(dice: Dice) -> Launch:
    model, train = draw_model(dice), draw_loader(dice, batches=dice.randint(5, 18))
    names = "abc"[: dice.choice([0, 1, 1, 1, 1, 2, 2, 3])]
    val = {name: draw_loader(dice, batches=dice.randint(1, 7)) for name in names}
    launch = Launch(
        seed=dice.randrange(1000),
        ranks=dice.randint(1, 3),
        always_joins_group=dice.chance(0.5),
        model=model,
        train=train,
        val=val,
        # The trainer would take a list of lists of batches for one list of batches.
        val_as_dict=dice.chance(0.5) or all(loader.kind == "list" for loader in val.values()),
        settings=draw_settings(dice, model, train, list(val.values())),
        monitor="train_loss/0" if model.updates == "alternating" else "train_loss",
        callbacks=draw_callbacks(dice),
        logs_in_hooks={hook: dice.choice(["mean", "sum", "min", "max"]) for hook in dice.some(0.3, LOGGING_HOOKS)},
        uses_on_before_update=dice.chance(0.6),
        requests=[],
    )
    draw_step_size(dice, launch)
    if validates(launch) and dice.chance(0.85):
        launch.monitor = "val_loss" if len(val) == 1 else "val_loss/a" if launch.val_as_dict else "val_loss/0"
    if "cosine" in model.schedulers and not train.length_is_known:
        # That scheduler needs `total_steps`.
        launch.settings["max_steps"] = dice.randint(8, 24)
    return launch


def draw_loader(dice: Dice, batches: int) -> LoaderConfig:
    batch_size = dice.randint(1, 6)
    return LoaderConfig(
        kind=dice.choice(STREAM_KINDS if dice.chance(0.3) else INDEXED_KINDS),
        samples=batches * batch_size + dice.randrange(batch_size),
        batch_size=batch_size,
        shuffle=dice.chance(0.7),
        drop_last=batches > 4 and dice.chance(0.3),
        workers=int(dice.chance(0.06)),
        has_length=dice.chance(0.5),
        has_state=dice.chance(0.3),
    )


def draw_model(dice: Dice) -> ModelConfig:
    return ModelConfig(
        dtype=dice.choice(["float32", "float32", "float64"]),
        dropout=dice.choice([0.0, 0.3]),
        batch_norm=dice.chance(0.3),
        weighs_tokens=dice.chance(0.35),
        needs_all_ranks=dice.chance(0.2),
        none_every=dice.maybe(0.2, dice.randint(2, 5)),
        nan_every=dice.maybe(0.2, dice.randint(5, 9)),
        optimizer=dice.choice(["SGD", "AdamW"]),
        lr=dice.choice([0.01, 0.03, 0.1]),
        updates=dice.choice(["single", "single", "single", "together", "alternating"]),
        schedulers=dice.some(0.3, ("step", "cosine", "epoch", "plateau")),
        torchmetrics=dice.chance(0.4),
        logs_train_loss=dice.chance(0.2),
    )


def draw_settings(dice: Dice, model: ModelConfig, train: LoaderConfig, val: list[LoaderConfig]) -> dict[str, Any]:
    budget = dice.choice(["epochs", "steps", "both"])
    return {
        "max_epochs": dice.randint(2, 4) if budget != "steps" else None,
        "max_steps": dice.randint(8, 24) if budget != "epochs" else None,
        "validate_every": draw_interval(dice, train),
        "log_every": draw_interval(dice, train),
        "checkpoint_every": draw_interval(dice, train),
        "keep_checkpoints": dice.choice([1, 2, 3, 100]),
        "num_sanity_val_steps": dice.choice([0, 1, 2, -1]),
        "limit_train_batches": draw_limit(dice, [train], least=3),
        "limit_val_batches": draw_limit(dice, val, least=1),
        "precision": dice.choice(["bf16", "fp16"]) if model.dtype == "float32" and dice.chance(0.3) else "fp32",
        "gradient_clip_norm": dice.maybe(0.35, dice.choice([0.1, 1.0])),
        "on_nonfinite": "skip" if dice.chance(0.9 if model.nan_every else 0.1) else "raise",
        "seed": dice.maybe(0.5, dice.randrange(1000)),
    }


def draw_interval(dice: Dice, train: LoaderConfig) -> str | list[str] | None:
    """Never a wall time, which would fall on another step in each run."""
    steps, epochs = f"{dice.randint(1, 6)} steps", dice.choice(["1 epoch", "1 epoch", "2 epochs"])
    choices = [steps, steps, steps, epochs, epochs, [steps, epochs], None]
    if train.length_is_known:
        choices += [f"{dice.choice([0.25, 0.3, 0.5])} epoch"] * 2
    return dice.choice(choices)


def draw_limit(dice: Dice, loaders: list[LoaderConfig], least: int) -> int | float | None:
    choices = [dice.randint(least, least + 6)]
    if all(loader.length_is_known for loader in loaders):
        choices.append(dice.choice([0.6, 0.75, 1.0]))
    return dice.maybe(0.25, dice.choice(choices))


def draw_step_size(dice: Dice, launch: Launch) -> None:
    """Set either `accumulate_grad_batches` or a `global_batch_size` that fits the loader and the ranks."""
    train, batches_per_rank = launch.train, dice.choice([1, 1, 2, 3])
    launch.settings.update(accumulate_grad_batches=batches_per_rank, global_batch_size=None)
    if train.kind not in ("list", "batch sampler") and dice.chance(0.35):
        needs_all_ranks = launch.model.needs_all_ranks or train.kind == "sharded stream"
        batches = launch.ranks * batches_per_rank if needs_all_ranks else dice.randint(1, 5)
        launch.settings.update(accumulate_grad_batches=1, global_batch_size=batches * train.batch_size)


def draw_callbacks(dice: Dice) -> dict[str, dict[str, Any]]:
    callbacks = {
        "KeepBest": dice.maybe(0.5, {"mode": dice.choice(["min", "max"]), "k": dice.randint(1, 2)}),
        "EarlyStopping": dice.maybe(0.25, {"patience": dice.randint(1, 4), "min_delta": dice.choice([0.0, 0.05])}),
        "EMA": dice.maybe(0.3, {"decay": dice.choice([0.5, 0.9])}),
    }
    return {name: arguments for name, arguments in callbacks.items() if arguments}


def draw_resume(dice: Dice, before: Launch) -> Launch:
    """The same launch, with a few changes. Inside an epoch a stream refuses some, so those are rare."""
    launch = copy.deepcopy(before)
    train = launch.train
    if dice.chance(0.1 if train.kind == "sharded stream" else 0.45) and not launch.model.needs_all_ranks:
        launch.ranks = dice.choice([ranks for ranks in (1, 2, 3) if ranks != before.ranks])
    if train.kind != "list" and dice.chance(0.05 if train.is_stream else 0.3):
        train.batch_size = max(1, train.batch_size + dice.choice([-2, -1, 1]))
    is_resized = (launch.ranks, train.batch_size) != (before.ranks, before.train.batch_size)
    if dice.chance(1.0 if is_resized and launch.settings["global_batch_size"] else 0.1):
        draw_step_size(dice, launch)
    if dice.chance(0.25):
        launch.model.lr /= 2
    if dice.chance(0.15):
        launch.settings[dice.choice(["log_every", "checkpoint_every"])] = draw_interval(dice, train)
    if dice.chance(0.15):
        launch.callbacks = draw_callbacks(dice)
    return launch


def raise_budget(dice: Dice, launch: Launch) -> None:
    if launch.settings["max_epochs"]:
        launch.settings["max_epochs"] += dice.randint(1, 2)
    if launch.settings["max_steps"]:
        launch.settings["max_steps"] += dice.randint(1, 10)


def add_ending(dice: Dice, launch: Launch, ending: str) -> None:
    """Add the request that ends the launch, unless its budget does, and sometimes a request to save."""

    def add(action: str, hooks: tuple[str, ...]) -> Request:
        hook = dice.choice([hook for hook in hooks if validates(launch) or "validation" not in hook])
        after_steps = dice.randint(1, max(1, estimate_steps(launch) // 3))
        launch.requests.append(Request(action, hook, after_steps, rank=dice.randrange(3)))
        return launch.requests[-1]

    if dice.chance(0.2):
        add("request_save", STOP_HOOKS)
    if ending == "stop":
        add("stop", STOP_HOOKS)
    elif ending == "signal in validation" and validates(launch):
        request = add("SIGTERM", VALIDATION_SIGNAL_HOOKS)
        if request.hook == "validation_step":
            # Rank 0 signals itself in its first batch. Only if it has a second is the validation sure to be cut short.
            first = launch.val["a"]
            first.samples = max(first.samples, 7 * first.batch_size)
            launch.settings["limit_val_batches"] = None
    elif ending != "budget":
        add("SIGTERM", ("on_step_end", "on_step_end", *STOP_HOOKS))


def validates(launch: Launch) -> bool:
    return bool(launch.val and launch.settings["validate_every"])


def estimate_steps(launch: Launch) -> int:
    """Roughly how many steps the whole run has."""
    settings, train = launch.settings, launch.train
    samples_per_step = launch.ranks * settings["accumulate_grad_batches"] * train.batch_size
    steps_per_epoch = math.ceil(train.samples / (settings["global_batch_size"] or samples_per_step))
    return min(settings["max_steps"] or math.inf, steps_per_epoch * (settings["max_epochs"] or math.inf))
