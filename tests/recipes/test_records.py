"""Every format gives the records as they were written, and every error names the file and the place."""

import bz2
import csv
import gzip
import json
import lzma
import tracemalloc

import pyarrow.feather
import pyarrow.parquet
import pytest
from tiny_transformers import write_jsonl

from dtrainer.recipes.hf.records import MAX_CHARACTERS, read_records

TEXTS = ["NA", "007", "2024-01-01", "null", "", 'Grüße\u2028 "a", b;\tc\n\nd']
RECORDS = [{"id": str(number), "text": text} for number, text in enumerate(TEXTS)]
LINES = "\n".join(json.dumps(record, ensure_ascii=False) for record in RECORDS)
CALLS = [
    {"messages": [{"role": "user", "content": "q"}], "id": 1},
    {"messages": [{"role": "assistant", "tool_calls": [{"name": "f", "arguments": {"n": 1}}]}]},
]


def zstd(data):
    return pyarrow.compress(data, "zstd", asbytes=True)


COMPRESSIONS = {"gz": gzip.compress, "bz2": bz2.compress, "xz": lzma.compress, "zst": zstd}


def read(path, **options):
    return [record.fields for record in read_records(path, **options)]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("A.JSONL", "\ufeff\r\n" + LINES.replace("\n", "\r\n \r\n")),
        ("a[1].json", "\ufeff" + json.dumps(RECORDS, indent=2).replace("\n", "\r\n")),
        ("a.jsonl", json.dumps(RECORDS)),
    ],
    ids=["windows", "array", "array in a line"],
)
def test_json_as_people_save_it(tmp_path, name, text):
    (tmp_path / name).write_bytes(text.encode())
    assert read(tmp_path / name) == RECORDS


def test_json_values_keep_their_types(tmp_path):
    records = [{"a": 1, "b": "2024-01-01", "c": None}, {"a": 1.5, "b": 2**70}]
    write_jsonl(tmp_path / "a.jsonl", records)
    assert repr(read(tmp_path / "a.jsonl")) == repr(records)


@pytest.mark.parametrize(("name", "separator"), [("a.csv", ","), ("a.CSV", ";"), ("a.csv", "\t"), ("a.tsv", "\t")])
def test_the_cells_of_a_spreadsheet_stay_text(tmp_path, name, separator):
    with (tmp_path / name).open("w", encoding="utf-8-sig", newline="") as file:
        rows = [[], ["id", " text", ""], *([*record.values(), ""] for record in RECORDS), ["", "", ""]]
        csv.writer(file, delimiter=separator).writerows(rows)
    assert read(tmp_path / name) == RECORDS


@pytest.mark.parametrize("extension", COMPRESSIONS)
def test_a_compressed_file_is_read_whole_or_named(tmp_path, extension):
    path = tmp_path / f"a.jsonl.{extension}"
    compressed = COMPRESSIONS[extension](f"{LINES}\n".encode())
    path.write_bytes(2 * compressed)  # As `cat` and parallel compressors write it.
    assert read(path) == 2 * RECORDS
    for damaged in (compressed[:-9], compressed[:12] + b"\xff" * 30 + compressed[42:], LINES.encode()):
        path.write_bytes(damaged)
        with pytest.raises(ValueError, match=rf"a\.jsonl\.{extension}"):
            read(path)


def test_a_table_adds_no_nulls(tmp_path):
    table = pyarrow.Table.from_pylist(CALLS)
    pyarrow.parquet.write_table(table, tmp_path / "a.parquet")
    pyarrow.feather.write_feather(table, tmp_path / "a.arrow")
    assert read(tmp_path / "a.parquet") == read(tmp_path / "a.arrow") == CALLS


def test_the_json_columns_of_datasets_keep_their_own_nulls(tmp_path, offline_datasets):
    records = [*CALLS, {"messages": [{"role": "assistant", "tool_calls": [{"arguments": {"unit": None}}]}]}]
    dataset = offline_datasets.Dataset.from_json(write_jsonl(tmp_path / "a.jsonl", records))
    dataset.to_parquet(tmp_path / "a.parquet")
    dataset.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "a.parquet") == read(next(tmp_path.glob("saved/*.arrow"))) == records


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.jsonl", b'{}\n\n{"a": [', r"Line 3 of .*a\.jsonl, which begins .* is not JSON"),
        ("a.jsonl", b'{}\n{"a": ' + b"[" * 100_000, r"Line 2 of .*a\.jsonl, which begins .* is not JSON"),
        ("a.json", b'[{},\n\n{"a": [}]', r"Line 3 of .*a\.json is not JSON"),
        ("a.json", b'[{},\n\n"text"]', r"Record 2, in line 3 of .*a\.json, is a str"),
        ("a.csv", b'a,b\n"1\n2",3\n4,5,6', r"Line 4 of .*a\.csv has 3 cells; expected 2"),
        ("a.csv", b'a,b\n1,2\n3,"4\n5,6', r"Line 3 of .*a\.csv begins a row that cannot be read"),
        ("a.csv", b"a,a\n1,2", r"Line 1 of .*a\.csv names the column 'a' twice"),
        ("a.csv", "a\ncafé au lait".encode("cp1252"), r"a\.csv is not UTF-8 .*au lait"),
        ("a.parquet", b"PAR1", r"Cannot read .*a\.parquet"),
        ("a.arrow", b"", r"Cannot read .*a\.arrow"),
        ("a.txt", b"text", "is a text file; expected records"),
        ("a.jsonl.zip", b"", "has an unknown extension"),
    ],
    ids=range(12),
)
def test_a_bad_file_is_named(tmp_path, name, content, message):
    (tmp_path / name).write_bytes(content)
    with pytest.raises(ValueError, match=message):
        read(tmp_path / name)


def test_a_record_over_the_limit_is_refused_in_every_format(tmp_path):
    records = [{"text": "short"}, {"text": "x" * 101}]
    write_jsonl(tmp_path / "a.jsonl", records)
    (tmp_path / "a.json").write_text(json.dumps(records))
    (tmp_path / "a.csv").write_text("text\nshort\n" + "x" * 101)
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    for name, place in {"a.jsonl": "Line 2", "a.json": "Record 2", "a.csv": "Line 3", "a.parquet": "Row 2"}.items():
        assert read(tmp_path / name, max_characters=120) == records
        with pytest.raises(ValueError, match=f"{place}.* has more than 100 characters"):
            read(tmp_path / name, max_characters=100)


def test_a_line_over_the_limit_is_not_read_to_its_end(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": "x" * 10 * MAX_CHARACTERS}))
    tracemalloc.start()
    try:
        with pytest.raises(ValueError, match="more than 2,000,000 characters"):
            read(tmp_path / "a.jsonl")
        assert tracemalloc.get_traced_memory()[1] < 5 * MAX_CHARACTERS
    finally:
        tracemalloc.stop()
