"""What a batch shows differently from how it was written is warned of."""

import numpy as np
import pandas as pd
import pytest
import tiledb

import feeds
from feeds.core.tally import Tally
from feeds.formats.source import Span
from feeds.formats.tiledb import native
from feeds.formats.tiledb.native import RawBuffers
from tests.tiledb_arrays import columns, consolidate, create, dim, matrix, table, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")


def warnings_of(feed):
    """Of reading every chunk."""
    source, tally = feed._recipe.source, Tally()
    spans = [Span(chunk) for chunk in range(len(source.manifest.rows))]
    list(source.reader(spans, list(source.schema))(tally))
    return " ".join(tally.warnings.values())


def test_a_data_frame_that_is_read_as_a_matrix(tmp_path, monkeypatch):
    monkeypatch.setattr("tiledb.dataframe_.check_dataframe_deps", lambda: None)  # it wants pandas 2
    uri, frame = str(tmp_path / "a"), {"user": [0, 0, 4], "item": [1, 2, 0], "stars": [5, 3, 4]}
    tiledb.from_pandas(uri, pd.DataFrame(frame), sparse=True, index_dims=["user", "item"])
    for source in (uri, {"ratings": uri}):
        with pytest.warns(feeds.FeedWarning, match=r'data frame.*\(5, 3\).*shape="cells"'):
            assert feeds.read_tiledb(source).count(local=True) == 5
    assert columns(feeds.read_tiledb(uri, shape="cells")) == frame
    assert feeds.read_tiledb(uri, shape=(5, 3)).count(local=True) == 5


def test_a_soma_data_frame_too_but_no_other_matrix(tmp_path):
    uri = matrix(tmp_path / "a", np.diag([1, 0, 2]))
    assert warnings_of(feeds.read_tiledb(uri)) == ""
    with tiledb.open(uri, "w") as array:
        array.meta["soma_object_type"] = "SOMADataFrame"
    with pytest.warns(feeds.FeedWarning, match='shape="cells"'):
        feeds.read_tiledb(uri)


def test_duplicates_that_are_added_up(tmp_path):
    uri = matrix(tmp_path / "a", np.eye(2), allows_duplicates=True)
    assert warnings_of(feeds.read_tiledb(uri)) == ""
    write(uri, ([0], [0]), np.ones(1))
    assert 'added up. To keep them apart, read_tiledb(uri, shape="cells")' in warnings_of(
        feeds.read_tiledb(uri)
    )


def test_an_axis_that_starts_at_its_first_cell(tmp_path):
    dims = [dim("id", 0, 9), dim("place", 0, 2**40)]
    uri = create(tmp_path / "a", dims, {"x": np.int64}, sparse=True)
    write(uri, ([0, 0], [2**30, 2**30 + 1]), np.array([1, 2]))
    with pytest.warns(feeds.FeedWarning, match=f"Place 0 .* is place = {2**30}"):
        assert columns(feeds.read_tiledb(uri))["x"] == [[1, 2]]


@pytest.mark.parametrize("dtype", ["float32", "int16", "uint8"])
def test_a_gap_between_writes_before_and_after_consolidation(tmp_path, dtype):
    uri = create(tmp_path / "a", [dim("id", 0, 7, 8), dim("c", 0, 1, 2)], {"x": dtype})
    write(uri, slice(0, 3), np.ones((3, 2), dtype), timestamp=1)
    write(uri, slice(5, 8), np.ones((3, 2), dtype), timestamp=2)
    with pytest.warns(feeds.FeedWarning, match="2 rows .* between its writes"):
        assert columns(feeds.read_tiledb(uri))["id"] == [0, 1, 2, 5, 6, 7]
    consolidate(uri)
    for feed in (
        feeds.read_tiledb(uri),
        feeds.read_tiledb_windows(uri, feeds.SlidingWindow((2, 2))),
    ):
        assert "'x' holds TileDB's fill value" in warnings_of(feed)
    write(uri, slice(3, 5), np.ones((2, 2), dtype))
    assert warnings_of(feeds.read_tiledb(uri)) == ""


@pytest.mark.parametrize("is_sparse", [False, True])
def test_null_lists(tmp_path, is_sparse):
    attrs = [tiledb.Attr("x", np.int64, var=True, nullable=True)]
    uri = create(tmp_path / "a", [dim("id", 0, 1, 2)], attrs, sparse=is_sparse)
    buffers = {"x": RawBuffers(np.arange(2), np.uint64([0, 8]), np.uint8([1, 0]))}
    with tiledb.open(uri, "w") as array:
        if is_sparse:
            native.write(array, None, "UNORDERED", buffers | {"id": RawBuffers(np.arange(2))})
        else:
            native.write(array, native.subarray(array, [(0, (0, 1))]), "ROW_MAJOR", buffers)
    with pytest.warns(feeds.FeedWarning, match="null lists, which are taken as empty"):
        assert columns(feeds.read_tiledb(uri))["x"] == [[0], []]


def test_a_label_that_is_the_first_dimension_goes_by_the_chunk(tmp_path):
    x = np.arange(64)
    labels = table(tmp_path / "a", x % 2, dim("label", 0, 9), duplicates=True, x=x)
    ids = table(tmp_path / "b", x, duplicates=True, x=x)
    found = [feeds.read_tiledb(uri)._recipe.source.sorted_columns() for uri in (labels, ids)]
    assert found == [["label"], []]


def test_text_is_no_flag(tmp_path):
    feed = feeds.from_columns({"x": [1]})
    feed.write_tiledb(tmp_path / "a", local=True)
    with pytest.raises(feeds.RecipeError, match="True or False"):
        feed.write_tiledb(tmp_path / "a", overwrite="false", local=True)
    with pytest.raises(feeds.RecipeError, match="True or False"):
        feeds.Stitcher(feeds.SlidingWindow(1), [1], out=tmp_path / "a", overwrite="false")
