"""What every `Storage` must do. Another implementation is another parameter of the fixture."""

import pytest

from dtrainer.storage import open_storage
from dtrainer.storage.ownership import Ownership


@pytest.fixture(params=["local"])
def storage(tmp_path):
    storage = open_storage(tmp_path / "run")
    ownership = Ownership(storage)
    ownership.claim([].append)
    yield storage
    ownership.release()


def write(storage, name, data):
    with storage.write(name) as file:
        file.write(data)


def read(storage, name):
    with storage.read(name) as file:
        return file.read()


def test_a_write_replaces_the_file_only_when_it_is_complete(storage):
    write(storage, "folder/a", b"old")
    with pytest.raises(KeyError), storage.write("folder/a") as file:
        file.write(b"new")
        assert read(storage, "folder/a") == b"old"
        raise KeyError
    assert (read(storage, "folder/a"), storage.list("folder")) == (b"old", ["a"])
    write(storage, "folder/a", b"new")
    assert read(storage, "folder/a") == b"new"


def test_what_a_killed_write_left_is_deleted_and_nothing_else(storage):
    write(storage, "folder/a", b"")
    unfinished = [storage.write(f"folder/{name}") for name in ("ours", "other")]
    for each in unfinished:
        each.__enter__().close()
    storage.delete_partial_files("folder", is_ours=lambda name: name == "ours")
    assert [name[:6] for name in storage.list("folder")] == [".other", "a"]


def test_subfolders_are_made_renamed_and_deleted_only_when_empty(storage):
    write(storage, "outer/inner/a", b"kept")
    storage.delete_empty_folder("outer/inner")
    storage.rename("outer/inner", "outer/moved")
    assert read(storage, "outer/moved/a") == b"kept"
    names = ("outer/moved", "outer/moved/a", "outer/moved/a/b", "outer/inner")
    assert [storage.is_folder(name) for name in names] == [True, False, False, False]
    storage.delete("outer/moved/a")
    for _ in range(2):
        storage.delete_empty_folder("outer/moved")
    assert storage.list("outer") == []


def test_append_rename_and_delete(storage):
    assert not storage.exists("a") and storage.list("missing") == []
    with pytest.raises(FileNotFoundError):
        storage.append("a", b"1")
    write(storage, "a", b"1")
    assert (storage.size("a"), storage.size("b")) == (1, None)
    storage.append("a", b"2")
    storage.sync("a")
    storage.rename("a", "b")
    assert (storage.exists("a"), read(storage, "b")) == (False, b"12")
    for _ in range(2):
        storage.delete("b")
    with pytest.raises(FileNotFoundError):
        storage.read("b")


def test_a_link_can_be_moved_and_exists_only_with_its_target(storage):
    for name in "ab":
        write(storage, f"folder/{name}", name.encode())
        storage.link("folder/link", name)
    assert (read(storage, "folder/link"), storage.read_link("folder/link")) == (b"b", "b")
    assert storage.read_link("folder/a") is None
    storage.delete("folder/b")
    assert not storage.exists("folder/link")


def test_text_is_utf8_and_keeps_its_line_ends(storage):
    with storage.write_text("a") as file:
        file.write("é\r\n")
    assert read(storage, "a") == b"\xc3\xa9\r\n"
    write(storage, "a", b"\xef\xbb\xbf\xc3\xa9\xc3")
    with storage.read_text("a") as file:
        assert file.read() == "é\ufffd"


def test_a_file_that_is_set_aside_replaces_no_other(storage):
    for data in (b"1", b"2"):
        write(storage, "folder/a.txt", data)
        storage.set_aside("folder/a.txt", ".old.txt")
    files = {name: read(storage, f"folder/{name}") for name in storage.list("folder")}
    assert files == {"a.old.txt": b"1", "a.2.old.txt": b"2"}


def test_a_folder_has_one_owner(storage):
    with pytest.raises(ValueError, match="in use by a live run"):
        Ownership(open_storage(storage.location())).claim([].append)
