"""The source itself. A chunk is about 4 MB of a plain file, or a whole compressed one."""

import hashlib
import json
from collections import deque
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import islice

import numpy as np
import pyarrow as pa

from feeds.columns.arrow import rows_from_arrow, schema_from_arrow
from feeds.columns.leaves import leaf_types
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError, nearest_names
from feeds.core.schema import require_columns, with_members
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Manifest, Reader, Span
from feeds.formats.text.blocks import Blocks, TextChunk
from feeds.formats.text.dialect import Kinds
from feeds.formats.text.survey import survey
from feeds.order.layout import HUGE_CHUNK_BYTES
from feeds.storage.base import File, revision_of

CHUNKS_AHEAD = 4


class TextSource(ListedSource):
    changed_remedy = "Name the files that the first run read, as they were then."

    def __init__(self, files: Sequence[File], blocks: Blocks, where: str, selection: str) -> None:
        """`where` shows the paths, and `selection` the options that decide the rows."""
        dialect, self._blocks = blocks.dialect, blocks
        self.label, self.selection = f"{dialect.call}({where})", selection
        chunks = [chunk for file in files if file.size for chunk in blocks.chunks(file)]
        if not chunks or not (found := survey(blocks, chunks)).kinds:
            raise DataError(f"{self.label} found no columns: its files are empty.")
        if found.is_whole and (unknown := dialect.types.keys() - found.kinds.keys()):
            raise RecipeError(
                f"{dialect.call}: types names {min(unknown)!r}, which the files do not have. "
                f"{nearest_names(min(unknown), found.kinds)}"
            )
        self._kinds = found.kinds | dict(dialect.types)
        self.schema = schema_from_arrow(pa.schema(self._kinds), where)
        if dialect.columns is not None:
            names = with_members(self.schema, dialect.columns)
            require_columns(self.schema, names, dialect.call)
            self.schema = {name: self.schema[name] for name in names}
        used = np.flatnonzero(found.rows)
        self._chunks, rows = [chunks[number] for number in used], found.rows[used]
        cuts = [(chunk.start, chunk.stop) for chunk in self._chunks]
        identity = json.dumps([cuts, rows.tolist(), found.checksums])
        about = "" if found.is_whole else "about "
        self.manifest = Manifest(
            rows=rows,
            nbytes=np.maximum(found.nbytes[used], rows),
            identity=hashlib.sha256(identity.encode()).hexdigest()[:24],
            summary=f"{len(files):,} file{'s' * (len(files) != 1)}, {about}{rows.sum():,} rows",
            exact=found.is_whole,
        )
        self._nulls = {n: c for n, c in found.nulls.items() if n in self.schema and found.is_whole}

    def reader(self, spans: Sequence[Span], columns: Sequence[str]) -> Reader:
        for name in columns:
            if problem := self.schema[name].problem:
                raise DataError(problem)
        needed = set(columns or list(self.schema)[:1])  # to count rows, it takes one
        kinds = {
            name: kind
            for name, kind in self._kinds.items()
            if any(leaf.name in needed for leaf in leaf_types(pa.field(name, kind)))
        }
        may_grow = not self.manifest.exact and self._blocks.dialect.columns is None
        chunks = [(self._chunks[span.chunk], span.limit) for span in spans]
        return _Reader(
            self._blocks, chunks, kinds, list(columns), may_grow and kinds == self._kinds
        )

    @property
    def revision(self) -> str:
        return revision_of(chunk.file for chunk in self._chunks) + repr(self._blocks.dialect)

    def null_counts(self) -> dict[str, int]:
        return self._nulls

    def remarks(self) -> list[str]:
        huge = np.flatnonzero(self.manifest.nbytes > HUGE_CHUNK_BYTES)[:1]
        return [
            f"{self._chunks[number].file.path} is compressed or not UTF-8, so one task reads all "
            "of it, and shuffle mixes only nearby parts of it. Unpack it, or convert it with "
            "write_parquet."
            for number in huge
        ]


@dataclass(frozen=True, eq=False)
class _Reader:
    blocks: Blocks
    chunks: list[tuple[TextChunk, int | None]]  # with the rows that are enough
    kinds: Kinds
    names: list[str]
    are_all: bool

    def __call__(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        parse = partial(self.blocks.dialect.parse, kinds=self.kinds, are_all=self.are_all)
        waiting = (self.blocks.start(chunk) for chunk, _ in self.chunks)
        started = deque(islice(waiting, CHUNKS_AHEAD))
        for index, (chunk, limit) in enumerate(self.chunks):
            tally.bytes_read += chunk.stop - chunk.start
            count = 0
            for block in started.popleft():
                rows = rows_from_arrow(self.blocks.parsed(block, parse), chunk.file.path)
                count += len(rows)
                if len(rows):
                    yield index, replace(rows, columns={name: rows[name] for name in self.names})
                if limit is not None and count >= limit:
                    break
            started.extend(islice(waiting, 1))
