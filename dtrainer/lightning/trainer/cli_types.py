"""Lightning's classes, for the trainer's annotations. `LightningCLI` makes its options from those.

A name is looked up only when the annotations are evaluated, so importing dtrainer imports no Lightning.
"""

from __future__ import annotations

import sys
from typing import Any

from dtrainer.lightning.trainer.arguments import find_lightning

_MODULES = {"Accelerator": "accelerators", "Strategy": "strategies", "Logger": "loggers", "Profiler": "profilers"}
_MODULES |= {"Callback": "callbacks"}


def __getattr__(name: str) -> Any:
    if name != "Plugin" and name not in _MODULES:
        raise AttributeError(name)
    with_cli = (
        sys.modules[each] for each in ("lightning.pytorch", "pytorch_lightning") if f"{each}.cli" in sys.modules
    )
    lightning = next(with_cli, None) or find_lightning()
    if name == "Plugin":
        return lightning.plugins.CheckpointIO | lightning.plugins.ClusterEnvironment | lightning.plugins.Precision
    return getattr(getattr(lightning, _MODULES[name]), name)
