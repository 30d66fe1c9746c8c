"""Windows over consecutive rows."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeds.columns.base import Column
from feeds.columns.rows import Rows, concat_rows
from feeds.columns.windows import Windows
from feeds.core.errors import RecipeError
from feeds.core.schema import Schema, field_named, require_unused, with_members
from feeds.core.tally import Tally
from feeds.core.warning import warn
from feeds.order import rolling
from feeds.order.arrays import Array
from feeds.stages.base import Spec
from feeds.stages.naming import NamingStage
from feeds.stages.placed import Cutter, PlacedStage, Placement, Survey
from feeds.stages.split import require_key


@dataclass(frozen=True, kw_only=True)
class Rolling(NamingStage, PlacedStage):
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

    @property
    def named(self) -> tuple[str, ...]:
        return self.columns

    def spec(self, schema: Schema) -> Spec:
        if self.by is not None:
            require_key(schema, self.by, "rolling")
        names = with_members(schema, self.columns)
        if self.by in names:
            raise RecipeError(f"rolling: {self.by!r} is both in the windows and their by column.")
        result, made_from = {}, {}
        for name in names:
            field = field_named(schema, name, "rolling")
            if field.is_text or field.is_ragged:
                raise RecipeError(
                    f"rolling needs numbers of one shape, but {name!r} is {field}. Tokenize or "
                    "pad it first; to cut sequences into rows of one length, use pack or slide."
                )
            result[name] = field.reshaped((self.size, *field.shape))
            made_from[name] = [name]
            if self.horizon:
                made_from[f"{name}_future"] = [name]
                require_unused(schema, [f"{name}_future"], "rolling")
                result[f"{name}_future"] = field.reshaped((self.horizon, *field.shape))
        return Spec(reads=names, writes=result, made_from=made_from)

    @property
    def description(self) -> str:
        return f"{self} of {list(self.columns)}"

    def place(self, survey: Survey) -> Placement:
        geometry = (survey.group_bounds, self.span, self.stride)
        before = rolling.windows_before(survey.chunk_bounds, *geometry)
        counts = np.diff(before)
        self._warn_of_short_series(np.diff(survey.group_bounds))
        borrowed = np.zeros_like(counts)
        last_starts = rolling.window_starts(before[1:][counts > 0] - 1, *geometry)
        borrowed[counts > 0] = last_starts + self.span - survey.chunk_bounds[1:][counts > 0]
        return Placement(
            counts=counts,
            borrowed=np.maximum(borrowed, 0),
            dropped=(("rolling", rolling.rows_in_no_window(*geometry)),),
        )

    def _warn_of_short_series(self, lengths: Array) -> None:
        if short := np.count_nonzero((lengths > 0) & (lengths < self.span)):
            warn(
                f"{self}: {short:,} of {len(lengths):,} series have fewer than the {self.span} "
                "rows that a window takes, and are left out. Make the window smaller, or filter "
                "them out first."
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
        names = set(with_members(rows.columns, self.columns))
        is_run = last - first + 1 == len(starts)
        for name, column in rows.columns.items():
            if name not in names:
                columns[name] = column.take(slice(first, last + 1) if is_run else starts)
                continue
            series = column.expand().compact()
            columns[name] = Windows(series, starts, self.size)
            if self.horizon:
                futures[f"{name}_future"] = Windows(series, starts + self.size, self.horizon)
        return Rows(columns | futures, len(starts), rows.origins, rows.nesting)

    def __str__(self) -> str:
        return f"rolling({self.size}, stride={self.stride}, by={self.by!r}, horizon={self.horizon})"
