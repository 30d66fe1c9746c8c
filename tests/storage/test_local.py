"""A disk that fills, and a network mount that fails for a while."""

import errno
import itertools
import os

import numpy as np
import pyarrow as pa
import pytest

import feeds
from feeds.core.errors import DataError, StorageError
from feeds.storage import disk_faults, local
from tests.parquet_files import stored, write

CALLS = [(os, name) for name in ("stat", "fstat", "scandir", "fsync", "link", "replace", "unlink")]


@pytest.fixture(autouse=True)
def no_pauses(monkeypatch):
    monkeypatch.setattr(disk_faults, "PAUSES", (0, 0))


def break_calls(patch, folder, code, fails, calls=(*CALLS, (pa, "OSFile"))):
    """The calls about `folder` for whose number `fails` is true raise. Returns their names."""
    numbers, broken = itertools.count(1), []

    def guarded(name, real):
        def call(first, *args, **kwargs):
            is_ours = isinstance(first, int) or os.fsdecode(first).startswith(str(folder))
            if is_ours and fails(next(numbers)):
                broken.append(name)
                raise OSError(code, os.strerror(code))
            return real(first, *args, **kwargs)

        return call

    for module, name in calls:
        patch.setattr(module, name, guarded(name, getattr(module, name)))
    return broken


def write_ids(folder, count):
    feeds.from_columns({"id": np.arange(count)}).write_parquet(folder, overwrite=True, local=True)


def test_one_stale_handle_at_any_call_changes_nothing(tmp_path):
    seen = []
    for number in itertools.count(1):
        write(tmp_path / str(number) / "inner" / "old.parquet", {"id": [9]})
        with pytest.MonkeyPatch.context() as patch:
            broken = break_calls(patch, tmp_path, errno.ESTALE, number.__eq__)
            write_ids(tmp_path / str(number), 3)
            assert stored(feeds.read_parquet(tmp_path / str(number))) == {"id": [0, 1, 2]}
        if not broken:
            break
        seen += broken
    assert set(seen) == {"OSFile", *(name for _, name in CALLS)}


@pytest.mark.parametrize(("code", "retryable"), [(errno.EIO, True), (errno.EACCES, False)])
def test_a_file_that_cannot_be_opened_is_no_bad_file(tmp_path, monkeypatch, code, retryable):
    write(tmp_path / "a.parquet", {"id": [1]})
    break_calls(monkeypatch, tmp_path, code, bool, [(pa, "OSFile")])
    with pytest.raises(DataError, match=r"Cannot read .*a\.parquet") as caught:
        feeds.read_parquet(tmp_path, on_bad_file="skip")
    assert caught.value.retryable is retryable


def test_a_failing_mount_is_no_empty_folder(tmp_path):
    with pytest.MonkeyPatch.context() as patch:
        break_calls(patch, tmp_path, errno.ENOTCONN, bool)
        with pytest.raises(StorageError, match="Check the disk or its mount"):
            list(local.LocalStore().walk(str(tmp_path)))


def test_a_read_that_fails_inside_pyarrow_is_the_disks_fault(tmp_path, monkeypatch):
    def source(opened):
        """The open file turns into one that the system refuses to read."""
        folder = os.open(tmp_path, os.O_RDONLY)
        for number in os.listdir("/dev/fd"):  # older releases of pyarrow do not tell theirs
            if os.path.realpath(f"/dev/fd/{number}") == os.path.realpath(tmp_path / "a.parquet"):
                os.dup2(folder, int(number))
        os.close(folder)
        return opened._source

    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"id": [1]}))
    data = (tmp_path / "a.parquet").read_bytes()
    monkeypatch.setattr(local._OpenedFile, "source", source)
    monkeypatch.setattr(local, "_read", lambda file, start, stop: data[start:stop])
    for module in (local, disk_faults):
        monkeypatch.setattr(module, "PASSING", {errno.EISDIR})
    with pytest.raises(StorageError, match="Check the disk or its mount"):
        stored(feed)


@pytest.mark.parametrize("code", [errno.ENOSPC, errno.EDQUOT])
def test_a_full_disk_keeps_the_old_rows_and_leaves_no_draft(tmp_path, code):
    write_ids(tmp_path, 2)
    before = set(os.listdir(tmp_path))
    with pytest.MonkeyPatch.context() as patch:
        break_calls(patch, tmp_path, code, bool, [(os, "fsync")])
        with pytest.raises(StorageError, match="Free some space"):
            write_ids(tmp_path, 3)
    assert set(os.listdir(tmp_path)) == before
    assert stored(feeds.read_parquet(tmp_path)) == {"id": [0, 1]}


def test_a_link_that_was_made_counts_though_its_answer_was_lost(tmp_path, monkeypatch):
    def link(draft, target, real=os.link):
        real(draft, target)
        raise FileExistsError

    monkeypatch.setattr(os, "link", link)
    store, path = local.LocalStore(), str(tmp_path / "marker")
    assert store.write(path, b"ours", replace=False)
    assert not store.write(path, b"theirs", replace=False)
    assert store.read(path, 9) == b"ours"
