"""Files that differ, and the types that they hold."""

import datetime
import decimal
import math
import subprocess
import sys

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import DataError, FeedWarning, Field, RecipeError
from feeds.core.tally import Tally
from feeds.formats.parquet import reader
from tests.parquet_files import pieces, source_of, stored, write
from tests.reading import rows

SQUARES = np.arange(8, dtype=np.int32).reshape(2, 2, 2)


def two_files(folder, first, second):
    write(folder / "a.parquet", first)
    write(folder / "b.parquet", second)
    return feeds.read_parquet(folder)


@pytest.mark.parametrize(
    ("first", "second", "field", "expected"),
    [
        (pa.array([1], pa.int32()), [2**40], Field("int64"), [1, 2**40]),
        (pa.array([200], pa.uint8()), pa.array([-1], pa.int8()), Field("int16"), [200, -1]),
        (pa.array([2**62 + 1], pa.uint64()), [-1], Field("int64"), [2**62 + 1, -1]),
        (pa.array([0.5], pa.float32()), [0.1], Field("float64"), [0.5, 0.1]),
        ([1], [0.5], Field("float64"), [1, 0.5]),
        ([decimal.Decimal("0.3")], [decimal.Decimal("10.15")], Field("float64"), [0.3, 10.15]),
        (pa.array(["a"]).dictionary_encode(), ["b"], Field("string"), ["a", "b"]),
        (["a"], [b"b"], Field("bytes"), [b"a", b"b"]),
        (
            pa.array([[1], None], pa.list_(pa.int32())),
            pa.array([[2, 3]], pa.large_list(pa.int64())),
            Field("int64", (None,)),
            [[1], [], [2, 3]],
        ),
        (
            pa.array([[1, 2]], pa.list_(pa.int64(), 2)),
            [[3]],
            Field("int64", (None,)),
            [[1, 2], [3]],
        ),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(SQUARES),
            pa.FixedShapeTensorArray.from_numpy_ndarray(SQUARES.astype(np.int64)),
            Field("int64", (2, 2)),
            SQUARES.tolist() * 2,
        ),
        (
            pa.array([1], pa.timestamp("ms")),
            pa.array([5], pa.timestamp("us", "UTC")),
            Field("int64"),
            [1000, 5],
        ),
        (
            pa.array([1], pa.date32()),
            pa.array([5], pa.timestamp("ms")),
            Field("int64"),
            [86_400_000, 5],
        ),
        (pa.nulls(1), pa.array([4], pa.int16()), Field("int16"), [None, 4]),
        (pa.nulls(1), ["a"], Field("string"), [None, "a"]),
        ([[]], [[1]], Field("int64", (None,)), [[], [1]]),
        (
            pa.nulls(1),
            pa.array([[1, 2]], pa.list_(pa.int8(), 2)),
            Field("int8", (2,)),
            [[None] * 2, [1, 2]],
        ),
    ],
)
def test_files_that_differ_give_the_wider_type(tmp_path, first, second, field, expected):
    feed = two_files(tmp_path, {"x": first}, {"x": second})
    assert feed.schema == {"x": field}
    assert stored(feed) == {"x": expected}  # it joins the pieces, so each has the same type


def test_columns_are_matched_by_name_and_absent_ones_are_null(tmp_path):
    feed = two_files(tmp_path, {"a": [1], "b": [2]}, {"new": [[5]], "b": [4], "a": [3], "n": [6]})
    assert stored(feed) == {"a": [1, 3], "b": [2, 4], "new": [[], [5]], "n": [None, 6]}
    assert rows(feed.select("n").fill_null(-1), "n") == [-1, 6]


def test_a_struct_may_gain_fields_or_be_all_null(tmp_path):
    write(tmp_path / "0.parquet", {"s": pa.nulls(1)})
    feed = two_files(tmp_path, {"s": [{"a": 1}]}, {"s": [{"b": "x", "a": 2}]})
    assert stored(feed) == {"s.a": [None, 1, 2], "s.b": [None, None, "x"]}
    assert list(feeds.read_parquet(tmp_path, columns="s").schema) == ["s.a", "s.b"]
    assert stored(feeds.read_parquet(tmp_path, columns="s.b")) == {"s.b": [None, None, "x"]}


def test_text_against_a_number_names_both_files_and_only_if_it_is_used(tmp_path):
    feed = two_files(tmp_path, {"x": ["a"], "id": [0]}, {"x": [1], "id": [1]})
    both = r"'x' is string in .*a\.parquet and int64 in .*b\.parquet"
    with pytest.raises(DataError, match=both):
        feed.peek()
    with pytest.raises(DataError, match=both):
        feeds.read_parquet(tmp_path, columns="x")
    assert rows(feed.select("id"), "id") == [0, 1]


