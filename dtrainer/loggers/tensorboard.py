"""The TensorBoard logger."""

from __future__ import annotations

import json
import os
import secrets
import textwrap
import time
from pathlib import Path
from typing import Any

import numpy as np

from dtrainer.loggers.base import RunInfo
from dtrainer.loggers.library import LibraryLogger
from dtrainer.storage.names import TENSORBOARD

FLUSH_EVERY_S = 5
_LONGEST_WAIT_S = 10
"""For the clock to pass the time in the name of the last event file, which may be another machine's."""


class TensorBoardLogger(LibraryLogger):
    """Logs to TensorBoard. `native` is the `torch.utils.tensorboard.SummaryWriter`.

    Args:
        log_dir: A folder for several runs, in which each run gets a subfolder. By default the event files go to
            `tensorboard/` in the run folder.
    """

    def __init__(self, log_dir: str | None = None) -> None:
        super().__init__(extra="tensorboard", module="torch.utils.tensorboard")
        self.log_dir = log_dir

    def _open(self, run: RunInfo) -> Any:
        from torch.utils.tensorboard.summary import hparams

        if self.log_dir is None:
            folder = str(run.run_dir / TENSORBOARD)
        else:
            folder = os.path.join(self.log_dir, f"{run.run_dir.resolve().name}-{run.run_id[:8]}")
        if run.resumed_step is None:
            # `validate` and `test` get a subfolder. TensorBoard treats a lower step as a restart, so evaluating an
            # older checkpoint in the training's folder would erase the end of its curves.
            return _open_writer(os.path.join(folder, "evaluation"))

        writer = _open_writer(folder, purge_step=run.resumed_step + 1)
        writer.add_text(
            "config", _as_code_block(json.dumps(dict(run.config), indent=2, ensure_ascii=False)), run.resumed_step
        )
        # The summary is written directly, because `add_hparams` would put it in a separate run without the curves.
        scalar_config = {
            name: value if isinstance(value, str | int | float) else json.dumps(value)
            for name, value in run.config.items()
        }
        _, session_start, _ = hparams(scalar_config, {})
        writer.file_writer.add_summary(session_start, run.resumed_step)
        return writer

    def _write(self, values: dict[str, float], step: int, time_s: float) -> None:
        for name, value in values.items():
            self._native.add_scalar(name, value, step, walltime=time_s)

    def _write_text(self, name: str, text: str, step: int) -> None:
        self._native.add_text(name, _as_code_block(text), step)

    def _write_image(self, name: str, image: Any, step: int) -> None:
        self._native.add_image(name, np.asarray(image), step, dataformats="HW" if image.mode == "L" else "HWC")

    def _finish(self, native: Any) -> None:
        native.close()


def _open_writer(folder: str, purge_step: int | None = None) -> Any:
    """Return a `SummaryWriter` whose file TensorBoard reads last.

    TensorBoard reads the files in the order of their names, which have the second, the host, the process id and a
    counter. Within one second that order may be wrong: `.10` comes before `.9`. A later second then puts it right.
    """
    from torch.utils.tensorboard import SummaryWriter

    suffix = f".{secrets.token_hex(4)}"
    for seconds_left in range(_LONGEST_WAIT_S, -1, -1):
        writer = SummaryWriter(folder, purge_step=purge_step, flush_secs=FLUSH_EVERY_S, filename_suffix=suffix)
        files = sorted(Path(folder).glob("events.out.tfevents.[0-9]*"))
        misplaced = [path for path in files[:-1] if path.name.endswith(suffix)]
        if not misplaced or not seconds_left:
            break
        writer.close()
        misplaced[0].unlink()
        time.sleep(1)
    return writer


def _as_code_block(text: str) -> str:
    """TensorBoard reads a text as Markdown."""
    return textwrap.indent(text, "    ")
