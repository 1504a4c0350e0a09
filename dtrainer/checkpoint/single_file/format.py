"""Format 1: one file that `torch.load(path, weights_only=True)` opens without dtrainer.

Its keys are fixed, since every later release must read it. `docs/formats.md` lists them. This file translates
between those keys and the state dicts of the objects that `calls/training.py` registers. Keys that this file does not
rename are stored as they are, so renaming one in a `state_dict` means adding it to a table here. The state file of
a sharded checkpoint has the same keys.

Format 3 is the same file without the frozen weights. It has a number of its own, since format 1's `model` is whole.
"""

from __future__ import annotations

import re
from collections.abc import Callable, Collection
from contextlib import ExitStack
from typing import Any

from dtrainer.checkpoint.format import Checkpoint, CheckpointFormat, ReadError, VerifyFiles, check_not_newer
from dtrainer.checkpoint.late_checks import verifies_first
from dtrainer.checkpoint.single_file import torch_file
from dtrainer.checkpoint.single_file.torch_reader import TorchReader
from dtrainer.errors import UsageError
from dtrainer.storage import Storage

VERSION, VERSION_WITHOUT_FROZEN_WEIGHTS = 1, 3
_NAME = re.compile(r"step-(\d{8,})\.pt")

# From the names in the code to those in the file.
_STATE_KEYS = {"data_exhausted": "exhausted", "epoch_batches": "batches", "epoch_samples": "samples"}
_DATA_KEYS = {"total_steps_inputs": "basis"}
_STREAM_KEYS = {"batches_read": "read", "ended": "ran_dry"}
_SCHEDULER_KEYS = {"step_counts": "updates", "history": "marks"}
_MAP_STYLE = "a map-style loader"
_STEP_SIZE_SETTINGS = ("global_batch_size", "accumulate_grad_batches")


class SingleFileFormat(CheckpointFormat):
    def name_for(self, step: int) -> str:
        return f"step-{step:08d}.pt"

    def step_of(self, name: str) -> int | None:
        match = _NAME.fullmatch(name)
        return int(match[1]) if match else None

    def is_saved(self, storage: Storage, name: str) -> bool:
        return True  # The file gets its name only when it is complete.

    def fingerprint(self, storage: Storage, name: str) -> object:
        return storage.size(name)

    def write(self, checkpoint: Checkpoint, storage: Storage, name: str, heartbeat: Callable[[], None]) -> None:
        torch_file.save(to_file(checkpoint), storage, name, heartbeat)

    def delete(self, storage: Storage, name: str) -> None:
        storage.delete(name)

    def read(
        self,
        storage: Storage,
        name: str,
        heartbeat: Callable[[], None],
        only: Collection[str] | None,
        verify_files: VerifyFiles,
    ) -> Checkpoint:
        with ExitStack() as closing_on_error:
            opened = closing_on_error.enter_context(TorchReader(storage, name, heartbeat))
            opened.verify(reads_all=verifies_first(storage))
            checkpoint = summarize(opened, VERSION)
            file, checkpoint.unread = opened.load()
            checkpoint.states = read_states(file, only)
            checkpoint.reader = opened
            closing_on_error.pop_all()
        return checkpoint

    def read_summary(self, storage: Storage, name: str) -> Checkpoint | None:
        try:
            with TorchReader(storage, name, lambda: None) as opened:
                return summarize(opened, VERSION)
        except ReadError:
            raise
        except UsageError:
            return None  # `read` says what is wrong, if the checkpoint is used.


def summarize(opened: TorchReader, expected_version: int) -> Checkpoint:
    """Return the file's checkpoint with empty `states`."""
    file, location = opened.outline.contents, opened.location
    version = file.get("format") if isinstance(file, dict) else None
    check_not_newer(version, location)
    if not isinstance(version, int) or not {"step", "epoch", "seed"} <= file.keys():
        raise UsageError(f"{location} is not a dtrainer checkpoint. Load other weights with model.load_state_dict.")
    if version > expected_version and version != VERSION_WITHOUT_FROZEN_WEIGHTS:
        raise UsageError(
            f"{location} is only one file of a checkpoint of format {version}. Give the path of its folder."
        )
    # A checkpoint that was cut down to its weights has no rankings, and can still be evaluated.
    best = {each["owner"]: (each["steps"], each["k"]) for each in file.get("rankings", [])}
    return Checkpoint(file["step"], file["epoch"], file["seed"], {}, best, location, version, opened.size_bytes)


