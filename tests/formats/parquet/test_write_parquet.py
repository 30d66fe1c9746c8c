import os
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import DataError, RecipeError
from feeds.core.errors import StorageError
from feeds.formats.parquet import writer as sink
from feeds.planner import scanning
from feeds.planner.runner import HERE
from feeds.storage.local import LocalStore
from tests.parquet_files import source_of, stored, write


def numbers(count=1000):
    return feeds.from_columns({"id": np.arange(count)})


def ids(path, options=None):
    return stored(feeds.read_parquet(path, storage_options=options))["id"]


def fail_late(columns):
    if columns["id"].max() > 900:
        raise ValueError("interrupted")
    return columns


def test_types_shapes_and_nulls_are_preserved(tmp_path):
    feed = feeds.from_columns(
        {
            "half": np.array([0.5, 1], np.float16),
            "flag": [True, False],
            "big": pa.array([2**64 - 1, None], pa.uint64()),
            "image": np.arange(24, dtype=np.uint8).reshape(2, 3, 4),
            "tokens": [[1, 2], []],
            "boxes": [np.ones((2, 4), np.float32), np.ones((0, 4), np.float32)],
            "words": [["é", ""], ["b"]],
            "raw.bytes": [b"\xff", None],
        }
    )
    feed.write_parquet(tmp_path, local=True)
    back = feeds.read_parquet(tmp_path)
    assert back.schema == feed.schema
    assert stored(back) == stored(feed)
    assert pq.read_table(tmp_path).num_rows == 2


def test_lazy_columns_are_written_expanded(tmp_path):
    feed = feeds.from_columns({"t": [[1], [2, 3], [4]]}).pad("t", 2).rolling(["t", "t_mask"], 2)
    feed.write_parquet(tmp_path, local=True)
    assert stored(feeds.read_parquet(tmp_path))["t"] == [[[1, 0], [2, 3]], [[2, 3], [4, 0]]]


def test_a_pool_is_cut_into_row_groups_and_files_in_order(tmp_path, monkeypatch):
    monkeypatch.setattr(sink, "GROUP_BYTES", 80)
    numbers().write_parquet(tmp_path, local=True)
    assert ids(tmp_path) == list(range(1000))
    assert source_of(feeds.read_parquet(tmp_path)).manifest.rows.max() == 10
    assert max(pq.read_metadata(file).num_row_groups for file in tmp_path.glob("*.parquet")) == 8


def test_ray_writes_to_gcs_through_faults_and_lost_replies(gcs, ray_cluster):
    url = f"{gcs.bucket()}/out"
    with gcs.faults(fail_every=3, failures=("503", "lost", "reset", "429")):
        numbers().write_parquet(url, storage_options=gcs.options)
    assert ids(url, gcs.options) == list(range(1000))
    assert len(gcs.urls(url)) == 5  # four parts and the marker


def test_a_lost_reply_to_the_claim_is_not_taken_for_another_writer(gcs):
    url = f"{gcs.bucket()}/out"
    store = sink.Stores(gcs.options)[url]
    with gcs.faults(fail_every=2, failures=("lost",), only="POST"):
        assert store.write(f"{url}/a", b"first", replace=False)
        assert store.write(f"{url}/b", b"mine", replace=False)
        assert not store.write(f"{url}/b", b"more", replace=False)
    assert gcs.get(f"{url}/b") == b"mine"


@pytest.mark.parametrize("remote", [False, True])
def test_an_interrupted_write_is_never_read_and_can_be_redone(tmp_path, gcs, remote):
    above = gcs.bucket() if remote else tmp_path
    path, options = f"{above}/out", {"storage_options": gcs.options, "local": True}
    with pytest.raises(feeds.FeedError, match="interrupted"):
        numbers().map(fail_late).write_parquet(path, **options)
    for form in (path, above, f"{path}/part-*.parquet", f"{above}/*/*.parquet"):
        with pytest.raises(DataError, match=r"out is still being written, or .* interrupted"):
            ids(form, gcs.options)
    with pytest.raises(RecipeError, match="overwrite=True"):
        numbers(5).write_parquet(path, **options)
    numbers(5).write_parquet(path, overwrite=True, **options)
    assert ids(path, gcs.options) == list(range(5))
    assert len(gcs.urls(path) if remote else list((tmp_path / "out").iterdir())) == 2


def test_tasks_that_run_twice_or_late_add_no_rows(tmp_path):
    late = []

    once = scanning.scan(numbers()._recipe, HERE)

    def retrying(job, doing):
        list(once.map(job, doing))
        late.append(once.map(job, doing))
        return once.map(job, doing)

    scan = replace(once, map=retrying)
    sink.write_parquet(scan, tmp_path, overwrite=False, storage_options=None)
    assert pq.read_table(tmp_path).num_rows == 1000
    assert list(late[0])
    assert ids(tmp_path) == list(range(1000))


