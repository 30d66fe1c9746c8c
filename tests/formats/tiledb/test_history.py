"""History that is rewritten after an array was opened gives the same rows, or an error."""

import shutil
from datetime import UTC, datetime, timedelta

import numpy as np
import pytest
import tiledb

import feeds
from feeds.formats.tiledb import contents
from tests.tiledb_arrays import checksum, columns, consolidate, create, dim, write

ROWS = [20, 21, 22, 23, 14, 15, 36, 37]


@pytest.fixture(params=["small", "large"])
def is_small(request, monkeypatch):
    """A small array's cells are compared, and a large one's footers."""
    if request.param == "large":
        monkeypatch.setattr(contents, "MAX_BYTES", 0)
    return request.param == "small"


def put(uri, start, stop, timestamp, values=None):
    ids, schema = np.arange(start, stop), tiledb.ArraySchema.load(uri)
    where = (ids, 0 * ids)[: schema.ndim] if schema.sparse else slice(start, stop)
    write(uri, where, ids + timestamp if values is None else values, timestamp)


def written(path, kind):
    dims = [dim(name, 0, 99) for name in ("id", "place")[: 1 + (kind == "matrix")]]
    uri = create(path, dims, {"x": np.int64}, sparse=kind != "dense", capacity=4)
    for start, stop, timestamp in [(0, 8, 10), (0, 4, 20), (6, 8, 30)]:
        put(uri, start, stop, timestamp)
    return uri


def values(feed):
    return np.ravel(columns(feed)["x"]).tolist()


def delete(uri, timestamp):
    with tiledb.open(uri, "d", timestamp=timestamp) as array:
        array.query(cond="x == 14").submit()


def purge(uri):
    delete(uri, 40)
    consolidate(uri, {"sm.consolidation.purge_deleted_cells": "true"})


def delete_a_fragment(uri):
    tiledb.Array.delete_fragments(uri, 20, 20)
    consolidate(uri)


def backdate(uri):
    put(uri, 4, 6, 15)
    consolidate(uri)


def backdate_and_append(uri):
    put(uri, 8, 9, 50)
    backdate(uri)


def backdate_a_delete(uri):
    delete(uri, 25)


CHANGES = [
    *((k, c) for k in ("dense", "table", "matrix") for c in (delete_a_fragment, backdate)),
    *((k, c) for k in ("table", "matrix") for c in (purge, backdate_a_delete)),
    ("matrix", backdate_and_append),
]


@pytest.mark.parametrize(("kind", "change"), CHANGES)
def test_other_rows_are_an_error_and_have_another_checksum(tmp_path, is_small, kind, change):
    uri = written(tmp_path / "a", kind)
    feed = feeds.read_tiledb(uri)
    change(uri)
    for _ in ("before the vacuum", "after it"):
        with pytest.raises(feeds.DataError, match="may no longer hold its cells of timestamp=30"):
            values(feed)
        assert checksum(feeds.read_tiledb(uri, timestamp=30)) != checksum(feed)
        tiledb.vacuum(uri)


@pytest.mark.parametrize("kind", ["dense", "table", "matrix"])
@pytest.mark.parametrize("is_vacuumed", [False, True])
def test_consolidation_alone_gives_the_same_rows(tmp_path, is_small, kind, is_vacuumed):
    uri = written(tmp_path / "a", kind)
    feed = feeds.read_tiledb(uri)
    if kind != "dense":
        put(uri, 7, 12, 50)
    consolidate(uri)
    if is_vacuumed:
        tiledb.vacuum(uri)
    if kind == "dense" and is_vacuumed and not is_small:  # nothing is left to tell by
        with pytest.raises(feeds.DataError, match="do not vacuum an array while it is read"):
            values(feed)
    else:
        assert values(feed) == ROWS
    assert (checksum(feeds.read_tiledb(uri, timestamp=30)) == checksum(feed)) == is_small


@pytest.mark.parametrize("mode", ["commits", "fragment_meta"])
def test_consolidating_the_bookkeeping_changes_nothing(tmp_path, is_small, mode):
    uri = written(tmp_path / "a", "table")
    feed = feeds.read_tiledb(uri)
    consolidate(uri, {"sm.consolidation.mode": mode})
    tiledb.vacuum(uri, config=tiledb.Config({"sm.vacuum.mode": mode}))
    assert values(feed) == ROWS
    assert checksum(feeds.read_tiledb(uri)) == checksum(feed)


@pytest.mark.parametrize("kind", ["dense", "table", "matrix"])
def test_the_checksum_sees_rows_in_another_order_and_not_a_move(tmp_path, is_small, kind):
    uri = written(tmp_path / "a", kind)
    feed = feeds.read_tiledb(uri)
    assert checksum(feeds.read_tiledb(shutil.copytree(uri, tmp_path / "b"))) == checksum(feed)
    tiledb.Array.delete_fragments(uri, 30, 30)
    put(uri, 6, 8, 30, np.array([37, 36]))
    again = feeds.read_tiledb(uri)
    assert sorted(values(again)) == sorted(ROWS)
    assert checksum(again) != checksum(feed)


def test_windows_are_guarded_too(tmp_path, is_small):
    uri, window = written(tmp_path / "a", "dense"), feeds.SlidingWindow(2)
    feed = feeds.read_tiledb_windows(uri, window)
    backdate(uri)
    tiledb.vacuum(uri)
    with pytest.raises(feeds.DataError, match="may no longer hold"):
        columns(feed)
    assert checksum(feeds.read_tiledb_windows(uri, window)) != checksum(feed)


def test_text_and_nulls_count_in_a_small_arrays_checksum(tmp_path):
    def of(name, texts):
        attrs = [tiledb.Attr("x", "U", var=True, nullable=True)]
        uri = create(tmp_path / name, [dim("id", 0, 9)], attrs, sparse=True)
        write(uri, [0, 1], np.array(texts, object))
        return checksum(feeds.read_tiledb(uri))

    found = [of(str(at), x) for at, x in enumerate([["ab", ""], ["a", "b"], ["ab", None]])]
    assert len(set(found)) == 3
    assert of("again", ["ab", None]) == found[2]


def test_a_datetime_is_not_rounded_down(tmp_path):
    uri = written(tmp_path / "a", "dense")
    put(uri, 0, 8, 1001)
    then = datetime.fromtimestamp(0, UTC) + timedelta(milliseconds=1001)
    assert values(feeds.read_tiledb(uri, timestamp=then))[0] == 1001


def test_a_damaged_attribute_that_is_not_used_does_no_harm(tmp_path):
    uri = written(tmp_path / "a", "table")
    next(tmp_path.glob("a/__fragments/*/a0.tdb")).unlink()
    assert columns(feeds.read_tiledb(uri, columns="id")) == {"id": list(range(8))}
