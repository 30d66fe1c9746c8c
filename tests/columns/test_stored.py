import io
from decimal import Decimal

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from feeds.columns.arrow import ARROW_BFLOAT16, rows_from_arrow, rows_to_arrow, schema_from_arrow
from feeds.columns.rows import concat_rows
from feeds.columns.stored import stored_schema, stored_table
from feeds.core.errors import DataError
from feeds.core.schema import Field

ID, LONG = Decimal(1234567890123456789), pa.decimal128(38, 0)
HALVES = ARROW_BFLOAT16.wrap_array(pa.array([0.5, 2], pa.float32()))
PAIR = pa.struct({"a": pa.int8(), "b.c": pa.large_string()})
VECTOR = pa.struct(
    {
        "type": pa.int8(),
        "size": pa.int32(),
        "indices": pa.list_(pa.int32()),
        "values": pa.list_(pa.float64()),
    }
)


@pytest.mark.parametrize(
    "values",
    [
        pa.array([1, None], pa.timestamp("ns", "Asia/Tokyo")),
        pa.array([[1], None], pa.large_list(pa.date32())),
        pa.array([[1, 2], [3, 4]], pa.list_(pa.duration("ms"), 2)),
        pa.array([ID, None], LONG),
        pa.array([[ID, None], []], pa.large_list(LONG)),
        pa.array([[ID, ID + 1], [None, ID]], pa.list_(LONG, 2)),
        pa.array([Decimal("0." + "1" * 50), None], pa.decimal256(60, 50)),
        HALVES,
        pa.FixedSizeListArray.from_arrays(HALVES, 1),
        pa.array([{"s": {"a": 1, "b.c": "x"}}] * 2, pa.struct({"s": PAIR})),
        pa.array([[{"a": 1, "b.c": "x"}], None, []], pa.large_list(PAIR)),
        pa.array([[[{"a": 1, "b.c": "x"}], []], []], pa.large_list(pa.large_list(PAIR))),
        pa.array([[("k", 1), ("l", None)], None, []], pa.map_(pa.large_string(), pa.int8())),
        pa.array([[[(1, {"a": 1, "b.c": "x"})]], []], pa.large_list(pa.map_(pa.int8(), PAIR))),
    ],
    ids=lambda values: str(values.type),
)
def test_what_is_stored_is_what_was_read(values):
    table = pa.table({"x": values, "flat.name": range(len(values))})
    schema, rows = schema_from_arrow(table.schema), rows_from_arrow(table)
    assert [(f.logical, f.nesting) for f in rows.schema.values()] == [
        (f.logical, f.nesting) for f in schema.values()
    ]
    moved = concat_rows([rows.take(np.array([0])), rows.take(slice(1, None))]).compact()
    assert stored_table(moved, schema) == table
    assert stored_schema(schema) == table.schema
    pq.write_table(stored_table(moved, schema), file := io.BytesIO())
    found = pq.read_table(file)
    if int(pa.__version__.split(".")[0]) < 24 and "map" in str(values.type):
        found = found.cast(table.schema)  # it reads the large strings of a map as plain ones
    assert found == table


def test_a_map_is_aligned_lists_of_keys_and_values():
    maps = pa.array([[("z", 0)], [("a", 1), ("b", 2)], []], pa.map_(pa.string(), pa.int8()))
    found = rows_to_arrow(rows_from_arrow(pa.table({"m": maps}).slice(1))).to_pydict()
    assert found == {"m.key": [["a", "b"], []], "m.value": [[1, 2], []]}


def test_lists_that_are_no_longer_aligned_are_stored_side_by_side():
    schema = schema_from_arrow(pa.table({"l": [[{"a": 1, "b": 2}]]}).schema)
    rows = rows_from_arrow(pa.table({"l.a": [[1, 2]], "l.b": [[3]]}))
    assert stored_table(rows, schema).to_pylist() == [{"l": {"a": [1, 2], "b": [3]}}]


def test_spark_vectors_are_one_column_that_travels_sparse():
    stored = [(1, None, None, [1, 2]), (0, 4, [3], [9]), (0, 2, [], []), (0, 10**9, [5], [1])]
    table = pa.table({"v": pa.array(stored, VECTOR)})
    rows = rows_from_arrow(table)
    assert rows.schema == schema_from_arrow(table.schema)
    assert rows.schema["v"] == Field("float64", (None,))
    assert rows.nbytes < 1000
    found = rows_to_arrow(concat_rows([rows, rows]).take(np.array([5, 0, 2])))
    assert found["v"].to_pylist() == [[0, 0, 0, 9], [1, 2], [0, 0]]
    with pytest.raises(DataError, match="column 'v' has a Spark vector whose indices"):
        rows_from_arrow(pa.table({"v": pa.array([(0, 2, [2], [1])], VECTOR)}))


@pytest.mark.parametrize(("shape", "expected"), [("[2, 3]", (2, 3)), ("[null, 3]", (None, 3))])
def test_hugging_faces_arrays_have_the_shape_in_their_metadata(shape, expected):
    cube = np.arange(12).reshape(2, 2, 3).tolist()
    tags = {
        "ARROW:extension:name": "datasets.features.features.Array2DExtensionType",
        "ARROW:extension:metadata": f'[{shape}, "int64"]',
    }
    table = pa.table([cube], pa.schema([pa.field("x", pa.array(cube).type, metadata=tags)]))
    rows = rows_from_arrow(table)
    assert rows.schema == schema_from_arrow(table.schema) == {"x": Field("int64", expected)}
    assert rows_to_arrow(rows)["x"].to_pylist() == cube