def read_states(file: dict[str, Any], only: Collection[str] | None) -> dict[str, Any]:
    return {key: read(file) for key, read in _READERS.items() if only is None or key in only}


def to_file(checkpoint: Checkpoint) -> dict[str, Any]:
    states = checkpoint.states
    assert states.keys() == _READERS.keys(), "Each registered object needs a place in the file, and a reader."
    state, data, optimizers, metrics = states["state"], states["data"], states["optimizers"], states["metrics"]
    by_rank = zip(metrics["rows"], metrics["epoch_rows"], data["streams"], metrics["torchmetrics"], strict=True)
    # Some values are in two objects' states and once in the file. The readers below hand them to both again.
    return {
        "format": VERSION_WITHOUT_FROZEN_WEIGHTS if states["left_out"] else VERSION,
        "step": checkpoint.step,
        "epoch": checkpoint.epoch,
        "model": states["model"],
        **({"left_out": states["left_out"]} if states["left_out"] else {}),
        **({"generators": states["generators"]} if states["generators"] else {}),
        "optimizers": optimizers["optimizers"],
        "optimization": {
            **_without(optimizers, "optimizers", "schedulers", "total_steps"),
            "schedules": _to_file_keys(optimizers["schedulers"], _SCHEDULER_KEYS),
        },
        "callbacks": states["callbacks"],
        "rankings": [{"owner": owner, "k": k, "steps": steps} for owner, (steps, k) in checkpoint.best.items()],
        "clock": _to_file_keys(_without(state, "seed", "metrics"), _STATE_KEYS),
        "seed": checkpoint.seed,
        "settings": states["settings"],
        "plan": {
            **_to_file_keys(_without(data, "streams", "data_version", *_STEP_SIZE_SETTINGS), _DATA_KEYS),
            "kind": "indexed" if data["kind"] == _MAP_STYLE else data["kind"],
        },
        "metrics": state["metrics"],
        "ranks": [
            {
                "row": row,
                "epoch_row": epoch_row,
                "stream": stream and _to_file_keys(stream, _STREAM_KEYS),
                "metrics": objects,
            }
            for row, epoch_row, stream, objects in by_rank
        ],
    }


def _read_state(file: dict[str, Any]) -> dict[str, Any]:
    return {**_from_file_keys(file["clock"], _STATE_KEYS), "seed": file["seed"], "metrics": file["metrics"]}


def _read_data(file: dict[str, Any]) -> dict[str, Any]:
    return {
        **_from_file_keys(file["plan"], _DATA_KEYS),
        "kind": _MAP_STYLE if file["plan"]["kind"] == "indexed" else file["plan"]["kind"],
        **{name: file["settings"][name] for name in _STEP_SIZE_SETTINGS},
        "data_version": file["settings"].get("data_version"),
        "streams": [rank["stream"] and _from_file_keys(rank["stream"], _STREAM_KEYS) for rank in file["ranks"]],
    }


def _read_optimizers(file: dict[str, Any]) -> dict[str, Any]:
    return {
        **_without(file["optimization"], "schedules"),
        "optimizers": file["optimizers"],
        "schedulers": _from_file_keys(file["optimization"]["schedules"], _SCHEDULER_KEYS),
        "total_steps": file["plan"]["total_steps"],
    }


def _read_metrics(file: dict[str, Any]) -> dict[str, Any]:
    return {
        "rows": [rank["row"] for rank in file["ranks"]],
        "epoch_rows": [rank["epoch_row"] for rank in file["ranks"] if "epoch_row" in rank],
        "torchmetrics": [rank["metrics"] for rank in file["ranks"]],
    }


_READERS: dict[str, Callable[[dict[str, Any]], Any]] = {
    "state": _read_state,
    "settings": lambda file: file.get("settings", {}),
    "data": _read_data,
    "left_out": lambda file: file.get("left_out", {}),
    "generators": lambda file: file.get("generators", {}),
    "model": lambda file: file["model"],
    "optimizers": _read_optimizers,
    "callbacks": lambda file: file.get("callbacks", {}),
    "metrics": _read_metrics,
}


def _without(values: dict[str, Any], *keys: str) -> dict[str, Any]:
    return {key: value for key, value in values.items() if key not in keys}


def _to_file_keys(values: dict[str, Any], file_keys: dict[str, str]) -> dict[str, Any]:
    return {file_keys.get(key, key): value for key, value in values.items()}


def _from_file_keys(values: dict[str, Any], file_keys: dict[str, str]) -> dict[str, Any]:
    return _to_file_keys(values, {file_key: key for key, file_key in file_keys.items()})
