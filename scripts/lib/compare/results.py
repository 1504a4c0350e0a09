"""Turns what a run leaves into plain values for scripts/compare, and finds the first difference between two results."""

import csv
import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch

VARIES = "(varies)"
"""Replaces a value that depends on time or on the machine. Its name is still compared."""
NEWER_NAMES = re.compile(
    "hook_values|validation_setup|epoch_row|epoch_logged_step|later_group_rates|hparams"
    "|deterministic|fast_dev_run|overfit_batches|load_best_model_at_end"
    "|automatic|master_weights|channels_last|cudnn_benchmark|cuda_graphs|on_spike"
    "|parameter_names|group_names|at_default|tables|digests|first_dataset_length|first_source_epoch"
    "|drops_for_hooks|mode|recipe_format|start_date"
    "|data_version|first_data_epoch|sample_budget|samples_seen"
    r"|(sys/unless_logged/)?grad_norm(/\d+)?|lr/\d+/\d+"
)
"""Keys in checkpoints and columns that releases write differently, or not at all. They are left out on both sides."""


def is_newer(name: Any) -> bool:
    return bool(NEWER_NAMES.fullmatch(str(name)))


def varies(name: Any) -> bool:
    return name in ("time", "elapsed_s", "last_done_s") or str(name).startswith("sys/")


def plain(value: Any) -> Any:
    """A copy of `value` without tensors, and without the values that vary."""
    if isinstance(value, torch.Tensor):
        return {"dtype": str(value.dtype), "shape": tuple(value.shape), "values": value.flatten().tolist()}
    if isinstance(value, Mapping):
        return {name: VARIES if varies(name) else plain(item) for name, item in value.items() if not is_newer(name)}
    if isinstance(value, list):
        return [plain(item) for item in value]
    if isinstance(value, tuple):
        return tuple(plain(item) for item in value)
    return value


def read_run_folder(run_dir: Path) -> dict[str, Any]:
    files = sorted(run_dir.glob("checkpoints/*"))
    return {
        "metrics.jsonl": read_jsonl(run_dir / "metrics.jsonl"),
        "metrics.csv": read_csv(run_dir / "metrics.csv"),
        "checkpoint links": {path.name: str(path.readlink()) for path in files if path.is_symlink()},
        "checkpoints": {path.name: read_checkpoint(path) for path in files if not path.is_symlink()},
    }


def read_jsonl(path: Path) -> list | None:
    """Each row as a list of (column, value), so that the order of the columns is compared too."""
    if not path.exists():
        return None
    return [list(plain(json.loads(line)).items()) for line in path.read_text().splitlines()]


def read_csv(path: Path) -> dict | None:
    if not path.exists():
        return None
    header, *rows = csv.reader(path.read_text().splitlines())
    kept = {index: name for index, name in enumerate(header) if not is_newer(name)}
    cells = [[VARIES if row[index] and varies(name) else row[index] for index, name in kept.items()] for row in rows]
    return {"header": list(kept.values()), "rows": cells}


def read_checkpoint(path: Path) -> Any:
    try:
        return plain(torch.load(path, weights_only=True))
    except Exception as error:
        # The text holds the path, so a file that cannot be read never equals the other side's.
        return f"{type(error).__name__} from reading {path}"


def first_difference(old: Any, new: Any, where: str = "result") -> str | None:
    """Say where two plain values first differ, or return `None`. The order of a dict's keys does not count."""
    if isinstance(old, dict) and isinstance(new, dict):
        if old.keys() != new.keys():
            only_old, only_new = [key for key in old if key not in new], [key for key in new if key not in old]
            return f"{where} has other keys\n  only old: {only_old}\n  only new: {only_new}"
        for key in old:
            if difference := first_difference(old[key], new[key], f"{where}[{key!r}]"):
                return difference
        return None
    if isinstance(old, list) and isinstance(new, list):
        for index, (old_item, new_item) in enumerate(zip(old, new, strict=False)):
            if difference := first_difference(old_item, new_item, f"{where}[{index}]"):
                return difference
        if len(old) != len(new):
            extra = old[len(new) :] or new[len(old) :]
            return f"{where} has {len(old)} items (old) and {len(new)} (new)\n  first extra item: {extra[0]!r:.300}"
        return None
    if isinstance(old, tuple) and isinstance(new, tuple):
        # A tuple is a hook call or a column with its value, so its beginning says what differs.
        difference = first_difference(list(old), list(new), where)
        return difference and f"{difference}\n  in (old): {old!r:.100}"
    # Unlike ==, repr tells 1 from 1.0 and 0.0 from -0.0, and finds NaN equal to NaN. It loses no bit of a float.
    if repr(old) == repr(new):
        return None
    return f"{where}\n  old: {old!r:.300}\n  new: {new!r:.300}"
