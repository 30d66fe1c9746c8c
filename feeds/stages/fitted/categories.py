"""An id for each value of a column.

Version 1 of its file has "columns": {column: {"type", "values"}}, where the first value has id 1.
The type is "bool", "int", "str", "float" (written as text, for infinity) or "bytes" (as Latin-1).
"""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column, Dense
from feeds.columns.exact import python_value, would_change
from feeds.columns.nullable import Nullable
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.columns.scan import Scan
from feeds.columns.text import Text
from feeds.core.errors import DataError, RecipeError, whole_number
from feeds.core.schema import Field, Schema, field_named, is_float, with_members
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.fitted import saving
from feeds.stages.fitted.checks import ids_below, require_fitted
from feeds.stages.fitted.counts import Counts

SLICE_BYTES = 8 << 20

_TYPES = {
    "bool": pa.bool_(),
    "int": pa.int64(),
    "float": pa.float64(),
    "str": pa.large_string(),
    "bytes": pa.large_binary(),
}
_TO_JSON: dict[str, Callable[[Any], Any]] = {"float": repr, "bytes": lambda b: b.decode("latin-1")}
_FROM_JSON: dict[str, Callable[[Any], Any]] = {
    "float": float,
    "bytes": lambda text: text.encode("latin-1"),
}


class Categories(RowStage):
    """Replaces values by int64 ids. `Feed.fit_categories` makes one; pass it to `Feed.map`.

    `values` is `{column: its values}`, whose ids count from 1. A null or any other value is 0.
    """

    def __init__(self, values: Mapping[str, Iterable[Any]]) -> None:
        if not isinstance(values, Mapping) or not values:
            raise RecipeError(f"Categories takes {{column: values}}, not {values!r:.80}.")
        self._known = {name: _known_values(name, known) for name, known in values.items()}
        self._digest = saving.digest(self._content())

    @property
    def values(self) -> dict[str, list[Any]]:
        """For each column, the value of each id, with None for id 0."""
        return {name: [None, *known.to_pylist()] for name, known in self._known.items()}

    @property
    def sizes(self) -> dict[str, int]:
        """For each column, the number of ids: the size of its embedding."""
        return {name: len(known) + 1 for name, known in self._known.items()}

    def decode(self, column: str, ids: Any) -> Any:
        """The values of `ids`, as lists of their shape, with None for id 0."""
        require_fitted(column, self._known, "This Categories")
        found = ids_below(ids, self.sizes[column], f"column {column!r}")
        places = pa.array(found.ravel() - 1, mask=found.ravel() == 0)
        values = self._known[column].take(places).to_pylist()
        return np.array(values, object).reshape(found.shape).tolist()

    def save(self, path: saving.Location, *, storage_options: saving.StorageOptions = None) -> None:
        """Writes JSON to a local or `gs://` path."""
        saving.save("categories", self._content(), path, storage_options)

    @classmethod
    def load(
        cls, path: saving.Location, *, storage_options: saving.StorageOptions = None
    ) -> "Categories":
        with saving.loading("categories", path, storage_options) as saved:
            return cls({name: _from_json(**entry) for name, entry in saved["columns"].items()})

    def spec(self, schema: Schema) -> Spec:
        result = {}
        for name, known in self._known.items():
            field = _category_field(schema, name, "Categories")
            if field.is_text != _is_text(known):
                raise RecipeError(
                    f"Categories: column {name!r} holds {field}, but was fitted on "
                    f"{_type_name(known)} values. Has it been mapped already?"
                )
            result[name] = Field("int64", field.shape)
        return in_place(result)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for name in self._known.keys() & columns.keys():
            column = columns[name].expand() if columns[name].field.sparse else columns[name]
            columns[name] = column.map_cells(partial(_ids, self._known[name]))
        return rows.with_columns(columns)

    def _content(self) -> dict[str, Any]:
        return {"columns": {name: _to_json(self._known[name]) for name in sorted(self._known)}}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Categories) and self._content() == other._content()

    def __hash__(self) -> int:
        return hash(self._digest)

    def __repr__(self) -> str:
        return f"Categories(sizes={self.sizes})"

    def __str__(self) -> str:
        return f"map(categories {self._digest})"


