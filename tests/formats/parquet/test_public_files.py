"""The Apache Parquet project's test files, against pyarrow's reading of them."""

import decimal
import math

import pyarrow as pa
import pyarrow.parquet as pq

import feeds
from tests.parquet_files import stored


def leaves(name, kind, values):
    """Each leaf's values in plain Python, by the documented mapping."""
    if isinstance(kind, pa.BaseExtensionType):
        yield from leaves(name, kind.storage_type, values)
    elif pa.types.is_map(kind):
        entries = [[{"key": k, "value": v} for k, v in value or ()] for value in values]
        yield from leaves(name, pa.list_(kind.field(0)), entries)
    elif pa.types.is_struct(kind):
        for child in kind:
            inner = [value and value[child.name] for value in values]
            yield from leaves(f"{name}.{child.name}", child.type, inner)
    elif pa.types.is_list(kind):
        lists = [value or [] for value in values]
        for leaf, flat in leaves(name, kind.value_type, [item for one in lists for item in one]):
            items = iter(flat)
            yield leaf, [[next(items) for _ in one] for one in lists]
    else:
        yield name, [float(v) if isinstance(v, decimal.Decimal) else v for v in values]


def with_integer_times(kind):
    if pa.types.is_struct(kind):
        return pa.struct([child.with_type(with_integer_times(child.type)) for child in kind])
    return pa.int64() if pa.types.is_timestamp(kind) else kind


def nan_as_null(value):
    if isinstance(value, list):
        return [nan_as_null(item) for item in value]
    return None if isinstance(value, float) and math.isnan(value) else value


def test_each_file_gives_pyarrows_values(shared_data):
    files = sorted((shared_data / "parquet-testing").rglob("*.parquet"))
    assert len(files) > 40
    for file in files:
        table = pq.ParquetFile(file, coerce_int96_timestamp_unit="us").read()
        expected = {}
        for name, column in zip(table.schema.names, table.columns, strict=True):
            column = column.cast(with_integer_times(column.type))
            expected |= leaves(name, column.type, column.to_pylist())
        feed = feeds.read_parquet(file)
        assert (list(feed.schema), feed.count(local=True)) == (list(expected), len(table)), file
        for name, values in expected.items():
            found = stored(feed, [name]).get(name, [])
            assert nan_as_null(found) == nan_as_null(values), (file, name)
