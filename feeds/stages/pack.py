"""Sequences joined into rows of one length."""

import math
from collections.abc import Collection, Iterable, Iterator, Mapping
from itertools import pairwise
from typing import Any

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.exact import exact_value
from feeds.columns.padded import Frame, Padded, lists_cut_to
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows, concat_rows
from feeds.columns.segments import Segments
from feeds.core.errors import DataError, RecipeError, one_of
from feeds.core.schema import (
    Field,
    Schema,
    by_member,
    column_names,
    field_named,
    nested_shape,
    require_unused,
    with_members,
)
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of
from feeds.order.bins import rows_of_sequences
from feeds.stages.base import Context, NativeStage, Spec
from feeds.stages.pad import as_ragged, pad_value, row_width, sequence_field

# A stretch is the sequences that are packed together. Saved states rely on its size.
STRETCH_CELLS = 1 << 22
MIN_STRETCH_ROWS = 64


class Pack(NativeStage):
    """Joins sequences into rows of `length`; without `split`, each stays whole.

    The first column decides the rows. The others are as long as it is, and are cut where it is.
    """

    rows = "joined"

    def __init__(
        self,
        columns: Any,
        length: Any,
        *,
        split: bool = True,
        value: float | Mapping[str, float] = 0,
        too_long: str = "raise",
        keep: str | Iterable[str] | None = None,
    ) -> None:
        self._columns = column_names(columns, "pack")
        self._column = self._columns[0]
        self._keep = () if keep is None else column_names(keep, "pack's keep")
        one_of("pack's split", split, (True, False))
        one_of("pack's too_long", too_long, ("raise", "truncate", "drop"))
        self._split, self._too_long = bool(split), too_long
        self._length = row_width("pack's length", length)
        given = value if isinstance(value, Mapping) else dict.fromkeys(self._columns, value)
        self._values = {name: pad_value("pack", number) for name, number in given.items()}
        if strays := [name for name in given if name not in self._columns]:
            raise RecipeError(f"pack's value names {strays[0]!r}, which is not one of its columns.")
        is_said = isinstance(value, Mapping) and "labels" in value
        if "labels" in self._columns[1:] and not is_said and given.get("labels") != -100:
            warn(
                f"pack pads 'labels' with {given.get('labels', 0)}, which a loss takes for a real "
                'label. Pass value={"labels": -100}, or name the value that you want there.'
            )

    def spec(self, schema: Schema) -> Spec:
        first, width, writes = self._column, self._length, {}
        sequence_field(schema, first, "pack")
        for name in with_members(schema, self._columns):
            field = sequence_field(schema, name, "pack")
            self._fill(name, field)
            if f"{name}_mask" in schema:
                raise RecipeError(
                    f"pack: {name + '_mask'!r} shows that {name!r} is already padded, and its "
                    "padding would be packed as tokens. Leave out the pad, or else the mask."
                )
            writes[name] = field.reshaped((width, *field.shape[1:]))
        added = {
            f"{first}_mask": Field("bool", (width,)),
            f"{first}_segment": Field("int64", (width,)),
            f"{first}_position": Field("int64", (width,)),
        }
        kept = with_members(schema, self._keep)
        require_unused(writes, [*added, *kept], "pack")
        reads = [*writes, *kept]
        writes |= added
        for name in kept:
            field = field_named(schema, name, "pack's keep")
            writes[name] = field.reshaped(nested_shape((None, *field.shape)))
        made_from = {name: [name] if name in reads else [first] for name in writes}
        return Spec(reads=reads, writes=writes, drops=schema, made_from=made_from)

    def chosen_by(self, schema: Schema) -> Collection[str]:
        return [self._column]

    @property
    def joined_length(self) -> int:
        return self._length

    @property
    def cuts_in_order(self) -> tuple[tuple[str, ...], int] | None:
        is_plain = self._split and self._too_long == "raise"
        return (tuple(self._columns), self._length) if is_plain else None

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        stretches = self._stretches(self._sequences(pieces, context))
        return self._cut_anywhere(stretches) if self._split else map(self._kept_whole, stretches)

    def _sequences(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        """The packed columns as lists that are not empty or too long, beside the kept ones."""
        for piece in pieces:
            is_plain = all(
                isinstance(c, Ragged) for c in piece.only(self._columns).columns.values()
            )
            for rows in [piece] if is_plain else piece.slices(context.calls.most_rows):
                lists = self._lists(rows)
                lengths = self._common_lengths(lists, rows.where)
                context.tally.note("pack", lengths)
                is_used = lengths > 0
                context.tally.drop("empty_sequence", len(rows) - is_used.sum())
                if (is_long := lengths > self._length).any():
                    if self._too_long == "truncate":
                        cut = np.minimum(lengths, self._length)
                        lists = {n: lists_cut_to(c, cut, at_start=False) for n, c in lists.items()}
                    elif self._too_long == "drop":
                        context.tally.drop("too_long", is_long.sum())
                        is_used &= ~is_long
                    elif not self._split:
                        raise DataError(
                            f"column {self._column!r}{rows.where} has a row of length "
                            f"{lengths.max()}, above pack's length of {self._length}. Raise the "
                            'length, or pass split=True, too_long="truncate" or too_long="drop".'
                        )
                rows = rows.with_columns({**lists, **self._kept(rows).columns})
                if is_used.any():
                    yield rows if is_used.all() else rows.take(np.flatnonzero(is_used))

    def _lists(self, rows: Rows) -> dict[str, Ragged]:
        """Those of the packed columns that something uses."""
        names = filter(rows.columns.__contains__, with_members(rows.columns, self._columns))
        return {name: as_ragged(rows[name], name, "pack") for name in names}

    def _kept(self, rows: Rows) -> Rows:
        kept = rows.only(self._keep)
        for name, column in kept.columns.items():
            if column.shaped_by_batch:
                raise RecipeError(f"pack cannot keep {name!r}, which is shaped by its batch.")
        return kept

    def _common_lengths(self, lists: Mapping[str, Ragged], where: str) -> Array:
        lengths = lists[self._column].lengths()
        for name, column in lists.items():
            column.warn_of_nulls(name)
            if len(odd := np.flatnonzero((own := column.lengths()) != lengths)):
                raise DataError(
                    f"pack: a row{where} has {lengths[odd[0]]} items in {self._column!r} and "
                    f"{own[odd[0]]} in {name!r}. Columns that are packed together must be equally "
                    "long; for one value a sequence, use keep=."
                )
        return lengths

    def _stretches(self, pieces: Iterator[Rows]) -> Iterator[Rows]:
        """The sequences that start within the same few million cells, wherever pieces end."""
        held: list[Rows] = []
        tokens = current = 0
        for rows in pieces:
            column = rows[self._column]
            cells = max(math.prod(size or 1 for size in column.field.shape), 1)
            size = max(STRETCH_CELLS // cells, MIN_STRETCH_ROWS * self._length)
            offsets = tokens + offsets_of(column.lengths())
            numbers, tokens = offsets[:-1] // size, int(offsets[-1])
            firsts = np.flatnonzero(np.diff(numbers, prepend=-1)).tolist()
            for start, stop in pairwise([*firsts, len(rows)]):
                if numbers[start] != current:
                    yield concat_rows(held)
                    held, current = [], int(numbers[start])
                held.append(rows.take(slice(start, stop)))
        if held:
            yield concat_rows(held)

    def _cut_anywhere(self, stretches: Iterator[Rows]) -> Iterator[Rows]:
        rest: list[Rows] = []  # the tokens that did not fill a row
        owners: list[Rows] = []  # the kept columns of the sequences in it
        ends = np.zeros(0, np.int64)  # of those sequences
        for rows in stretches:
            ends = np.append(ends, sum(map(len, rest)) + np.cumsum(rows[self._column].lengths()))
            tokens = concat_rows([*rest, self._tokens(rows)])
            tokens = Rows(tokens.columns, len(tokens), rows.origins)
            kept = concat_rows([*owners, Rows(self._kept(rows).columns, len(rows))])
            if full := len(tokens) // self._length * self._length:
                yield self._cut(tokens.take(slice(full)), ends, kept)
            rest = [tokens.take(slice(full, None))] if full < len(tokens) else []
            owners = [kept.take(slice(np.searchsorted(ends, full, "right"), None))] if rest else []
            ends = ends[ends > full] - full
        if rest:
            yield self._cut(rest[0], ends, owners[0])

    def _cut(self, tokens: Rows, ends: Array, kept: Rows) -> Rows:
        borders = np.append(np.arange(0, len(tokens), self._length), len(tokens))
        cuts = np.sort(np.concatenate([borders, ends[ends < len(tokens)]]), kind="stable")
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        sizes = Ragged(Dense(np.diff(cuts)), np.searchsorted(cuts, borders))
        if kept.columns:
            kept = kept.take(np.searchsorted(ends, cuts[:-1], "right"))
        return self._packed(tokens, borders, sizes, kept)

    def _kept_whole(self, rows: Rows) -> Rows:
        places = rows_of_sequences(rows[self._column].lengths(), self._length)
        rows = rows.take(np.argsort(places, kind="stable"))
        lengths = rows[self._column].lengths()
        sizes = Ragged.of_lengths(Dense(lengths), np.bincount(places))
        borders = offsets_of(lengths)[sizes.offsets]
        return self._packed(self._tokens(rows), borders, sizes, self._kept(rows))

    def _tokens(self, rows: Rows) -> Rows:
        """A row for each item of the packed columns."""
        flat = {name: lists.flat() for name, lists in self._lists(rows).items()}
        return Rows(flat, len(flat[self._column]), rows.origins)

    def _packed(self, tokens: Rows, borders: Array, sizes: Ragged, kept: Rows) -> Rows:
        """`sizes` has the lengths of each row's segments, and `kept` a row for each segment."""
        first, frame = self._column, Frame(self._length)
        columns: dict[str, Column] = {
            name: Padded(Ragged(items, borders), self._fill(name, items.field), frame)
            for name, items in tokens.columns.items()
        }
        columns[f"{first}_mask"] = Segments(sizes, self._length, "mask")
        columns[f"{first}_segment"] = Segments(sizes, self._length, "segment")
        columns[f"{first}_position"] = Segments(sizes, self._length, "position")
        columns |= {name: Ragged(c.expand(), sizes.offsets) for name, c in kept.columns.items()}
        return Rows(columns, len(sizes), tokens.origins)

    def _fill(self, name: str, field: Field) -> np.generic:
        value = by_member([name], self._values).get(name, 0)
        return exact_value(value, field.dtype, f"pack: column {name!r}")

    def __str__(self) -> str:
        """Without `keep`, which changes no row: adding it leaves a state valid."""
        columns = list(self._columns) if self._columns[1:] else self._column
        too_long = "" if self._too_long == "raise" else f", too_long={self._too_long!r}"
        return f"pack({columns!r}, {self._length}, split={self._split}{too_long})"
