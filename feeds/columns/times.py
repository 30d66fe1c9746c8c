"""Times are int64 counts of a unit. Their Arrow type says which unit, and which zone."""

import numpy as np
import pyarrow as pa

from feeds.order.arrays import Array

types = pa.types
_UNITS = ("s", "ms", "us", "ns")


def common_time(a: pa.DataType, b: pa.DataType) -> pa.DataType | None:
    """The type with the finer unit; None for times of different kinds."""
    if a == b:
        return a
    unit = max((getattr(kind, "unit", "s") for kind in (a, b)), key=_UNITS.index)
    if types.is_date(a) and types.is_date(b):
        return pa.date64()
    if all(types.is_date(kind) or types.is_timestamp(kind) for kind in (a, b)):
        unit = "ms" if unit == "s" and pa.date64() in (a, b) else unit
        return pa.timestamp(unit, getattr(a, "tz", None) or getattr(b, "tz", None))
    if types.is_time(a) and types.is_time(b):
        return _time_of_day(unit)
    return pa.duration(unit) if types.is_duration(a) and types.is_duration(b) else None


def time_of(dtype: np.dtype) -> pa.DataType | None:
    """The type that counts as a datetime64 or timedelta64 does, where Arrow has one."""
    unit, step = np.datetime_data(dtype)
    if step == 1 and unit in _UNITS:
        return pa.timestamp(unit) if dtype.kind == "M" else pa.duration(unit)
    return pa.date32() if dtype == np.dtype("datetime64[D]") else None


def as_times(counts: pa.Array, time: pa.DataType) -> pa.Array:
    return (counts.cast(pa.int32()) if time.bit_width == 32 else counts).view(time)


def as_counts(times: pa.Array) -> pa.Array:
    return times.view(pa.int32() if times.type.bit_width == 32 else pa.int64()).cast(pa.int64())


def recounted(counts: Array, time: pa.DataType, into: pa.DataType) -> Array:
    """Raises ArrowInvalid where a time would change."""
    times = as_times(pa.array(counts.ravel()), time).cast(into)
    found: Array = as_counts(times).to_numpy().reshape(counts.shape)
    return found


def _time_of_day(unit: str) -> pa.DataType:
    return pa.time32(unit) if unit in ("s", "ms") else pa.time64(unit)
