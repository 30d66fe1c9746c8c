import datetime
import decimal
import json
import math
import pickle

import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from feeds.columns.arrow import rows_from_arrow, rows_to_arrow, schema_from_arrow
from feeds.columns.base import Dense
from feeds.columns.rows import Rows
from feeds.core.errors import DataError
from feeds.core.schema import Field

CUBE = np.arange(24, dtype=np.int16).reshape(2, 3, 4)


def converted(table):
    rows = rows_from_arrow(table)
    assert rows.schema == schema_from_arrow(table.schema)
    return rows_to_arrow(rows).to_pydict()


@pytest.mark.parametrize(
    ("values", "field", "expected"),
    [
        (pa.array([1, 2**64 - 1], pa.uint64()), Field("uint64"), [1, 2**64 - 1]),
        (pa.array(np.array([0.5, 2], np.float16)), Field("float16"), [0.5, 2]),
        (pa.array([2**53 + 1, None]), Field("int64"), [2**53 + 1, None]),
        (pa.array([True, None, False]), Field("bool"), [True, None, False]),
        (pa.array([1, 0], pa.int8()).cast(pa.bool8()), Field("bool"), [True, False]),
        (pa.array([datetime.date(1970, 1, 3), None]), Field("int64"), [2, None]),
        (pa.array([1500], pa.timestamp("ms", "UTC")), Field("int64"), [1500]),
        (pa.array([7], pa.time32("s")), Field("int64"), [7]),
        (
            pa.array([decimal.Decimal("0.30"), decimal.Decimal("-1.15")]),
            Field("float64"),
            [0.3, -1.15],
        ),
        (pa.array(["b", None, "a"]).dictionary_encode(), Field("string"), ["b", None, "a"]),
        (pa.array(["é"], pa.string_view()), Field("string"), ["é"]),
        (pa.array([b"ab"], pa.binary(2)), Field("bytes"), [b"ab"]),
        (pa.array([[1], None, [], [2, None]]), Field("int64", (None,)), [[1], [], [], [2, None]]),
        (pa.array([[1, 2], [3, 4]]), Field("int64", (None,)), [[1, 2], [3, 4]]),
        (pa.array([[1], [2]], pa.list_view(pa.int8())), Field("int8", (None,)), [[1], [2]]),
        (
            pa.array([[1, 2], None], pa.list_(pa.int8(), 2)),
            Field("int8", (2,)),
            [[1, 2], [None] * 2],
        ),
        (pa.array([["a"]], pa.list_(pa.string(), 1)), Field("string", (None,)), [["a"]]),
        (pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE), Field("int16", (3, 4)), CUBE.tolist()),
        (
            pa.FixedShapeTensorArray.from_numpy_ndarray(CUBE.transpose(0, 2, 1)),
            Field("int16", (4, 3)),
            CUBE.transpose(0, 2, 1).tolist(),
        ),
    ],
    ids=lambda value: str(value.type) if isinstance(value, pa.Array) else "",
)
def test_each_type_gives_its_field_and_values_whole_sliced_and_empty(values, field, expected):
    table = pa.table({"x": values})
    assert schema_from_arrow(table.schema) == {"x": field}
    assert converted(table) == {"x": expected}
    assert converted(table.slice(1)) == {"x": expected[1:]}
    assert converted(table.slice(0, 0)) == {"x": []}
    assert converted(pa.concat_tables([table, table])) == {"x": expected * 2}


def test_a_null_float_is_nan():
    values = converted(pa.table({"x": [1.5, None], "none": pa.nulls(2)}))
    assert values["x"][0] == 1.5
    assert all(map(math.isnan, [values["x"][1], *values["none"]]))


def test_struct_fields_are_columns_and_a_null_struct_makes_them_null():
    table = pa.table({"s": [{"a": 1, "t": {"b": "x"}}, None], "l": [[{"c": 1}, {"c": 2}], None]})
    assert converted(table) == {"s.a": [1, None], "s.t.b": ["x", None], "l.c": [[1, 2], []]}


def test_chunks_with_different_dictionaries_give_the_values():
    words = [[f"{chunk}-{i}" for i in range(100)] for chunk in range(2)]
    kind = pa.dictionary(pa.int8(), pa.string())
    table = pa.table({"x": pa.chunked_array([pa.array(some).cast(kind) for some in words])})
    assert converted(table) == {"x": words[0] + words[1]}


def test_numbers_are_not_copied_and_cannot_be_written_to():
    values = np.arange(10)
    found = rows_from_arrow(pa.table({"x": values}).slice(3))["x"].array()
    assert np.shares_memory(found, values)
    assert not found.flags.writeable


def test_an_interval_and_a_repeated_name_are_problems_that_name_the_column():
    spans = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    table = pa.table([spans, [1], [{"b": 2}], [3]], ["m", "a.b", "a", "fine"])
    schema = schema_from_arrow(table.schema, "f.parquet")
    assert "column 'm' in f.parquet has type month_day" in schema["m"].problem
    assert "two columns 'a.b'" in schema["a.b"].problem
    assert "m" not in rows_from_arrow(table).columns


def unregistered(values, name, stored):
    tags = {"ARROW:extension:name": name, "ARROW:extension:metadata": stored}
    return pa.table([values], pa.schema([pa.field("x", values.type, metadata=tags)]))


def test_rays_tensors_keep_their_shape_where_ray_is_not_loaded():
    flat = pa.array(CUBE.reshape(2, -1).tolist(), pa.large_list(pa.int16()))
    table = unregistered(flat, "ray.data.arrow_tensor_v2", json.dumps([3, 4]))
    assert schema_from_arrow(table.schema) == {"x": Field("int16", (3, 4))}
    assert converted(table) == {"x": CUBE.tolist()}


def test_rays_tensors_of_varying_shape_are_ragged():
    rows = [{"data": [1, 2, 3, 4], "shape": [2, 2]}, None, {"data": [5, 6, 7], "shape": [1, 3]}]
    table = unregistered(pa.array(rows), "ray.data.arrow_variable_shaped_tensor", "2")
    assert converted(table) == {"x": [[[1, 2], [3, 4]], [], [[5, 6, 7]]]}


def test_a_pickled_shape_is_not_loaded():
    table = unregistered(pa.array([[1, 2]]), "ray.data.arrow_tensor", pickle.dumps((2,)))
    assert "shape is not JSON" in schema_from_arrow(table.schema)["x"].problem


def test_complex_numbers_are_refused():
    with pytest.raises(DataError, match="column 'z' is complex"):
        rows_to_arrow(Rows({"z": Dense(np.ones(2, complex))}, 2))


@given(
    st.lists(st.lists(st.lists(st.none() | st.integers(-9, 9), max_size=3), max_size=3)), st.data()
)
def test_any_slice_of_nested_lists_comes_back_the_same(lists, data):
    start = data.draw(st.integers(0, len(lists)))
    table = pa.table({"x": pa.array(lists, pa.list_(pa.list_(pa.int8())))})
    assert converted(table.slice(start)) == {"x": lists[start:]}
