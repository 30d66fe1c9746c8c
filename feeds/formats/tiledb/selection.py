"""`rows=` and `filter=`: which rows of a join remain, and the reads that fetch only those."""

import hashlib
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.arrow import column_to_arrow, one_array
from feeds.columns.base import Column
from feeds.columns.fields import nulls_of
from feeds.columns.logical import with_logical
from feeds.columns.rows import Rows
from feeds.columns.text import Text
from feeds.core.errors import DataError, FeedWarning, RecipeError
from feeds.core.schema import Field, Schema, field_named
from feeds.formats.parquet.filters import RowFilter, filtered_columns
from feeds.formats.parquet.footer import one_line
from feeds.formats.parquet.spelling import spelled
from feeds.formats.tiledb.cutting import KeyRange
from feeds.order.arrays import Array

CALL = "read_tiledb"


class ChosenRows(NamedTuple):
    """The rows of a chunk that remain."""

    chunk: KeyRange
    kept: Array | None = None  # ascending positions in it; None for all

    @property
    def rows(self) -> int:
        return self.chunk.rows if self.kept is None else len(self.kept)

    def narrowed(self, positions: Array) -> "ChosenRows":
        if len(positions) == self.rows:
            return self
        kept = positions if self.kept is None else self.kept[positions]
        return ChosenRows(self.chunk, kept.astype(np.min_scalar_type(self.chunk.rows)))

    def reads(self, tile_rows: int | None) -> Iterator[tuple[KeyRange, Array | None]]:
        """The ranges to read, and the positions to keep in each. A gap within a tile saves nothing.

        `tile_rows` is None for an array whose positions do not tell its coordinates.
        """
        chunk = self.chunk
        kept = None if self.kept is None else self.kept.astype(np.int64)
        if kept is None or tile_rows is None or chunk.last - chunk.first + 1 != chunk.rows:
            yield chunk, kept
            return
        for run in np.split(kept, np.flatnonzero(np.diff(kept) > tile_rows) + 1):
            first, rows = chunk.first + int(run[0]), int(run[-1] - run[0]) + 1
            yield (
                KeyRange(first, first + rows - 1, rows),
                None if rows == len(run) else run - run[0],
            )


def coordinates(given: Any, key: Field, subject: str) -> Array:
    """A user's values, as `plain_keys` gives those of the dimension."""
    kind = _arrow(_no_values(key)).type
    with suppress(pa.ArrowException, TypeError, ValueError, OverflowError):
        if isinstance(given, range):
            given = np.arange(given.start, given.stop, given.step)
        if not isinstance(given, pa.Array | pa.ChunkedArray | str | bytes):
            given = pa.array(np.asarray(given) if hasattr(given, "__array__") else list(given))
        if not isinstance(given, str | bytes) and not given.null_count:
            values = one_array(given)
            if key.time is not None and pa.types.is_integer(values.type):
                return np.asarray(values.cast(pa.int64()))
            is_text = pa.types.is_string(values.type) or pa.types.is_large_string(values.type)
            if not pa.types.is_boolean(values.type) and (key.is_text or not is_text):
                return _plain(values.cast(kind))
    raise RecipeError(
        f"{CALL}: {subject} must be coordinates of the first dimension, which is {key.described}, "
        "and none may be null. For a mask of booleans, use np.flatnonzero."
    )


def plain_keys(keys: Column) -> Array:
    """Numbers, times as their counts, or Python's texts."""
    return _plain(keys.values) if isinstance(keys, Text) else keys.array()


def at_coordinates(
    chunks: Sequence[ChosenRows], given: Array, keys_of: Callable[[ChosenRows], Array], uri: str
) -> list[ChosenRows]:
    """`rows=`. It looks only at the chunks whose range holds one of them."""
    wanted, copies = np.unique(given, return_counts=True)
    if len(wanted) < len(given):
        raise RecipeError(
            f"{CALL}: rows= holds {wanted[copies > 1].tolist()[0]!r} more than once. Give each "
            "once; resample repeats rows."
        )
    found, is_found = [], np.zeros(len(wanted), bool)
    for one in chunks:
        ends = np.array(one.chunk[:2], wanted.dtype)
        if wanted.dtype == object and len(wanted) and isinstance(wanted[0], str):
            ends[:] = [end.decode() if isinstance(end, bytes) else end for end in ends]
        start, stop = np.searchsorted(wanted, ends[0]), np.searchsorted(wanted, ends[1], "right")
        if start < stop:
            places, is_wanted = looked_up(keys_of(one), wanted)
            is_found[places[is_wanted]] = True
            found.append(one.narrowed(np.flatnonzero(is_wanted)))
    if not is_found.all():
        raise DataError(
            f"{CALL}: {uri} lacks {np.count_nonzero(~is_found):,} of the coordinates in rows=, "
            f"such as {wanted[~is_found][:3].tolist()}. Leave them out; if they are a sparse "
            "matrix's empty first or last rows, give its shape=."
        )
    if (given != wanted).any():
        warnings.warn(
            f"{CALL}: rows come in the order of their coordinates, not in that of rows=. Sort "
            "rows=, and use shuffle for a random order.",
            FeedWarning,
            stacklevel=6,
        )
    return found


def looked_up(keys: Array, known: Array) -> tuple[Array, Array]:
    """Each key's place in the sorted `known`, and whether it is there."""
    places = np.minimum(np.searchsorted(known, keys), len(known) - 1)
    return places, known[places] == keys if len(known) else np.zeros(len(keys), bool)


class JoinFilter:
    """`filter=`, over the columns of a join."""

    def __init__(self, expression: pc.Expression, schema: Schema) -> None:
        paths = filtered_columns(expression)
        fields = {name: field_named(schema, name, f"{CALL}'s filter") for name in paths}
        for name, field in fields.items():
            if field.shape and not field.is_ragged:
                raise RecipeError(
                    f"{CALL}: filter= tests the columns of 1-D arrays, but {name!r} is {field}. "
                    "Use the feed's filter for it, which reads every row."
                )
        self.columns, self.text = list(paths), f"filter={spelled(expression)}"
        self._filter = RowFilter(expression, paths, {})
        self.kept(Rows({name: _no_values(field) for name, field in fields.items()}, 0))

    def kept(self, rows: Rows) -> Array:
        try:
            return self._filter.kept({n: _arrow(rows[n]) for n in self.columns}, len(rows))
        except pa.ArrowException as error:
            raise RecipeError(f"{CALL}: cannot apply {self.text}: {one_line(error)}.") from None


def contents_digest(*parts: Array) -> str:
    running = hashlib.sha256()
    for part in parts:
        running.update(repr(part.tolist() if part.dtype == object else part.shape).encode())
        running.update(b"" if part.dtype == object else part.tobytes())
    return running.hexdigest()[:12]


def _no_values(field: Field) -> Column:
    return with_logical(nulls_of(field, 0), field.logical, CALL)


def _arrow(column: Column) -> pa.Array:
    return column_to_arrow(column, "typed")


def _plain(values: pa.Array) -> Array:
    if pa.types.is_temporal(values.type):
        values = values.view(pa.int32() if values.type.bit_width == 32 else pa.int64())
        values = values.cast(pa.int64())
    plain: Array = values.to_numpy(zero_copy_only=False)
    return plain
