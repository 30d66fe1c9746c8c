"""The contract of a stage that goes by where rows stand in storage order."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from feeds.columns.rows import Rows
from feeds.core.errors import DataError
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.order.arrays import Array, ranges
from feeds.order.grouping import Groups
from feeds.stages.base import Context, NativeStage
from feeds.stages.keys import key_codes, keys_of
from feeds.stages.timing import Clock, Threshold


@dataclass(frozen=True)
class Question:
    """What a survey is to find out, besides the rows in each chunk."""

    by: tuple[str, ...] = ()
    clock: Clock | None = None
    thresholds: tuple[Threshold, ...] = ()

    @property
    def columns(self) -> list[str]:
        others = (one.column for one in (self.clock, *self.thresholds) if one)
        return list(dict.fromkeys([*self.by, *others]))


@dataclass(frozen=True, eq=False)
class Interleaving:
    """Where series lie that are not stored one after another.

    A portion is the rows of one series in one chunk. Portions stand in the order of positions.
    """

    bounds: Array  # (portions + 1,)
    chunks: Array  # (portions,)
    portions: Groups  # those of each chunk, in the order in which their series first come in it

    def of_chunk(self, chunk: int) -> Array:
        return self.portions.chunks[slice(*self.portions.bounds[chunk : chunk + 2])]

    def lenders(self, chunk: int, borrowed: Array) -> list[int]:
        """The chunks that hold the rows which this one's portions borrow."""
        own = self.of_chunk(chunk)
        ends = np.searchsorted(self.bounds, self.bounds[own + 1] + borrowed[own])
        found: list[int] = np.unique(self.chunks[ranges(own + 1, ends - own - 1)]).tolist()
        return found


@dataclass(frozen=True, eq=False)
class Survey:
    """Where the chunks and the series begin among all rows that reach a stage.

    A row's position is its place once the series are put one after another, each in storage order.
    Without an `interleaving`, that is where it is stored.
    """

    chunk_bounds: Array  # (chunks + 1,), in storage order
    group_bounds: Array  # (series + 1,); one series if no column tells them apart
    check: int = 0  # of how users' functions chose the rows
    gaps: Array = field(default_factory=lambda: np.zeros(0, np.int64))  # the rows after them
    reached: dict[Threshold, Array] = field(default_factory=dict)  # (series,): the first such row
    interleaving: Interleaving | None = None
    derived: dict[Any, Any] = field(default_factory=dict)  # by stage: what all its cutters need

    @property
    def portion_bounds(self) -> Array:
        """Without an interleaving, a chunk counts as one portion."""
        return self.interleaving.bounds if self.interleaving else self.chunk_bounds

    def by_chunk(self, of_portions: Array) -> Array:
        return self.interleaving.portions.sums(of_portions) if self.interleaving else of_portions

    def groups_of(self, chunk: int) -> Array:
        """The numbers of the series that have rows in the chunk, ascending."""
        if mixed := self.interleaving:
            starts = np.sort(mixed.bounds[mixed.of_chunk(chunk)])
            return np.searchsorted(self.group_bounds, starts, "right") - 1
        start, stop = self.chunk_bounds[chunk : chunk + 2]
        first = np.searchsorted(self.group_bounds, start, "right") - 1
        return np.arange(first, np.searchsorted(self.group_bounds, stop))

    def locator(self, chunk: int, by: tuple[str, ...]) -> "Locator":
        assert self.interleaving
        bounds, own = self.interleaving.bounds, self.interleaving.of_chunk(chunk)
        return Locator(by, bounds[own], bounds[own + 1] - bounds[own])


@dataclass(frozen=True, eq=False)
class Locator:
    """Tells a task the positions of the rows in a chunk of interleaved series."""

    by: tuple[str, ...]
    starts: Array  # (its portions,)
    lengths: Array

    def __len__(self) -> int:
        return int(self.lengths.sum())

    def positions(self, rows: Rows) -> Array:
        codes = key_codes(keys_of(rows, self.by), len(rows))
        if not np.array_equal(np.bincount(codes), self.lengths):
            raise DataError(
                f"A second pass gave other values of {list(self.by)}{rows.where} than the first. "
                "A function must give the same series for the same input."
            )
        positions = np.empty(len(rows), np.int64)
        positions[np.argsort(codes, kind="stable")] = ranges(self.starts, self.lengths)
        return positions


@dataclass(frozen=True, kw_only=True, eq=False)
class Placement:
    """What a stage makes of each chunk."""

    counts: Array  # (chunks,): rows that come out
    borrowed: Array | None = None  # (portions,): rows that it needs from the positions that follow
    dropped: tuple[tuple[str, int], ...] = ()  # rows left out of every epoch, by reason


# Turns a chunk's rows, followed by the borrowed ones, into the stage's rows. Of interleaved
# series, it gets the whole of each chunk that lends any.
Cutter = Callable[[Iterator[Rows], Tally], Iterator[Rows]]


class PlacedStage(NativeStage):
    """Runs chunk by chunk before any shuffle, after the rows that reach it have been counted."""

    rows = "placed"

    @property
    def question(self) -> Question:
        return Question()

    @property
    def group_column(self) -> str | None:
        return next(iter(self.question.columns), None)

    @property
    def goes_by_values(self) -> bool:
        """States follow one `group_column` by themselves, and any others through `chosen_by`."""
        return len(self.question.columns) > 1

    def chosen_by(self, schema: Schema) -> list[str]:
        return self.question.columns if self.goes_by_values else []

    def check_interleaved(self, by: tuple[str, ...]) -> None:
        """Called if its rows are windows of which only those with equal `by` are in order."""

    @abstractmethod
    def place(self, survey: Survey) -> Placement: ...

    @abstractmethod
    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        """Small and picklable."""

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        raise AssertionError("the planner turns a placed stage into a source")
