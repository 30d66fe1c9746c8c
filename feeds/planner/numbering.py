"""A source's chunks, with each row's position among all the rows that the source gives."""

from collections.abc import Collection, Iterator, Sequence
from functools import partial

import numpy as np

from feeds.columns.base import Dense
from feeds.columns.rows import POSITIONS, Rows
from feeds.core.tally import Tally
from feeds.formats.source import Reader, Span
from feeds.order.arrays import Array
from feeds.planner.chunks import Chunks


class NumberedChunks(Chunks):
    def __init__(self, inner: Chunks, bounds: Array) -> None:
        """`bounds` are the rows before each chunk."""
        vars(self).update(vars(inner))
        self._inner, self._bounds = inner, bounds

    def reader(self, spans: Sequence[Span], columns: Collection[str] | None, epoch: int) -> Reader:
        firsts = self._bounds[[span.chunk for span in spans]].tolist()
        return partial(_numbered, self._inner.reader(spans, columns, epoch), firsts)


def _numbered(read: Reader, firsts: list[int], tally: Tally) -> Iterator[tuple[int, Rows]]:
    reached = list(firsts)
    for index, rows in read(tally):
        positions = Dense(np.arange(reached[index], reached[index] + len(rows), dtype=np.int64))
        reached[index] += len(rows)
        yield index, rows.with_columns(rows.columns | {POSITIONS: positions})
