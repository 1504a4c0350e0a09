"""`dtrainer tune`: runs both finders, and prints the options that use their results."""

from __future__ import annotations

import importlib.util
from pathlib import Path

from jsonargparse import Namespace

import dtrainer as dt
from dtrainer.cli.console import show
from dtrainer.errors import UsageError
from dtrainer.finders.job import Job

_PLOT_SUFFIXES = (".png", ".svg", ".pdf")


def run(trainer: dt.Trainer, model: dt.Module, data: dt.DataModule | None, config: Namespace) -> None:
    if config.plot:
        _check_plot(Path(config.plot))
    lines, options = [], []
    if config.only != "lr":
        sizes = trainer.find_batch_size(model, datamodule=data, memory_gib=config.memory_gib)
        lines.append(
            f"The largest batch size that fits is {sizes.largest}. With {sizes.batch_size}, a step keeps its "
            f"{sizes.global_batch_size} samples."
        )
        options.append(f"{_option(config, 'batch_size') or '--data.batch_size'} {sizes.batch_size}")
        options.append(f"--trainer.global_batch_size {sizes.global_batch_size} --trainer.accumulate_grad_batches 1")
        # The given size may not fit.
        Job(model, data, {"train": None}).set_batch_size("batch_size", sizes.batch_size)
        trainer.global_batch_size = sizes.global_batch_size
        trainer.accumulate_grad_batches = 1
    if config.only != "batch_size":
        rates = trainer.find_lr(model, datamodule=data, steps=config.lr_steps)
        if rates.suggestion is None:
            lines.append("The loss did not fall, so there is no learning rate to suggest. Try more --lr_steps.")
        else:
            lines.append(f"The suggested learning rate is {rates.suggestion:.2g}.")
            if option := _option(config, "lr") or _option(config, "learning_rate"):
                options.append(f"{option} {rates.suggestion:.2g}")
        if config.plot and trainer.world.is_main:
            rates.plot(config.plot)
            lines.append(f"Wrote {config.plot}.")
    if options:
        lines.append(f"Options for fit: {' '.join(options)}")
    if trainer.world.is_main:
        show("\n".join(lines))


def _option(config: Namespace, name: str) -> str | None:
    return next(
        (f"--{section}.{name}" for section in ("data", "model") if f"{section}.init_args.{name}" in config), None
    )


def _check_plot(path: Path) -> None:
    if path.suffix not in _PLOT_SUFFIXES or not path.parent.is_dir():
        raise UsageError(f"--plot is {str(path)!r}; expected a .png, .svg or .pdf file in a folder that exists.")
    if importlib.util.find_spec("matplotlib") is None:
        raise UsageError("--plot needs the package matplotlib. Install dtrainer's report extra.")
