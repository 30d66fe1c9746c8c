"""The two sides of a train/test split: random rows, random groups, the last rows, or by value."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column
from feeds.columns.rows import Rows, concat_rows
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError
from feeds.core.schema import Schema, is_float
from feeds.core.tally import Tally
from feeds.order import split
from feeds.order.arrays import Array, ranges
from feeds.stages.base import UNTOUCHED, Context, NativeStage, Spec
from feeds.stages.keys import names_text, require_key
from feeds.stages.placed import Cutter, Locator, PlacedStage, Placement, Question, Survey
from feeds.stages.timing import Threshold


@dataclass(frozen=True, kw_only=True)
class _Side(NativeStage):
    test_size: int | float  # rows, or a share
    is_test: bool

    def spec(self, schema: Schema) -> Spec:
        return UNTOUCHED

    @property
    def varies_by_epoch(self) -> bool:
        return False  # its seed serves all epochs

    def _require_both_sides(self, total: int, train: int, test: int) -> None:
        if total and not (train and test):
            raise DataError(
                f"{self} leaves {train} of {total} rows for training and {test} for testing. "
                "Change test_size."
            )

    def _text(self, arguments: str) -> str:
        return f"train_test_split({self.test_size}, {arguments})[{int(self.is_test)}]"


@dataclass(frozen=True, kw_only=True)
class RandomSplit(_Side, PlacedStage):
    seed: int

    def place(self, survey: Survey) -> Placement:
        total, held_out = self._sizes(survey)
        self._require_both_sides(total, total - held_out, held_out)
        test = np.diff(split.held_out_before(survey.chunk_bounds, total, held_out, self.seed))
        return Placement(
            counts=test if self.is_test else np.diff(survey.chunk_bounds) - test,
            dropped=(("split", total - held_out if self.is_test else held_out),),
        )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        mask = partial(self._mask, *self._sizes(survey))
        return partial(_masked, mask, int(survey.chunk_bounds[chunk]))

    def _sizes(self, survey: Survey) -> tuple[int, int]:
        total = survey.chunk_bounds[-1:]
        return int(total[0]), int(split.held_out_count(self.test_size, total)[0])

    def _mask(self, total: int, held_out: int, start: int, stop: int) -> Array:
        mask = split.held_out_mask(start, stop, total, held_out, self.seed)
        return mask if self.is_test else ~mask

    def __str__(self) -> str:
        return self._text(f"seed={self.seed}")


@dataclass(frozen=True, kw_only=True)
class LastRowsSplit(_Side, PlacedStage):
    """Holds out the last rows of each group. The `gap` rows before them go to neither side."""

    within: tuple[str, ...]
    gap: int

    @property
    def question(self) -> Question:
        return Question(self.within)

    def spec(self, schema: Schema) -> Spec:
        for name in self.within:
            require_key(schema, name, "train_test_split")
        return UNTOUCHED

    def check_interleaved(self, by: tuple[str, ...]) -> None:
        if self.gap and set(self.within) != set(by):
            raise interleaved_error(str(self), by)

    def place(self, survey: Survey) -> Placement:
        total, groups = int(survey.chunk_bounds[-1]), survey.group_bounds
        sides = [self._ranges(groups[:-1], groups[1:], is_test) for is_test in (False, True)]
        train, test = (int((stops - starts).sum()) for starts, stops in sides)
        self._require_both_sides(total, train, test)
        before = split.rows_in_ranges_before(survey.portion_bounds, *sides[self.is_test])
        return Placement(
            counts=survey.by_chunk(np.diff(before)),
            dropped=(
                ("split", train if self.is_test else test),
                ("split_gap", total - train - test),
            ),
        )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        bounds, groups = survey.group_bounds, survey.groups_of(chunk)
        kept = self._ranges(bounds[groups], bounds[groups + 1], self.is_test)
        if survey.interleaving:
            return partial(_located_in_ranges, survey.locator(chunk, self.within), *kept)
        return partial(_masked, partial(_in_ranges, *kept), int(survey.chunk_bounds[chunk]))

    def _ranges(self, starts: Array, stops: Array, is_test: bool) -> tuple[Array, Array]:
        cuts = stops - split.held_out_count(self.test_size, stops - starts)
        if is_test:
            return cuts, stops
        return starts, np.maximum(cuts - self.gap * (cuts < stops), starts)

    def __str__(self) -> str:
        return self._text(last_rows_text(self.within))


@dataclass(frozen=True, kw_only=True)
class GroupSplit(_Side):
    """Sends each value of `by` to one side, by its hash: the same side in any data set."""

    by: str
    seed: int

    rows = "fewer"

    @property
    def group_column(self) -> str:
        return self.by

    def spec(self, schema: Schema) -> Spec:
        require_key(schema, self.by, "train_test_split")
        return UNTOUCHED

    def chosen_by(self, schema: Schema) -> list[str]:
        return [self.by]

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for rows in pieces:
            rows[self.by].check(self.by)
            mask = split.held_out_groups(_keys(rows[self.by]), self.test_size, self.seed)
            kept = rows.take(np.flatnonzero(mask == self.is_test))
            context.tally.note(str(self), mask)
            context.tally.drop("split", len(rows) - len(kept))
            yield kept

    def __str__(self) -> str:
        return self._text(f"seed={self.seed}, by={self.by!r}")


@dataclass(frozen=True, kw_only=True)
class ValueSplit(NativeStage):
    """Holds out the rows that have reached a value."""

    at: Threshold
    is_test: bool

    rows = "fewer"

    def spec(self, schema: Schema) -> Spec:
        self.at.value_in(schema)
        return UNTOUCHED

    def chosen_by(self, schema: Schema) -> list[str]:
        return [self.at.column]

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for rows in pieces:
            kept = self.at.is_reached(rows) == self.is_test
            context.tally.note(str(self), kept)
            context.tally.drop("split", len(rows) - int(kept.sum()))
            yield rows if kept.all() else rows.take(np.flatnonzero(kept))

    def __str__(self) -> str:
        return f"train_test_split({self.at})[{int(self.is_test)}]"


def last_rows_text(within: tuple[str, ...]) -> str:
    return "shuffle=False" + (f", within={names_text(within)}" if within else "")


def interleaved_error(call: str, by: tuple[str, ...]) -> DataError:
    return DataError(
        f"{call}: the series are not stored one after another, so no one place parts their "
        f"windows. Pass within={names_text(by)}, or cut by a value with at=."
    )


def _located_in_ranges(
    locator: Locator, starts: Array, stops: Array, pieces: Iterator[Rows], tally: Tally
) -> Iterator[Rows]:
    rows = concat_rows(list(pieces))
    positions = locator.positions(rows)
    following = np.searchsorted(stops, positions, "right")
    yield rows.take(np.flatnonzero(np.append(starts, positions.max() + 1)[following] <= positions))


def _masked(
    mask: Callable[[int, int], Array], start: int, pieces: Iterator[Rows], tally: Tally
) -> Iterator[Rows]:
    for rows in pieces:
        kept = mask(start, start + len(rows))
        yield rows if kept.all() else rows.take(np.flatnonzero(kept))
        start += len(rows)


def _in_ranges(starts: Array, stops: Array, start: int, stop: int) -> Array:
    return np.diff(split.rows_in_ranges_before(np.arange(start, stop + 1), starts, stops)) > 0


def _keys(column: Column) -> Array:
    """A uint64 for each row that depends on its value alone, and not on the width of its type."""
    if not isinstance(column, Text):
        values = column.array()
        if not is_float(values.dtype):
            return values.astype(np.uint64)
        canonical = np.where(np.isnan(values), np.nan, values.astype(np.float64) + 0.0)
        return canonical.view(np.uint64)
    encoded = column.values.cast(pa.large_binary()).fill_null(b"").dictionary_encode()
    letters, ends = text_buffers(encoded.dictionary)
    places = ranges(np.ones(len(ends) - 1, np.int64), np.diff(ends))
    sums = np.zeros(len(letters) + 1, np.uint64)
    np.cumsum(split.mixed((places * 256 + letters).astype(np.uint64)), out=sums[1:])
    keys: Array = np.diff(sums[ends])[encoded.indices.to_numpy()]
    return keys
