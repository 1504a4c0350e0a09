"""Runs the commands that need a model: builds the trainer, the model and the data, and calls the trainer."""

from __future__ import annotations

import contextlib
import functools
import inspect
import io
import pkgutil
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from jsonargparse import Namespace

import dtrainer as dt
from dtrainer.checkpoint.folder import CheckpointFolder, read_seed
from dtrainer.cli import default_recipe, estimate, layouts, outputs, resolved, tune
from dtrainer.cli.console import is_first_rank, say, show
from dtrainer.cli.options import COMMANDS, Options, is_lightning
from dtrainer.cli.tools import TOOLS
from dtrainer.deferred import defer_init_without_drawing
from dtrainer.errors import Mistake, UsageError
from dtrainer.module import sample_budget_of
from dtrainer.storage import Location, Url, open_storage, output_at, parse_location
from dtrainer.storage.names import PREDICTIONS


def run(command: str, arguments: Sequence[str]) -> None:
    """Run one of `COMMANDS` with the arguments that follow it on the command line."""
    # jsonargparse itself prints the help for options such as --trainer.loggers.help, and would do so on every rank.
    with contextlib.redirect_stdout(sys.stdout if is_first_rank() else io.StringIO()):
        options = Options(command, arguments)
        if options.preview.help:
            show(options.help())
            return
        config = options.resolve()
        if config.print_config:
            show(resolved.as_yaml(options.parser, config), end="")
            return

    if command == "preview":
        if is_first_rank():
            _preview(options, config)
        return
    if command == "estimate" and config.memory_gib is not None:
        build = functools.partial(_build_for_estimate, options, config)
        is_for_gpu = config.trainer.device != "cpu"
        show(layouts.recommend(build, config.ranks, config.memory_gib, is_for_gpu))
        return
    checkpoint = _choose_checkpoint(command, config)
    trainer, model, data = _build(options, config, checkpoint)
    trainer._attributes.cli_settings = resolved.flat(options.parser, config)
    trainer._attributes.min_batches_per_step = default_recipe.min_batches_per_step(config)
    _check_data_and_limit(command, trainer, model, data)
    if config.dry_run:
        if trainer.world.is_main:
            # scripts/run reads the device from the end of this line.
            show(f"The settings are valid. Device: {trainer.world.device.type}")
    elif command == "fit":
        if options.is_recipe:
            say("Training the built-in recipe, a byte-level GPT. Use --model to train your own model.")
        config.trainer.run_dir = str(trainer.run_dir)
        if trainer.resume == "restart":
            config.trainer.resume = "auto"  # Whoever runs the folder's config.yaml means to continue this run.
        trainer._attributes.config_yaml = resolved.for_run_folder(options.parser, config)
        trainer.fit(model, datamodule=data)
    elif command == "estimate":
        show(estimate.run(trainer, model, data, config.ranks, is_for_gpu=config.trainer.device != "cpu"))
    elif command == "tune":
        tune.run(trainer, model, data, config)
    elif command == "predict":
        _predict(trainer, model, data, checkpoint, config.output)
    else:
        metrics = getattr(trainer, command)(model, datamodule=data, checkpoint=checkpoint)
        if trainer.world.is_main:
            show(outputs.as_json(metrics))


def _preview(options: Options, config: Namespace) -> None:
    """Only the data is built, so it gets the name of the model's tokenizer."""
    if config.data is None or not hasattr(pkgutil.resolve_name(config.data.class_path), "preview"):
        raise UsageError(
            "preview shows conversations. Pass --data dtrainer.recipes.causal_lm.ChatData, with --data.train."
        )
    if config.records < 1:
        raise UsageError(f"--records is {config.records}; expected 1 or more.")
    if config.data.init_args.get("tokenizer", "") is None:
        config.data.init_args.tokenizer = config.get("model.init_args.tokenizer") or config.get("model.init_args.name")
    for text in _instantiate(options, config, "data").preview(config.records):
        show(f"{text}\n")


def _predict(trainer: dt.Trainer, model: Any, data: Any, checkpoint: str | None, output: str | None) -> None:
    location: Location = trainer.local_dir / PREDICTIONS
    if output and not trainer.fast_dev_run:
        location = parse_location(output)
    elif isinstance(run_dir := parse_location(trainer.run_dir), Url) and not trainer.fast_dev_run:
        location = run_dir / location.name
    with contextlib.ExitStack() as upload:

        def prepare() -> Path:
            outputs.check_replaceable(path := upload.enter_context(output_at(location, "predict")))
            return path

        with outputs.writing_predictions(trainer.world.run_on_main(prepare), shown_as=str(location)) as write:
            trainer.predict(model, datamodule=data, checkpoint=checkpoint, on_output=write)
            upload.close()


def overview() -> str:
    """Return the text of `dtrainer --help`."""
    commands = [f"  {name:<10}{summary}" for name, summary in {**COMMANDS, **TOOLS}.items()]
    example = [
        "dtrainer --model models.Net --data data.Digits --trainer.max_epochs 5 \\",
        "    --trainer.run_dir runs/a --trainer.devices auto",
    ]
    return "\n".join(
        [
            "usage: dtrainer [COMMAND] [options]\n\ncommands:",
            *commands,
            "\nexample:",
            *(f"  {line}" for line in example),
            "\ndtrainer COMMAND --help lists its options, also those of a --model or --data.",
        ]
    )


