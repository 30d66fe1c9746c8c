"""Rows dropped or repeated by their value."""

import numbers
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.exact import exact_value, python_value
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import RecipeError, whole_number
from feeds.core.schema import Field, Schema, dtype_of, field_named, is_float
from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.order.seeds import Purpose, bits
from feeds.stages.base import Context, NativeStage, Spec

MAX_RATE = 10_000
PIECE_BYTES = 16 << 20


class Resample(NativeStage):
    """A row comes as often as its value's rate, which is rounded up or down at random."""

    seed: int

    def __init__(
        self, column: str, rates: Mapping[Any, float], *, seed: int = 0, ordinal: int = 0
    ) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"resample takes one column's name, not {column!r}.")
        if not isinstance(rates, Mapping) or not rates:
            raise RecipeError(f"resample takes {{value: rate}}, not {rates!r:.80}.")
        for value, rate in rates.items():
            if not isinstance(rate, numbers.Real) or not 0 <= float(rate) <= MAX_RATE:
                raise RecipeError(
                    f"resample: the rate of {value!r} must be from 0 to {MAX_RATE:,}, not {rate!r}."
                )
        self._column, self._ordinal = column, ordinal
        pairs = ((python_value(value), float(rate)) for value, rate in rates.items())
        self._rates = dict(sorted(pairs, key=repr))
        self.seed = whole_number("resample's seed", seed, least=0)
        self.rows = "any" if max(self._rates.values()) > 1 else "fewer"

    def spec(self, schema: Schema) -> Spec:
        field = field_named(schema, self._column, "resample")
        if field.shape or field.dtype.startswith("complex"):
            raise RecipeError(
                f"resample needs one value a row, but column {self._column!r} holds {field}."
            )
        self._listed(field)
        return Spec(reads=[self._column], writes={})

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        place = (context.epoch, self._ordinal, *context.place, *context.feed)
        stream = bits(self.seed, Purpose.RESAMPLE, *place)  # one draw a row, however they are cut
        rates = np.array([*self._rates.values(), 1.0])
        for rows in pieces:
            column = rows[self._column]
            found = pc.index_in(_values(column), self._listed(column.field)).fill_null(-1)
            draws = (stream.random_raw(len(rows)) >> 32) / 2**32
            counts = (rates[found.to_numpy()] + draws).astype(np.int64)
            context.tally.note(f"resample {self._ordinal}", counts)
            context.tally.drop("resample", int((counts == 0).sum()))
            yield from _repeated(rows, counts)

    def _listed(self, field: Field) -> pa.Array:
        """The values that have a rate, in the form that `_values` gives."""
        subject = f"resample: column {self._column!r}"
        if field.is_text:
            if odd := [v for v in self._rates if not isinstance(v, str | bytes | None)]:
                raise RecipeError(f"{subject} holds text, so no row can have the value {odd[0]!r}.")
            return pa.array(list(self._rates), pa.large_binary())
        known = [exact_value(0 if v is None else v, field.dtype, subject) for v in self._rates]
        nulls = np.array([value is None for value in self._rates])
        return _numbers(np.array(known, dtype_of(field.dtype)), nulls)

    def __str__(self) -> str:
        return f"resample({self._column!r}, {self._rates}, seed={self.seed})"


def resample_after(
    earlier: Sequence[NativeStage], column: str, rates: Mapping[Any, float], seed: int
) -> Resample:
    ordinal = sum(isinstance(stage, Resample) for stage in earlier)
    stage = Resample(column, rates, seed=seed, ordinal=ordinal)
    if stage.adds_rows and any(one.shuffles for one in earlier):
        warn(
            "resample puts a row's repeats side by side. Call it before shuffle, which parts them."
        )
    return stage


def _values(column: Column) -> pa.Array:
    plain = column.expand()
    if isinstance(plain, Text):
        return plain.values.cast(pa.large_binary())
    if isinstance(plain, Nullable):
        return _numbers(plain.values, plain.nulls)
    return _numbers(plain.array(), np.zeros(len(plain), bool))


def _numbers(values: Array, nulls: Array) -> pa.Array:
    if is_float(values.dtype):
        values = values.astype(np.float64) + 0.0  # Arrow tells -0.0 from 0.0
        nulls = nulls | np.isnan(values)
    return pa.array(values, mask=nulls)


def _repeated(rows: Rows, counts: Array) -> Iterator[Rows]:
    """In pieces no larger than the rows were, or than a few megabytes."""
    ends = np.cumsum(counts)
    step = max(len(rows), PIECE_BYTES * len(rows) // max(rows.nbytes, 8 * len(rows), 1), 1)
    for start in range(0, int(counts.sum()), step):
        within = np.diff(ends.clip(start, start + step), prepend=start)
        yield rows.take(np.repeat(np.arange(len(rows)), within))