@pytest.mark.parametrize(
    ("first", "second"),
    [
        ([2**53 + 1], [0.5]),
        (pa.array([2**63], pa.uint64()), [-1]),
        (pa.array([datetime.datetime(9999, 1, 1)]), pa.array([1], pa.timestamp("ns"))),
    ],
)
def test_a_value_that_the_wider_type_would_change_is_an_error(tmp_path, first, second):
    with pytest.raises(DataError, match=r"column 'x' in .*a\.parquet holds a value"):
        stored(two_files(tmp_path, {"x": first}, {"x": second}))


def test_integer_nulls_point_at_fill_null_and_stay_exact(tmp_path):
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", {"x": [2**53 + 1, None]}))
    with pytest.raises(DataError, match=r"'x' in .*a\.parquet has 1 nulls.*fill_null"):
        feed.peek()
    assert rows(feed.fill_null(0), "x") == [2**53 + 1, 0]


def test_dictionaries_that_differ_between_row_groups_give_the_values(tmp_path):
    def group(words):
        coded = pa.array(words).dictionary_encode()
        lists = pa.ListArray.from_arrays([0, 1, 2], coded)
        return pa.table({"x": coded, "l": lists, "s": pa.StructArray.from_arrays([coded], ["w"])})

    with pq.ParquetWriter(tmp_path / "a.parquet", group(["a", "b"]).schema) as writer:
        writer.write_table(group(["a", "b"]))
        writer.write_table(group(["c", "a"]))
    feed = feeds.read_parquet(tmp_path)
    assert stored(feed, ["x"]) == {"x": list("abca")}
    assert stored(feed, ["l"]) == {"l": [["a"], ["b"], ["c"], ["a"]]}
    assert stored(feed, ["s.w"]) == {"s.w": list("abca")}


def test_columns_after_a_map_and_a_struct_are_found(tmp_path):
    maps = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    write(tmp_path / "a.parquet", {"m": maps, "s": [{"a": 1, "l": [{"p": 2, "q": 3}]}], "z": [4]})
    assert stored(feeds.read_parquet(tmp_path), ["z", "s.l.q"]) == {"z": [4], "s.l.q": [[3]]}


def test_fields_that_are_decoded_one_at_a_time_keep_their_members(tmp_path, monkeypatch):
    monkeypatch.setattr(reader, "CALL_BYTES", 1)
    pairs = pa.array([[("k", 1)]], pa.map_(pa.string(), pa.int8()))
    columns = {"a": [1], "m": pairs, "s": [{"x": 2, "y": 3, "z": [4]}], "b": [5]}
    feed = feeds.read_parquet(write(tmp_path / "a.parquet", columns))
    assert list(stored(feed).values()) == [[1], [["k"]], [[1]], [2], [3], [[4]], [5]]
    assert stored(feed, ["s.x", "s.z", "b"]) == {"s.x": [2], "s.z": [[4]], "b": [5]}


def test_rays_tensors_read_the_same_with_and_without_ray_loaded(tmp_path):
    from ray.data.extensions import ArrowTensorArray

    ragged = [np.ones((1, 2), np.int8), np.zeros((2, 1), np.int8)]
    columns = {"fixed": SQUARES, "ragged": ragged}
    write(tmp_path / "a.parquet", {n: ArrowTensorArray.from_numpy(v) for n, v in columns.items()})
    expected = {"fixed": SQUARES.tolist(), "ragged": [[[1, 1]], [[0], [0]]]}
    assert stored(feeds.read_parquet(tmp_path)) == expected
    script = (
        "import sys, feeds; from tests.parquet_files import stored;"
        "print(stored(feeds.read_parquet(sys.argv[1])), {'ray', 'torch', 'gcsfs'} & {*sys.modules})"
    )
    output = subprocess.check_output([sys.executable, "-c", script, tmp_path], text=True)
    assert output == f"{expected} set()\n"


def test_the_index_of_pandas_is_left_out_unless_asked_for(tmp_path):
    pd.DataFrame({"x": [1, 2, 3]}, index=[7, 3, 4]).to_parquet(tmp_path / "a.parquet")
    assert stored(feeds.read_parquet(tmp_path)) == {"x": [1, 2, 3]}
    name = "__index_level_0__"
    assert stored(feeds.read_parquet(tmp_path, columns=name)) == {name: [7, 3, 4]}


