"""Steps and moments that users give, held against a column in its own unit."""

import datetime
import math
import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.columns.times import as_times
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, dtype_of, field_named, is_float
from feeds.order.arrays import Array

NANOSECONDS = {
    "D": 86_400 * 10**9,
    "h": 3600 * 10**9,
    "min": 60 * 10**9,
    "s": 10**9,
    "ms": 10**6,
    "us": 10**3,
    "ns": 1,
}


@dataclass(frozen=True)
class Clock:
    """The column by which a series is ordered, and the step from one row to the next."""

    column: str
    every: int | float | None = None
    is_duration: bool = False  # `every` then counts nanoseconds

    @classmethod
    def of(cls, column: str, every: Any) -> "Clock":
        if every is None:
            return cls(column)
        is_duration = isinstance(every, str | datetime.timedelta | np.timedelta64)
        step = _duration(every) if is_duration else _number(every)
        if step is None or step <= 0:
            raise RecipeError(
                'rolling: every is a step above 0, as a number, a timedelta or text such as "15min"'
                f"; not {every!r}. Months and years vary in length: number them in a column."
            )
        return cls(column, step, is_duration)

    def field_in(self, schema: Schema) -> Field:
        field = field_named(schema, self.column, "rolling")
        if field.shape or field.is_text or field.dtype.startswith(("bool", "complex")):
            raise RecipeError(
                f"rolling: time={self.column!r} is {field}, and must be one time or number a row. "
                "Convert it in a map."
            )
        self._step(field)
        return field

    def times(self, rows: Rows) -> Array:
        self.field_in(rows.schema)
        values = _known(rows, self.column, "rolling")
        return values.astype(np.int64, copy=False) if values.dtype.kind == "i" else values

    def is_gap(self, before: Array, after: Array, field: Field) -> Array:
        if (step := self._step(field)) is None:
            return np.zeros(len(before), bool)
        if not is_float(before.dtype):
            gaps: Array = after - before != step
            return gaps
        # Times such as 0.1 * n are rounded, to their own type or to a few decimals.
        slack = np.clip(2 * np.spacing(np.abs(after)).astype(np.float64), step / 1000, step / 4)
        gaps = np.abs(after.astype(np.float64) - before - step) > slack
        return gaps

    def _step(self, field: Field) -> int | float | None:
        if self.every is None:
            return None
        if self.is_duration and field.time is None:
            raise RecipeError(
                f"rolling: {self.column!r} is {field}, which has no unit. Give every as a number."
            )
        unit = _nanoseconds(field.time) if self.is_duration else 1
        if is_float(dtype_of(field.dtype)):
            return self.every
        if self.every % unit:
            raise RecipeError(
                f"rolling({self}): {self.column!r} is {field.described}, which cannot hold such "
                "a step. Give the step between its values."
            )
        return int(self.every // unit)

    def __str__(self) -> str:
        every: object = self.every
        if self.every and self.is_duration:
            unit = next(unit for unit, size in NANOSECONDS.items() if not self.every % size)
            every = f"{self.every // NANOSECONDS[unit]}{unit}"
        return f"time={self.column!r}" + ("" if every is None else f", every={every!r}")


@dataclass(frozen=True)
class Threshold:
    """The value of a column at which a test side begins."""

    column: str
    value: int | float | str  # a moment is ISO text

    @classmethod
    def of(cls, at: Any) -> "Threshold":
        if isinstance(at, Mapping) and len(at) == 1:
            ((column, given),) = at.items()
            value: int | float | str | None
            if isinstance(given, datetime.date):
                value = given.isoformat()
            else:
                value = str(given) if isinstance(given, str | np.datetime64) else _number(given)
            if isinstance(column, str) and value is not None:
                return cls(column, value)
        raise RecipeError(
            'train_test_split: at is one column and a number, time or text, as in {"day": '
            f'"2024-06-01"}}; not {at!r:.80}.'
        )

    def value_in(self, schema: Schema) -> int | float | str:
        """As the column counts."""
        field = field_named(schema, self.column, "train_test_split")
        is_moment = field.time is not None and (
            pa.types.is_timestamp(field.time) or pa.types.is_date(field.time)
        )
        if not field.shape and field.is_text == isinstance(self.value, str):
            return self.value
        if not field.shape and is_moment and (count := self._count(field.time)) is not None:
            return count
        raise RecipeError(
            f"train_test_split({self}): the column is {field.described}. Give a value of that "
            "kind, for a column with one value a row."
        )

    def is_reached(self, rows: Rows) -> Array:
        value, column = self.value_in(rows.schema), rows[self.column]
        reached: Array
        if not isinstance(column, Text):
            reached = _known(rows, self.column, "train_test_split") >= value
        elif column.values.null_count:
            raise _missing(rows, self.column, "train_test_split")
        else:
            later = pc.greater_equal(column.values, pa.scalar(value, column.values.type))
            reached = later.to_numpy(zero_copy_only=False)
        return reached

    def _count(self, time: pa.DataType) -> int | None:
        """A moment without a zone is in the column's."""
        import pandas as pd

        zone = getattr(time, "tz", None)
        try:
            moment = pd.to_datetime(self.value, format="ISO8601")
            if pd.isna(moment) or (moment.tz and not zone):
                return None
            moment = moment if moment.tz else moment.tz_localize(zone)
        except ValueError:
            return None
        nanoseconds = int(moment.asm8.astype(np.int64)) * NANOSECONDS[moment.unit]
        return -(-nanoseconds // _nanoseconds(time))

    def __str__(self) -> str:
        return f"at={ ({self.column: self.value})!r}"


def time_text(value: Any, field: Field) -> str:
    return str(value if field.time is None else as_times(pa.array([int(value)]), field.time)[0])


def _nanoseconds(time: pa.DataType) -> int:
    return NANOSECONDS[getattr(time, "unit", "D" if time == pa.date32() else "ms")]


def _number(given: object) -> int | float | None:
    if isinstance(given, bool | np.timedelta64) or not isinstance(given, numbers.Real):
        return None
    if isinstance(given, numbers.Integral):
        return int(given)
    number = float(given)
    return (int(number) if number.is_integer() else number) if math.isfinite(number) else None


def _duration(given: Any) -> int | None:
    import pandas as pd

    try:
        with warnings.catch_warnings(action="ignore"):  # of spellings such as "1d"
            return int(pd.Timedelta(given).value)
    except (ValueError, OverflowError):
        return None


def _known(rows: Rows, name: str, call: str) -> Array:
    if isinstance(column := rows[name].expand(), Nullable):
        raise _missing(rows, name, call)
    if is_float((values := column.array()).dtype) and np.isnan(values).any():
        raise _missing(rows, name, call)
    return values


def _missing(rows: Rows, name: str, call: str) -> DataError:
    return DataError(
        f"{call}: column {name!r}{rows.where} has nulls, which are neither early nor late. Filter "
        "those rows out first."
    )
