"""One type for a column that files store differently, and values in that type."""

import numpy as np
import pyarrow as pa

from feeds.columns.arrow import (
    column_from_arrow,
    column_to_arrow,
    decimals_as_floats,
    decoded,
    field_of,
)
from feeds.columns.leaves import LISTS, list_lengths
from feeds.order.arrays import offsets_of

types = pa.types
_UNITS = ("s", "ms", "us", "ns")


def wider(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The plain type for the values of two plain types; None if there is none."""
    if a == b or types.is_null(b):
        return a
    if types.is_null(a):
        return b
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
        if types.is_integer(a) and types.is_integer(b) and pa.uint64() in (a, b):
            both_unsigned = types.is_unsigned_integer(a) and types.is_unsigned_integer(b)
            return pa.uint64() if both_unsigned else pa.int64()
        return pa.from_numpy_dtype(np.promote_types(field_of(a).dtype, field_of(b).dtype))
    return _wider_time(a, b) if types.is_temporal(a) and types.is_temporal(b) else None


def widened(values: pa.Array, target: pa.DataType) -> pa.Array:
    """Raises ArrowInvalid where a value would change."""
    kind = values.type
    if kind == target:
        return values
    if values.null_count == len(values):
        return pa.nulls(len(values), target)
    if types.is_dictionary(kind):
        return widened(decoded(values), target)
    if isinstance(kind, pa.FixedShapeTensorType | pa.Bool8Type):
        return widened(column_to_arrow(column_from_arrow(values)), target)
    if isinstance(kind, pa.BaseExtensionType):
        return widened(values.storage, target)
    if types.is_fixed_size_list(target):
        size = target.list_size
        cells = values.values.slice(values.offset * size, len(values) * size)
        cells = widened(cells, target.value_type)
        return pa.FixedSizeListArray.from_arrays(cells, type=target, mask=values.is_null())
    if types.is_large_list(target):
        items, offsets = widened(values.flatten(), target.value_type), list_lengths(values)
        return pa.LargeListArray.from_arrays(offsets_of(offsets), items, mask=values.is_null())
    return decimals_as_floats(values) if types.is_decimal(kind) else values.cast(target)


def _is_number(kind: pa.DataType) -> bool:
    tests = (types.is_integer, types.is_floating, types.is_decimal, types.is_boolean)
    return any(test(kind) for test in tests)


def _wider_time(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    unit = max((getattr(kind, "unit", "s") for kind in (a, b)), key=_UNITS.index)
    if types.is_date(a) and types.is_date(b):
        return pa.date64()
    if all(types.is_date(kind) or types.is_timestamp(kind) for kind in (a, b)):
        return pa.timestamp(unit, getattr(a, "tz", None) or getattr(b, "tz", None))
    if types.is_time(a) and types.is_time(b):
        return pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
    return pa.duration(unit) if types.is_duration(a) and types.is_duration(b) else None
