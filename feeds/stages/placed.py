"""The contract of a stage that goes by where rows stand in storage order."""

from abc import abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import dataclass

import numpy as np

from feeds.columns.rows import Rows
from feeds.core.tally import Tally
from feeds.order.arrays import Array
from feeds.stages.base import Context, NativeStage


@dataclass(frozen=True, eq=False)
class Survey:
    """Where the chunks and the groups begin among all rows that reach a stage."""

    chunk_bounds: Array  # (chunks + 1,)
    group_bounds: Array  # (groups + 1,); one group if the stage has no group column
    check: int = 0  # of how users' functions chose the rows

    def groups_of(self, chunk: int) -> Array:
        """The bounds of the groups that have rows in the chunk."""
        start, stop = self.chunk_bounds[chunk : chunk + 2]
        first = np.searchsorted(self.group_bounds, start, "right") - 1
        return self.group_bounds[first : np.searchsorted(self.group_bounds, stop) + 1].copy()


@dataclass(frozen=True, kw_only=True, eq=False)
class Placement:
    """What a stage makes of each chunk. All arrays are (chunks,)."""

    counts: Array  # rows that come out
    borrowed: Array | None = None  # rows that it needs from the chunks that follow
    dropped: tuple[tuple[str, int], ...] = ()  # rows left out of every epoch, by reason


# Turns a chunk's rows, followed by the borrowed ones, into the stage's rows.
Cutter = Callable[[Iterator[Rows], Tally], Iterator[Rows]]


class PlacedStage(NativeStage):
    """Runs chunk by chunk before any shuffle, after the rows that reach it have been counted."""

    rows = "placed"

    @abstractmethod
    def place(self, survey: Survey) -> Placement: ...

    @abstractmethod
    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        """Small and picklable."""

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        raise AssertionError("the planner turns a placed stage into a source")