@pytest.mark.parametrize("written_by_feeds", [False, True])
def test_old_rows_stay_until_the_new_are_whole(tmp_path, written_by_feeds, monkeypatch):
    if written_by_feeds:
        feeds.from_columns({"id": [-1]}).write_parquet(tmp_path, local=True)
    else:
        write(tmp_path / "old" / "000000_0", {"id": [-1]})
    write(tmp_path / "README", b"Mine")
    with pytest.raises(RecipeError, match="already holds"):
        numbers().write_parquet(tmp_path, local=True)
    with pytest.raises(feeds.FeedError, match="interrupted"):
        numbers().map(fail_late).write_parquet(tmp_path, overwrite=True, local=True)
    assert ids(tmp_path) == [-1]
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "delete", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            numbers(3).write_parquet(tmp_path, overwrite=True, local=True)
    assert ids(tmp_path) == [0, 1, 2]
    numbers(2).write_parquet(tmp_path, overwrite=True, local=True)
    assert ids(tmp_path) == [0, 1]
    assert sum(path.is_file() for path in tmp_path.rglob("*")) == 3
    assert (tmp_path / "README").read_text() == "Mine"


def test_a_folder_can_be_rewritten_from_itself(tmp_path):
    write(tmp_path / "a.parquet", {"id": range(10)})
    feed = feeds.read_parquet(tmp_path).filter(lambda columns: columns["id"] % 2 == 0)
    feed.write_parquet(tmp_path, overwrite=True, local=True)
    assert ids(tmp_path) == [0, 2, 4, 6, 8]


def test_a_copy_that_lacks_a_part_is_an_error(tmp_path):
    numbers().write_parquet(tmp_path, local=True)
    (part := min(tmp_path.glob("*.parquet"))).unlink()
    with pytest.raises(DataError, match=f"lacks {part.name}"):
        feeds.read_parquet(tmp_path)


def test_no_rows_leave_a_folder_with_the_columns(tmp_path):
    feed = feeds.from_columns({"x": np.ones((3, 2)), "t": ["a"] * 3})
    feed.filter(lambda columns: columns["x"][:, 0] > 5).write_parquet(tmp_path, local=True)
    back = feeds.read_parquet(tmp_path)
    assert (back.count(local=True), back.schema) == (0, feed.schema)


def test_what_cannot_be_written_is_refused_before_anything_is(tmp_path):
    file = write(tmp_path / "a.parquet", {"id": [1]})
    with pytest.raises(RecipeError, match="is a file"):
        numbers().write_parquet(file, overwrite=True, local=True)
    with pytest.raises(RecipeError, match="column 'z'"):
        feeds.from_columns({"z": np.ones(2, complex)}).write_parquet(tmp_path / "z", local=True)
    write(tmp_path / "_delta_log" / "0.json", b"{}")
    with pytest.raises(DataError, match="Delta Lake"):
        numbers().write_parquet(tmp_path, overwrite=True, local=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == ["_delta_log", "a.parquet"]


def test_text_is_no_flag(tmp_path):
    numbers(2).write_parquet(tmp_path, local=True)
    with pytest.raises(RecipeError, match="overwrite must be True or False, not 'false'"):
        numbers(1).write_parquet(tmp_path, overwrite="false", local=True)
    assert ids(tmp_path) == [0, 1]


def test_new_rows_open_while_a_folder_written_inside_is_half_deleted(tmp_path, monkeypatch):
    numbers().write_parquet(tmp_path / "inner", local=True)
    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "delete", lambda _, paths: os.remove(paths[0]) or 1 / 0)
        with pytest.raises(ZeroDivisionError):
            numbers(3).write_parquet(tmp_path, overwrite=True, local=True)
    assert ids(tmp_path) == [0, 1, 2]
    numbers(2).write_parquet(tmp_path, overwrite=True, local=True)
    assert (ids(tmp_path), list((tmp_path / "inner").iterdir())) == ([0, 1], [])


def test_a_first_write_that_storage_stopped_can_be_run_again_as_it_is(tmp_path, monkeypatch):
    def full(store, path, data, write=LocalStore.write, **options):
        if "part-00002" in path:
            raise StorageError("the disk is full")
        return write(store, path, data, **options)

    with monkeypatch.context() as patch:
        patch.setattr(LocalStore, "write", full)
        with pytest.raises(StorageError):
            numbers().write_parquet(tmp_path, local=True)
    with pytest.raises(DataError, match="interrupted"):
        ids(tmp_path)
    numbers().write_parquet(tmp_path, local=True)
    assert ids(tmp_path) == list(range(1000))
    assert pq.read_table(tmp_path).num_rows == 1000
