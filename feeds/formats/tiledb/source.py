"""One TileDB array, or several joined on their first dimension."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import numpy as np
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.rows import Rows, concat
from feeds.core.errors import DataError, FeedWarning, RecipeError
from feeds.core.schema import Schema, require_columns
from feeds.core.tally import Tally
from feeds.formats.parquet.catalog import FILTERED_ROWS
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.formats.tiledb import flattened
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.attributes import attributes_of
from feeds.formats.tiledb.coverage import length
from feeds.formats.tiledb.dense import DenseArray
from feeds.formats.tiledb.evolution import without_unwritten
from feeds.formats.tiledb.fragments import digest
from feeds.formats.tiledb.joining import shared_chunks
from feeds.formats.tiledb.labels import Labels
from feeds.formats.tiledb.matrix import Shape, SparseMatrix
from feeds.formats.tiledb.member import ChunkReader, MemberArray, counted_keys
from feeds.formats.tiledb.pinned import PinnedArray
from feeds.formats.tiledb.selection import (
    ChosenRows,
    JoinFilter,
    at_coordinates,
    contents_digest,
    coordinates,
    plain_keys,
)
from feeds.formats.tiledb.stitched import refuse_half_stitched
from feeds.formats.tiledb.table import SparseTable
from feeds.formats.tiledb.version import CHANGED_REMEDY, ArrayVersion, now
from feeds.order.arrays import Array, offsets_of

Extent = Shape | Literal["cells"] | None

MANY_FRAGMENTS = 1000


class TileDBSource(ListedSource):
    """The name None stands for an array read alone; in `shapes`, for every sparse matrix.

    The rows that `rows` and `condition` keep are found when it is opened, so its counts are exact.
    """

    changed_remedy = CHANGED_REMEDY

    def __init__(
        self,
        addresses: Mapping[str | None, Address],
        shapes: Mapping[str | None, Extent],
        columns: Sequence[str] | None,
        timestamp: int | None,
        tables: Mapping[str, ListedSource],
        condition: pc.Expression | None,
        rows: object,
    ) -> None:
        timestamp = now() if timestamp is None and len(addresses) > 1 else timestamp
        versions = {n: ArrayVersion.take(a, timestamp, tiles=True) for n, a in addresses.items()}
        is_shared = None in shapes and None not in addresses
        self._metadata: dict[str, object] = {}
        self._members: dict[str | None, MemberArray] = {}
        for name, version in versions.items():
            opening = partial(_member, version, shapes.get(name, shapes.get(None)), is_shared)
            self._members[name] = version.pinned.read_once(opening)
            self._metadata |= {k: v for k, v in version.metadata.items() if k not in self._metadata}
        members = list(self._members.values())
        self._key = members[0].key.own.name
        dimensions = [member.key.own.name for member in members]
        labels = {name: Labels(source, dimensions) for name, source in tables.items()}
        self._checksums = sorted(
            one.checksum(range(len(one.manifest.rows))) for one in tables.values()
        )
        fields = self._name_columns(labels)
        self.schema = self._chosen_schema(fields, columns)
        cut = shared_chunks(members)
        self._chunks = [ChosenRows(chunk) for chunk in cut]
        self._labels = Rows({}, 0)  # for all rows that remain; `_starts` has each chunk's first
        self._choose(rows, labels, None if condition is None else JoinFilter(condition, fields))
        uris = {name: address.uri for name, address in addresses.items()}
        uris |= {name: one.label for name, one in labels.items()}
        choices = [repr(uris.get(None, uris)), self.selection]
        self.label = f"read_tiledb({', '.join(filter(None, choices))})"
        identities = [one.identity for one in members] + [one.identity for one in labels.values()]
        self._identity = digest(sorted(identities), cut)
        timestamp = max(one.timestamp for one in versions.values())
        self.manifest = self._manifest(timestamp, sum(chunk.rows for chunk in cut))
        for surprise in self._surprises():
            warnings.warn(surprise, FeedWarning, stacklevel=4)

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        labels, starts = self._labels.only(columns), self._starts
        beside = (labels.take(slice(*starts[s.chunk : s.chunk + 2])).compact() for s in spans)
        chunks = list(zip((self._chunks[span.chunk] for span in spans), beside, strict=True))
        return partial(_read, self._readers(columns), chunks, self._key, tuple(columns))

    @property
    def metadata(self) -> Mapping[str, object]:
        return self._metadata

    def checksum(self, chunks: Sequence[int]) -> str:
        return digest(sorted(one.checksum for one in self._members.values()) + self._checksums)

    def sorted_columns(self) -> list[str]:
        """TileDB-Py shows no bounds of an attribute in a tile, so only a coordinate is known."""
        is_label = any(member.is_key_a_label for member in self._members.values())
        return [self._key] if is_label and self._key in self.schema else []

    def remarks(self) -> list[str]:
        return [remark for member in self._members.values() for remark in member.remarks]

    def _surprises(self) -> Iterator[str]:
        for name, member in self._members.items():
            yield from member.surprises
            used = set(self._columns_of(name, list(self.schema)).values())
            used |= {member.key.own.name} if self._key in self.schema else set()
            yield from (said for own, said in member.lost_units.items() if own in used)

    def _name_columns(self, labels: Mapping[str, Labels]) -> Schema:
        """Every column. `_homes` gets the array of each but the coordinate, and its name there."""
        self._homes: dict[str, tuple[str | None, str]] = {}
        fields = {self._key: next(iter(self._members.values())).key.cell}
        parts = [(name, one.schema, one.uri) for name, one in self._members.items()]
        parts += [(name, one.schema, one.label) for name, one in labels.items()]
        for name, schema, place in parts:
            for own, field in schema.items():
                column = own if name is None else f"{name}.{own}"
                column = name if name is not None and len(schema) == 1 else column
                if column in fields:
                    raise RecipeError(
                        f"read_tiledb would make a second column {column!r}. Give {place} "
                        "another name."
                    )
                self._homes[column], fields[column] = (name, own), replace(field, nesting=())
        return fields

    def _chosen_schema(self, fields: Schema, columns: Sequence[str] | None) -> Schema:
        schema = dict(fields)
        if columns is not None:
            require_columns(schema, columns, "read_tiledb")
            return {name: schema[name] for name in columns}
        if None in self._members and flattened.LAYOUT_KEY in self._metadata:
            del schema[self._key]  # what was written comes back as it went in
        return schema

    def _columns_of(self, member: str | None, columns: Sequence[str]) -> dict[str, str]:
        homes = {column: self._homes[column] for column in columns if column != self._key}
        return {column: own for column, (name, own) in homes.items() if name == member}

    def _readers(self, columns: Sequence[str]) -> list["_MemberReader"]:
        parts: list[_MemberReader] = []
        for name, member in self._members.items():
            names = self._columns_of(name, columns)
            # The first array gives the coordinates, so that they have its type.
            if names or (not parts and self._key in columns):
                read = member.reader(list(names.values()))
                parts.append(_MemberReader(member.pinned, read, names, member.tile_rows))
        return parts

    def _choose(self, rows: object, labels: Mapping[str, Labels], test: JoinFilter | None) -> None:
        first, every, choices = next(iter(self._members.values())), self._chunks, []
        if rows is not None:
            wanted = coordinates(rows, first.key.cell, "rows=")
            self._chunks = at_coordinates(every, wanted, self._keys, first.uri)
            choices.append(f"rows=<{len(wanted):,} rows, {contents_digest(np.sort(wanted))}>")
        self._starts = offsets_of(np.array([one.rows for one in self._chunks], np.int64))
        if labels:
            keys = np.concatenate([self._keys(one) for one in every] or [np.zeros(0, np.int64)])
            chosen = np.arange(len(keys)) if rows is None else np.flatnonzero(np.isin(keys, wanted))
            used = [*self.schema, *(test.columns if test else ())]
            found: dict[str, Column] = {}
            for name, one in labels.items():
                own = self._columns_of(name, used)
                own = {c: n for c, n in own.items() if not one.schema[n].problem}
                table = one.beside(keys, chosen, first.key.cell, list(own.values()))
                found |= {column: table[stored] for column, stored in own.items()}
            self._labels = Rows(found, len(chosen))
        if test:
            self._filter(test)
            choices.append(test.text)
        self.selection = ", ".join(choices)

    def _keys(self, chosen: ChosenRows) -> Array:
        first, chunk = next(iter(self._members.values())), chosen.chunk
        if first.runs is not None and chunk.last - chunk.first + 1 == chunk.rows:
            return counted_keys(chunk, first.key).array()
        return plain_keys(self._readers([self._key])[0].rows(chosen, Tally())[0])

    def _filter(self, test: JoinFilter) -> None:
        spans = [Span(index) for index in range(len(self._chunks))]
        kept = [test.kept(rows) for _, rows in self.reader(spans, test.columns)(Tally())]
        if self._labels.columns and kept:
            places = [start + one for start, one in zip(self._starts, kept, strict=False)]
            self._labels = self._labels.only(self.schema).take(np.concatenate(places))
        pairs = zip(self._chunks, kept, strict=True)
        self._chunks = [chunk.narrowed(positions) for chunk, positions in pairs if len(positions)]
        self._starts = offsets_of(np.array([one.rows for one in self._chunks], np.int64))

    def _manifest(self, timestamp: int, stored_rows: int) -> Manifest:
        members, cut = self._members, [one.chunk for one in self._chunks]
        rows, whole = np.diff(self._starts), np.array([chunk.rows for chunk in cut], np.int64)
        nbytes = whole * (8 * (self._key in self.schema) + self._label_bytes())
        for name, member in members.items():
            own = list(self._columns_of(name, list(self.schema)).values())
            nbytes = nbytes + member.nbytes(cut, own)
        dropped = max((member.dropped for member in members.values()), key=len)
        if left_out := stored_rows - int(rows.sum()):
            dropped = dropped | {FILTERED_ROWS: left_out}
            nbytes = np.ceil(nbytes * (rows / whole)).astype(np.int64)
        return Manifest(
            rows=rows,
            nbytes=nbytes,
            identity=self._identity,
            summary=f"{int(rows.sum()):,} rows at timestamp={timestamp}",
            dropped=dropped,
        )

    def _label_bytes(self) -> int:
        return self._labels.nbytes // max(len(self._labels), 1)


@dataclass(frozen=True)
class _MemberReader:
    pinned: PinnedArray
    read: ChunkReader
    names: dict[str, str]  # each column's name in the array
    tile_rows: int | None

    def rows(self, chosen: ChosenRows, tally: Tally) -> tuple[Column, dict[str, Column]]:
        parts = []
        for chunk, kept in chosen.reads(self.tile_rows):
            keys, own = self.pinned.read(self.read, chunk, tally)
            found = [keys, *(own[name] for name in self.names.values())]
            parts.append(found if kept is None else [one.take(kept).compact() for one in found])
        keys, *columns = parts[0] if len(parts) == 1 else map(concat, zip(*parts, strict=True))
        return keys, dict(zip(self.names, columns, strict=True))


def _read(
    parts: list[_MemberReader],
    chunks: list[tuple[ChosenRows, Rows]],
    key: str,
    columns: tuple[str, ...],
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    origins = tuple(part.pinned.uri for part in parts)
    for index, (chosen, labels) in enumerate(chunks):
        found = dict(labels.columns)
        for part in parts:
            keys, own = part.rows(chosen, tally)
            found.setdefault(key, keys)
            found |= own
        yield index, Rows({name: found[name] for name in columns}, chosen.rows, origins)


def _member(
    version: ArrayVersion,
    shape: Extent,
    is_shared: bool,
    array: Any,
) -> MemberArray:
    uri, schema, metadata = version.pinned.uri, array.schema, version.metadata
    refuse_half_stitched(uri, metadata)
    features = without_unwritten(version, array, attributes_of(array))
    is_grid = schema.ndim > 1 and all(d.dtype.kind in "iumM" for d in schema.domain)
    has_shape = schema.ndim == 1 or (schema.sparse and (shape or not is_grid))
    if not version.fragments and not has_shape and schema.current_domain.is_empty:
        raise DataError(f"{uri} is empty: no cell was ever written to it. Write its rows first.")
    member: MemberArray
    if schema.sparse and is_grid and shape != "cells":
        member = SparseMatrix(version, array, features, shape)
    elif shape is not None and not is_shared and not (schema.sparse and shape == "cells"):
        raise RecipeError(
            f"read_tiledb: shape= is for sparse arrays of two or more integer dimensions, and "
            f"{uri} is {'a table' if schema.sparse else 'dense'}. Leave it out."
        )
    elif schema.sparse:
        member = SparseTable(version, array, features)
    elif flattened.LAYOUT_KEY in metadata and schema.ndim == 1:
        member = DenseArray(version, array, flattened.stored_features(uri, metadata, features))
        if length(member.runs or []) != metadata[flattened.ROWS_KEY]:
            raise flattened.unfinished(uri)
    else:
        member = DenseArray(version, array, features)
    if len(version.fragments) > MANY_FRAGMENTS:
        member.remarks.append(
            f"{uri} has {len(version.fragments):,} fragments, so it opens slowly. Run "
            'tiledb.consolidate with "sm.consolidation.mode" set to "fragment_meta".'
        )
    return member
