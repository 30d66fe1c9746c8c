"""What pandas keeps outside a file's columns, or in types of its own."""

import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import feeds
from feeds import FeedWarning, Field
from feeds.formats.parquet import reader
from tests.parquet_files import source_of, stored, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")


def frame(index):
    return pd.DataFrame({"x": range(len(index))}, index=index).rename_axis("id")


@pytest.mark.parametrize("in_pieces", [False, True])
def test_a_named_range_index_is_a_column(tmp_path, monkeypatch, in_pieces):
    if in_pieces:
        monkeypatch.setattr(reader, "STREAMED_BYTES", 0)
        monkeypatch.setattr(reader, "JOINED_BYTES", 0)
        monkeypatch.setattr(reader, "PIECE_BYTES", 16)
    frame(pd.RangeIndex(100, 70, -5)).to_parquet(tmp_path / "a.parquet", row_group_size=3)
    frame([1, 2, 4]).to_parquet(tmp_path / "b.parquet")
    feed = feeds.read_parquet(tmp_path)
    assert feed.schema == {"x": Field("int64"), "id": Field("int64")}
    assert stored(feed, ["id"]) == {"id": [100, 95, 90, 85, 80, 75, 1, 2, 4]}
    assert source_of(feed).null_counts() == {"x": 0, "id": 0}
    assert stored(feeds.read_parquet(tmp_path, filter=pc.field("x") == 4)) == {"x": [4], "id": [80]}
    by_index = feeds.read_parquet(tmp_path, columns="x", filter=pc.field("id").isin([75, 2]))
    assert stored(by_index) == {"x": [5, 1]}


def test_a_range_that_no_longer_fits_the_rows_is_warned_of(tmp_path):
    write(tmp_path / "a.parquet", pa.Table.from_pandas(frame(pd.RangeIndex(5))).slice(3))
    with pytest.warns(FeedWarning, match=r"a\.parquet lacks its pandas index 'id'"):
        assert stored(feeds.read_parquet(tmp_path)) == {"x": [3, 4]}


def test_an_unnamed_index_is_warned_of_if_it_holds_more_than_a_count(tmp_path):
    pd.DataFrame({"x": [1]}).to_parquet(tmp_path / "a.parquet")
    assert stored(feeds.read_parquet(tmp_path)) == {"x": [1]}
    pd.DataFrame({"x": [1]}, index=pd.to_datetime(["2020"])).to_parquet(tmp_path / "a.parquet")
    with pytest.warns(FeedWarning, match="unnamed pandas index.*__index_level_0__"):
        assert stored(feeds.read_parquet(tmp_path)) == {"x": [1]}


def test_one_field_of_an_interval_is_read(place):
    table = pa.Table.from_pandas(pd.DataFrame({"span": pd.interval_range(0, 2), "id": [7, 8]}))
    read = place({"a.parquet": table})
    assert stored(read(), ["span.right", "id"]) == {"span.right": [1, 2], "id": [7, 8]}
    assert stored(read(columns="span.left")) == {"span.left": [0, 1]}
    assert stored(read(columns="id", filter=pc.field("span", "left") > 0)) == {"id": [8]}


def test_a_level_of_an_index_may_be_a_range(tmp_path):
    index = pd.MultiIndex.from_arrays([pd.RangeIndex(5, 7), ["a", "b"]], names=["i", "j"])
    pd.DataFrame({"x": [1, 2]}, index=index).to_parquet(tmp_path / "a.parquet")
    assert stored(feeds.read_parquet(tmp_path)) == {"x": [1, 2], "j": ["a", "b"], "i": [5, 6]}
