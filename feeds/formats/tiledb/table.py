"""A sparse array as a table: a row is a cell, in the order of the coordinates."""

import hashlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError
from feeds.core.tally import Tally
from feeds.formats.tiledb.attributes import Attribute, Feature, cell_widths, lost_units
from feeds.formats.tiledb.buffers import SCAN_CELLS, Buffers, CellType, read_sparse
from feeds.formats.tiledb.coverage import Run, length, merged
from feeds.formats.tiledb.cutting import KeyRange, Tiling, chunk_rows
from feeds.formats.tiledb.fragments import digest, plain_coordinate
from feeds.formats.tiledb.member import ChunkReader, MemberArray, chosen
from feeds.formats.tiledb.version import ArrayVersion
from feeds.order.arrays import Array

MAX_RUNS = 100_000
LABEL_ROWS = 16  # a coordinate that fewer rows share is an id


class SparseTable(MemberArray):
    def __init__(self, version: ArrayVersion, array: Any, features: Mapping[str, Feature]) -> None:
        super().__init__(version, array, features)
        schema = array.schema
        self._dimensions = tuple(Attribute.of(array, dimension) for dimension in schema.domain)
        self._features = {one.own.name: one for one in self._dimensions[1:]} | dict(features)
        self.lost_units |= lost_units(self.uri, self._features)
        self.schema = {name: one.cell for name, one in self._features.items()}
        self.widths = cell_widths(self._features, partial(_sample, version, array))
        self._cells = sum(fragment.cells for fragment in version.fragments)
        self._capacity = schema.capacity
        self._ranges = version.ranges(max(SCAN_CELLS // schema.capacity, 1))
        self._counted: list[KeyRange] = []
        self._has_duplicates = False
        self.keys_digest = ""  # of all coordinates, once they are counted
        self.runs = self._stated_runs(version, schema)
        self.tiling = Tiling(self.runs[0][0] if self.runs else 0, schema.capacity)

    @property
    def extent(self) -> str:
        if self.runs is not None or not self._counted:
            return super().extent
        rows = sum(chunk.rows for chunk in self._counted)
        return f"{rows:,} rows (from {self._counted[0].first!r} to {self._counted[-1].last!r})"

    def chunk_rows(self, row_bytes: int) -> int:
        return chunk_rows(max(self._cells, 1), row_bytes, self._capacity)

    def count(self, step: int) -> list[KeyRange]:
        """Cuts the rows by a pass over their coordinates, and finds `runs` on the way.

        Fragments overwrite each other and cells get deleted, so no footer has the counts.
        """
        self._counted, self.runs = self.pinned.read_once(partial(self._cut, step))
        if self._has_duplicates:  # consolidation may put them in another order
            self.identity = digest(self.identity, self.pinned.evidence.marks)
            self.pinned = replace(
                self.pinned, evidence=replace(self.pinned.evidence, needs_fragments=True)
            )
        if self.runs:
            self.tiling = Tiling(self.runs[0][0], self._capacity)
        return self._counted

    def reader(self, columns: Sequence[str]) -> ChunkReader:
        return _TableReader(self._dimensions, chosen(self._features, columns))

    def _stated_runs(self, version: ArrayVersion, schema: Any) -> list[Run] | None:
        """The rows, where each fragment has a cell at every coordinate that it spans."""
        is_plain = schema.ndim == 1 and not schema.allows_duplicates and not version.has_deletes
        if not is_plain or "int" not in self.key.cell.dtype:
            return None
        # A consolidated fragment keeps overwritten cells too, so its count proves nothing.
        is_full = all(f.start == f.end and f.cells == length(f.box) for f in version.fragments)
        return merged(f.box[0] for f in version.fragments) if is_full else None

    def _cut(self, step: int, array: Any) -> tuple[list[KeyRange], list[Run] | None]:
        chunks: list[KeyRange] = []
        runs: list[Run] | None = [] if "int" in self.key.cell.dtype else None
        before, distinct, previous = 0, 0, -1
        hashes = (hashlib.sha256(), hashlib.sha256())
        for keys in self._keys(array):
            for running, part in zip(hashes, _contents(keys), strict=False):
                running.update(part)
            differs = pc.not_equal(keys[1:], keys[:-1]).to_numpy(zero_copy_only=False)
            starts = np.flatnonzero(np.concatenate([[True], differs]))  # equal keys stay together
            self._has_duplicates |= array.schema.allows_duplicates and not differs.all()
            distinct += len(starts)
            numbers = (before + starts) // step
            firsts = starts[np.flatnonzero(np.diff(numbers, prepend=-1))].tolist()
            for start, stop in pairwise([*firsts, len(keys)]):
                ends = (plain_coordinate(keys[at].as_py()) for at in (start, stop - 1))
                chunk = KeyRange(next(ends), next(ends), stop - start)
                if (before + start) // step == previous:
                    chunk = KeyRange(chunks[-1].first, chunk.last, chunks.pop().rows + chunk.rows)
                chunks.append(chunk)
            before, previous = before + len(keys), int(numbers[-1])
            runs = _extended(runs, keys.to_numpy()) if runs is not None and differs.all() else None
        self.is_key_a_label = before >= LABEL_ROWS * distinct > LABEL_ROWS
        self.keys_digest = digest(*(running.hexdigest() for running in hashes))
        return chunks, runs

    def _keys(self, array: Any) -> Iterator[pa.Array]:
        """The first dimension's coordinates in order. Equal ones come in one piece."""
        for index, (first, last) in enumerate(self._ranges):
            cells = read_sparse(array, ((first, last),), self.key.stored)
            keys = _arrow(self.key.decode(array, cells))
            if index:  # the range before had this border
                keys = keys.filter(pc.not_equal(keys, pa.scalar(first, keys.type)))
            if len(keys):
                yield keys.sort()


@dataclass(frozen=True)
class _TableReader:
    dimensions: tuple[Attribute, ...]
    features: Mapping[str, Feature]

    def __call__(
        self, array: Any, chunk: KeyRange, tally: Tally
    ) -> tuple[Column, dict[str, Column]]:
        features = (*self.dimensions, *self.features.values())
        wanted = list(dict.fromkeys(stored for one in features for stored in one.stored))
        cells = read_sparse(array, ((chunk.first, chunk.last),), wanted)
        tally.bytes_read += sum(one.nbytes for one in cells.values())
        keys = [dimension.decode(array, cells) for dimension in self.dimensions]
        if len(keys[0]) != chunk.rows:
            raise DataError(
                f"{array.uri} has {len(keys[0]):,} cells from {chunk.first!r} to {chunk.last!r}, "
                f"where it had {chunk.rows:,} when it was opened. Open it again."
            )
        columns = {name: one.decode(array, cells) for name, one in self.features.items()}
        # Sorted here, because TileDB's own sort leaves the order of duplicates to its threads.
        table = pa.table({str(axis): _arrow(column) for axis, column in enumerate(keys)})
        by = [(name, "ascending") for name in table.column_names]
        order = pc.sort_indices(table, sort_keys=by).to_numpy().view(np.int64)
        if (order[1:] > order[:-1]).all():
            return keys[0], columns
        return keys[0].take(order), {name: column.take(order) for name, column in columns.items()}


def _arrow(keys: Column) -> pa.Array:
    return keys.values if isinstance(keys, Text) else pa.array(keys.array())


def _contents(keys: pa.Array) -> tuple[Any, ...]:
    """Buffers that are the same however the keys are cut into pieces, and however wide they are."""
    if pa.types.is_large_string(keys.type) or pa.types.is_large_binary(keys.type):
        data, offsets = text_buffers(keys)
        return data.data, np.diff(offsets).data
    values = keys.to_numpy()
    return (values.astype(np.float64 if values.dtype.kind == "f" else np.int64).data,)


def _extended(runs: list[Run], keys: Array) -> list[Run] | None:
    gaps = np.flatnonzero(keys[1:] - 1 != keys[:-1])
    if len(runs) + len(gaps) > MAX_RUNS:
        return None
    firsts, lasts = keys[np.append(0, gaps + 1)], keys[np.append(gaps, len(keys) - 1)]
    return merged([*runs, *zip(firsts.tolist(), lasts.tolist(), strict=True)])


def _sample(version: ArrayVersion, array: Any, wanted: list[CellType]) -> list[dict[str, Buffers]]:
    tiles = [tile for fragment in version.fragments for tile in fragment.tiles]
    return [read_sparse(array, min(tiles), wanted)] if tiles else []
