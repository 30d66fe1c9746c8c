"""The two sides of a train/test split: random rows, random groups, or the last rows."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa

from feeds.columns.base import Column
from feeds.columns.rows import Rows
from feeds.columns.text import Text, text_buffers
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema, field_named, is_float
from feeds.core.tally import Tally
from feeds.order import split
from feeds.order.arrays import Array, ranges
from feeds.stages.base import UNTOUCHED, Context, NativeStage, Spec
from feeds.stages.placed import Cutter, PlacedStage, Placement, Survey


@dataclass(frozen=True, kw_only=True)
class _Side(NativeStage):
    test_size: int | float  # rows, or a share
    is_test: bool

    def spec(self, schema: Schema) -> Spec:
        if self.group_column:
            require_key(schema, self.group_column, "train_test_split")
        return UNTOUCHED

    @property
    def varies_by_epoch(self) -> bool:
        return False  # its seed serves all epochs

    def _held_out(self, rows: Array) -> Array:
        if isinstance(self.test_size, int):
            return np.minimum(rows, self.test_size)
        return np.floor(rows * self.test_size + 0.5).astype(np.int64)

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
        return int(survey.chunk_bounds[-1]), int(self._held_out(survey.chunk_bounds[-1:])[0])

    def _mask(self, total: int, held_out: int, start: int, stop: int) -> Array:
        mask = split.held_out_mask(start, stop, total, held_out, self.seed)
        return mask if self.is_test else ~mask

    def __str__(self) -> str:
        return self._text(f"seed={self.seed}")


@dataclass(frozen=True, kw_only=True)
class LastRowsSplit(_Side, PlacedStage):
    """Holds out the last rows of each group. The `gap` rows before them go to neither side."""

    within: str | None
    gap: int

    @property
    def group_column(self) -> str | None:
        return self.within

    def place(self, survey: Survey) -> Placement:
        total = int(survey.chunk_bounds[-1])
        sides = [self._ranges(survey.group_bounds, is_test) for is_test in (False, True)]
        train, test = (int((stops - starts).sum()) for starts, stops in sides)
        self._require_both_sides(total, train, test)
        return Placement(
            counts=np.diff(split.rows_in_ranges_before(survey.chunk_bounds, *sides[self.is_test])),
            dropped=(
                ("split", train if self.is_test else test),
                ("split_gap", total - train - test),
            ),
        )

    def cutter(self, survey: Survey, chunk: int) -> Cutter:
        mask = partial(_in_ranges, *self._ranges(survey.groups_of(chunk), self.is_test))
        return partial(_masked, mask, int(survey.chunk_bounds[chunk]))

    def _ranges(self, groups: Array, is_test: bool) -> tuple[Array, Array]:
        cuts = groups[1:] - self._held_out(np.diff(groups))
        if is_test:
            return cuts, groups[1:]
        return groups[:-1], np.maximum(cuts - self.gap * (cuts < groups[1:]), groups[:-1])

    def __str__(self) -> str:
        return self._text("shuffle=False" + (f", within={self.within!r}" if self.within else ""))


@dataclass(frozen=True, kw_only=True)
class GroupSplit(_Side):
    """Sends each value of `by` to one side, by its hash: the same side in any data set."""

    by: str
    seed: int

    rows = "fewer"

    @property
    def group_column(self) -> str:
        return self.by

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


def require_key(schema: Schema, name: str, call: str) -> None:
    if (field := field_named(schema, name, call)).shape:
        raise RecipeError(f"{call} groups by one value a row, but {name!r} is {field}.")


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
