"""The first rows of each epoch."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeds.columns.rows import RowQueue, Rows
from feeds.core.schema import Schema
from feeds.core.tally import Tally
from feeds.stages.base import UNTOUCHED, Context, Spec
from feeds.stages.placed import Cutter, PlacedStage, Placement, Survey


@dataclass(frozen=True, kw_only=True)
class Take(PlacedStage):
    """Where the order varies by pool or epoch, the planner gives each pool a quota instead."""

    count: int
    by_quota: bool
    ordinal: int

    @property
    def rows(self) -> str:  # type: ignore[override]
        return "first" if self.by_quota else "placed"

    @property
    def rows_needed(self) -> int:
        return self.count

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    def place(self, survey: Survey) -> Placement:
        return Placement(
            counts=np.diff(np.minimum(survey.chunk_bounds, self.count)),
            dropped=(("take", max(int(survey.chunk_bounds[-1]) - self.count, 0)),),
        )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        return partial(_first_rows, self.count - int(survey.chunk_bounds[chunk]))

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for rows in RowQueue(pieces).parts(context.quota[self.ordinal]):
            context.quota[self.ordinal] -= len(rows)
            yield rows

    def __str__(self) -> str:
        return f"take({self.count})"


def _first_rows(count: int, pieces: Iterator[Rows], tally: Tally) -> Iterator[Rows]:
    return RowQueue(pieces).parts(count)