def _choose_checkpoint(command: str, config: Namespace) -> str | None:
    """Return the `checkpoint` argument for validate, test or predict. None leaves the model's weights as they are."""
    if command in ("fit", "estimate", "tune") or config.checkpoint == "none":
        return None
    if config.trainer.run_dir is None and config.checkpoint in ("best", "last"):
        raise UsageError(f"--checkpoint {config.checkpoint} needs a run folder. Pass --config RUN_DIR/config.yaml.")
    if config.trainer.run_dir is None and config.checkpoint is None:
        say("There is no --checkpoint and no run_dir, so no weights are loaded into the model.")
        return None
    return config.checkpoint or "last"


def _build(options: Options, config: Namespace, checkpoint: str | None) -> tuple[dt.Trainer, Any, Any]:
    """Instantiate the trainer, the model and the data module, which may be None.

    The trainer is built first: it selects this rank's GPU, and its process group lets rank 0 broadcast the run's
    saved seed before the other two draw any random numbers.
    """
    given_seed = config.trainer.seed or 0
    dt.seed_everything(given_seed)
    overrides = estimate.TRAINER_OVERRIDES if options.command == "estimate" else {}
    trainer = dt.Trainer(**{**_instantiate(options, config, "trainer"), **overrides})
    saved_seed = trainer.world.run_on_main(lambda: _saved_seed(trainer, options.command, checkpoint))
    config.trainer.seed = dt.seed_everything(given_seed if saved_seed is None else saved_seed)
    for section in ("model", "data"):
        _check_untyped_arguments(section, config[section])
    with _deferring_if_chosen(options.command, config.defer_init, trainer):
        model = _instantiate(options, config, "model")
    model = _adapt_if_lightning(model, "Module")
    data = _adapt_if_lightning(_instantiate(options, config, "data"), "DataModule") if config.data else None
    return trainer, model, data


def _build_for_estimate(options: Options, config: Namespace) -> tuple[dt.Trainer, Any, Any]:
    trainer, model, data = _build(options, config.clone(), checkpoint=None)
    trainer._attributes.min_batches_per_step = default_recipe.min_batches_per_step(config)
    _check_data_and_limit("estimate", trainer, model, data)
    return trainer, model, data


def _instantiate(options: Options, config: Namespace, section: str) -> Any:
    with _as_usage_error(section):
        return options.parser.instantiate(Namespace({section: config[section]}), instantiate_groups=False)[section]


@contextlib.contextmanager
def _deferring_if_chosen(command: str, defer_init: bool | None, trainer: dt.Trainer) -> Iterator[None]:
    """Defer the model's tensors if --defer_init says so, and by default where no rank should hold all of them."""
    is_sharded = isinstance(trainer.parallel, dt.FSDP) and trainer.world.has_group
    if defer_init is False or not (defer_init or is_sharded or command == "estimate"):
        yield
        return
    try:
        with defer_init_without_drawing() if command == "estimate" else dt.defer_init():
            yield
    except (RuntimeError, TypeError):
        say("The model was being built under dt.defer_init(). If that causes this error, pass --defer_init false.")
        raise


@contextlib.contextmanager
def _as_usage_error(section: str) -> Iterator[None]:
    """Report a constructor that rejects its arguments, or misses a file, as a usage error without a traceback."""
    try:
        yield
    except (Mistake, ValueError, FileNotFoundError) as error:
        # jsonargparse turns an AttributeError or an ImportError in the user's code into a ValueError.
        # Those are bugs, and keep their traceback.
        if str(error).startswith("Problem with given class_path") and error.__cause__:
            raise error.__cause__ from None
        raise UsageError(f"Cannot build the {section}: {error}") from None


def _saved_seed(trainer: dt.Trainer, command: str, checkpoint: str | None) -> int | None:
    """Return the seed in the checkpoint that the command will load, or None if there is no readable one.

    The classes are built with this seed, so that a random split made in `__init__` is the same in every launch.
    """
    if command == "fit" and (trainer.fast_dev_run or trainer.resume == "restart"):
        return None
    if command != "fit" and checkpoint not in ("best", "last"):
        return None if checkpoint is None else read_seed(checkpoint)
    seed = CheckpointFolder(open_storage(trainer.run_dir)).read_seed()
    if seed is None and command == "fit" and trainer.resume not in ("auto", "never"):
        return read_seed(trainer.resume)
    return seed


def _check_untyped_arguments(section: str, spec: Namespace | None) -> None:
    """Refuse a missing argument that has neither a default nor an annotation. jsonargparse would pass None for it."""
    if spec is None:
        return
    for name, parameter in inspect.signature(pkgutil.resolve_name(spec.class_path)).parameters.items():
        is_untyped_and_required = parameter.annotation is parameter.empty and parameter.default is parameter.empty
        if is_untyped_and_required and spec.get("init_args", {}).get(name, "") is None:
            raise UsageError(f"{spec.class_path} needs the argument {name}. Set it with --{section}.{name}.")


def _adapt_if_lightning(built: Any, name: str) -> Any:
    if not is_lightning(type(built), name):
        return built
    from dtrainer.lightning import adapt

    return adapt(built)


def _check_data_and_limit(command: str, trainer: dt.Trainer, model: dt.Module, data: dt.DataModule | None) -> None:
    """The trainer checks these too, but a dry run never gets that far, and its messages do not name the flags."""
    if data is None and model.own_datamodule is None:
        raise UsageError(f"{command} has no data. Name a dt.DataModule with --data, as in --data data.Digits.")
    limits = (trainer.max_epochs, trainer.max_steps, trainer.max_time, sample_budget_of(model, data))
    if command in ("fit", "estimate") and all(limit is None for limit in limits) and not trainer.fast_dev_run:
        raise UsageError(
            f"{command} needs a limit. Set --trainer.max_epochs, --trainer.max_steps or --trainer.max_time."
        )
