"""A column in another type of number."""

from typing import NoReturn

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.derived import widened
from feeds.columns.exact import would_change
from feeds.columns.logical import with_logical
from feeds.columns.nullable import Nullable, with_nulls
from feeds.core.errors import DataError
from feeds.core.schema import dtype_of, is_float
from feeds.core.tally import Tally
from feeds.core.warning import warn, warning_into
from feeds.order.arrays import Array


def cast_column(column: Column, dtype: str, subject: str) -> Column:
    """As plain numbers. A cast that cannot fail and takes more room waits for the loader."""
    field = column.field
    if field.dtype == dtype and field.logical is None:
        return column
    if field.time is not None:
        return cast_column(with_logical(column, None, subject), dtype, subject)
    is_exact = np.can_cast(field.dtype, dtype_of(dtype)) and field.logical is None
    if is_exact and not (field.is_ragged or field.sparse or _has_nulls(column)):
        return widened(column, dtype)
    return column.map_cells(lambda cells: _cast_cells(cells, dtype, subject))


def _has_nulls(column: Column) -> bool:
    if isinstance(column, Dense):
        return False
    try:
        with warning_into(Tally()):
            column.check("")
    except DataError:
        return True
    return False


def _cast_cells(cells: Column, dtype: str, subject: str) -> Column:
    if isinstance(cells, Decimals):
        cells = Dense(cells.floats) if is_float(np.dtype(dtype)) else _whole(cells, dtype, subject)
    if isinstance(cells, Nullable):
        values = np.where(cells.nulls, cells.values.dtype.type(0), cells.values)
        return with_nulls(_cast_values(values, dtype, subject), cells.nulls, cells.origin)
    if np.can_cast(cells.field.dtype, dtype):
        return widened(cells, dtype)
    return Dense(_cast_values(cells.array(), dtype, subject))


def _whole(cells: Decimals, dtype: str, subject: str) -> Column:
    exact, wide = cells.exact(), np.dtype("uint64" if dtype == "uint64" else "int64")
    try:
        values = exact.cast(pa.from_numpy_dtype(wide)).fill_null(0).to_numpy()
    except pa.ArrowInvalid:
        low, high = np.iinfo(wide).min, np.iinfo(wide).max
        numbers = (one.as_py() for one in exact.drop_null())
        _refuse(next(n for n in numbers if not low <= n <= high or n != int(n)), dtype, subject)
    return with_nulls(values.reshape(cells.floats.shape), np.isnan(cells.floats))


def _cast_values(values: Array, dtype: str, subject: str) -> Array:
    overflows: list[object] = []
    with np.errstate(invalid="ignore", over="call", call=lambda *fault: overflows.append(fault)):
        result = values.astype(dtype)
    if not is_float(result.dtype):
        if (changed := would_change(values, result.dtype)).any():
            _refuse(values[changed][0].item(), dtype, subject)
    # numpy reports an overflow for free. Among the types of 16 bits it misses some.
    elif (overflows or 2 in (result.itemsize, values.itemsize)) and _overflows(values, result):
        warn(
            f"{subject} holds numbers beyond the range of {dtype}, which become infinity. Use a "
            "wider type, or scale or clip them in a map first.",
            topic=f"overflow of {subject.partition(' in ')[0]}",
        )
    return result


def _overflows(values: Array, result: Array) -> bool:
    if not is_float(values.dtype) and result.dtype != np.float16:
        return False
    is_infinite = np.isinf(result)
    return bool(is_infinite.any() and np.isfinite(values[is_infinite]).any())


def _refuse(value: object, dtype: str, subject: str) -> NoReturn:
    remedy = "Add fill_null before it" if value != value else "Use a type that can, or a map"
    raise DataError(f"{subject} holds {value}, which {dtype} cannot hold. {remedy}.") from None
