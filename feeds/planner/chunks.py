"""A source with some stages applied to it chunk by chunk, seen as a source again.

This is how stages that go by position (`take`, `train_test_split`, `rolling`) run before a shuffle.
"""

from abc import ABC, abstractmethod
from collections import Counter, deque
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import numpy as np

from feeds.columns.rows import RowQueue, Rows
from feeds.core.errors import DataError
from feeds.core.schema import Field, Schema
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Reader, Span
from feeds.order.arrays import Array
from feeds.order.layout import Layout
from feeds.recipe.recipe import Link
from feeds.stages.base import Calls, Context
from feeds.stages.placed import Cutter, PlacedStage, Survey
from feeds.tasks.chain import Chain, timed

SMALL_BYTES = 256 << 20  # may stay in one window, whatever it borrows; saved states rely on it


class Chunks(ABC):
    schema: Schema | None
    stored_rows: Array  # (chunks,): the source's rows behind each chunk; windows are sized by them
    stored_bytes: Array
    counts: Array | None  # the rows that each chunk yields, if known
    dropped: Counter[str]  # left out of every epoch, and not counted by the reader

    @abstractmethod
    def reader(
        self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int
    ) -> Reader: ...

    def part(
        self, chunk: int, number: int, parts: int, columns: Collection[str] | None, epoch: int
    ) -> Reader:
        """Of a chunk's rows. The last part reads to its end, and so checks and counts for all."""
        counts = self.stored_rows if self.counts is None else self.counts
        start, stop = (int(counts[chunk]) * n // parts for n in (number, number + 1))
        is_last = number + 1 == parts
        read = self.reader([Span(chunk, None if is_last else stop or 1)], columns, epoch)
        return partial(_read_part, read, start, None if is_last else stop - start)


class StoredChunks(Chunks):
    def __init__(self, source: ListedSource) -> None:
        self._source = source
        self.schema = source.schema
        self.stored_rows, self.stored_bytes = source.manifest.rows, source.manifest.nbytes
        self.counts = source.manifest.rows if source.manifest.exact else None
        self.dropped = Counter(source.manifest.dropped)

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int) -> Reader:
        names = [name for name in self._source.schema if columns is None or name in columns]
        source = self._source
        counts = [
            None if self.counts is None or s.limit else int(self.counts[s.chunk]) for s in spans
        ]
        fields = {name: source.schema[name] for name in names}
        return partial(
            _read_stored, source.reader_in(epoch, spans, names), counts, fields, source.label
        )


class StagedChunks(Chunks):
    def __init__(
        self, inner: Chunks, links: Sequence[Link], layout: Layout, feed: tuple[int, ...]
    ) -> None:
        self._inner, self._links, self._layout, self._feed = inner, links, layout, feed
        self.schema = links[-1].schema
        self.stored_rows, self.stored_bytes = inner.stored_rows, inner.stored_bytes
        self.dropped = inner.dropped
        self._growth = rows_per_row(inner.schema, links)
        self.counts = None
        if inner.counts is not None and self._growth is not None:
            self.counts = inner.counts * self._growth

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int) -> Reader:
        stages = Chain(self._inner.schema, self._links, columns)
        # A function must get the same calls, however few of its rows are wanted.
        if self._growth != 1 or any(link.stage.function for link in self._links):
            spans = [Span(span.chunk) for span in spans]
        read = self._inner.reader(spans, stages.reads, epoch)
        return partial(
            _read_staged, read, stages, [s.chunk for s in spans], self._layout, epoch, self._feed
        )


class PlacedChunks(Chunks):
    """The chunks of which a placed stage makes any rows."""

    def __init__(self, inner: Chunks, link: Link, survey: Survey, dropped: Counter[str]) -> None:
        assert isinstance(link.stage, PlacedStage)
        self._inner, self._stage, self._survey = inner, link.stage, survey
        self._placement = link.stage.place(survey)
        self._kept = np.flatnonzero(self._placement.counts)
        self.schema = link.schema
        self.stored_rows = inner.stored_rows[self._kept]
        self.stored_bytes = inner.stored_bytes[self._kept]
        if survey.interleaving and self._placement.borrowed is not None:
            # A chunk's windows hold the borrowed rows too, which may be many times its own.
            own = np.diff(survey.chunk_bounds)[self._kept]
            growth = 1 + survey.by_chunk(self._placement.borrowed)[self._kept] / own
            self.stored_bytes = (self.stored_bytes * growth).astype(np.int64)
            if self.stored_bytes.sum() > SMALL_BYTES:
                self.stored_rows = (self.stored_rows * growth).astype(np.int64)
        self.counts = self._placement.counts[self._kept]
        self.dropped = inner.dropped + dropped + Counter(dict(self._placement.dropped))

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int) -> Reader:
        before = self._inner.schema
        inputs = self._stage.inputs(None if columns is None else set(columns), before)
        if inputs is not None and self._survey.interleaving:
            inputs |= set(self._stage.question.by)
        inner_spans: list[Span] = []
        cuts: list[_Cut] = []
        for span in spans:
            chunk = int(self._kept[span.chunk])
            needed = self._spans_for(chunk)
            cuts.append(_Cut(self._stage.cutter(self._survey, chunk), [n for _, n in needed]))
            inner_spans += [one for one, _ in needed]
        read = self._inner.reader(inner_spans, inputs, epoch)
        return partial(_read_placed, read, cuts, self._stage, before is not None, columns)

    def _spans_for(self, chunk: int) -> list[tuple[Span, int]]:
        """The chunk and those that it borrows from, each with the rows expected of it."""
        bounds, borrowed = self._survey.chunk_bounds, self._placement.borrowed
        needed = [(Span(chunk), int(bounds[chunk + 1] - bounds[chunk]))]
        if mixed := self._survey.interleaving:
            lenders = [] if borrowed is None else mixed.lenders(chunk, borrowed)
            return needed + [(Span(one), int(bounds[one + 1] - bounds[one])) for one in lenders]
        end = bounds[chunk + 1] + (0 if borrowed is None else borrowed[chunk])
        for following in range(chunk + 1, int(np.searchsorted(bounds, end))):
            if rows := int(min(bounds[following + 1], end) - bounds[following]):
                needed.append((Span(following, rows), rows))
        return needed


