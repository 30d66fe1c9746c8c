"""Sequences joined into rows of one length."""

import math
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.exact import exact_value
from feeds.columns.padded import Frame, Padded
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows, concat, concat_rows
from feeds.columns.segments import Segments
from feeds.core.errors import DataError, RecipeError, one_of
from feeds.core.schema import Field, Schema
from feeds.order.arrays import Array, offsets_of
from feeds.order.bins import rows_of_sequences
from feeds.stages.base import Context, NativeStage, Spec
from feeds.stages.pad import as_ragged, pad_value, row_width, sequence_field

# A stretch is the sequences that are packed together. Saved states rely on its size.
STRETCH_CELLS = 1 << 22
MIN_STRETCH_ROWS = 64


class Pack(NativeStage):
    """Joins a pool's sequences into rows of `length`; without `split`, each stays whole."""

    rows = "joined"

    def __init__(self, column: str, length: int, *, split: bool = True, value: float = 0) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"pack takes one column's name, not {column!r}.")
        one_of("pack's split", split, (True, False))
        self._column, self._split = column, bool(split)
        self._length = row_width("pack's length", length)
        self._value = pad_value("pack", value)

    def spec(self, schema: Schema) -> Spec:
        name, width = self._column, self._length
        field = sequence_field(schema, name, "pack")
        self._fill(field)
        if f"{name}_mask" in schema:
            raise RecipeError(
                f"pack: {name + '_mask'!r} shows that {name!r} is already padded, and its padding "
                "would be packed as tokens. Leave out the pad, or else the mask."
            )
        writes = {
            name: field.reshaped((width, *field.shape[1:])),
            f"{name}_mask": Field("bool", (width,)),
            f"{name}_segment": Field("int64", (width,)),
            f"{name}_position": Field("int64", (width,)),
        }
        return Spec(reads=[name], writes=writes, drops=schema)

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        stretches = self._stretches(self._sequences(pieces, context))
        return self._cut_anywhere(stretches) if self._split else map(self._kept_whole, stretches)

    def _sequences(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        """The column as lists, none of them empty."""
        name = self._column
        for piece in pieces:
            is_plain = isinstance(piece[name], Ragged)
            for rows in [piece] if is_plain else piece.slices(context.calls.most_rows):
                lists = as_ragged(rows[name], name, "pack")
                lists.warn_of_nulls(name)
                rows, lengths = rows.with_columns({name: lists}), lists.lengths()
                if not self._split and lengths.max(initial=0) > self._length:
                    raise DataError(
                        f"column {name!r}{rows.where} has a row of length {lengths.max()}, above "
                        f"pack's length of {self._length}. Raise the length, or pass split=True."
                    )
                context.tally.note("pack", lengths)
                filled = np.flatnonzero(lengths)
                context.tally.drop("empty_sequence", len(rows) - len(filled))
                if len(filled):
                    yield rows if len(filled) == len(rows) else rows.take(filled)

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
        rest: Column | None = None  # the tokens that did not fill a row
        ends = np.zeros(0, np.int64)  # of the sequences in it
        origins: tuple[str, ...] = ()
        for rows in stretches:
            lists, origins = as_ragged(rows[self._column], self._column, "pack"), rows.origins
            ends = np.append(ends, (0 if rest is None else len(rest)) + np.cumsum(lists.lengths()))
            tokens = lists.flat() if rest is None else concat([rest, lists.flat()])
            if full := len(tokens) // self._length * self._length:
                yield self._cut(tokens.take(slice(full)), ends[ends < full], origins)
            rest = tokens.take(slice(full, None)) if full < len(tokens) else None
            ends = ends[ends > full] - full
        if rest is not None:
            yield self._cut(rest, ends, origins)

    def _cut(self, tokens: Column, ends: Array, origins: tuple[str, ...]) -> Rows:
        borders = np.append(np.arange(0, len(tokens), self._length), len(tokens))
        cuts = np.sort(np.concatenate([borders, ends]), kind="stable")
        cuts = cuts[np.diff(cuts, prepend=-1) > 0]
        sizes = Ragged(Dense(np.diff(cuts)), np.searchsorted(cuts, borders))
        return self._packed(Ragged(tokens, borders), sizes, origins)

    def _kept_whole(self, rows: Rows) -> Rows:
        lists = as_ragged(rows[self._column], self._column, "pack")
        places = rows_of_sequences(lists.lengths(), self._length)
        lists = lists.take(np.argsort(places, kind="stable"))
        sizes = Ragged.of_lengths(Dense(lists.lengths()), np.bincount(places))
        borders = offsets_of(lists.lengths())[sizes.offsets]
        return self._packed(Ragged(lists.flat(), borders), sizes, rows.origins)

    def _packed(self, lists: Ragged, sizes: Ragged, origins: tuple[str, ...]) -> Rows:
        name, width = self._column, self._length
        columns: dict[str, Column] = {
            name: Padded(lists, self._fill(lists.field), Frame(width)),
            f"{name}_mask": Segments(sizes, width, "mask"),
            f"{name}_segment": Segments(sizes, width, "segment"),
            f"{name}_position": Segments(sizes, width, "position"),
        }
        return Rows(columns, len(lists), origins)

    def _fill(self, field: Field) -> np.generic:
        return exact_value(self._value, field.dtype, f"pack: column {self._column!r}")

    def __str__(self) -> str:
        return f"pack({self._column!r}, {self._length}, split={self._split})"
