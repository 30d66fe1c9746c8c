import pickle
import re
import shutil
from datetime import UTC, datetime
from pathlib import Path

import numpy as np
import pytest
import tiledb

import feeds
from feeds.formats.tiledb import pinned
from tests.tiledb_arrays import columns, consolidate, create, dense, dim, manifest, table, write


@pytest.fixture(params=[False, True], ids=["dense", "sparse"])
def is_sparse(request):
    return request.param


@pytest.fixture
def uri(tmp_path, is_sparse):
    """Rows 0 to 7, written with the value 10 at timestamp 10, and rows 0 to 3 with 20 at 20."""
    uri = create(tmp_path / "a", [dim("id", 0, 99)], {"x": np.int64}, sparse=is_sparse, capacity=4)
    put(uri, 0, 8, 10, timestamp=10)
    put(uri, 0, 4, 20, timestamp=20)
    return uri


@pytest.fixture(params=[False, True], ids=["open process", "new process"])
def go_on(request):
    """Reads a feed where its array is still open, or as a worker that starts later does."""

    def read(feed):
        if request.param:
            pinned._opened.cache_clear()
        return columns(pickle.loads(pickle.dumps(feed)))["x"]

    return read


def put(uri, start, stop, value, timestamp=None):
    where = np.arange(start, stop) if tiledb.ArraySchema.load(uri).sparse else slice(start, stop)
    write(uri, where, np.full(stop - start, value), timestamp)


def begun(uri, **options):
    """A feed that this process has read from."""
    feed = feeds.read_tiledb(uri, **options)
    columns(feed)
    return feed


def compact(uri):
    consolidate(uri)
    tiledb.vacuum(uri)


LATEST = [20] * 4 + [10] * 4


def test_an_earlier_timestamp(uri):
    assert columns(feeds.read_tiledb(uri, timestamp=15))["x"] == [10] * 8
    then = datetime.fromtimestamp(0.015, UTC)
    assert columns(feeds.read_tiledb(uri, timestamp=then))["x"] == [10] * 8
    with pytest.raises(feeds.DataError, match=r"nothing at timestamp=5.*dated 10.*milliseconds"):
        feeds.read_tiledb(uri, timestamp=5)


@pytest.mark.parametrize("timestamp", [None, 2**60])
def test_a_later_write_changes_nothing(uri, go_on, timestamp):
    feed = begun(uri, timestamp=timestamp)
    put(uri, 2, 12, 30)
    assert go_on(feed) == LATEST


def test_consolidating_what_is_being_read_changes_nothing(uri, go_on):
    feed = begun(uri)
    compact(uri)
    assert go_on(feed) == LATEST


def test_a_timestamp_survives_consolidation_until_the_vacuum(uri, go_on, is_sparse):
    feed = begun(uri, timestamp=15)
    consolidate(uri)
    assert go_on(feed) == columns(feeds.read_tiledb(uri, timestamp=15))["x"] == [10] * 8
    tiledb.vacuum(uri)
    if is_sparse:  # which keeps a timestamp for each cell
        assert go_on(feed) == columns(feeds.read_tiledb(uri, timestamp=15))["x"] == [10] * 8
        return
    with pytest.raises(feeds.DataError, match=r"timestamp=10: .* vacuumed"):
        go_on(feed)
    with pytest.raises(feeds.DataError, match=r"timestamp=15: .* vacuumed"):
        feeds.read_tiledb(uri, timestamp=15)


def test_later_rows_that_were_consolidated_in_are_not_seen(tmp_path):
    dims = [dim("id", 0, 99), dim("cell", 0, 99)]
    uri = create(tmp_path / "a", dims, {"x": np.int64}, sparse=True)
    write(uri, ([0, 1], [0, 1]), np.array([1, 2]), timestamp=10)
    before = feeds.read_tiledb(uri)
    write(uri, ([5], [5]), np.array([3]), timestamp=20)
    compact(uri)
    after = feeds.read_tiledb(uri, timestamp=10)
    assert columns(after) == columns(before) == {"id": [0, 1], "x": [[1, 0], [0, 2]]}
    assert manifest(after).identity == manifest(before).identity


def test_duplicates_never_change_their_order(tmp_path, go_on):
    uri = table(tmp_path / "a", [1, 2], duplicates=True, x=np.array([1, 2]))
    write(uri, [1], np.array([3]))
    feed = begun(uri)
    compact(uri)
    with pytest.raises(feeds.DataError, match="order of its duplicates"):
        go_on(feed)


def test_deleted_fragments_are_an_error(uri, go_on):
    feed = begun(uri)
    next(Path(uri).glob("__commits/__20_20_*")).unlink()
    shutil.rmtree(next(Path(uri).glob("__fragments/__20_20_*")))
    with pytest.raises(feeds.DataError, match="vacuumed or deleted"):
        go_on(feed)


def test_opening_leaves_the_array_free_to_change(uri):
    feed = feeds.read_tiledb(uri)
    tiledb.Array.delete_fragments(uri, 20, 20)
    with pytest.raises(feeds.DataError, match="vacuumed or deleted"):
        columns(feed)


def test_a_backdated_write_is_an_error_and_never_other_rows(uri):
    feed = begun(uri)
    put(uri, 4, 8, 15, timestamp=15)
    assert columns(feed)["x"] == LATEST
    pinned._opened.cache_clear()
    with pytest.raises(feeds.DataError, match="a write dated 15"):
        columns(feed)


def test_a_replaced_array_is_an_error(tmp_path, go_on):
    feed = begun(dense(tmp_path / "a", x=np.arange(8)))
    shutil.rmtree(tmp_path / "a")
    dense(tmp_path / "a", x=np.arange(8))
    with pytest.raises(feeds.DataError, match=r"was replaced|vacuumed or deleted"):
        go_on(feed)


def test_the_identity_follows_the_cells_alone(uri, tmp_path):
    first = manifest(feeds.read_tiledb(uri))
    assert manifest(feeds.read_tiledb(uri)).summary == first.summary
    with tiledb.open(uri, "w") as array:
        array.meta["note"] = "seen"
    copy = shutil.copytree(uri, tmp_path / "copy")
    assert manifest(feeds.read_tiledb(copy, columns="x")).identity == first.identity
    put(uri, 0, 1, 30)
    assert manifest(feeds.read_tiledb(uri)).identity != first.identity


def test_a_restart_after_a_write_is_told_which_timestamp_to_pass(tmp_path):
    uris = {name: dense(tmp_path / name, x=np.arange(40)) for name in "ab"}

    def loader(**options):
        return feeds.read_tiledb(uris, **options).shuffle().batch(10).loader(local=True)

    first = loader()
    next(iter(first))
    state = first.state_dict()
    put(uris["a"], 0, 40, -1)
    with pytest.raises(feeds.StateError, match="open it with the timestamp=") as refusal:
        loader().load_state_dict(state)
    second = loader(timestamp=int(re.search(r"timestamp=(\d+)", str(refusal.value))[1]))
    second.load_state_dict(state)
    assert [batch["a"].tolist() for batch in second] == [batch["a"].tolist() for batch in first]
