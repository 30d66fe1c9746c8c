"""Windows over consecutive rows."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np

from feeds.columns.base import Column, Index
from feeds.columns.rows import RowQueue, Rows, concat_rows
from feeds.columns.windows import Windows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema, field_named, require_unused, with_members
from feeds.core.tally import Tally
from feeds.core.warning import warn
from feeds.order.arrays import Array
from feeds.order.rolling import Starts
from feeds.order.split import held_out_count
from feeds.stages.base import Spec
from feeds.stages.keys import names_text, require_key
from feeds.stages.naming import NamingStage
from feeds.stages.placed import Cutter, Locator, PlacedStage, Placement, Question, Survey
from feeds.stages.split import interleaved_error, last_rows_text
from feeds.stages.timing import Clock, Threshold

MANY_READS = 8  # of each row in an epoch
FEW_ROWS = 100_000  # are quick to read, however often


@dataclass(frozen=True, kw_only=True)
class WindowSide:
    """A side of a split that cuts each series at a row. Training windows end before that row.

    Test windows start at it or later; with `share_context`, only their futures must.
    """

    cut: Threshold | int | float  # a value, or the `test_size` of the last windows
    within: tuple[str, ...]
    share_context: bool
    is_test: bool

    def sides(self, starts: Starts, survey: Survey, size: int, span: int) -> tuple[Starts, Starts]:
        reach, bounds = size * self.share_context, survey.group_bounds
        if isinstance(self.cut, Threshold):
            cuts = survey.reached[self.cut]
        else:
            bounds = bounds if self.within else bounds[[0, -1]]
            before, cuts = starts.before(bounds), bounds[1:].copy()
            held = held_out_count(self.cut, np.diff(before))
            cuts[held > 0] = starts.at((before[1:] - held)[held > 0]) + reach
        return (
            starts.inside(bounds[:-1], cuts - span + 1),
            starts.inside(np.maximum(cuts - reach, bounds[:-1]), bounds[1:]),
        )

    def __str__(self) -> str:
        last = "" if isinstance(self.cut, Threshold) else f", {last_rows_text(self.within)}"
        shared = ", share_context=True" * self.share_context
        return f"train_test_split({self.cut}{last}{shared})[{int(self.is_test)}]"


@dataclass(frozen=True, kw_only=True)
class Rolling(NamingStage, PlacedStage):
    """A chunk makes the windows that start in it, and borrows the rows that they lack."""

    columns: tuple[str, ...]
    size: int
    stride: int
    by: tuple[str, ...]
    horizon: int
    clock: Clock | None = None
    sides: tuple[WindowSide, ...] = ()  # each splits what those before it have kept

    @property
    def span(self) -> int:
        return self.size + self.horizon

    @property
    def question(self) -> Question:
        cuts = (side.cut for side in self.sides)
        return Question(self.by, self.clock, tuple(c for c in cuts if isinstance(c, Threshold)))

    @property
    def overlap(self) -> int:
        return (self.span - 1) // self.stride

    @property
    def named(self) -> tuple[str, ...]:
        return self.columns

    def spec(self, schema: Schema) -> Spec:
        names = with_members(schema, self.columns)
        for key in self.by:
            require_key(schema, key, "rolling")
            if key in names:
                raise RecipeError(f"rolling: {key!r} is both in the windows and their by column.")
        if self.clock:
            self.clock.field_in(schema)
        for threshold in self.question.thresholds:
            threshold.value_in(schema)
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
        placement = self._placed(survey)[1]
        self._warn_of_short_series(survey)
        if survey.interleaving and placement.borrowed is not None:
            self._warn_of_interleaving(int(survey.chunk_bounds[-1]), int(placement.borrowed.sum()))
        return placement

    def _placed(self, survey: Survey) -> tuple[Starts, Placement]:
        if self not in survey.derived:
            starts, dropped = self._starts(survey)
            before = starts.before(bounds := survey.portion_bounds)
            counts = np.diff(before)
            borrowed = np.zeros_like(counts)
            ends = starts.at(before[1:][counts > 0] - 1) + self.span
            borrowed[counts > 0] = np.maximum(ends - bounds[1:][counts > 0], 0)
            placement = Placement(
                counts=survey.by_chunk(counts), borrowed=borrowed, dropped=tuple(dropped.items())
            )
            survey.derived[self] = starts, placement
        found: tuple[Starts, Placement] = survey.derived[self]
        return found

    def _starts(self, survey: Survey) -> tuple[Starts, Counter[str]]:
        starts = Starts.of(_unbroken(survey), self.span, self.stride)
        dropped = Counter(rolling=int(survey.chunk_bounds[-1]) - starts.rows_covered(self.span))
        for side in self.sides:
            if survey.interleaving and not (side.within or isinstance(side.cut, Threshold)):
                raise interleaved_error(str(side), self.by)
            train, test = side.sides(starts, survey, self.size, self.span)
            if len(starts) and not (len(train) and len(test)):
                hint = ", or pass share_context=True" * bool(
                    self.horizon and not side.share_context
                )
                raise DataError(
                    f"{side} leaves {len(train):,} of {len(starts):,} windows for training and "
                    f"{len(test):,} for testing. Move the cut or make the window smaller{hint}."
                )
            dropped["split"] += len(train if side.is_test else test)
            dropped["split_gap"] += len(starts) - len(train) - len(test)
            starts = test if side.is_test else train
        return starts, dropped

    def _warn_of_short_series(self, survey: Survey) -> None:
        lengths = np.diff(_unbroken(survey))
        if short := np.count_nonzero((lengths > 0) & (lengths < self.span)):
            what, remedy = "series", "filter them out first"
            if len(survey.gaps):
                what, remedy = "stretches between gaps in time", "check every= and by="
            warn(
                f"{self._call}: {short:,} of {len(lengths):,} {what} have fewer than the "
                f"{self.span} rows that a window takes, and are left out. Make the window smaller, "
                f"or {remedy}."
            )

    def _warn_of_interleaving(self, rows: int, borrowed: int) -> None:
        if not self.clock:
            warn(
                f"{self._call}: the series are not stored one after another, so each one's rows "
                "are joined in storage order. Pass time= to have that order checked."
            )
        if rows > FEW_ROWS and (reads := 1 + borrowed // rows) >= MANY_READS:
            warn(
                f"{self._call}: a chunk holds so few steps of each series that an epoch reads each "
                f"row {reads:,} times or more. Store longer periods in a row group, or sort the "
                f"data by {names_text(self.by)} and then by time."
            )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        starts, placement = self._placed(survey)
        if not (mixed := survey.interleaving):
            start, stop = survey.chunk_bounds[chunk : chunk + 2].tolist()
            return partial(self._cut, starts.near(start, stop), start, stop)
        assert placement.borrowed is not None
        portions = np.sort(mixed.of_chunk(chunk))
        own = starts.inside(mixed.bounds[portions], mixed.bounds[portions + 1])
        lenders = mixed.lenders(chunk, placement.borrowed)
        return partial(self._gather, own, [survey.locator(c, self.by) for c in [chunk, *lenders]])

    def _cut(
        self, own: Starts, start: int, stop: int, pieces: Iterator[Rows], tally: Tally
    ) -> Iterator[Rows]:
        held: list[Rows] = []  # the rows from `start` on
        count = 0
        for piece in pieces:
            held.append(piece)
            count += len(piece)
            whole_until = min(start + count - self.span + 1, stop)
            if whole_until <= start:
                continue
            rows = concat_rows(held)
            numbers = np.arange(*own.before(np.array([start, whole_until])))
            if len(numbers):
                yield self._windows(rows, own.at(numbers) - start)
            held = [rows.take(slice(whole_until - start, None))]
            start, count = whole_until, len(held[0])

    def _gather(
        self, own: Starts, locators: list[Locator], pieces: Iterator[Rows], tally: Tally
    ) -> Iterator[Rows]:
        """Puts the rows that its windows hold in the order of their positions."""
        queue, parts, found = RowQueue(pieces), [], []
        for locator in locators:
            rows = concat_rows(list(queue.parts(len(locator))))
            positions = locator.positions(rows)
            used = np.flatnonzero(own.before(positions + 1) > own.before(positions + 1 - self.span))
            parts.append(rows.take(used))
            found.append(positions[used])
        order = np.argsort(positions := np.concatenate(found), kind="stable")
        starts = np.searchsorted(positions[order], own.at(np.arange(len(own))))
        yield self._windows(concat_rows(parts).take(order), starts)

    def _windows(self, rows: Rows, starts: Array) -> Rows:
        columns: dict[str, Column] = {}
        futures: dict[str, Column] = {}
        first, last = int(starts[0]), int(starts[-1])
        names = set(with_members(rows.columns, self.columns))
        firsts: Index = slice(first, last + 1) if last - first + 1 == len(starts) else starts
        for name, column in rows.columns.items():
            if name not in names:
                columns[name] = column.take(firsts)
                continue
            series = column.expand().compact()
            columns[name] = Windows(series, starts, self.size)
            if self.horizon:
                futures[f"{name}_future"] = Windows(series, starts + self.size, self.horizon)
        return Rows(columns | futures, len(starts), rows.origins, rows.nesting)

    @property
    def _call(self) -> str:
        clock = f", {self.clock}" if self.clock else ""
        by = names_text(self.by)
        return f"rolling({self.size}, stride={self.stride}, by={by}, horizon={self.horizon}{clock})"

    def __str__(self) -> str:
        return ".".join([self._call, *map(str, self.sides)])


def _unbroken(survey: Survey) -> Array:
    """The bounds that no window crosses."""
    return np.union1d(survey.group_bounds, survey.gaps) if len(survey.gaps) else survey.group_bounds
