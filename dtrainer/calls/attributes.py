"""The values behind the trainer's read-only attributes."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from torch.optim import Optimizer

from dtrainer.metrics.rows import Row
from dtrainer.recipe_format import Origin
from dtrainer.state import TrainingState


class LoaderSize(NamedTuple):
    """Each is None if the loader does not tell."""

    batch_size: int | None
    samples: int | None


@dataclass
class TrainerAttributes:
    """What a trainer remembers between calls. The calls write it, and `Trainer`'s properties read it."""

    state: TrainingState = field(default_factory=TrainingState)
    call: str | None = None
    """The name of the trainer's method that is running."""
    optimizers: list[Optimizer] = field(default_factory=list)
    total_steps: int | None = None
    why_no_total_steps: str = "fit has not begun"
    fit_seed: int | None = None
    """The seed of the last `fit`. Later evaluations use it too, so that a datamodule makes the same split."""
    active_settings: dict[str, Any] = field(default_factory=dict)
    automatic: dict[str, Any] = field(default_factory=dict)
    """Those of `active_settings` that the trainer chose. Later evaluations of the same model use them too."""
    origin: Origin = field(default_factory=Origin)
    """That of the last `fit` or checkpoint. Later evaluations use it too, so that a recipe makes the same split."""
    rows_before_restart: list[Row] = field(default_factory=list)
    """With resume="restart": the rows of evaluations that came before `fit`, and belong to the new run."""
    loader_size: LoaderSize | None = None
    """That of the last call's training loader or, in an evaluation, of its first loader."""
    is_trial: bool = False
    """This is a copy of the trainer that `find_lr` or `find_batch_size` runs for a few steps.

    It does not stop at `max_epochs`, which the model may still read. It steps no scheduler, since a scheduler is made
    for the run's length, and may need a validation metric.
    """
    sanity_checking: bool = False
    num_sanity_val_batches: list[int] = field(default_factory=list)

    # The command line sets these.
    cli_settings: dict[str, Any] = field(default_factory=dict)
    """Flat settings of the model and the data, which loggers get along with the trainer's."""
    min_batches_per_step: int = 1
    """For a new run that sets no size of a step: the fewest batches that a step has, over all ranks."""
    config_yaml: str | None = None
    """What `fit` saves as `config.yaml`."""
