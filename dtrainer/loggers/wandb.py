"""The Weights & Biases logger."""

from __future__ import annotations

import html
import os
import sys
from typing import Any, Literal

from dtrainer.loggers.base import RunInfo
from dtrainer.loggers.library import LibraryLogger
from dtrainer.redaction import redact_command

STATUS_KEY = "dtrainer_status"
EXIT_CODES = {"finished": 0, "interrupted": 255, "failed": 1}
"""W&B derives a run's state from an exit code. Its own code for Ctrl-C is 255."""


class WandbLogger(LibraryLogger):
    """Logs to Weights & Biases. `native` is the `wandb.Run`.

    An argument that is left out falls back to W&B's environment variables, such as `WANDB_PROJECT`.

    Args:
        project: The project's name.
        entity: The user or team that owns the project.
        name: The run's name. By default `WANDB_NAME`, or else the name of the run folder.
        group: The group of runs that this one belongs to.
        tags: The run's tags.
        mode: `online`, `offline` or `disabled`. `offline` only writes files, for `wandb sync` to send later.
    """

    def __init__(
        self,
        project: str | None = None,
        entity: str | None = None,
        name: str | None = None,
        group: str | None = None,
        tags: list[str] | None = None,
        mode: Literal["online", "offline", "disabled"] | None = None,
    ) -> None:
        super().__init__(extra="wandb", module="wandb")
        if mode not in (None, "online", "offline", "disabled"):
            raise ValueError(f"WandbLogger got mode={mode!r}; expected 'online', 'offline' or 'disabled'.")
        self.project = project
        self.entity = entity
        self.name = name
        self.group = group
        self.tags = tags
        self.mode = mode
        self._sets_status = True

    def _open(self, run: RunInfo) -> Any:
        import wandb

        # Capturing the console would send every redraw of the progress bar, from the training thread.
        settings: dict[str, Any] = {"console": os.environ.get("WANDB_CONSOLE", "off")}
        if redact_command(sys.argv) != sys.argv:
            settings["x_disable_meta"] = True  # W&B's metadata has the command line as it was typed.
        native = wandb.init(
            id=run.run_id,
            resume="allow",
            reinit="create_new",
            dir=os.environ.get("WANDB_DIR", run.run_dir),
            project=self.project,
            entity=self.entity,
            name=self.name or os.environ.get("WANDB_NAME", run.run_dir.resolve().name),
            group=self.group,
            tags=self.tags,
            mode=self.mode,
            settings=settings,
        )
        # `validate` and `test` must not overwrite the status and the settings of the training.
        self._sets_status = run.resumed_step is not None or not native.resumed
        if self._sets_status:
            native.config.update(dict(run.config), allow_val_change=True)
        # W&B drops a row whose built-in step does not increase, as happens after a resume. So the trainer's step is
        # logged as an ordinary metric, and made the x axis of all the others.
        native.define_metric("step", hidden=True)
        native.define_metric("*", step_metric="step")
        return native

    def _write(self, values: dict[str, float], step: int, time_s: float) -> None:
        self._native.log({**values, "step": step})

    def _write_text(self, name: str, text: str, step: int) -> None:
        import wandb

        page = wandb.Html(f'<pre style="white-space:pre-wrap">{html.escape(text)}</pre>')
        self._native.log({name: page, "step": step})

    def _write_image(self, name: str, image: Any, step: int) -> None:
        import wandb

        self._native.log({name: wandb.Image(image), "step": step})

    def _finish(self, native: Any) -> None:
        # Every `finish` sets the run's state, so the summary keeps the training's status for later evaluations.
        if self._sets_status:
            native.summary[STATUS_KEY] = self._status
        status = self._status if self._sets_status else native.summary.get(STATUS_KEY, "finished")
        native.finish(EXIT_CODES[status])
