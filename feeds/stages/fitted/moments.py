"""The pass that measures a Scaler's means and standard deviations."""

import numbers
from collections.abc import Iterator, Sequence
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.conforming import conform
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Field, Schema, nested_shape, with_members
from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.stages.cast import real_numbers
from feeds.stages.fitted.scaler import Scaler, floats, of_any_series, plain_keys
from feeds.stages.keys import Keys, key_codes, key_text, require_key

SLICE_BYTES = 1 << 20  # of rows that are turned into float64 at a time

Axis = int | tuple[()] | None  # that keeps its own statistics: one, none, or all


@dataclass(frozen=True)
class _Moments:
    """Of each cell of a row, or of each series and cell."""

    count: Array
    mean: Array
    squares: Array  # of the distances from the mean, which keep their digits far from zero

    @classmethod
    def of(cls, values: Array) -> "_Moments":
        is_null = np.isnan(values)
        count = len(values) - is_null.sum(axis=0)
        # Measured from one of the values, a constant has a spread of exactly 0.
        origin = np.nan_to_num(np.fmax.reduce(values, axis=0, initial=np.nan))
        distances = np.where(is_null, 0, values - origin)
        mean = distances.sum(axis=0) / np.maximum(count, 1)
        return cls(count, origin + mean, (np.where(is_null, 0, distances - mean) ** 2).sum(axis=0))

    def __add__(self, other: "_Moments") -> "_Moments":
        count, gap = self.count + other.count, other.mean - self.mean
        share = other.count / np.maximum(count, 1)
        between = gap * share * gap * self.count
        return _Moments(count, self.mean + gap * share, self.squares + other.squares + between)

    def merged(self, codes: Array) -> "_Moments":
        """Adds up the entries of the first axis that have the same code."""
        order = np.argsort(codes, kind="stable")
        firsts = np.flatnonzero(np.diff(codes := codes[order], prepend=-1))
        counts, means = self.count[order], self.mean[order]
        origin = np.nan_to_num(np.fmax.reduceat(np.where(counts > 0, means, np.nan), firsts))
        count, distances = np.add.reduceat(counts, firsts), means - origin[codes]
        mean = np.add.reduceat(counts * distances, firsts) / np.maximum(count, 1)
        squares = self.squares[order] + counts * (distances - mean[codes]) ** 2
        return _Moments(count, origin + mean, np.add.reduceat(squares, firsts))


_NO_MOMENTS = _Moments(np.array(0), np.array(0.0), np.array(0.0))


@dataclass(frozen=True)
class _OfSeries:
    keys: Keys
    moments: _Moments

    @classmethod
    def of(cls, keys: Keys, owners: Array, values: Array) -> "_OfSeries":
        """`owners` has, for each of the `values`, its row among the `keys`."""
        codes, is_known = key_codes(keys, len(keys[0])), ~np.isnan(values)
        # Each series gets an empty entry too, as one whose lists are all empty has no other.
        series = np.arange(codes.max() + 1)
        empty = np.zeros((len(series), *values.shape[1:]), np.int64)
        mean = np.concatenate([empty, np.where(is_known, values, 0)])
        moments = _Moments(np.concatenate([empty, is_known]), mean, np.zeros_like(mean))
        return cls(_distinct(keys, codes), moments.merged(np.append(series, codes[owners])))

    @classmethod
    def total(cls, parts: Sequence["_OfSeries"]) -> "_OfSeries":
        tables = [pa.table(p.keys, list(map(str, range(len(p.keys))))) for p in parts]
        table = pa.concat_tables(tables, promote_options="permissive")
        codes = key_codes(keys := [column.combine_chunks() for column in table.columns], len(table))
        arrays = ((p.moments.count, p.moments.mean, p.moments.squares) for p in parts)
        moments = _Moments(*map(np.concatenate, zip(*arrays, strict=True)))
        return cls(_distinct(keys, codes), moments.merged(codes))


def _distinct(keys: Keys, codes: Array) -> Keys:
    firsts = np.unique(codes, return_index=True)[1]
    return [column.take(firsts) for column in keys]


def fit_scaler(scan: Scan, columns: Sequence[str], by: Sequence[str], axis: Axis) -> Scaler:
    columns = with_members(scan.schema, columns)
    fields = {name: real_numbers(scan.schema, name, "fit_scaler") for name in columns}
    axes = {name: _from_the_end(axis, name, field) for name, field in fields.items()}
    keys, totals = (
        _by_series(scan, fields, axes, list(by)) if by else ([], _whole(scan, fields, axes))
    )
    means, stds = {}, {}
    for name, total in totals.items():
        if not (count := total.count.sum(axis=0) if keys else total.count).all():
            cell = f" at {np.argwhere(count == 0)[0].tolist()}" if count.ndim else ""
            raise DataError(
                f"fit_scaler: column {name!r} has no values{cell}. Leave it out, or add fill_null."
            )
        mean, std = total.mean, np.sqrt(total.squares / np.maximum(total.count, 1))
        if (is_empty := total.count == 0).any():
            warn(
                f"fit_scaler: series {key_text(keys, int(np.argwhere(is_empty)[0, 0]))} lacks "
                f"values in {name!r}, and there gets the mean and std of the others. Add "
                "fill_null, or filter it out."
            )
            usual = of_any_series(*(np.where(is_empty, np.nan, one) for one in (mean, std)))
            mean, std = np.where(is_empty, usual[0], mean), np.where(is_empty, usual[1], std)
        means[name], stds[name] = mean, std
    channels = {name: one for name, one in axes.items() if isinstance(one, int)}
    return Scaler(means, stds, keys=dict(zip(by, keys, strict=False)), axis=channels)


