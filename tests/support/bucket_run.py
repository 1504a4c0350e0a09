"""The run that the tests of a bucket train, and its copy on the local disk."""

import uuid

from jobs import train

import dtrainer as dt
from dtrainer.launch import main


def fit(run_dir, *callbacks, **settings):
    return train(dt.KeepBest("val_loss"), *callbacks, run_dir=run_dir, progress=False, **settings)


def downloaded(store, tmp_path):
    folder = tmp_path / uuid.uuid4().hex
    assert main(["download", store.url, str(folder), "--weights"]) == 0
    return folder


def copy_to(store, folder):
    for path in folder.rglob("*"):
        if path.is_file():
            store.put(f"{store.folder}/{path.relative_to(folder)}", path.read_bytes())