@pytest.mark.parametrize("store_schema", [True, False])
def test_int96_times_do_not_wrap_around(tmp_path, store_schema):
    times = pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(1500, 1, 1)])
    options = {"use_deprecated_int96_timestamps": True, "store_schema": store_schema}
    write(tmp_path / "a.parquet", {"t": times}, **options)
    assert stored(feeds.read_parquet(tmp_path)) == {"t": times.cast(pa.int64()).to_pylist()}


def test_text_that_is_not_utf8_names_the_file_and_the_column(tmp_path):
    write(tmp_path / "a.parquet", {"x": pa.array([b"caf\xe9"]).view(pa.string())})
    with pytest.raises(DataError, match=r"column 'x' in .*a\.parquet .*UTF8"):
        stored(feeds.read_parquet(tmp_path))


def test_a_misspelt_column_gets_the_nearest_names(tmp_path):
    write(tmp_path / "a.parquet", {"label": [1], "other": [2]})
    for name in ("lable", "LABEL"):
        with pytest.raises(RecipeError, match="Did you mean 'label'"):
            feeds.read_parquet(tmp_path, columns=[name])
    assert list(feeds.read_parquet(tmp_path, columns=["other", "label"]).schema) == [
        "other",
        "label",
    ]


def test_remarks_and_null_counts_describe_the_files(tmp_path):
    first = {"a": pa.array([1, None], pa.int32()), "f": [math.nan, None], "l": [[1], None]}
    source = source_of(two_files(tmp_path, first, {"a": [3], "f": [1.0], "l": [[2]], "b": ["x"]}))
    assert source.null_counts() == {"a": 1, "f": 1, "b": 2}
    widened, absent = source.remarks()
    assert all(word in widened for word in ("'a' is int32 in", "b.parquet", "read as int64"))
    assert "'b' is absent from some files" in absent


def test_the_files_metadata_is_the_sources(tmp_path):
    write(tmp_path / "a.parquet", pa.table({"x": [1]}, metadata={"shape_1": "[2, 3]"}))
    assert source_of(feeds.read_parquet(tmp_path)).metadata == {"shape_1": "[2, 3]"}


@pytest.mark.parametrize("kind", [pa.float64(), pa.string(), pa.list_(pa.int8())])
def test_a_file_with_no_rows_decides_no_type(tmp_path, kind):
    feed = two_files(tmp_path, {"x": pa.array([], kind)}, {"x": [2**53 + 1], "y": [1]})
    assert (feed.schema["x"], stored(feed)["x"]) == (Field("int64"), [2**53 + 1])
    assert source_of(feed).remarks() == []


@pytest.mark.parametrize("values", [["a"], [[1]]])
def test_a_column_of_nulls_gives_way_to_a_type_that_it_does_not_fit(tmp_path, values):
    feed = two_files(tmp_path, {"x": pa.nulls(1, pa.int32())}, {"x": values})
    assert stored(feed) == {"x": [None if values == ["a"] else [], *values]}


def test_times_with_and_without_a_zone_are_warned_of(tmp_path):
    first, second = ({"t": pa.array([1], pa.timestamp("us", zone))} for zone in (None, "CET"))
    with pytest.warns(FeedWarning, match=r"zone CET in .*b\.parquet, and none in .*a\.parquet"):
        two_files(tmp_path, first, second)


@pytest.mark.parametrize(("last", "warns"), [(2000, False), (2001, True)])
def test_nanoseconds_that_int96_loses_are_warned_of(tmp_path, last, warns):
    # Before 23, pyarrow writes a negative time of day for most times before 1970.
    early = -1000 if int(pa.__version__.split(".")[0]) >= 23 else -86_400 * 10**9
    times = pa.array([[early, None], [last]], pa.list_(pa.timestamp("ns")))
    far = pa.array([datetime.datetime(9999, 12, 31), datetime.datetime(1, 1, 1)])
    write(tmp_path / "a.parquet", {"t": times, "far": far}, use_deprecated_int96_timestamps=True)
    list(pieces(feeds.read_parquet(tmp_path), tally=(tally := Tally())))
    assert ["'t'" in text for text in tally.warnings.values()] == [True] * warns


@pytest.mark.parametrize(
    ("blank", "values", "expected"),
    [
        (pa.array([], pa.float64()), [{"a": 1}], {"x.a": [1]}),
        (pa.nulls(1, pa.int32()), [{"a": 1}], {"x.a": [None, 1]}),
        (pa.array([], pa.struct({"a": "int8"})), [1], {"x": [1]}),
    ],
)
def test_no_values_give_way_where_only_one_side_is_a_struct(tmp_path, blank, values, expected):
    assert stored(two_files(tmp_path, {"x": blank}, {"x": values})) == expected