def _from_the_end(axis: Any, name: str, field: Field) -> Axis:
    if axis is None or (isinstance(axis, tuple) and not axis):
        return None if axis is None else ()
    shape = nested_shape(field.shape)
    is_whole = isinstance(axis, numbers.Integral) and not isinstance(axis, bool)
    if not is_whole or not -len(shape) <= axis < len(shape) or shape[axis] is None:
        raise RecipeError(
            f"fit_scaler: column {name!r} is {field}, and axis={axis!r} is not one of a row's axes "
            "after those that vary. Name the axis of channels, or give () for none."
        )
    return int(axis) % len(shape) - len(shape)


def _whole(scan: Scan, fields: Schema, axes: dict[str, Axis]) -> dict[str, _Moments]:
    totals = dict.fromkeys(fields, _NO_MOMENTS)
    for found in scan.map(partial(_pool_moments, fields, axes), "measuring columns"):
        totals = {name: totals[name] + found[name] for name in fields}
    return totals


def _pool_moments(
    fields: Schema, axes: dict[str, Axis], pool: int, pieces: Iterator[Rows]
) -> dict[str, _Moments]:
    totals = dict.fromkeys(fields, _NO_MOMENTS)
    for name, rows in _slices(fields, [], pieces):
        totals[name] += _Moments.of(_samples(floats(rows[name]), axes[name], name, rows))
    return totals


def _by_series(
    scan: Scan, fields: Schema, axes: dict[str, Axis], by: list[str]
) -> tuple[Keys, dict[str, _Moments]]:
    """The series are sorted, so that their order depends on the data alone."""
    for name in by:
        require_key(scan.schema, name, "fit_scaler")
        if name in fields:
            raise RecipeError(f"fit_scaler: {name!r} is both scaled and a by column.")
    totals: dict[str, _OfSeries] = {}
    for found in scan.map(partial(_pool_series, fields, axes, by), "measuring series"):
        for name, part in found.items():
            totals[name] = _OfSeries.total([totals[name], part]) if name in totals else part
    if not totals:
        return [], dict.fromkeys(fields, _NO_MOMENTS)
    keys = next(iter(totals.values())).keys  # every column has met the series in the same order
    order = pc.sort_indices(pa.table(keys, by), [(name, "ascending") for name in by]).to_numpy()
    return [column.take(order) for column in keys], {
        name: _Moments(*(one[order] for one in astuple(total.moments)))
        for name, total in totals.items()
    }


def _pool_series(
    fields: Schema, axes: dict[str, Axis], by: list[str], pool: int, pieces: Iterator[Rows]
) -> dict[str, _OfSeries]:
    totals: dict[str, _OfSeries] = {}
    for name, rows in _slices(fields, by, pieces):
        cells, owners = floats(rows[name]), _owners(rows[name])
        samples = _samples(cells, axes[name], name, rows)
        owners = np.repeat(owners, len(samples) // max(len(cells), 1))
        part = _OfSeries.of(plain_keys(rows, by), owners, samples)
        totals[name] = _OfSeries.total([totals[name], part]) if name in totals else part
    return totals


def _slices(fields: Schema, by: list[str], pieces: Iterator[Rows]) -> Iterator[tuple[str, Rows]]:
    for given in pieces:
        # The axes that have a mean for each cell must not vary.
        piece = conform(given.only(fields), fields)
        for name in fields:
            if piece[name].shaped_by_batch:
                raise RecipeError(f"fit_scaler: column {name!r} is padded. Fit it before pad.")
            own = piece.with_columns({name: piece[name], **given.only(by).columns})
            yield from ((name, rows) for rows in own.slices_within(SLICE_BYTES))


def _samples(cells: Array, axis: Axis, name: str, rows: Rows) -> Array:
    """The cells, with the axes that share their statistics joined to the first."""
    if np.isinf(cells).any():
        raise DataError(
            f"fit_scaler: column {name!r}{rows.where} holds infinity, which has no mean. Replace "
            "it by NaN in a map, or filter those rows."
        )
    if isinstance(axis, int):
        return np.moveaxis(cells, axis, -1).reshape(-1, cells.shape[axis])
    return cells if axis is None else cells.ravel()


def _owners(column: Column) -> Array:
    """The row of each item below the lists."""
    owners = np.arange(len(column))
    column = column.expand() if column.field.is_ragged else column
    while isinstance(column, Ragged):
        owners, column = np.repeat(owners, column.lengths()), column.flat()
    return owners
