"""A source with the stages before a `cache`, seen as a source whose chunks are kept on disk.

It gives what those stages would give in a pool, with the same counts, warnings and checksums. So
neither the order nor a state shows whether a chunk was found.
"""

import hashlib
import json
import zlib
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

from feeds.columns.recording import Unrecordable, recordable, recorded, restored
from feeds.columns.rows import Rows, regrouped
from feeds.core.errors import RecipeError
from feeds.core.tally import Tally
from feeds.formats.source import Reader, Span
from feeds.order.layout import Layout
from feeds.planner.chunks import Chunks, rows_per_row
from feeds.recipe.caching import deciding_values
from feeds.recipe.recipe import Recipe
from feeds.stages.base import Calls, Context
from feeds.stages.cache import Cache
from feeds.storage.entries import Draft, Entries
from feeds.tasks.chain import Chain, timed

PIECE_BYTES = 64 << 20


class CachedChunks(Chunks):
    def __init__(
        self, inner: Chunks, recipe: Recipe, first: int, index: int, layout: Layout
    ) -> None:
        """`inner` has been through the stages before `first`, and the cache is stage `index`."""
        vars(self).update(vars(inner))
        cache = recipe.stages[index]
        assert isinstance(cache, Cache)
        self._inner, self._links, self._layout = inner, recipe.links[first:index], layout
        self._entries, self._key = Entries(cache.folder), _digest(deciding_values(recipe, index))
        self._chains: dict[tuple[str, ...] | None, tuple[Chain, str]] = {}
        self.schema = recipe.links[index].schema
        growth = rows_per_row(inner.schema, self._links)
        self.counts = None if inner.counts is None or growth is None else inner.counts * growth
        if growth != 1 and layout.section_rows and recipe.shuffle:
            chooser = next(link.stage for link in self._links if link.stage.orders_rows)
            raise RecipeError(
                f"cache cannot follow {chooser} here, as the data's chunks are so large that they "
                "are shuffled in sections. Call cache before it, or store smaller chunks."
            )

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int) -> Reader:
        stages, key = self._chain(columns)
        reads = [
            (f"{key}/{span.chunk}", self._inner.reader([Span(span.chunk)], stages.reads, epoch))
            for span in spans
        ]
        return self._reader(stages, reads)

    def part(
        self, chunk: int, number: int, parts: int, columns: Collection[str] | None, epoch: int
    ) -> Reader:
        """It is cut before the stages, as without the cache, and has an entry of its own."""
        stages, key = self._chain(columns)
        read = self._inner.part(chunk, number, parts, stages.reads, epoch)
        return self._reader(stages, [(f"{key}/{chunk}-{number}-of-{parts}", read)])

    def _reader(self, stages: Chain, reads: list[tuple[str, Reader]]) -> Reader:
        return _CachingReader(self._entries, stages, self._layout, self._key, reads)

    def _chain(self, columns: Collection[str] | None) -> tuple[Chain, str]:
        """The stages that make these columns, and the key of their entries."""
        names = None if columns is None else tuple(sorted(columns))
        if names not in self._chains:
            stages = Chain(self._inner.schema, self._links, columns)
            self._chains[names] = stages, _digest([self._key, names])
        return self._chains[names]


@dataclass
class _Noting(Tally):
    """It also counts the bytes behind each checksum, which it takes to join two checksums."""

    noted_bytes: dict[str, int] = field(default_factory=dict)

    def note(self, stage: str, decisions: Any) -> None:
        super().note(stage, decisions)
        self.noted_bytes[stage] = self.noted_bytes.get(stage, 0) + decisions.nbytes

    def as_json(self) -> dict[str, Any]:
        trail = [[self.trail[stage], nbytes] for stage, nbytes in self.noted_bytes.items()]
        return {"dropped": self.dropped, "warnings": self.warnings, "trail": trail}


@dataclass(frozen=True, eq=False)
class _CachingReader:
    entries: Entries
    stages: Chain
    layout: Layout
    key: str
    reads: list[tuple[str, Reader]]  # each entry's name, and its rows before the stages

    def __call__(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        return timed(self._pieces(tally), "cache", tally)

    def _pieces(self, tally: Tally) -> Iterator[tuple[int, Rows]]:
        for index, (name, read) in enumerate(self.reads):
            found = self._found(name, tally)
            for rows in self._made(name, read, tally) if found is None else found:
                yield index, rows

    def _found(self, name: str, tally: Tally) -> list[Rows] | None:
        if (entry := self.entries.open(name)) is None:
            return None
        try:
            pieces = [restored(piece, entry.buffers) for piece in entry.contents["pieces"]]
        except Unrecordable:
            return None
        self._count(entry.contents, tally)
        return pieces

    def _made(self, name: str, read: Reader, tally: Tally) -> Iterator[Rows]:
        own = _Noting(seconds=tally.seconds)
        calls = Calls.of(self.layout)
        context = Context(epoch=0, place=(), calls=calls, tally=own, quota={})
        made = self.stages.run((rows for _, rows in read(own)), context)
        records: list[object] = []
        held: list[Rows] = []  # whoever has the last piece may not ask for another
        with self.entries.draft(name) as draft:
            for rows in regrouped(made, PIECE_BYTES, lambda rows: rows.nbytes):
                yield from held
                held = [recordable(rows)]
                records.append(_written(held[0], draft))
            draft.commit({"pieces": records, **own.as_json()})
        if draft.fault:
            tally.warn(
                f"cache in {self.entries.folder}",
                f"Cannot add to the cache in {self.entries.folder}: {draft.fault}. Reading goes on "
                "without it.",
            )
        tally.bytes_read += own.bytes_read
        self._count(own.as_json(), tally)
        yield from held

    def _count(self, counted: dict[str, Any], tally: Tally) -> None:
        tally.dropped.update(counted["dropped"])
        for topic, message in counted["warnings"].items():
            tally.warn(topic, message)
        for number, (crc, nbytes) in enumerate(counted["trail"]):
            stage, zeros = f"{self.key} {number}", bytes(nbytes)
            before = tally.trail.get(stage, 0)
            tally.trail[stage] = crc ^ zlib.crc32(zeros, before) ^ zlib.crc32(zeros)


def _written(rows: Rows, draft: Draft) -> object:
    try:
        return recorded(rows, draft.add)
    except Unrecordable as error:
        draft.give_up(str(error))
        return None


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()[:32]
