"""The type of one column that a user gives as arrays, tensors or Python's own values."""

import sys
from operator import attrgetter
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import arrays_of, innermost
from feeds.columns.arrow import column_from_arrow, decoded, plain_type
from feeds.columns.base import Column, Dense
from feeds.columns.casting import cast_column
from feeds.columns.exact import warn_of_rounding
from feeds.columns.matrices import from_matrix, is_matrix
from feeds.columns.nullable import with_nulls
from feeds.columns.tensors import as_array, is_tensor
from feeds.columns.times import time_of
from feeds.core.errors import DataError
from feeds.core.schema import Field, common_dtype, dtype_of, is_bfloat16, is_float
from feeds.core.warning import warn
from feeds.order.arrays import Array


def column_of(values: Any, name: str, origin: str, declared: Field | None) -> Column | pa.Array:
    """A column, or an Arrow array that may stand for several."""
    if isinstance(values, pa.Array | pa.ChunkedArray):
        return values
    if is_matrix(values):
        return from_matrix(values)
    if is_tensor(values):
        values = as_array(values)
    if isinstance(values, str | bytes) or np.isscalar(values) or getattr(values, "ndim", 1) == 0:
        raise TypeError(f"it is the single value {values!r}, not one value a row")
    if isinstance(values, np.ndarray):
        if _is_number(values.dtype) or values.dtype.kind in "mM":
            return _from_numbers(values, origin)
        values = values.tolist() if values.ndim > 1 else values
    elif not hasattr(values, "__len__"):
        values = list(values)
    if str(getattr(values, "dtype", "object")) != "object":
        found = pa.array(values)
        return decoded(found) if isinstance(found, pa.DictionaryArray) else found
    first = next((value for value in values if value is not None), None)
    if isinstance(first, np.ndarray) or is_tensor(first) or _is_bfloat16(first):
        lists = _from_arrays(list(values), name, origin)
        return _inferred(values) if lists is None else lists
    _warn_of_nanoseconds(values, first, name)
    found = _inferred(values)
    return found if declared is None else _as_declared(found, declared, name, origin)


def _is_number(dtype: np.dtype) -> bool:
    return dtype.kind in "biuc" or is_float(dtype)


def _is_bfloat16(value: object) -> bool:
    return isinstance(value, np.generic) and is_bfloat16(value.dtype)


def _from_numbers(values: Array, origin: str) -> Column:
    nulls = np.ma.getmaskarray(values) if np.ma.isMaskedArray(values) else np.False_
    values = np.asarray(values, None if values.dtype.isnative else values.dtype.newbyteorder("="))
    time = None
    if values.dtype.kind in "mM":
        time = time_of(values.dtype)
        nulls, values = nulls | np.isnat(values), values.view(np.int64)
    return with_nulls(values, np.asarray(nulls), origin, time)


def _inferred(values: Any) -> pa.Array:
    try:
        return pa.array(values)
    except OverflowError:
        kind = pa.infer_type(values)
        return pa.array(values, _unsigned(kind))
    except (pa.ArrowInvalid, pa.ArrowTypeError):
        found = pa.array(values, from_pandas=True)  # NaN and pandas' NA as nulls
        return found


def _unsigned(kind: pa.DataType) -> pa.DataType:
    """Python's integers from 2**63 on need uint64, which Arrow never infers."""
    if pa.types.is_list(kind):
        return pa.list_(_unsigned(kind.value_type))
    return pa.uint64() if pa.types.is_integer(kind) else kind


def _warn_of_nanoseconds(values: Any, first: object, name: str) -> None:
    if (pandas := sys.modules.get("pandas")) and isinstance(
        first, pandas.Timestamp | pandas.Timedelta
    ):
        times = pandas.Series(list(values))
        if times.dtype.kind in "mM" and (times.dropna() != times.dropna().dt.floor("us")).any():
            warn(
                f"column {name!r} is a list of times, which are cut to microseconds. To keep "
                "their nanoseconds, give them as a pandas Series or a datetime64 array."
            )


