"""A user's own `Source`, with the manifest and the reader that the planner uses."""

import hashlib
import json
import numbers
import traceback
from collections.abc import Iterable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np

from feeds.columns.objects import rows_from_user
from feeds.columns.rows import Rows
from feeds.core.declaring import declared_schema
from feeds.core.errors import DataError, FeedError, RecipeError, StorageError
from feeds.core.schema import Schema, fixed_bytes
from feeds.core.tally import Tally
from feeds.formats.source import Chunk, ListedSource, Manifest, Reader, Source, Span

GUESSED_ROW_BYTES = 256  # for a column whose type does not tell


class CustomSource(ListedSource):
    def __init__(self, source: Source) -> None:
        if not isinstance(source, Source):
            raise RecipeError(f"from_source takes an instance of feeds.Source, not {source!r:.80}.")
        self._source, name = source, type(source).__name__
        self.label = f"from_source({name})"
        self.schema = declared_schema(getattr(source, "schema", None), f"{name}.schema")
        if not isinstance(fingerprint := getattr(source, "fingerprint", None), str):
            raise RecipeError(
                f"{name}.fingerprint must be text that changes when the data does, not "
                f"{fingerprint!r:.80}."
            )
        listed: object = source.chunks()
        chunks = [
            _checked(chunk, name)
            for chunk in (listed if isinstance(listed, Iterable) else [listed])
        ]
        chunks = [chunk for chunk in chunks if chunk.rows != 0]
        # Plain lists, as every rank unpickles them, and a million named tuples would take seconds.
        self._keys, self._declared_rows = [c.key for c in chunks], [c.rows for c in chunks]
        # Windows are sized by rows, so chunks without a count get a guess that never changes.
        row_bytes = sum(fixed_bytes(field) or GUESSED_ROW_BYTES for field in self.schema.values())
        rows = [chunk.rows or max(chunk.nbytes // row_bytes, 1) for chunk in chunks]
        exact = all(chunk.rows for chunk in chunks)
        self.manifest = Manifest(
            rows=np.array(rows, np.int64),
            nbytes=np.array([chunk.nbytes for chunk in chunks], np.int64),
            identity=hashlib.sha256(json.dumps([fingerprint, rows]).encode()).hexdigest()[:24],
            summary=f"{len(rows):,} chunks" + (f", {sum(rows):,} rows" if exact else ""),
            exact=exact,
        )

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        chunks = [Chunk(self._keys[s.chunk], self._declared_rows[s.chunk], 0) for s in spans]
        return partial(_read, self._source, chunks, self.schema, list(columns))


def _checked(chunk: object, name: str) -> Chunk:
    def is_count(value: object) -> bool:
        return isinstance(value, numbers.Integral) and 0 <= int(value) < 2**62

    if isinstance(chunk, Chunk) and is_count(chunk.nbytes) and is_count(chunk.rows or 0):
        return Chunk(chunk.key, None if chunk.rows is None else int(chunk.rows), int(chunk.nbytes))
    raise RecipeError(
        f"{name}.chunks() must give feeds.Chunk(key, rows, nbytes) with whole numbers, and "
        f"rows=None where they are unknown; not {chunk!r:.200}."
    )


def _read(
    source: Source, chunks: list[Chunk], schema: Schema, columns: list[str], tally: Tally
) -> Iterator[tuple[int, Rows]]:
    asked = {name: schema[name] for name in columns or list(schema)[:1]}  # to count, it takes one
    for index, chunk in enumerate(chunks):
        origin, count = f"chunk {chunk.key!r:.200} of {type(source).__name__}", 0
        for part in _parts(source, chunk, list(asked), origin):
            rows = _as_rows(part, asked, origin)
            count += len(rows)
            tally.bytes_read += rows.nbytes
            if chunk.rows is not None and count > chunk.rows:
                raise DataError(_miscount(origin, f"at least {count:,}", chunk.rows))
            yield index, rows.with_columns({name: rows[name] for name in columns})
        if chunk.rows is not None and count < chunk.rows:
            raise DataError(_miscount(origin, f"{count:,}", chunk.rows))


def _miscount(origin: str, found: str, declared: int) -> str:
    return (
        f"{origin} has {found} rows, but chunks() declares {declared:,}. Correct that, or give "
        "rows=None."
    )


def _parts(source: Source, chunk: Chunk, columns: list[str], origin: str) -> Iterator[Any]:
    try:
        read = source.read(chunk.key, columns)
        yield from read if isinstance(read, Iterator | list | tuple) else [read]
    except FeedError:
        raise
    except Exception as error:
        frames = "".join(traceback.format_tb(error.__traceback__)[1:][-6:])
        kind = StorageError if isinstance(error, ConnectionError | TimeoutError) else DataError
        raise kind(
            f"Reading {origin} raised {type(error).__name__}: {error}\n{frames}".rstrip()
        ) from error


def _as_rows(part: Any, asked: Schema, origin: str) -> Rows:
    try:
        if isinstance(part, Mapping):  # a source may return more than it was asked for
            part = {name: part[name] for name in asked if name in part} or part
        rows = rows_from_user(part, origin, declared=asked)
    except DataError as error:
        raise DataError(f"{origin} does not fit its schema: {error}") from None
    if missing := [name for name in asked if name not in rows.columns]:
        raise DataError(f"{origin} has no column {missing[0]!r}, which its schema declares.")
    return rows