def fit_categories(
    scan: Scan, columns: Sequence[str], *, min_count: int, max_size: int | None
) -> Categories:
    columns = with_members(scan.schema, columns)
    for name in columns:
        _category_field(scan.schema, name, "fit_categories")
    min_count = whole_number("fit_categories' min_count", min_count)
    if max_size is not None:
        max_size = whole_number("fit_categories' max_size, which counts id 0,", max_size, least=2)
    totals = {name: Counts() for name in columns}
    for found in scan.map(partial(_pool_counts, columns), "counting values"):
        for name in columns:
            totals[name].add(found[name])
    values = {
        name: totals[name].commonest(min_count, max_size and max_size - 1) for name in columns
    }
    for name in (name for name in columns if not values[name]):
        raise DataError(
            f"fit_categories: no value occurs {min_count} time(s) in column {name!r}. Leave it "
            "out, or lower min_count."
        )
    return Categories(values)


def _pool_counts(names: Sequence[str], pool: int, pieces: Iterator[Rows]) -> dict[str, Counts]:
    counts = {name: Counts() for name in names}
    for piece in pieces:
        for rows in piece.slices_within(SLICE_BYTES):
            for name in names:
                if rows[name].shaped_by_batch:
                    raise RecipeError(f"fit_categories: {name!r} is padded. Fit it before pad.")
                counts[name].count(_cells(rows[name])[0])
    for one in counts.values():
        one.merge()
    return counts


def _category_field(schema: Schema, name: str, call: str) -> Field:
    if (field := field_named(schema, name, call)).dtype.startswith("complex"):
        raise RecipeError(f"{call}: column {name!r} holds {field}, not text or real numbers.")
    return field


def _cells(column: Column) -> tuple[pa.Array, tuple[int, ...]]:
    """All values in a line, with NaN as null, and the shape that they had."""
    cells = column.expand()
    while isinstance(cells, Ragged):
        cells = cells.items
    if isinstance(cells, Text):
        return cells.values, (len(cells),)
    if isinstance(cells, Nullable):
        return pa.array(cells.values.ravel(), mask=cells.nulls.ravel()), cells.values.shape
    values = cells.array()
    if is_float(values.dtype):
        values = values.astype(np.float64) + 0.0  # Arrow tells -0.0 from 0.0
    return pa.array(values.ravel(), from_pandas=True), values.shape


def _ids(known: pa.Array, column: Column) -> Column:
    values, shape = _cells(column)
    if _is_text(known):
        values, known = values.cast(pa.large_binary()), known.cast(pa.large_binary())
    elif known.type != values.type:
        known = _as_type(known.to_numpy(zero_copy_only=False), values.type.to_pandas_dtype())
    places = pc.index_in(values, known, skip_nulls=True).fill_null(-1).to_numpy()
    return Dense(np.add(places, 1, dtype=np.int64).reshape(shape))


def _as_type(known: Array, dtype: Any) -> pa.Array:
    """Null for the values that the type cannot hold, so that nothing matches them."""
    kind = np.dtype(dtype)
    with np.errstate(invalid="ignore"):
        typed = known.astype(kind)
        changed = typed.astype(known.dtype) != known if kind.kind == "f" else None
    return pa.array(typed, mask=would_change(known, kind) if changed is None else changed)


def _known_values(name: object, given: Iterable[Any]) -> pa.Array:
    problem = RecipeError(
        f"Categories: the values of {name!r} must be a list of different numbers or texts of one "
        f"type, without nulls, not {given!r:.80}."
    )
    if not isinstance(name, str) or isinstance(given, str) or not isinstance(given, Iterable):
        raise problem
    values = [python_value(value) for value in given]
    if values and values[0] is None:  # as `Categories.values` gives them
        del values[0]
    kinds = {kind.__name__ for kind in set(map(type, values))}
    if len(kinds) != 1 or (kind := _TYPES.get(kinds.pop())) is None:
        raise problem
    if kind == pa.float64():
        values = [value + 0.0 for value in values]
    try:
        is_huge = kind == pa.int64() and max(values) >= 2**63
        known = pa.array(values, pa.uint64() if is_huge else kind, from_pandas=True)
    except (OverflowError, ValueError):
        raise problem from None
    if known.null_count or len(known.unique()) < len(known):
        raise problem
    return known


def _is_text(known: pa.Array) -> bool:
    return _type_name(known) in ("str", "bytes")


def _type_name(known: pa.Array) -> str:
    return type(known[0].as_py()).__name__


def _to_json(known: pa.Array) -> dict[str, Any]:
    kind, values = _type_name(known), known.to_pylist()
    return {"type": kind, "values": [*map(_TO_JSON[kind], values)] if kind in _TO_JSON else values}


def _from_json(type: str, values: list[Any]) -> list[Any]:
    if type not in _TYPES or not isinstance(values, list):
        raise ValueError(f"{type!r:.40} is not the type of a list of values")
    return [*map(_FROM_JSON[type], values)] if type in _FROM_JSON else values
