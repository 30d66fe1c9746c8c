"""Windows over consecutive rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeds.columns.base import Column
from feeds.columns.rows import Rows, concat_rows
from feeds.columns.windows import Windows
from feeds.core.errors import RecipeError
from feeds.core.schema import Field, Schema, field_named, require_unused
from feeds.core.tally import Tally
from feeds.order import rolling
from feeds.order.arrays import Array
from feeds.stages.base import Spec
from feeds.stages.placed import Cutter, PlacedStage, Placement, Survey
from feeds.stages.split import require_key


@dataclass(frozen=True, kw_only=True)
class Rolling(PlacedStage):
    """A chunk makes the windows that start in it."""

    columns: tuple[str, ...]
    size: int
    stride: int
    by: str | None
    horizon: int

    @property
    def span(self) -> int:
        return self.size + self.horizon

    @property
    def group_column(self) -> str | None:
        return self.by

    @property
    def overlap(self) -> int:
        return (self.span - 1) // self.stride

    def spec(self, schema: Schema) -> Spec:
        if self.by is not None:
            require_key(schema, self.by, "rolling")
        if self.by in self.columns:
            raise RecipeError(f"rolling: {self.by!r} is both in the windows and their by column.")
        result, made_from = {}, {}
        for name in self.columns:
            field = field_named(schema, name, "rolling")
            if field.is_text or field.is_ragged:
                raise RecipeError(
                    f"rolling needs numbers of one shape, but {name!r} is {field}. Tokenize or "
                    "pad it first; to cut sequences into rows of one length, use pack or slide."
                )
            result[name] = Field(field.dtype, (self.size, *field.shape))
            made_from[name] = [name]
            if self.horizon:
                made_from[f"{name}_future"] = [name]
                require_unused(schema, [f"{name}_future"], "rolling")
                result[f"{name}_future"] = Field(field.dtype, (self.horizon, *field.shape))
        return Spec(reads=self.columns, writes=result, made_from=made_from)

    @property
    def description(self) -> str:
        return f"{self} of {list(self.columns)}"

    def place(self, survey: Survey) -> Placement:
        geometry = (survey.group_bounds, self.span, self.stride)
        before = rolling.windows_before(survey.chunk_bounds, *geometry)
        counts = np.diff(before)
        borrowed = np.zeros_like(counts)
        last_starts = rolling.window_starts(before[1:][counts > 0] - 1, *geometry)
        borrowed[counts > 0] = last_starts + self.span - survey.chunk_bounds[1:][counts > 0]
        return Placement(
            counts=counts,
            borrowed=np.maximum(borrowed, 0),
            dropped=(("rolling", rolling.rows_in_no_window(*geometry)),),
        )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        start, stop = survey.chunk_bounds[chunk : chunk + 2].tolist()
        return partial(self._cut, survey.groups_of(chunk), start, stop)

    def _cut(
        self, groups: Array, start: int, stop: int, pieces: Iterator[Rows], tally: Tally
    ) -> Iterator[Rows]:
        geometry = (groups, self.span, self.stride)
        held: list[Rows] = []  # the rows from `start` on
        count = 0
        for piece in pieces:
            held.append(piece)
            count += len(piece)
            whole_until = min(start + count - self.span + 1, stop)
            if whole_until <= start:
                continue
            rows = concat_rows(held)
            numbers = np.arange(*rolling.windows_before(np.array([start, whole_until]), *geometry))
            if len(numbers):
                yield self._windows(rows, rolling.window_starts(numbers, *geometry) - start)
            held = [rows.take(slice(whole_until - start, None))]
            start, count = whole_until, len(held[0])

    def _windows(self, rows: Rows, starts: Array) -> Rows:
        columns: dict[str, Column] = {}
        futures: dict[str, Column] = {}
        first, last = int(starts[0]), int(starts[-1])
        is_run = last - first + 1 == len(starts)
        for name, column in rows.columns.items():
            if name not in self.columns:
                columns[name] = column.take(slice(first, last + 1) if is_run else starts)
                continue
            series = column.expand().compact()
            columns[name] = Windows(series, starts, self.size)
            if self.horizon:
                futures[f"{name}_future"] = Windows(series, starts + self.size, self.horizon)
        return Rows(columns | futures, len(starts), rows.origins)

    def __str__(self) -> str:
        return f"rolling({self.size}, stride={self.stride}, by={self.by!r}, horizon={self.horizon})"
