"""Compares a resumed run's training data with the checkpoint's.

`saved` and `now` are the descriptions that `TrainingData` stores in a checkpoint.
"""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from dtrainer.data import contents
from dtrainer.data.source import BatchSource
from dtrainer.errors import UsageError, listing
from dtrainer.train.changes import Change, Notice

_NOTICE_NAMES = {
    "world_size": "The number of ranks",
    "batch_size": "The batch size",
    "batches_per_step": "The number of batches in a step",
    "total_steps": "total_steps",
    "first_dataset_length": "The length of the dataset",
}
_AFFECT_WEIGHTS = ("batch_size", "first_dataset_length")
_START_AFRESH = (
    "To keep the weights, the optimizers and the step, and read the data from its start, give the trainer a new "
    "data_version. Or finish this epoch as before and make the change then, or choose a new run_dir."
)


def list_changes(saved: Mapping[str, Any], now: Mapping[str, Any]) -> list[Notice]:
    return [
        Change(name, saved[key], now[key], affects_weights=key in _AFFECT_WEIGHTS, is_derived=True)
        for key, name in _NOTICE_NAMES.items()
        if saved.get(key, now[key]) != now[key]
    ]


def check_same_loader(saved: Mapping[str, Any], now: Mapping[str, Any], source: BatchSource, epoch: int) -> None:
    """Inside an epoch, raise an error if the saved position means something else for this loader."""
    must_match = {"kind": "the kind of loader"}
    if source.is_sharded_stream:
        must_match["world_size"] = "the number of ranks of a sharded stream"
    if source.is_stream:
        must_match["batch_size"] = "the batch size of a stream"
    must_match["dataset_length"] = "the length of the dataset"
    for key, name in must_match.items():
        if saved[key] != now[key]:
            raise UsageError(
                f"The run stopped inside epoch {epoch}, and {name} has changed from {saved[key]} to "
                f"{now[key]}, so the trainer cannot tell which samples are left. {_START_AFRESH}"
            )


def check_same_tables(saved: Mapping[str, contents.Digest], now: Mapping[str, contents.Digest], epoch: int) -> None:
    if changed := contents.changed_tables(saved, now):
        raise UsageError(
            f"The run stopped inside epoch {epoch}, and the contents or the order of "
            f"{listing(changed, 3)} have changed, so samples would be skipped or repeated. If the dataset "
            f"is made with random numbers, seed them. {_START_AFRESH}"
        )


def check_same_loss(saved: Mapping[str, Any], now: Mapping[str, Any]) -> None:
    """A loss over all ranks' batches, such as a contrastive one, depends on how many batches those are."""
    saved_ranks = saved["world_size"]
    ranks = now["world_size"]
    if saved_ranks != ranks and saved_ranks * (saved["batch_size"] or 1) != ranks * (now["batch_size"] or 1):
        raise UsageError(
            f"The run had {saved_ranks} ranks and now has {ranks}. With needs_all_ranks, each training_step would see "
            "another number of samples, so its loss would be another one. Change the loader's batch_size so that "
            "ranks times batch_size stays the same. To accept the new loss, give the trainer a new data_version."
        )
