"""The types of the columns that folders give, and filters on them."""

import datetime

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest

import feeds
from feeds import DataError, FeedWarning, RecipeError
from tests.parquet_files import ids, source_of, stored, write

pytestmark = pytest.mark.filterwarnings("error::feeds.FeedWarning")
k, number = pc.field("k"), pc.field("id")
MONTHS = ["01", "02", "10", "__HIVE_DEFAULT_PARTITION__"]
DAYS = ["2023-01-02", "2023-01-10", "2024-01-01"]
HOURS = ["2023-01-02 03%3A00%3A00", "2023-01-02 04%3A00%3A00"]


def folders(root, values):
    for index, value in enumerate(values):
        write(root / f"k={value}" / "a.parquet", {"id": [index]})
    return root


@pytest.mark.parametrize(
    ("values", "condition", "expected"),
    [
        (MONTHS, k == 2, [1]),
        (MONTHS, k == "02", [1]),
        (MONTHS, (k >= 2) & (number < 2), [1]),
        (MONTHS, (k == 1) | (number == 3), [0, 3]),
        (MONTHS, k.isin([1, 10]), [0, 2]),
        (MONTHS, [("k", "not in", [1, 10])], [1, 3]),
        (MONTHS, k * 2 > number + 5, [2]),
        (MONTHS, k > number, [0, 1, 2]),
        (MONTHS, k.is_null(), [3]),
        (["1", "2", "10"], k == "2", [1]),
        (["1", "2", "10"], k.isin(["10", "x"]), [2]),
        (["0.5", "1.5"], k > 1, [1]),
        (["false", "true"], k == pc.scalar(True), [1]),
        (DAYS, k == datetime.date(2023, 1, 10), [1]),
        (DAYS, [("k", ">", datetime.datetime(2023, 1, 2, 12))], [1, 2]),
        (DAYS, k.isin([datetime.date(2024, 1, 1)]), [2]),
        (DAYS, pc.year(k) == 2023, [0, 1]),
        (DAYS, k >= "2023-01-10", [1, 2]),
        (HOURS, k > datetime.datetime(2023, 1, 2, 3), [1]),
    ],
)
def test_a_filter_reads_a_key_as_what_it_is_compared_with(tmp_path, values, condition, expected):
    feed = feeds.read_parquet(folders(tmp_path, values), filter=condition)
    assert ids(feed) == expected
    whole = feeds.read_parquet(tmp_path)
    assert feed.schema == whole.schema
    assert stored(feed)["k"] == [stored(whole)["k"][index] for index in expected]


def test_folders_ruled_out_by_a_number_are_not_opened(tmp_path):
    write(folders(tmp_path, MONTHS) / "k=03" / "a.parquet", b"bad")
    assert len(feeds.read_parquet(tmp_path, filter=k < 3).batch(1).loader(local=True)) == 2


def test_a_key_that_is_no_number_is_not_compared_with_one(tmp_path):
    with pytest.raises(RecipeError, match=r"key 'k' is text; partition_types="):
        feeds.read_parquet(folders(tmp_path, ["1", "other"]), filter=k == 1)


def test_a_type_that_depends_on_the_folders_asked_for_is_warned_of(place):
    read = place({"y=1/m=09/a.parquet": 1, "y=2/m=10/a.parquet": 2, "y=2/m=11/a.parquet": 3})
    for paths in (["y=2"], ["y=2/m=10"], ["*/m=1*"], ["y=2/m=10/a.parquet", "y=2/m=11"]):
        with pytest.warns(FeedWarning, match=r"'m' is read as int64.*y=1/m=09.*partition_types"):
            feed = read(*paths)
        assert stored(feed)["m"][0] == 10
    for value in (10, "10"):
        with pytest.warns(FeedWarning):
            assert stored(read("y=2", filter=pc.field("m") == value))["id"] == [2]
    assert stored(read("y=2", partition_types={"m": str}))["m"] == ["10", "11"]
    assert stored(read("y=2", partition_types={"m": int}))["m"] == [10, 11]


def test_under_a_snapshot_later_folders_change_no_type(tmp_path):
    def read():
        return feeds.read_parquet(tmp_path / "k=10", snapshot=tmp_path / "s.json")

    folders(tmp_path, ["10"])
    first = stored(read())
    folders(tmp_path, ["09"])
    with pytest.warns(FeedWarning, match="'k' is read as int64"):
        assert stored(read()) == first == {"id": [0], "k": [10]}


@pytest.mark.parametrize(
    ("values", "kind", "dtype", "expected"),
    [
        (MONTHS, "int8", "int8", [1, 2, 10, None]),
        (["", "01"], np.uint16, "uint16", [1, None]),
        (["1", "2"], str, "string", ["1", "2"]),
        (["1", "2.5"], "float32", "float32", [1, 2.5]),
        (["false", "true"], bool, "bool", [False, True]),
    ],
)
def test_partition_types_decide(tmp_path, values, kind, dtype, expected):
    feed = feeds.read_parquet(folders(tmp_path, values), partition_types={"k": kind})
    assert feed.schema["k"].dtype == dtype
    assert sorted(stored(feed)["k"], key=lambda v: (v is None, v)) == expected
    assert source_of(feed).fingerprint == source_of(feeds.read_parquet(tmp_path)).fingerprint


@pytest.mark.parametrize("given", [{"k": "date"}, {"k": datetime.date}, pa.schema({"k": "date32"})])
def test_a_key_may_be_a_date(tmp_path, given):
    late = k > datetime.date(2023, 6, 1)
    feed = feeds.read_parquet(folders(tmp_path, DAYS), partition_types=given, filter=late)
    assert feed.peek()["k"].tolist() == [19723]


@pytest.mark.parametrize(
    ("given", "error", "message"),
    [
        ({"K": int}, RecipeError, "no folder is named K=.*Did you mean 'k'"),
        ({"k": "integer"}, RecipeError, "cannot be read as 'integer'"),
        ({"k": pa.list_(pa.int8())}, RecipeError, "cannot be read as"),
        ({"k": None}, RecipeError, "cannot be read as None"),
        ("int32", RecipeError, "must be a dict"),
        ({"k": "int8"}, DataError, r"k=300/id=1/a\.parquet .* not a valid int8"),
        ({"id": "int8"}, RecipeError, "the files store that column"),
    ],
)
def test_partition_types_that_do_not_fit_are_refused(tmp_path, given, error, message):
    write(tmp_path / "k=300" / "id=1" / "a.parquet", {"id": [1]})
    with pytest.raises(error, match=message):
        feeds.read_parquet(tmp_path, partition_types=given)
