"""Which files a source has, and which folder of the cache they get."""

import os
from pathlib import Path

import pytest
from tiny_transformers import byte_tokenizer

from dtrainer.recipes.hf import cache
from dtrainer.recipes.hf.records import read_records
from dtrainer.recipes.hf.sources import find_files

pytestmark = pytest.mark.filterwarnings("error:Left out")


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def make(*names):
    for name in names:
        Path("data", name).parent.mkdir(parents=True, exist_ok=True)
        Path("data", name).write_text(name)


def find(source="data", without=None):
    return [os.path.relpath(path, "data") for path in find_files(source, 2, without)]


@pytest.mark.parametrize("source", ["data", "data/*"])
def test_files_that_describe_the_data_are_named_and_not_read(source):
    make("b.jsonl.zst", "a/license.csv", "LICENSE.txt", "LICENSE-MIT", "README.md", ".git/HEAD", "a/Thumbs.db")
    Path("data/empty.jsonl").touch()
    with pytest.warns(UserWarning, match=r"data/LICENSE-MIT, data/LICENSE\.txt, data/README\.md, data/empty\.jsonl\.$"):
        assert find(source) == ["a/license.csv", "b.jsonl.zst"]
    assert find("data/READ*") == ["README.md"]


@pytest.mark.parametrize(
    ("other", "message"),
    [("b.xlsx", r"unknown format: data/b\.xlsx"), ("urls.txt", r"may only be notes: urls\.txt")],
)
def test_a_file_that_may_or_may_not_be_data_is_an_error(other, message):
    make("a.jsonl", other)
    with pytest.raises(ValueError, match=message):
        find()
    assert find("data/*.jsonl") == ["a.jsonl"]


def test_links_are_followed_and_each_file_is_read_once():
    make("a.jsonl", "../elsewhere/b.jsonl")
    Path("data/more").symlink_to("../elsewhere")
    Path("data/loop").symlink_to(".")
    Path("data/same.jsonl").symlink_to("a.jsonl")
    with pytest.warns(UserWarning, match=r"data/same\.jsonl"):
        assert find() == ["a.jsonl", "more/b.jsonl"]
    Path("data/broken.jsonl").symlink_to("nothing")
    with pytest.raises(ValueError, match=r"Cannot read data/broken\.jsonl"):
        find()


def test_brackets_are_a_name_or_else_a_pattern():
    make("a1.jsonl", "a2.jsonl", "a3.jsonl", "b1.jsonl", "b[12].jsonl", "v[1]/c.jsonl")
    assert find("data/a[12].jsonl") == ["a1.jsonl", "a2.jsonl"]
    assert find("data/b[12].jsonl") == ["b[12].jsonl"]
    assert find("data/v[1]/*.jsonl") == ["v[1]/c.jsonl"]
    assert find("data/?1.jsonl") == ["a1.jsonl", "b1.jsonl"]


@pytest.mark.parametrize(
    "names",
    [
        "data.jsonl test.jsonl",
        "a.csv valid/a.csv",
        "book.txt wiki.test.txt",
        "train.jsonl eval.jsonl",
        "training_1.jsonl testing_1.jsonl",
        "training/train.jsonl training/test.jsonl",
        "test/training.jsonl train/training.jsonl",
        "eval_harness/train.jsonl eval_harness/test.jsonl",
        "self-training-train.jsonl self-training-test.jsonl",
    ],
)
def test_a_folder_with_several_splits_is_refused(names):
    make(*names.split())
    with pytest.raises(ValueError, match="has files of several splits"):
        find()
    assert find("data/*") == sorted(names.split())


@pytest.mark.parametrize(
    "names",
    ["a-test-of-time.md testing.md training.md", "test-0.jsonl test-1.jsonl", "contest.jsonl more.jsonl train.jsonl"],
)
def test_other_names_are_no_splits(names):
    make(*names.split())
    assert find() == names.split()


@pytest.mark.parametrize("train", ["data", "data/*.jsonl", "link"])
@pytest.mark.parametrize("val", ["data/val.jsonl", "./link/../data/v*", "hard.jsonl"])
def test_validation_files_are_left_out_however_they_are_named(train, val):
    make("a.jsonl", "val.jsonl")
    Path("link").symlink_to("data")
    os.link("data/val.jsonl", "hard.jsonl")
    assert [path.name for path in find_files(train, 2, without=val)] == ["a.jsonl"]


def test_only_the_same_source_is_both_trained_and_validated_on():
    make("a.jsonl", "b.jsonl")
    assert find("data", without="./data/") == ["a.jsonl", "b.jsonl"]
    with pytest.raises(ValueError, match=r"All files of data/a\.jsonl are also in data,"):
        find("data/a.jsonl", without="data")


def test_datasets_by_their_folders_and_names(offline_datasets):
    records = [{"text": "a"}, {"text": "b"}]
    offline_datasets.Dataset.from_list(records).save_to_disk("saved")
    saved = offline_datasets.load_from_disk("saved")
    saved.map(lambda record: {"more": 1})
    assert any(Path("saved").glob("cache-*"))
    saved.to_parquet("parts/test-0.parquet")
    offline_datasets.DatasetDict(train=saved, test=saved).save_to_disk("splits")
    for source in ("saved", "parts:test", "splits/train"):
        assert [record.fields for path in find_files(source, 2) for record in read_records(path)] == records
    with pytest.raises(ValueError, match="Name those of one, as in splits/train,"):
        find("splits")
    for source in ("parts:train", "nobody/nothing"):
        with pytest.raises(ValueError, match="cannot be loaded as a dataset"):
            find(source)


def test_the_cache_follows_the_contents_and_reads_them_once(monkeypatch):
    make("a.txt")
    path = Path("data/a.txt")
    tokenizer = byte_tokenizer()
    reads = []
    hash_of_file = cache._hash_of_file
    monkeypatch.setattr(cache, "_hash_of_file", lambda file: reads.append(file) or hash_of_file(file))

    def folder():
        return cache.folder_for("cache", "text", [path], tokenizer)

    def overwrite(text):
        before = path.stat()
        path.write_text(text)
        os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))

    monkeypatch.setattr(cache, "_CLOCK_TICK_S", float("inf"))  # The timestamps cannot be trusted yet.
    first = folder()
    overwrite("b.txt")
    assert folder() != first

    monkeypatch.setattr(cache, "_CLOCK_TICK_S", -1)
    reads.clear()
    assert folder() == folder() != first and len(reads) == 1
    marked_ns = path.stat().st_ctime_ns
    while path.stat().st_ctime_ns == marked_ns:
        overwrite("a.txt")
    assert folder() == first


def test_a_tokenizer_is_described_once_unless_it_changes():
    make("a.txt")
    tokenizer = byte_tokenizer()
    rules = cache.rules_of(tokenizer)
    tokenizer("text", max_length=2, truncation=True)
    assert cache.rules_of(tokenizer) is rules
    first = cache.folder_for("cache", "text", [Path("data/a.txt")], tokenizer)
    tokenizer.add_tokens(["new"])
    assert cache.folder_for("cache", "text", [Path("data/a.txt")], tokenizer) != first
