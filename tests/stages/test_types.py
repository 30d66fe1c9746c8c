"""Decimals, times, structs and bfloat16 through the stages."""

import pickle
import subprocess
import sys
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import feeds
from feeds import FeedWarning, Field
from feeds.columns.arrow import rows_from_arrow, rows_to_arrow
from feeds.stages import Cast, FillNull, Pad, Shift, Stack, Unflatten
from tests.reading import rows

pytestmark = pytest.mark.filterwarnings("error::feeds.core.errors.FeedWarning")
IDS = [1234567890123456789, 1234567890123456790, 1234567890123456791]
LONG = pa.decimal128(38, 0)
TIME = pa.timestamp("ms", "Europe/Oslo")


@pytest.fixture
def stored(tmp_path):
    def read(**columns):
        pq.write_table(pa.table(columns), tmp_path / "part.parquet", row_group_size=2)
        return feeds.read_parquet(tmp_path)

    return read


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        (IDS, LONG),
        (IDS, pa.decimal128(38, 18)),
        (IDS, pa.decimal256(60, 2)),
        ([IDS, [], IDS[:1]], pa.list_(LONG)),
        ([IDS, IDS[::-1], IDS], pa.list_(LONG, 3)),
    ],
    ids=str,
)
def test_long_decimals_cast_to_the_exact_integers(stored, values, kind):
    feed = stored(id=pa.array(values, kind)).shuffle().cast({"id": "int64"})
    assert sorted(rows(feed, "id")) == sorted(values)


def test_decimals_stay_exact_through_fill_null_pad_and_stack(stored):
    feed = stored(id=pa.array([IDS[0], None], LONG), l=pa.array([IDS[:1], []], pa.list_(LONG)))
    filled = feed.fill_null(-1)
    assert rows(filled.stack("x", "id", dtype="int64").select("x"), "x") == [IDS[:1], [-1]]
    assert rows(filled.pad("l", 1).cast({"l": "uint64"}).select("l"), "l") == [IDS[:1], [0]]
    assert rows(feed.select("id").cast({"id": "int64"}).fill_null(7), "id") == [IDS[0], 7]


@pytest.mark.parametrize("value", ["1234567890123456789.5", "9" * 20])
def test_a_decimal_that_an_integer_cannot_hold_is_named(stored, value):
    feed = stored(id=pa.array([Decimal(value)], pa.decimal128(38, 1)))
    with pytest.raises(feeds.DataError, match=f"column 'id'.* holds {value}"):
        rows(feed.cast({"id": "int64"}), "id")


@pytest.mark.parametrize(
    "use",
    [
        lambda feed: feed,
        lambda feed: feed.stack("id", "id"),
        lambda feed: feed.rolling("id", 2),
        lambda feed: feed.map(lambda columns: columns),
        lambda feed: feed.map(feeds.Categories({"id": [1.0]})),
    ],
)
def test_decimals_that_are_rounded_unasked_are_warned_of(use):
    with pytest.warns(FeedWarning, match=r"column 'id' holds decimals.*int64"):
        rows(use(feeds.from_columns({"id": pa.array(IDS, LONG)})), "id")


def test_decimals_that_lose_nothing_or_were_cast_need_no_warning(stored):
    feed = stored(id=pa.array(IDS[:1], LONG), x=pa.array([Decimal("0.3")], pa.decimal128(38, 18)))
    assert feed.schema == {"id": Field("float64"), "x": Field("float64")}
    assert rows(feed.cast({"id": "float64"}), "x") == [0.3]


@pytest.mark.parametrize("value", ["0.123456789012345678", "123456789012345.678", "1" + "0" * 16])
def test_lost_places_are_warned_of_and_kept_ones_are_not(value):
    def read(*values):
        column = pa.array(map(Decimal, values), pa.decimal128(38, 18))
        return rows(feeds.from_columns({"x": column}), "x")

    assert read("0.1", "0.30000000000000004", "1e15") == [0.1, 0.30000000000000004, 1e15]
    with pytest.warns(FeedWarning, match="column 'x' holds decimals"):
        assert read("0.1", value) == [0.1, float(value)]


def test_decimals_that_are_filled_with_a_fraction_are_written_as_floats(stored, tmp_path):
    stored(x=pa.array([1, None], LONG)).fill_null(0.5).write_parquet(tmp_path / "_out", local=True)
    assert rows(feeds.read_parquet(tmp_path / "_out"), "x") == [1, 0.5]


def test_stack_warns_of_integers_that_its_own_type_rounds():
    feed = feeds.from_columns({"n": [2**53 + 1], "even": [2**60], "x": [0.5]})
    with pytest.warns(FeedWarning, match="column 'n' holds integers that float64 cannot hold"):
        rows(feed.stack("v", ["n", "x"]), "v")
    assert rows(feed.stack("v", ["even", "x"]), "v") == [[2**60, 0.5]]
    assert rows(feed.stack("v", ["n", "x"], dtype="float64"), "v") == [[2**53, 0.5]]


