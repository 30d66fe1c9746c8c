"""A row for each file. Reading a chunk gives paths; the bytes come when a stage asks for them."""

import copy
import hashlib
import uuid
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from feeds.columns.base import Column
from feeds.columns.files import Files
from feeds.columns.rows import Rows
from feeds.columns.text import Text, text_buffers
from feeds.core.schema import Field
from feeds.core.tally import Tally
from feeds.formats.files.listing import list_files
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.order.arrays import offsets_of, ranges
from feeds.storage.places import joined
from feeds.storage.stores import Stores

# Saved states count in chunks, so these never change.
LEAST_CHUNKS = 256
CHUNK_BYTES = 4 << 20
CHUNK_ROWS = 256

ROW_BYTES = 192  # about, without the file's contents. It is fixed, so a moved copy mixes alike.


class FilesSource(ListedSource):
    changed_remedy = "Files were added, removed, renamed or changed in size since."

    def __init__(self, places: Sequence[str], stores: Stores) -> None:
        root, paths, sizes, versions = list_files(places, stores)
        self._files = Files(stores, uuid.uuid4().hex, Text(paths), sizes, versions)
        count = len(sizes)
        fitting = CHUNK_BYTES * count // max(int(sizes.sum()), 1)
        step = max(min(count // LEAST_CHUNKS, fitting, CHUNK_ROWS), 1)
        self._bounds = np.append(np.arange(0, count, step), count)
        names = pc.utf8_slice_codeunits(paths, len(joined(root, "")) if root else 0)
        digest = hashlib.sha256()
        for values in (*text_buffers(names), sizes):
            digest.update(values.data)
        self.schema = {"path": Field("string"), "folder": Field("string"), "bytes": Field("bytes")}
        more = f" and {len(places) - 1:,} more" if places[1:] else ""
        self.label = f"read_files({places[0]!r}{more})"
        self.manifest = Manifest(
            rows=np.diff(self._bounds),
            nbytes=np.diff(self._bounds) * ROW_BYTES,
            identity=digest.hexdigest()[:24],
            summary=f"{count:,} files of {int(sizes.sum()):,} bytes",
        )

    def with_contents(self) -> "FilesSource":
        """The same chunks, sized for windows that hold the files' bytes."""
        twin = copy.copy(self)
        contents = np.diff(offsets_of(self._files.sizes)[self._bounds])
        twin.manifest = replace(self.manifest, nbytes=self.manifest.rows * ROW_BYTES + contents)
        return twin

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        chunks = np.array([span.chunk for span in spans], np.int64)
        counts = self.manifest.rows[chunks]
        files = self._files.take(ranges(self._bounds[chunks], counts))
        return partial(_read, files, offsets_of(counts).tolist(), list(columns))

    @property
    def revision(self) -> str:
        return hashlib.sha256(self._files.versions.tobytes()).hexdigest()

    def sorted_columns(self) -> list[str]:
        first, last = _folders(self._files.paths.values.take([0, len(self._files) - 1])).to_pylist()
        return ["folder"] * (first != last)


def _read(
    files: Files, bounds: list[int], columns: list[str], tally: Tally
) -> Iterator[tuple[int, Rows]]:
    made: dict[str, Column] = {"path": files.paths, "bytes": files}
    if "folder" in columns:
        made["folder"] = Text(_folders(files.paths.values))
    rows = Rows({name: made[name] for name in columns}, len(files))
    return enumerate(rows.take(slice(*chunk)) for chunk in pairwise(bounds))


def _folders(paths: pa.Array) -> pa.Array:
    parts = pc.split_pattern(
        pc.utf8_replace_slice(paths, 0, 0, "/"), "/", max_splits=2, reverse=True
    )
    return pc.list_element(parts, 1)
