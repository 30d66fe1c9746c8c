"""A source with some stages applied to it chunk by chunk, seen as a source again.

This is how stages that go by position (`take`, `train_test_split`, `rolling`) run before a shuffle.
"""

from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import chain, groupby

import numpy as np

from feeds.columns.rows import RowQueue, Rows
from feeds.core.errors import DataError
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.formats.source import ListedSource, Span
from feeds.order.arrays import Array
from feeds.recipe.recipe import Step
from feeds.stages.base import Calls, Context
from feeds.stages.placed import Cutter, PlacedStage, Survey
from feeds.tasks.chain import Chain, timed

# A source's reader that is also told the epoch.
ChunkReader = Callable[[int, Tally], Iterator[tuple[int, Rows]]]


class Chunks(ABC):
    schema: Schema | None
    stored_rows: Array  # (chunks,): the source's rows behind each chunk; pools are sized by them
    stored_bytes: Array
    counts: Array | None  # the rows that each chunk yields, if known
    dropped: Counter[str]  # left out of every epoch, and not counted by the reader

    @abstractmethod
    def reader(self, spans: Sequence[Span], columns: Collection[str] | None) -> ChunkReader: ...


class StoredChunks(Chunks):
    def __init__(self, source: ListedSource) -> None:
        self._source = source
        self.schema = source.schema
        self.stored_rows, self.stored_bytes = source.manifest.rows, source.manifest.nbytes
        self.counts = source.manifest.rows if source.manifest.exact else None
        self.dropped = Counter(source.manifest.dropped)

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None) -> ChunkReader:
        names = [name for name in self._source.schema if columns is None or name in columns]
        return partial(_read_stored, self._source.reader(spans, names))


class StagedChunks(Chunks):
    def __init__(self, inner: Chunks, steps: Sequence[Step], call_rows: int) -> None:
        self._inner, self._steps, self._call_rows = inner, steps, call_rows
        self.schema = steps[-1].schema
        self.stored_rows, self.stored_bytes = inner.stored_rows, inner.stored_bytes
        self.dropped = inner.dropped
        self._growth = rows_per_row(inner.schema, steps)
        self.counts = None
        if inner.counts is not None and self._growth is not None:
            self.counts = inner.counts * self._growth

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None) -> ChunkReader:
        stages = Chain(self._inner.schema, self._steps, columns)
        # A function must get the same calls, however few of its rows are wanted.
        if self._growth != 1 or any(step.stage.function for step in self._steps):
            spans = [Span(span.chunk) for span in spans]
        read = self._inner.reader(spans, stages.reads)
        return partial(_read_staged, read, stages, [s.chunk for s in spans], self._call_rows)


class PlacedChunks(Chunks):
    """The chunks of which a placed stage makes any rows."""

    def __init__(self, inner: Chunks, step: Step, survey: Survey, dropped: Counter[str]) -> None:
        assert isinstance(step.stage, PlacedStage)
        self._inner, self._stage, self._survey = inner, step.stage, survey
        self._placement = step.stage.place(survey)
        self._kept = np.flatnonzero(self._placement.counts)
        self.schema = step.schema
        self.stored_rows = inner.stored_rows[self._kept]
        self.stored_bytes = inner.stored_bytes[self._kept]
        self.counts = self._placement.counts[self._kept]
        self.dropped = inner.dropped + dropped + Counter(dict(self._placement.dropped))

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None) -> ChunkReader:
        before = self._inner.schema
        inputs = self._stage.inputs(None if columns is None else set(columns), before)
        inner_spans: list[Span] = []
        cuts: list[_Cut] = []
        for span in spans:
            chunk = int(self._kept[span.chunk])
            needed = self._spans_for(chunk)
            cuts.append(_Cut(self._stage.cutter(self._survey, chunk), [n for _, n in needed]))
            inner_spans += [one for one, _ in needed]
        read = self._inner.reader(inner_spans, inputs)
        return partial(_read_placed, read, cuts, self._stage, before is not None, columns)

    def _spans_for(self, chunk: int) -> list[tuple[Span, int]]:
        """The chunk and those that it borrows from, each with the rows expected of it."""
        bounds, borrowed = self._survey.chunk_bounds, self._placement.borrowed
        needed = [(Span(chunk), int(bounds[chunk + 1] - bounds[chunk]))]
        end = bounds[chunk + 1] + (0 if borrowed is None else borrowed[chunk])
        for following in range(chunk + 1, int(np.searchsorted(bounds, end))):
            if rows := int(min(bounds[following + 1], end) - bounds[following]):
                needed.append((Span(following, rows), rows))
        return needed


def rows_per_row(schema: Schema | None, steps: Sequence[Step]) -> int | None:
    growth = 1
    for step in steps:
        if (factor := step.stage.rows_per_row(schema)) is None:
            return None
        growth, schema = growth * factor, step.schema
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


def _read_stored(
    read: Callable[[Tally], Iterator[tuple[int, Rows]]], epoch: int, tally: Tally
) -> Iterator[tuple[int, Rows]]:
    return timed(filter(lambda piece: len(piece[1]), read(tally)), "read", tally)


def _read_staged(
    read: ChunkReader, stages: Chain, chunks: list[int], call_rows: int, epoch: int, tally: Tally
) -> Iterator[tuple[int, Rows]]:
    for index, pieces in groupby(read(epoch, tally), key=lambda piece: piece[0]):
        context = Context(
            epoch=epoch,
            place=(chunks[index],),
            calls=Calls(most_rows=call_rows, first_rows=128),
            tally=tally,
            quota={},
        )
        yield from ((index, rows) for rows in stages.run((rows for _, rows in pieces), context))


def _read_placed(
    read: ChunkReader,
    cuts: list[_Cut],
    stage: PlacedStage,
    is_checked: bool,
    columns: Collection[str] | None,
    epoch: int,
    tally: Tally,
) -> Iterator[tuple[int, Rows]]:
    inner = Tally(seconds=tally.seconds)  # the survey has counted what earlier stages drop
    spans = enumerate(groupby(read(epoch, inner), key=lambda piece: piece[0]))

    def span_rows(count: int) -> Iterator[Rows]:
        expected, (index, pieces) = next(spans, (0, (-1, iter(()))))
        for rows in RowQueue(rows for _, rows in pieces).parts(count if index == expected else 0):
            if not is_checked:
                stage.output_schema(rows.schema)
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
