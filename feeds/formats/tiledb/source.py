"""One TileDB array, or several joined on their first dimension."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

import numpy as np

from feeds.columns.base import Column
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, FeedWarning, RecipeError
from feeds.core.schema import Schema, require_columns
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.formats.tiledb import flattened
from feeds.formats.tiledb.address import Address
from feeds.formats.tiledb.attributes import attributes_of
from feeds.formats.tiledb.coverage import length
from feeds.formats.tiledb.cutting import KeyRange
from feeds.formats.tiledb.dense import DenseArray
from feeds.formats.tiledb.evolution import without_unwritten
from feeds.formats.tiledb.fragments import digest
from feeds.formats.tiledb.joining import shared_chunks
from feeds.formats.tiledb.matrix import Shape, SparseMatrix
from feeds.formats.tiledb.member import ChunkReader, MemberArray
from feeds.formats.tiledb.pinned import PinnedArray
from feeds.formats.tiledb.stitched import refuse_half_stitched
from feeds.formats.tiledb.table import SparseTable
from feeds.formats.tiledb.version import CHANGED_REMEDY, ArrayVersion, now

Extent = Shape | Literal["cells"] | None

MANY_FRAGMENTS = 1000


class TileDBSource(ListedSource):
    """The name None stands for an array read alone; in `shapes`, for every sparse matrix."""

    changed_remedy = CHANGED_REMEDY

    def __init__(
        self,
        addresses: Mapping[str | None, Address],
        shapes: Mapping[str | None, Extent],
        columns: Sequence[str] | None,
        timestamp: int | None,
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
        self._homes = self._named_columns()
        self.schema = self._chosen_schema(columns)
        self._chunks = shared_chunks(members)
        uris = {name: address.uri for name, address in addresses.items()}
        self.label = f"read_tiledb({uris.get(None, uris)!r})"
        self.manifest = self._manifest(max(one.timestamp for one in versions.values()))
        for surprise in self._surprises():
            warnings.warn(surprise, FeedWarning, stacklevel=4)

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        parts: list[_MemberReader] = []
        for name, member in self._members.items():
            names = self._columns_of(name, columns)
            # The first array gives the coordinates, so that they have its type.
            if names or (not parts and self._key in columns):
                parts.append(
                    _MemberReader(member.pinned, member.reader(list(names.values())), names)
                )
        origins = tuple(part.pinned.uri for part in parts)
        chunks = [self._chunks[span.chunk] for span in spans]
        return partial(_read, parts, chunks, self._key, tuple(columns), origins)

    @property
    def metadata(self) -> Mapping[str, object]:
        return self._metadata

    def checksum(self, chunks: Sequence[int]) -> str:
        return digest(sorted(member.checksum for member in self._members.values()))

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

    def _named_columns(self) -> dict[str, tuple[str | None, str]]:
        """For each column but the coordinate, its array and its name there."""
        homes: dict[str, tuple[str | None, str]] = {}
        for name, member in self._members.items():
            for own in member.schema:
                column = own if name is None else f"{name}.{own}"
                column = name if name is not None and len(member.schema) == 1 else column
                if column in homes or column == self._key:
                    raise RecipeError(
                        f"read_tiledb would make a second column {column!r}. Give {member.uri} "
                        "another name."
                    )
                homes[column] = (name, own)
        return homes

    def _chosen_schema(self, columns: Sequence[str] | None) -> Schema:
        schema = {self._key: next(iter(self._members.values())).key.cell}
        schema |= {c: self._members[name].schema[own] for c, (name, own) in self._homes.items()}
        if columns is not None:
            require_columns(schema, columns, "read_tiledb")
            return {name: schema[name] for name in columns}
        if None in self._members and flattened.LAYOUT_KEY in self._metadata:
            del schema[self._key]  # what was written comes back as it went in
        return schema

    def _columns_of(self, member: str | None, columns: Sequence[str]) -> dict[str, str]:
        homes = {column: self._homes[column] for column in columns if column != self._key}
        return {column: own for column, (name, own) in homes.items() if name == member}

    def _manifest(self, timestamp: int) -> Manifest:
        members = self._members
        rows = np.array([chunk.rows for chunk in self._chunks], np.int64)
        nbytes = rows * (8 if self._key in self.schema else 0)
        for name, member in members.items():
            own = list(self._columns_of(name, list(self.schema)).values())
            nbytes = nbytes + member.nbytes(self._chunks, own)
        return Manifest(
            rows=rows,
            nbytes=nbytes,
            identity=digest(sorted(member.identity for member in members.values()), self._chunks),
            summary=f"{int(rows.sum()):,} rows at timestamp={timestamp}",
            dropped=max((member.dropped for member in members.values()), key=len),
        )


@dataclass(frozen=True)
class _MemberReader:
    pinned: PinnedArray
    read: ChunkReader
    names: dict[str, str]  # each column's name in the array


def _read(
    parts: list[_MemberReader],
    chunks: list[KeyRange],
    key: str,
    columns: tuple[str, ...],
    origins: tuple[str, ...],
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    for index, chunk in enumerate(chunks):
        found: dict[str, Column] = {}
        for part in parts:
            keys, own = part.pinned.read(part.read, chunk, tally)
            found.setdefault(key, keys)
            found |= {column: own[name] for column, name in part.names.items()}
        yield index, Rows({name: found[name] for name in columns}, chunk.rows, origins)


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