def rows_per_row(schema: Schema | None, links: Sequence[Link]) -> int | None:
    growth = 1
    for link in links:
        if (factor := link.stage.rows_per_row(schema)) is None:
            return None
        growth, schema = growth * factor, link.schema
    return growth


def changed_count_error() -> DataError:
    return DataError(
        "A second pass gave fewer rows than the first. A function given to filter or flat_map must "
        "give the same rows for the same input; for random choices, use random_map."
    )


@dataclass(frozen=True)
class _Cut:
    cutter: Cutter
    rows: list[int]  # expected of each of its spans


def _read_part(
    read: Reader, start: int, rows: int | None, tally: Tally
) -> Iterator[tuple[int, Rows]]:
    own = tally if rows is None else Tally(seconds=tally.seconds, warnings=tally.warnings)
    queue = RowQueue(piece for _, piece in read(own))
    deque(queue.parts(start), maxlen=0)
    yield from ((0, piece) for piece in queue.parts(2**62 if rows is None else rows))
    tally.bytes_read += 0 if own is tally else own.bytes_read


def _read_stored(
    read: Reader, counts: list[int | None], fields: Schema, label: str, tally: Tally
) -> Iterator[tuple[int, Rows]]:
    """Every later step relies on the manifest's counts and the schema's types."""
    found = [0] * len(counts)

    def checked(piece: tuple[int, Rows]) -> bool:
        index, rows = piece
        if len(rows) and not found[index] and (schema := rows.schema) != fields:
            for name in fields.keys() | schema.keys():
                if not _fits(schema.get(name), fields.get(name)):
                    raise DataError(
                        f"column {name!r}{rows.where} is {schema.get(name, 'absent')}, but {label} "
                        f"declares it as {fields.get(name, 'absent')}."
                    )
        found[index] += len(rows)
        return bool(len(rows))

    pieces: Iterator[tuple[int, Rows]] = filter(checked, read(tally))
    if nesting := {name: field.nesting for name, field in fields.items() if field.nesting}:
        pieces = ((index, replace(rows, nesting=nesting)) for index, rows in pieces)
    yield from timed(pieces, "read", tally)
    for rows, declared in zip(found, counts, strict=True):
        if declared not in (None, rows):
            raise DataError(f"A chunk of {label} has {rows:,} rows, but declares {declared:,}.")


def _fits(found: Field | None, declared: Field | None) -> bool:
    """A chunk's rows may all be equally long on an axis that varies."""
    if not found or not declared or len(found.shape) != len(declared.shape):
        return False
    axes = zip(found.shape, declared.shape, strict=True)
    return found.dtype == declared.dtype and all(size in (None, own) for own, size in axes)


def _read_staged(
    read: Reader,
    stages: Chain,
    chunks: list[int],
    layout: Layout,
    epoch: int,
    feed: tuple[int, ...],
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    for index, pieces in groupby(read(tally), key=lambda piece: piece[0]):
        place, calls = (chunks[index],), Calls.of(layout)
        context = Context(epoch=epoch, place=place, feed=feed, calls=calls, tally=tally, quota={})
        yield from ((index, rows) for rows in stages.run((rows for _, rows in pieces), context))


def _read_placed(
    read: Reader,
    cuts: list[_Cut],
    stage: PlacedStage,
    is_checked: bool,
    columns: Collection[str] | None,
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    # The survey has counted what earlier stages drop.
    inner = Tally(seconds=tally.seconds, warnings=tally.warnings)
    spans = enumerate(groupby(read(inner), key=lambda piece: piece[0]))

    def span_rows(count: int) -> Iterator[Rows]:
        expected, (index, pieces) = next(spans, (0, (-1, iter(()))))
        for rows in RowQueue(rows for _, rows in pieces).parts(count if index == expected else 0):
            if not is_checked:
                stage.spec(rows.schema)
            count -= len(rows)
            yield rows
        if count:
            raise changed_count_error()

    for index, cut in enumerate(cuts):
        made = cut.cutter(chain.from_iterable(map(span_rows, cut.rows)), tally)
        for rows in timed(made, str(stage), tally):
            tally.bytes_read, inner.bytes_read = tally.bytes_read + inner.bytes_read, 0
            if len(rows):
                yield index, rows if columns is None else rows.only(columns)
