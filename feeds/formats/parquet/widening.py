"""One type for a column that files store differently, and values in that type."""

import numpy as np
import pyarrow as pa

from feeds.columns.arrow import (
    ARROW_BFLOAT16,
    column_from_arrow,
    column_to_arrow,
    decoded,
    field_of,
)
from feeds.columns.decimals import Decimals, common_decimal, decimals_as_floats, is_long_decimal
from feeds.columns.leaves import LISTS, SPARK_VECTOR, lists_of
from feeds.columns.times import common_time

types = pa.types
_STAND_INS = [(ARROW_BFLOAT16, pa.float32()), (SPARK_VECTOR, pa.large_list(pa.float64()))]


def wider(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The plain type for the values of two plain types; None if there is none."""
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
    a, b = (next((plain for own, plain in _STAND_INS if own == k), k) for k in (a, b))
    if isinstance(a, LISTS) and isinstance(b, LISTS):
        if (inner := wider(a.value_type, b.value_type)) is None:
            return None
        size, cell = getattr(a, "list_size", None), field_of(inner)
        is_fixed = size is not None and size == getattr(b, "list_size", None)
        if is_fixed and not cell.is_ragged and not cell.is_text:
            return pa.list_(inner, size)
        return pa.large_list(inner)
    if {a, b} == {pa.large_string(), pa.large_binary()}:  # old writers store text as bytes
        return pa.large_binary()
    if _is_number(a) and _is_number(b):
        return _wider_number(a, b)
    return common_time(a, b) if types.is_temporal(a) and types.is_temporal(b) else None


def widened(values: pa.Array, target: pa.DataType, name: str) -> pa.Array:
    """Raises ArrowInvalid where a value would change, but only warns of a rounded decimal."""
    kind = values.type
    if kind == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if types.is_dictionary(kind):
        return widened(decoded(values), target, name)
    if isinstance(kind, pa.FixedShapeTensorType | pa.Bool8Type) or kind == SPARK_VECTOR:
        return widened(
            column_to_arrow(column_from_arrow(values, name=name), "stored"), target, name
        )
    if isinstance(kind, pa.BaseExtensionType):
        return widened(values.storage, target, name)
    if types.is_fixed_size_list(target):
        size = target.list_size
        cells = values.values.slice(values.offset * size, len(values) * size)
        cells = widened(cells, target.value_type, name)
        return pa.FixedSizeListArray.from_arrays(cells, type=target, mask=values.is_null())
    if types.is_large_list(target):
        return lists_of(widened(values.flatten(), target.value_type, name), values)
    if types.is_decimal(kind) and not types.is_decimal(target):
        if is_long_decimal(kind):
            Decimals.of(values).check(name)
        return decimals_as_floats(values)
    return values.cast(target)


def _is_number(kind: pa.DataType) -> bool:
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(test(kind) for test in tests)


def _wider_number(a: pa.DataType, b: pa.DataType) -> pa.DataType:
    if types.is_integer(a) and types.is_integer(b) and pa.uint64() in (a, b):
        both_unsigned = types.is_unsigned_integer(a) and types.is_unsigned_integer(b)
        return pa.uint64() if both_unsigned else pa.int64()
    if types.is_decimal(a) or types.is_decimal(b):
        exact = [pa.decimal128(20, 0) if types.is_integer(kind) else kind for kind in (a, b)]
        common = common_decimal(*exact) if all(map(types.is_decimal, exact)) else None
        return pa.float64() if common is None else common
    return pa.from_numpy_dtype(np.promote_types(field_of(a).dtype, field_of(b).dtype))