@pytest.mark.parametrize(
    ("stage", "name", "expected"),
    [
        (FillNull(0), "t", [5, 0]),
        (Stack("v", ["t", "u"]), "v", [[5, 7], [None, 8]]),
        (Pad("l", 3), "l", [[1, 2, 0], [3, 4, 0]]),
        (Shift("l"), "target", [[2], [4]]),
        (Unflatten("l", {"a": 1, "b": 1}), "b", [[2], [4]]),
    ],
    ids=str,
)
def test_a_stage_that_moves_times_keeps_their_unit_and_zone(stage, name, expected):
    times = {"t": pa.array([5, None], TIME), "u": pa.array([7, 8], TIME)}
    given = rows_from_arrow(pa.table(times | {"l": pa.array([[1, 2], [3, 4]], pa.list_(TIME))}))
    made = stage.apply(given)
    assert stage.output_schema(given.schema)[name].logical == TIME
    assert made.schema[name].logical == made.expand().schema[name].logical == TIME
    assert rows_to_arrow(made)[name].to_pylist() == expected


def test_a_time_is_int64_to_a_batch_and_plain_after_a_cast(stored):
    feed = stored(t=pa.array([5, 6, 7], TIME), day=pa.array([1, 2, 3], pa.date32()))
    assert (feed.schema["t"], str(feed.schema["t"])) == (Field("int64"), "int64")
    assert feed.schema["t"].logical == feed.rolling("t", 2).schema["t"].logical == TIME
    assert feed.cast({"t": "int64"}).schema["t"].logical is None
    assert rows(feed.map(lambda columns: {"t": columns["t"] * 2}), "t") == [10, 12, 14]
    with pytest.warns(FeedWarning, match="times of different units"):
        rows(feed.stack("v", ["t", "day"]), "v")


@pytest.fixture
def points():
    return feeds.from_columns(
        {"p": [{"x": 1, "y": None}, {"x": 3, "y": 4}], "l": [[{"a": 1, "b": 2}], []], "n": [0, 1]}
    ).fill_null({"p": 2})


@pytest.mark.parametrize("hidden", [False, True], ids=["known", "after a function"])
def test_a_structs_name_stands_for_its_fields(points, hidden):
    feed = points.map(lambda columns: columns) if hidden else points
    assert list(feed.select(["n", "p"]).peek()) == ["n", "p.x", "p.y"]
    assert list(feed.rename({"p": "q", "p.y": "y"}).select(["q", "y"]).peek()) == ["q.x", "y"]
    cast = feed.cast({"p.y": "int8", "p": "float32"}).select("p")
    assert cast.schema == {"p.x": Field("float32"), "p.y": Field("int8")}
    assert rows(feed.stack("v", ["p", "n"]), "v") == [[1, 2, 0], [3, 4, 1]]
    assert rows(feed.pad("l", 2), "l.b") == [[2, 0], [0, 0]]
    assert rows(feed.rolling("p", 2), "p.y") == [[2, 4]]


def test_a_stage_for_one_column_names_a_structs_fields(points):
    with pytest.raises(feeds.RecipeError, match=r"'l' is a struct. Name one of \['l.a', 'l.b'\]"):
        points.pack("l", 2)


def test_a_column_is_not_taken_for_a_struct_because_another_has_a_dot():
    feed = feeds.from_columns({"x": [1.0], "x.1": [0.5]})
    assert rows(feed.cast({"x": "int8"}).select("x.1"), "x.1") == [0.5]
    assert rows(feed.rename({"x": "y"}).select("x.1"), "x.1") == [0.5]
    assert list(feed.select("x").peek()) == ["x"]


def test_bfloat16_is_a_float_to_every_stage():
    cast = Cast({"x": "bfloat16", "l": "bfloat16"})
    columns = cast({"x": [1.001, None], "l": [[1.5], []], "n": np.array([1, 2], np.int8)})
    assert [columns["x"].dtype.name, columns["x"][0]] == ["bfloat16", 1]
    filled = FillNull(2)(columns)
    assert Cast({"x": "int8"})(filled)["x"].tolist() == [1, 2]
    assert Stack("v", ["x", "n"])(filled)["v"].tolist() == [[1, 1], [2, 2]]
    assert Stack("v", ["x", "n"], dtype="bfloat16")(filled)["v"].dtype.name == "bfloat16"
    assert Pad("l", 2, value=-1)(filled)["l"].tolist() == [[1.5, -1], [-1, -1]]
    assert feeds.Categories({"x": [2.0]})(columns | filled)["x"].tolist() == [0, 1]
    with pytest.raises(feeds.DataError, match=r"holds 1\.5"):
        Cast({"l": "int8"})(filled)


def test_bfloat16_is_loaded_only_by_a_process_that_meets_it():
    program = (
        "import pickle, sys, feeds.stages.cast; assert 'ml_dtypes' not in sys.modules; "
        "print(pickle.load(sys.stdin.buffer)({'x': [0.5]})['x'].dtype)"
    )
    stage = pickle.dumps(Cast({"x": "bfloat16"}))
    ran = subprocess.run([sys.executable, "-c", program], input=stage, stdout=subprocess.PIPE)
    assert ran.stdout.split() == [b"bfloat16"]
