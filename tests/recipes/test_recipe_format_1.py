"""A run of recipe format 1 reads what it began with. Release f67f80f gave the checksums, and wrote the shards."""

import gzip
import hashlib
import json
import os
import random
import shutil
import types
import zlib
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from tiny_transformers import sentences, write_jsonl

from dtrainer.recipes.causal_lm import TextData
from dtrainer.recipes.images import ImageFolder
from dtrainer.recipes.pretraining import Corpus

SHARDS = Path(__file__).parents[1] / "fixtures" / "token-shards-1"
"""Has `sentences(40)`, in the tokens of `byte_tokenizer()`."""


def set_up(data, monkeypatch, version=1):
    trainer = types.SimpleNamespace(recipe_format=version, data_version=None, fitting=False)
    monkeypatch.setattr(type(data), "trainer", trainer)
    data.prepare_data()
    random.seed(0)
    data.setup()
    return data


def checksum(sequences):
    return zlib.crc32(json.dumps([sequence.tolist() for sequence in sequences]).encode())


@pytest.fixture
def folder(tmp_path):
    """Every name and value here is one that a new run treats differently."""
    (tmp_path / "data").mkdir()
    (tmp_path / "linked").mkdir()
    write_jsonl(tmp_path / "linked/a.jsonl", [{"text": "skipped"}])
    (tmp_path / "data/more").symlink_to(tmp_path / "linked")
    (tmp_path / "data/b.csv").write_text("text\nskipped")
    (tmp_path / "data/LICENSE.txt").write_text("A licence, which is trained on")
    (tmp_path / "data/book.txt.gz").write_bytes(gzip.compress("\n".join(sentences(3000)).encode()))
    write_jsonl(tmp_path / "data/test.jsonl", [{"text": text} for text in sentences(100, seed=1)])
    return str(tmp_path / "data")


def test_text_data(llama, folder, monkeypatch):
    data = set_up(TextData(llama, folder), monkeypatch)
    assert [checksum(data.train_set), checksum(data.val_set)] == [1475492328, 4211965897]
    data = set_up(TextData(llama, folder, val=f"{folder}/test.jsonl", max_length=64), monkeypatch)
    assert [checksum(data.train_set), checksum(data.val_set)] == [1855807471, 3224064153]


def test_a_corpus(llama, folder, tmp_path, monkeypatch):
    options = {"weights": {"old": 1, "text": 2}, "sequence_length": 16, "cache_dir": tmp_path / "cache"}
    data = set_up(Corpus(llama, {"old": str(SHARDS), "text": folder}, **options), monkeypatch)
    assert data.mixture == [[2532703943, 37, 0.333333333333], [3077741439, 3044, 0.666666666667]]
    assert checksum(data.train_set[index] for index in range(9_900, 10_100)) == 3803565418
    assert [checksum(sequences) for sequences in data.val_sets.values()] == [726934913, 3951661339]


def test_a_corpus_finds_the_folder_of_its_shards(llama, tmp_path, monkeypatch):
    path = tmp_path.resolve() / "a.txt"
    path.write_text("Not the text of the shards")
    os.utime(path, ns=(5, 5))
    data = Corpus(llama, str(path), sequence_length=16, cache_dir=tmp_path)
    rules = json.loads(data.tokenizer.backend_tokenizer.to_str())
    inputs = json.dumps([1, [[str(path), 26, 5]], rules, data.tokenizer.special_tokens_map, ["text"]], sort_keys=True)
    shutil.copytree(SHARDS, tmp_path / f"text-{hashlib.sha256(inputs.encode()).hexdigest()[:20]}")
    assert set_up(data, monkeypatch).mixture[0][0] == json.loads((SHARDS / "tokens.json").read_text())["crc32"]


def test_a_new_run_reads_the_old_shards(llama, tmp_path, monkeypatch):
    data = Corpus(llama, str(SHARDS), sequence_length=16, cache_dir=tmp_path)
    set_up(data, monkeypatch, version=2)
    text = "".join(each + data.tokenizer.eos_token for each in sentences(40))
    expected = data.tokenizer.encode(text)
    found = [data.train_set[index] for index in range(data.mixture[0][1])] + list(data.val_sets["text"])
    slices = [expected[start : start + 17] for start in range(0, len(expected) - 16, 16)]
    assert sorted(sequence.tolist() for sequence in found) == sorted(slices)


def test_an_image_folder(tmp_path, monkeypatch):
    for number in range(30):
        path = tmp_path / ["train", "val", "cafe\u0301"][number % 3] / f"{number}.png"
        path.parent.mkdir(exist_ok=True)
        Image.fromarray(np.tile(np.array([0, 256 * number], np.uint16), (8, 4))).save(path)
    (tmp_path / "val/skipped.heic").write_text("")
    data = set_up(ImageFolder(str(tmp_path), size=8, num_workers=0), monkeypatch)
    assert data.classes == ["cafe\u0301", "train", "val"]
    assert [int(path.stem) for path, _ in data.samples["train"][:8]] == [19, 4, 13, 16, 10, 22, 1, 7]
    assert [(round(255 * image.max().item()), label) for image, label in data.val_dataloader().dataset] == [
        (28, 2),
        (15, 1),
        (14, 0),
    ]
