import pickle

import numpy as np
import pandas as pd
import pyarrow as pa
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy import sparse

from feeds.columns.arrow import rows_to_arrow
from feeds.columns.conforming import conform, mixed_schema, settled, undecided
from feeds.columns.objects import rows_from_user, rows_to_numpy, with_times_of
from feeds.columns.rows import SchemaCheck, concat_rows, require_same_schema
from feeds.core.errors import DataError, FeedWarning, RecipeError
from feeds.core.schema import Field

pytestmark = pytest.mark.filterwarnings("error::feeds.core.errors.FeedWarning")
NAN = float("nan")


def one(values, **options):
    return rows_from_user({"x": values}, **options)


def listed(rows):
    return rows_to_arrow(rows)["x"].to_pylist()


def image(*shape):
    return np.arange(np.prod(shape), dtype=np.uint8).reshape(shape)


@pytest.mark.parametrize("kind", [sparse.csr_array, sparse.csc_matrix, sparse.coo_array])
def test_a_matrix_is_never_dense(kind):
    matrix = kind(sparse.coo_array(([1.0, 2, 3], ([2, 0, 2], [7, 1, 7])), shape=(3, 10**6)))
    rows = one(matrix).take(np.array([2, 1, 0]))
    assert rows.schema == {"x": Field("float64", (10**6,), sparse=True)}
    found = rows_to_numpy(rows, sparse=True)["x"]
    assert isinstance(found, sparse.csr_array)
    assert [found.indptr.tolist(), found.indices.tolist()] == [[0, 1, 1, 2], [7, 1]]
    found.data *= 2
    assert rows_to_numpy(rows, sparse=True)["x"].data.tolist() == [4, 2]


def test_sparse_rows_of_several_axes_are_coo():
    cube = image(2, 3, 4) % 3
    found = rows_to_numpy(one(sparse.coo_array(cube)), sparse=True)["x"]
    assert (found.format, found.toarray().tolist()) == ("coo", cube.tolist())


@settings(max_examples=40, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.tuples(*[st.integers(1, 3)] * 3), min_size=1, max_size=3), min_size=1))
def test_arrays_of_any_shapes_stay_one_array_each_however_calls_fall(calls):
    parts = [one([image(*shape) for shape in call]) for call in calls]
    for part in parts:
        require_same_schema(parts[0].schema, part.schema)
    images = [image(*shape) for call in calls for shape in call][::-1]
    rows = concat_rows(parts).take(np.arange(len(images))[::-1]).compact().expand()
    found = rows_to_numpy(pickle.loads(pickle.dumps(rows)))["x"]
    assert [(x.dtype, x.tolist()) for x in found] == [(x.dtype, x.tolist()) for x in images]
    assert listed(rows) == [x.tolist() for x in images]


def test_arrays_are_still_arrays_after_a_pyarrow_function():
    images = [image(2, 3, 1), image(1, 2, 1)]
    table = rows_to_arrow(one(images), "typed").append_column("y", [[1, 2]]).take([1, 0])
    found = rows_to_numpy(rows_from_user(table))["x"]
    assert [(x.dtype, x.shape) for x in found] == [(x.dtype, x.shape) for x in images[::-1]]


def test_an_array_without_cells_keeps_its_shape():
    shapes = [(0, 4, 5), (2, 3, 3), (1, 2, 2)]
    assert [x.shape for x in rows_to_numpy(one([image(*s) for s in shapes]))["x"]] == shapes


def test_nested_lists_stay_lists_even_where_they_are_rectangular():
    assert rows_to_numpy(one([[[1, 2], [3, 4]]]))["x"][0].dtype == object


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.bool, torch.int32])
def test_a_list_of_tensors_is_rows_of_varying_length(dtype):
    name = str(dtype).removeprefix("torch.")
    rows = one([torch.ones(2, 3, dtype=dtype), torch.ones(1, 3, dtype=dtype)])
    assert rows.schema == {"x": Field(name, (None, 3))}
    assert listed(rows) == [[[1] * 3] * 2, [[1] * 3]]
    assert one(list(torch.ones(2, dtype=dtype))).schema == {"x": Field(name)}


@pytest.mark.parametrize(
    ("blank", "filled", "expected"),
    [
        ([[], []], [[1]], [[], []]),
        ([[]], [["a"]], [[]]),
        ([[None]], [[1]], [[None]]),
        ([[]], [[[1]]], [[]]),
        ([np.array([])], [image(1, 2)], [[]]),
        ([np.array([])], [image(1, 2), image(2, 1)], [[]]),
        ([None], [[1]], [[]]),
        ([None], [2**60 + 1], [None]),
        (np.array([None]), ["a"], [None]),
        ([NAN], [b"a"], [None]),
        (pd.Series([NAN]), ["a"], [None]),
    ],
)
def test_a_call_without_values_decides_no_type(blank, filled, expected):
    blank, filled = one(blank), one(filled)
    assert (undecided(blank), undecided(filled)) == ({"x"}, set())
    assert conform(blank, filled.schema).schema == filled.schema
    assert listed(concat_rows([blank, filled, blank])) == [*expected, *listed(filled), *expected]
    assert settled({}, blank)[0] == {}
    assert settled(filled.schema, blank)[1].schema == filled.schema


def test_like_types_only_what_has_no_type_of_its_own():
    like = {"x": Field("string")}
    assert listed(one([None, NAN], like=like)) == [None, None]
    assert one(np.full(2, NAN), like=like).schema == {"x": Field("float64")}
    assert one([1], like={"x": Field("int8")}).schema == {"x": Field("int64")}


