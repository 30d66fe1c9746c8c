"""Numbers or text as ids, with no vocabulary."""

from collections.abc import Iterable, Mapping
from functools import partial

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column, Dense
from feeds.columns.decimals import Decimals
from feeds.columns.derived import widened
from feeds.columns.nullable import Nullable
from feeds.columns.rows import Rows
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import RecipeError, whole_number
from feeds.core.schema import Field, Schema, by_member, column_names, field_named, is_float
from feeds.order import hashing
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec, in_place
from feeds.stages.naming import NamingStage


class Hash(NamingStage, RowStage):
    """Replaces numbers or text, in lists too, by int64 ids below `buckets`, which may be by column.

    An id depends on the value and the seed alone, and is the same in every release.
    """

    def __init__(
        self, columns: str | Iterable[str], buckets: int | Mapping[str, int], *, seed: int = 0
    ) -> None:
        names = column_names(columns, "hash")
        given = buckets if isinstance(buckets, Mapping) else dict.fromkeys(names, buckets)
        if set(given) != set(names):
            raise RecipeError(f"hash's buckets are for {list(given)}, and not for {list(names)}.")
        self._buckets = {name: whole_number("hash's buckets", given[name]) for name in names}
        self._seed = whole_number("hash's seed", seed, least=0)
        if max(self._seed, *self._buckets.values()) >= 2**63:
            raise RecipeError("hash's buckets and seed must be below 2**63.")

    @property
    def named(self) -> list[str]:
        return list(self._buckets)

    def spec(self, schema: Schema) -> Spec:
        writes = {}
        for name in by_member(schema, self._buckets):
            field = field_named(schema, name, "hash")
            if field.sparse or field.dtype.startswith("complex"):
                raise RecipeError(
                    f"hash: column {name!r} holds {field}, not text or plain numbers."
                )
            writes[name] = Field("int64", field.shape)
        return in_place(writes)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for name, buckets in by_member(rows.columns, self._buckets).items():
            if name in columns:
                columns[name] = columns[name].map_cells(partial(self._ids, buckets))
        return rows.with_columns(columns)

    def _ids(self, buckets: int, cells: Column) -> Column:
        hashes = _hashes(cells, self._seed)
        hashes -= hashes // buckets * buckets  # numpy's // is much quicker than its %
        return widened(Dense(hashes.astype(np.min_scalar_type(-buckets))), "int64")

    def __str__(self) -> str:
        return f"hash({self._buckets}, seed={self._seed})"


def _hashes(cells: Column, seed: int) -> Array:
    if isinstance(cells, Decimals):  # by their digits, some of which a float would lose
        digits = Text(cells.exact().cast(pa.large_string()))
        return _hashes(digits, seed).reshape(cells.array().shape)
    if isinstance(cells, Text):
        hashes = hashing.of_bytes(*text_buffers(cells.values), seed)
        hashes[cells.values.is_null().to_numpy(zero_copy_only=False)] = hashing.of_null(seed)
        return hashes
    if isinstance(cells, Nullable):
        return np.where(cells.nulls, hashing.of_null(seed), hashing.of_integers(cells.values, seed))
    values = cells.array()
    return (hashing.of_floats if is_float(values.dtype) else hashing.of_integers)(values, seed)