def _as_declared(found: pa.Array, declared: Field, name: str, origin: str) -> Column | pa.Array:
    """Python's numbers have no width, so they take the declared one. Floats stay floats."""
    if isinstance(found, pa.ChunkedArray) or plain_type(found.type) is None:
        return found
    column = column_from_arrow(found, origin, name)
    own = innermost(column).field
    if own.logical is not None or declared.is_text or declared.dtype == "bool":
        return column
    takes_floats = is_float(dtype_of(declared.dtype))
    if own.dtype not in ("int64", "uint64") and not (own.dtype == "float64" and takes_floats):
        return column
    try:
        return cast_column(column, declared.dtype, f"column {name!r}")
    except DataError:
        return column  # `conform` names both types


def _from_arrays(rows: list[Any], name: str, origin: str) -> Column | None:
    """Rows that are each an array of numbers, of any rank, or None. Arrow takes only one axis."""
    nulls = None
    if set(map(type, rows)) != {np.ndarray}:
        nulls = np.array([row is None for row in rows])
        rows = [_as_row(row) for row in rows if row is not None]
        if not all(isinstance(row, np.ndarray) for row in rows):
            return None
        nulls = nulls if nulls.any() else None
    if not all(map(_is_number, set(map(attrgetter("dtype"), rows)))):
        return None
    if not any(map(attrgetter("ndim"), rows)):
        return _with_null_rows(_joined(rows, name, flat=True), nulls, origin)
    # An empty row's dtype is an accident, and so are its further axes.
    filled = list(filter(len, rows))
    filled = filled or [max(rows, key=lambda row: (row.ndim, row.dtype != np.float64))]
    tails = {shape[1:] for shape in set(map(attrgetter("shape"), filled))}
    if len(ranks := {1 + len(tail) for tail in tails}) > 1:
        raise ValueError(f"its rows have {min(ranks)} axes and {max(ranks)}")
    rank, sizes = ranks.pop(), np.array([(0, *tail) for tail in tails], np.int64)
    depth = int(np.flatnonzero((sizes != sizes[0]).any(axis=0)).max(initial=0)) + 1
    shapes = np.tile(sizes[0], (len(rows) if nulls is None else len(nulls), 1))
    shapes[:, :depth] = 0
    present = slice(None) if nulls is None else ~nulls
    if depth == 1:
        shapes[present, 0] = np.fromiter(map(len, rows), np.int64, len(rows))
    else:
        shapes[present, :depth] = [
            r.shape[:depth] if r.ndim == rank else (0,) * depth for r in rows
        ]
    count = int(shapes[:, :depth].prod(axis=1).sum())
    items = _joined(filled, name, flat=depth > 1).reshape(count, *sizes[0, depth:])
    return arrays_of(_from_numbers(items, origin), shapes, nulls)


def _as_row(row: Any) -> Any:
    return as_array(row) if is_tensor(row) else np.asarray(row) if _is_bfloat16(row) else row


def _joined(arrays: list[Array], name: str, *, flat: bool) -> Array:
    dtype = common_dtype(dtypes := set(map(attrgetter("dtype"), arrays)))
    for array in arrays if len(dtypes) > 1 else ():
        warn_of_rounding(array, dtype, f"column {name!r}", "Give all its rows one dtype")
    axis = None if flat else 0
    cells = np.asarray(np.concatenate(arrays, axis, dtype=dtype))
    if np.ma.MaskedArray not in set(map(type, arrays)):
        return cells
    return np.ma.MaskedArray(cells, np.concatenate([*map(np.ma.getmaskarray, arrays)], axis))


def _with_null_rows(values: Array, nulls: Array | None, origin: str) -> Column:
    if nulls is None:
        return Dense(np.asarray(values))
    spread = np.zeros(len(nulls), values.dtype)
    spread[~nulls] = values
    return with_nulls(spread, nulls, origin)