def test_nan_and_na_stand_for_null():
    assert listed(one(["a", NAN])) == ["a", None]
    assert listed(one([2**60 + 1, pd.NA])) == [2**60 + 1, None]
    assert listed(one([np.ma.masked_equal([1, 2], 2)])) == [[1, None]]


@pytest.mark.parametrize(
    ("values", "field"),
    [
        ([1, None], Field("int32")),
        ([1, 2], Field("float32")),
        ([0.5], Field("bfloat16")),
        ([2**63], Field("uint64")),
        ([[1, 2], [3, 4]], Field("int16", (2,))),
        ([[[1, 2]], []], Field("int16", (None, 2))),
        ([image(2, 3)] * 2, Field("uint8", (2, 3))),
        ([image(2, 3)], Field("uint8", (None, None))),
        (image(2, 2, 3), Field("uint8", (None, None))),
        (image(2, 3), Field("uint8", (3,), sparse=True)),
        (pa.array([["a"]]), Field("string", (None,))),
    ],
)
def test_values_that_fit_a_declared_field_are_taken(values, field):
    rows = one(values, declared={"x": field})
    assert rows.schema == {"x": field}
    assert listed(rows) == listed(one(values))


@pytest.mark.parametrize(
    ("values", "field", "found"),
    [
        ([300], Field("int8"), "int64"),
        ([1.0], Field("int64"), "float64"),
        (np.ones(1), Field("float32"), "float64"),
        (["1"], Field("int64"), "string"),
        ([[1, 2], [3]], Field("int64", (2,)), "int64[?]"),
        (image(1, 2), Field("uint8", (3,)), "uint8[2]"),
    ],
)
def test_another_type_than_the_declared_one_names_both(values, field, found):
    with pytest.raises(DataError) as error:
        one(values, declared={"x": field})
    assert f"column 'x' is {found}, which does not fit the {field}" in str(error.value)


def test_integers_among_floats_are_not_rounded_in_silence():
    with pytest.raises(DataError, match="column 'x'"):
        one([2**53 + 1, 0.5])
    with pytest.warns(FeedWarning, match="column 'x' holds integers that float64 cannot hold"):
        one([np.array([2**53 + 1]), np.array([0.5])])
    assert listed(one([np.array([2**60]), np.array([0.5])])) == [[2**60], [0.5]]


def test_a_list_of_times_warns_that_it_loses_nanoseconds():
    with pytest.warns(FeedWarning, match="cut to microseconds"):
        one([pd.Timestamp(1), None])
    assert listed(one([pd.Timestamp(1000)])) == [1]


def test_named_indexes_and_intervals_of_a_frame_are_columns():
    frame = pd.DataFrame({"bin": pd.cut([1, 3], [0, 2, 4]), "span": pd.interval_range(0, 2)})
    expected = {"bin.left": [0, 2], "bin.right": [2, 4], "span.left": [0, 1], "span.right": [1, 2]}
    frame.index = pd.RangeIndex(10, 20, 5, name="id")
    assert rows_to_arrow(rows_from_user(frame)).to_pydict() == expected | {"id": [10, 15]}
    frame.index = pd.MultiIndex.from_arrays([["a", "b"], [1, 2]], names=["user", None])
    assert rows_to_arrow(rows_from_user(frame)).to_pydict() == expected | {"user": ["a", "b"]}


@pytest.mark.parametrize(
    ("name", "change", "is_time"),
    [
        ("x", lambda t: t, True),
        ("y", lambda t: t, True),
        ("x", lambda t: np.repeat(t[1:], 2), True),
        ("x", lambda t: t // 1000, False),
        ("x", lambda t: t - t[0], False),
    ],
)
def test_a_time_stays_one_only_where_a_function_passes_it_on(name, change, is_time):
    kind = pa.timestamp("ms", "Europe/Oslo")
    rows = one(pa.array([5000, 7000], kind))
    made = with_times_of(rows, rows_from_user({name: change(rows_to_numpy(rows)["x"])}))
    assert made.schema[name].logical == (kind if is_time else None)


def test_times_of_two_units_are_joined_in_the_finer_or_refused():
    coarse, fine = (one(pa.array([2, None], pa.timestamp(unit))) for unit in ("us", "ns"))
    assert listed(concat_rows([coarse, fine])) == [2000, None, 2, None]
    schema = mixed_schema({"a": coarse.schema, "b": fine.schema})
    assert listed(conform(coarse, schema)) == [2000, None]
    with pytest.raises(DataError, match=r"that timestamp\[ns\] cannot hold"):
        conform(one(pa.array([2**62], pa.timestamp("us"))), schema)
    with pytest.raises(RecipeError, match=r"timestamp\[us\].* in 'a' and .*duration"):
        mixed_schema({"a": coarse.schema, "b": one(np.ones(1, "m8[s]")).schema})
    with pytest.raises(RecipeError, match="decimal"):
        mixed_schema({"a": one(pa.array([1], pa.decimal128(38))).schema, "b": coarse.schema})
    zoned = one(pa.array([1], pa.timestamp("us", "Asia/Tokyo")))
    with pytest.warns(FeedWarning, match="without a zone are taken as UTC"):
        mixed_schema({"a": coarse.schema, "b": zoned.schema})
    with pytest.warns(FeedWarning, match="without a unit"):
        mixed_schema({"a": coarse.schema, "b": one([1]).schema})


def test_a_stream_of_rows_is_held_to_its_first_values():
    check = SchemaCheck()
    for values in ([None], [None], ["a"], [NAN], ["b"]):
        check(one(values))
    with pytest.raises(DataError, match="string in some rows and int64 in others"):
        check(one([1]))
