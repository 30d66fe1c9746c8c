"""Standardising numbers.

Version 1 of its file has "mean" and "std", each {column: a number or nested lists}. Version 2 adds
"keys", {column: a value for each series}, and "axis", {column: a negative number}. It is written
only where one of those has an entry.
"""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import numpy as np
import pyarrow as pa

from feeds.columns.arrays import innermost
from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema
from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec
from feeds.stages.cast import real_numbers
from feeds.stages.fitted import saving
from feeds.stages.fitted.checks import require_fitted
from feeds.stages.keys import Keys, key_codes, key_text, keys_of, require_key

VERSION = 2


class Scaler(RowStage):
    """Replaces x by `(x - mean) / std`. `Feed.fit_scaler` makes one; pass it to `Feed.map`.

    The result is float32, unless the column is float64. A null becomes NaN. A column that never
    varied is only centred. The statistics apply to a column's last axes, or end at its `axis`,
    which is `{column: a negative number}`. With `keys`, `{column: a value for each series}`, they
    have a first axis of series.
    """

    def __init__(
        self,
        mean: Mapping[str, Any],
        std: Mapping[str, Any],
        *,
        keys: Mapping[str, Any] | None = None,
        axis: Mapping[str, int] | None = None,
    ) -> None:
        self._mean, self._std = _statistics("mean", mean), _statistics("std", std)
        self._keys, self._axis = _known_keys(keys or {}), _axes(axis or {}, self._mean)
        series = tuple({len(values) for values in self._keys.values()})
        for name in self._mean.keys() | self._std.keys():
            centre, spread = self._mean.get(name), self._std.get(name)
            if centre is None or spread is None or centre.shape != spread.shape:
                raise RecipeError(f"Scaler: {name!r} needs a mean and a std of one shape.")
            if (spread < 0).any():
                raise RecipeError(f"Scaler: the std of {name!r} is negative.")
            if centre.shape[: len(series)] != series or name in self._keys:
                raise RecipeError(f"Scaler: {name!r} needs a mean for each key, and cannot be one.")
        self._terms = {name: self._terms_of(name) for name in self._mean}

    @property
    def mean(self) -> dict[str, Array]:
        """For each column, float64 in the shape of one row less its ragged axes, or of its `axis`.

        With `keys`, an axis of series comes first.
        """
        return {name: values.copy() for name, values in self._mean.items()}

    @property
    def std(self) -> dict[str, Array]:
        """The standard deviations of the values themselves (ddof=0)."""
        return {name: values.copy() for name, values in self._std.items()}

    @property
    def keys(self) -> dict[str, list[Any]]:
        """For each `by` column, its value in each series."""
        return {name: values.to_pylist() for name, values in self._keys.items()}

    def invert(self, column: str, values: Any, *, by: Any = None) -> Any:
        """Scaled `values`, such as predictions, in the column's own units. A tensor stays one.

        With `keys`, `by` is the batch, or the one key column, with a key for each row.
        """
        require_fitted(column, self._mean, "This Scaler")
        if not hasattr(values, "new_tensor"):
            values = np.asarray(values)
        series = self._series(self._given_keys(by, values)) if self._keys else None
        if not self._fits(column, tuple(values.shape[bool(self._keys) :])):
            raise RecipeError(
                f"invert: the last axes of {column!r} are {self._last_axes(column)}, but the "
                f"values have shape {tuple(values.shape)}."
            )
        mean, divisor = self._terms_for(column, series, values.ndim)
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
        with saving.loading("scaler", path, storage_options, VERSION) as saved:
            added = {name: saved[name] for name in ("keys", "axis") if saved["version"] > 1}
            return cls(saved["mean"], saved["std"], **added)

    def spec(self, schema: Schema) -> Spec:
        for name in self._keys:
            require_key(schema, name, "Scaler")
        result = {}
        for name in self._mean:
            field = real_numbers(schema, name, "Scaler")
            if not self._fits(name, field.shape):
                raise RecipeError(
                    f"Scaler: column {name!r} is {field}, but was fitted with last axes of "
                    f"{self._last_axes(name)}. Fit it where it is used."
                )
            result[name] = replace(
                field, dtype=_scaled_dtype(field.dtype), sparse=False, logical=None
            )
        made_from = {name: [name, *self._keys] for name in result}
        return Spec(reads=[*result, *self._keys], writes=result, made_from=made_from)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        names = self._mean.keys() & columns.keys()
        series = self._series(plain_keys(rows, list(self._keys))) if names and self._keys else None
        for name in names:
            column, scale = columns[name], partial(self._scaled, name, series)
            if column.shaped_by_batch:
                raise RecipeError(
                    f"Scaler: column {name!r} is padded to its batch. Scale it first."
                )
            if series is not None:
                columns[name] = scale(column)
                continue
            is_cell_wise = not self._last_axes(name) and not column.field.sparse
            columns[name] = (column if is_cell_wise else column.expand()).map_cells(scale)
        return rows.with_columns(columns)

    def _scaled(self, name: str, series: Array | None, cells: Column) -> Column:
        if series is not None and cells.field.is_ragged:
            lists = cells.expand()
            assert isinstance(lists, Ragged)
            inner = self._scaled(name, np.repeat(series, lists.lengths()), lists.flat())
            return lists.with_items(inner)
        values = floats(cells)
        mean, divisor = self._terms_for(name, series, values.ndim)
        values -= mean
        values /= divisor
        return Dense(values.astype(_scaled_dtype(cells.field.dtype), copy=False))

    def _last_axes(self, name: str) -> tuple[int | str, ...]:
        after = -1 - self._axis.get(name, -1)
        return (*self._mean[name].shape[bool(self._keys) :], *["any"] * after)

    def _fits(self, name: str, shape: tuple[int | None, ...]) -> bool:
        axes = self._last_axes(name)
        pairs = zip(reversed(shape), reversed(axes), strict=False)
        return len(shape) >= len(axes) and all(n is not None and a in (n, "any") for n, a in pairs)

    def _terms_of(self, name: str) -> tuple[Array, Array]:
        """What to subtract and to divide by. After the series comes an entry for any other."""
        mean, std = self._mean[name], self._std[name]
        if self._keys:
            usual_mean, usual_std = of_any_series(mean, std)
            mean, std = np.concatenate([mean, usual_mean]), np.concatenate([std, usual_std])
        shape = (*mean.shape, *[1] * (-1 - self._axis.get(name, -1)))
        return mean.reshape(shape), np.where(std > 0, std, 1.0).reshape(shape)

    def _terms_for(self, name: str, series: Array | None, axes: int) -> tuple[Array, Array]:
        mean, divisor = self._terms[name]
        if series is None:
            return mean, divisor
        between = tuple(range(1, 1 + axes - mean.ndim))
        return np.expand_dims(mean[series], between), np.expand_dims(divisor[series], between)

    def _series(self, given: Keys) -> Array:
        """Each row's entry in the terms."""
        joined = []
        for (name, known), values in zip(self._keys.items(), given, strict=True):
            is_text = {pa.types.is_large_string(one.type) for one in (known, values)}
            if (
                len(is_text) > 1
                and known.null_count < len(known)
                and values.null_count < len(values)
            ):
                raise DataError(
                    f"Scaler: key {name!r} holds {values.type}, but was fitted on {known.type}. "
                    "Use the scaler before a stage changes that column."
                )
            tables = [pa.table([one], ["key"]) for one in (known, values)]
            joined.append(
                pa.concat_tables(tables, promote_options="permissive")[0].combine_chunks()
            )
        count = len(joined[0]) - len(given[0])
        series: Array = np.minimum(key_codes(joined, len(joined[0]))[count:], count)
        if (is_new := series == count).any():
            warn(
                f"{self!r} was not fitted on series {key_text(given, int(is_new.argmax()))}. Such "
                "series get the mean and std of the fitted ones together. Fit it on rows of every "
                "series, or filter the others out.",
                topic=f"{self!r} unseen",
            )
        return series

    def _given_keys(self, by: Any, values: Any) -> Keys:
        batch = by if isinstance(by, Mapping) else dict(zip(self._keys, [by], strict=False))
        if all(batch.get(name) is not None for name in self._keys):
            keys = [_key_array(name, batch[name]) for name in self._keys]
            if all((len(column),) == tuple(values.shape[:1]) for column in keys):
                return keys
        raise RecipeError(
            f"invert: this Scaler goes by {list(self._keys)}. Pass by=batch, with a key for each "
            "row of the values."
        )

    def _content(self) -> dict[str, Any]:
        content: dict[str, Any] = {
            "mean": {name: values.tolist() for name, values in sorted(self._mean.items())},
            "std": {name: values.tolist() for name, values in sorted(self._std.items())},
        }
        if self._keys or self._axis:
            content |= {"version": VERSION, "keys": self.keys, "axis": self._axis}
        return content

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Scaler) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(str(self))

    def __repr__(self) -> str:
        return f"Scaler({list(self._mean)}{f', by={list(self._keys)}' if self._keys else ''})"

    def __str__(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        return f"map(scaler {saving.digest(self._content())})"


def of_any_series(mean: Array, std: Array) -> tuple[Array, Array]:
    """Those of all series together, as one more. Each counts equally, unless it is NaN."""
    spread = np.nanmean(std**2, axis=0, keepdims=True) + np.nanvar(mean, axis=0, keepdims=True)
    return np.nanmean(mean, axis=0, keepdims=True), np.sqrt(spread)


def plain_keys(rows: Rows, names: list[str]) -> Keys:
    """As a batch shows them and JSON holds them."""
    return [_key_array(n, a) for n, a in zip(names, keys_of(rows, names, "numbers"), strict=True)]


def _key_array(name: object, given: Any) -> pa.Array:
    types = pa.types
    try:
        if not isinstance(values := given, pa.Array):
            values = pa.array(given.tolist() if hasattr(given, "tolist") else given)
        kind = values.type
        if types.is_floating(kind):  # NaN is null
            return pa.array(values.to_numpy(zero_copy_only=False), pa.float64(), from_pandas=True)
        if types.is_integer(kind) or types.is_boolean(kind):
            return values.cast(pa.int64())
        if types.is_null(kind) or values.null_count == len(values):
            return pa.nulls(len(values))
        if not types.is_temporal(kind):
            return values.cast(pa.large_string())
    except (pa.ArrowException, OverflowError, TypeError):
        pass
    raise RecipeError(
        f"Scaler: the keys in {name!r} must be text, or numbers that int64 or float64 holds, one a "
        "row. Number the series with fit_categories first."
    )


def _known_keys(given: Mapping[str, Any]) -> dict[str, pa.Array]:
    keys = {name: _key_array(name, values) for name, values in given.items()}
    if keys:
        count, *others = {len(values) for values in keys.values()}
        if others or not count or key_codes(list(keys.values()), count)[-1] != count - 1:
            raise RecipeError("A Scaler's keys are {column: values}, with each series once.")
    return keys


def _axes(given: Mapping[str, int], columns: Mapping[str, Array]) -> dict[str, int]:
    if not isinstance(given, Mapping) or not all(
        name in columns and type(axis) is int and -32 <= axis < 0 for name, axis in given.items()
    ):
        raise RecipeError(f"A Scaler's axis is {{column: a negative number}}, not {given!r:.80}.")
    return {name: axis for name, axis in sorted(given.items()) if axis != -1}


def floats(column: Column) -> Array:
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
