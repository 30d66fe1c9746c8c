"""Standardising numbers.

Version 1 of its file has "mean" and "std", each {column: a number or nested lists}.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import numpy as np

from feeds.columns.arrays import innermost
from feeds.columns.base import Column, Dense
from feeds.columns.conforming import conform
from feeds.columns.decimals import Decimals
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema, with_members
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.cast import real_numbers
from feeds.stages.fitted import saving
from feeds.stages.fitted.checks import require_fitted

SLICE_BYTES = 1 << 20  # of rows that are turned into float64 at a time


class Scaler(RowStage):
    """Replaces x by `(x - mean) / std`. `Feed.fit_scaler` makes one; pass it to `Feed.map`.

    The result is float32, unless the column is float64. A null becomes NaN. A column that never
    varied is only centred. The statistics apply to a column's last axes.
    """

    def __init__(self, mean: Mapping[str, Any], std: Mapping[str, Any]) -> None:
        self._mean, self._std = _statistics("mean", mean), _statistics("std", std)
        for name in self._mean.keys() | self._std.keys():
            centre, spread = self._mean.get(name), self._std.get(name)
            if centre is None or spread is None or centre.shape != spread.shape:
                raise RecipeError(f"Scaler: {name!r} needs a mean and a std of one shape.")
            if (spread < 0).any():
                raise RecipeError(f"Scaler: the std of {name!r} is negative.")

    @property
    def mean(self) -> dict[str, Array]:
        """For each column, float64 in the shape of one row, less its ragged axes."""
        return {name: values.copy() for name, values in self._mean.items()}

    @property
    def std(self) -> dict[str, Array]:
        """The standard deviations of the values themselves (ddof=0)."""
        return {name: values.copy() for name, values in self._std.items()}

    def invert(self, column: str, values: Any) -> Any:
        """Scaled `values`, such as predictions, in the column's own units. A tensor stays one."""
        require_fitted(column, self._mean, "This Scaler")
        mean, divisor = self._mean[column], self._divisor(column)
        if not hasattr(values, "new_tensor"):
            values = np.asarray(values)
        if tuple(values.shape[values.ndim - mean.ndim :]) != mean.shape:
            raise RecipeError(
                f"invert: the last axes of {column!r} are {mean.shape}, but the values have shape "
                f"{tuple(values.shape)}."
            )
        if isinstance(values, np.ndarray):
            return values * divisor + mean
        wide = values if values.is_floating_point() and values.itemsize > 2 else values.float()
        return wide * wide.new_tensor(divisor) + wide.new_tensor(mean)

    def save(self, path: saving.Location, *, storage_options: saving.StorageOptions = None) -> None:
        """Writes JSON to a local or `gs://` path."""
        saving.save("scaler", self._content(), path, storage_options)

    @classmethod
    def load(
        cls, path: saving.Location, *, storage_options: saving.StorageOptions = None
    ) -> "Scaler":
        with saving.loading("scaler", path, storage_options) as saved:
            return cls(saved["mean"], saved["std"])

    def spec(self, schema: Schema) -> Spec:
        result = {}
        for name, mean in self._mean.items():
            field = real_numbers(schema, name, "Scaler")
            if field.shape[len(field.shape) - mean.ndim :] != mean.shape:
                raise RecipeError(
                    f"Scaler: column {name!r} is {field}, but was fitted with last axes of "
                    f"{mean.shape}. Fit it where it is used."
                )
            result[name] = replace(
                field, dtype=_scaled_dtype(field.dtype), sparse=False, logical=None
            )
        return in_place(result)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for name in self._mean.keys() & columns.keys():
            column, scale = columns[name], partial(self._scaled, name)
            if column.shaped_by_batch:
                raise RecipeError(
                    f"Scaler: column {name!r} is padded to its batch. Scale it first."
                )
            is_cell_wise = self._mean[name].ndim == 0 and not column.field.sparse
            columns[name] = (column if is_cell_wise else column.expand()).map_cells(scale)
        return rows.with_columns(columns)

    def _scaled(self, name: str, cells: Column) -> Column:
        values = _floats(cells)
        values -= self._mean[name]
        values /= self._divisor(name)
        return Dense(values.astype(_scaled_dtype(cells.field.dtype), copy=False))

    def _divisor(self, name: str) -> Array:
        return np.where(self._std[name] > 0, self._std[name], 1.0)

    def _content(self) -> dict[str, Any]:
        return {
            "mean": {name: values.tolist() for name, values in sorted(self._mean.items())},
            "std": {name: values.tolist() for name, values in sorted(self._std.items())},
        }

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scaler) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return f"Scaler({list(self._mean)})"

    def __str__(self) -> str:
        return f"map(scaler {saving.digest(self._content())})"


@dataclass(frozen=True)
class _Moments:
    """Of each cell of a row."""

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


_NO_MOMENTS = _Moments(np.array(0), np.array(0.0), np.array(0.0))


def fit_scaler(scan: Scan, columns: Sequence[str]) -> Scaler:
    columns = with_members(scan.schema, columns)
    fields = {name: real_numbers(scan.schema, name, "fit_scaler") for name in columns}
    totals = dict.fromkeys(columns, _NO_MOMENTS)
    for found in scan.map(partial(_pool_moments, fields), "measuring columns"):
        totals = {name: totals[name] + found[name] for name in columns}
    for name, total in totals.items():
        if not total.count.all():
            cell = f" at {np.argwhere(total.count == 0)[0].tolist()}" if total.count.ndim else ""
            raise DataError(
                f"fit_scaler: column {name!r} has no values{cell}. Leave it out, or add fill_null."
            )
    return Scaler(
        {name: total.mean for name, total in totals.items()},
        {name: np.sqrt(total.squares / total.count) for name, total in totals.items()},
    )


def _pool_moments(fields: Schema, pool: int, pieces: Iterator[Rows]) -> dict[str, _Moments]:
    totals = dict.fromkeys(fields, _NO_MOMENTS)
    for given in pieces:
        piece = conform(given, fields)  # the axes that have a mean for each cell must not vary
        for name in fields:
            if piece[name].shaped_by_batch:
                raise RecipeError(f"fit_scaler: column {name!r} is padded. Fit it before pad.")
            for rows in piece.only([name]).slices_within(SLICE_BYTES):
                values = _floats(rows[name])
                if np.isinf(values).any():
                    raise DataError(
                        f"fit_scaler: column {name!r}{rows.where} holds infinity, which has no "
                        "mean. Replace it by NaN in a map, or filter those rows."
                    )
                totals[name] += _Moments.of(values)
    return totals


def _floats(column: Column) -> Array:
    """A new float64 array with NaN for null. Ragged axes are joined with the rows."""
    cells = innermost(column)
    if not isinstance(cells, Decimals):  # which are meant to be rounded here
        cells = innermost(cells.expand())
    if isinstance(cells, Nullable):
        return np.where(cells.nulls, np.nan, cells.values.astype(np.float64))
    return cells.array().astype(np.float64)


def _scaled_dtype(dtype: str) -> str:
    return "float64" if dtype == "float64" else "float32"


def _statistics(what: str, given: Mapping[str, Any]) -> dict[str, Array]:
    try:
        found = {name: np.array(values, np.float64) for name, values in given.items()}
    except (AttributeError, TypeError, ValueError):
        found = {}
    if not found or not all(isinstance(n, str) and np.isfinite(v).all() for n, v in found.items()):
        raise RecipeError(f"A Scaler's {what} is {{column: finite numbers}}, not {given!r:.80}.")
    return found
