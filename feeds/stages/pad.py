"""Ragged rows as rows of one width."""

import numbers
from collections.abc import Iterable

import numpy as np

from feeds.columns.base import Column
from feeds.columns.exact import exact_value, python_value
from feeds.columns.nullable import reshaped
from feeds.columns.padded import Frame, Mask, Padded, lists_cut_to
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError, one_of, whole_number
from feeds.core.schema import Field, Schema, column_names, field_named, require_unused, with_members
from feeds.stages.base import RowStage, Spec
from feeds.stages.naming import NamingStage

MAX_WIDTH = 1 << 26


class Pad(NamingStage, RowStage):
    """Pads the first axis to `length`, or to the batch's longest, and adds `<column>_mask`.

    A row above `length` or `max_length` is an error, unless `truncate` says which end to cut. The
    width is rounded up to `multiple_of`.
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        length: int | None = None,
        *,
        value: float = 0,
        side: str = "right",
        truncate: str | None = None,
        multiple_of: int = 1,
        max_length: int | None = None,
    ) -> None:
        self._columns = column_names(columns, "pad")
        self._length = None if length is None else row_width("pad's length", length)
        self._value = pad_value("pad", value)
        one_of("pad's side", side, ("right", "left"))
        one_of("pad's truncate", truncate, ("right", "left", None))
        if length is not None and max_length is not None:
            raise RecipeError("pad takes a length for every batch or a max_length, not both.")
        self._limit = self._length
        if max_length is not None:
            self._limit = row_width("pad's max_length", max_length)
        if truncate and self._limit is None:
            raise RecipeError("pad: truncate needs a length or a max_length to cut rows to.")
        self._side, self._truncate = side, truncate
        multiple_of = row_width("pad's multiple_of", multiple_of)
        width = self._length and self._length + -self._length % multiple_of
        self._frame = Frame(width, multiple_of, pads_left=side == "left")

    @property
    def pads_to_batch(self) -> bool:
        return self._length is None

    @property
    def named(self) -> tuple[str, ...]:
        return self._columns

    def spec(self, schema: Schema) -> Spec:
        names = with_members(schema, self._columns)
        require_unused(schema, [f"{name}_mask" for name in names], "pad")
        result = {}
        for name in names:
            field = sequence_field(schema, name, "pad")
            exact_value(self._value, field.dtype, f"pad: column {name!r}")
            result[name] = field.reshaped((self._frame.width, *field.shape[1:]))
            result[f"{name}_mask"] = Field("bool", (self._frame.width,))
        made_from = {name + end: [name] for name in names for end in ("", "_mask")}
        return Spec(reads=names, writes=result, made_from=made_from)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        for name in filter(rows.columns.__contains__, with_members(rows.columns, self._columns)):
            lists = self._fitted(as_ragged(rows[name], name, "pad"), f"{name!r}{rows.where}")
            fill = exact_value(self._value, lists.field.dtype, f"pad: column {name!r}")
            columns[name] = Padded(lists, fill, self._frame)
            columns[f"{name}_mask"] = Mask(lists.lengths(), self._frame)
        return rows.with_columns(columns)

    def _fitted(self, lists: Ragged, subject: str) -> Ragged:
        lengths = lists.lengths()
        if self._limit is None or (longest := int(lengths.max(initial=0))) <= self._limit:
            return lists
        if not self._truncate:
            raise DataError(
                f"column {subject} has a row of length {longest}, above pad's limit of "
                f'{self._limit}. Raise it, or pass truncate="right" or "left".'
            )
        kept = np.minimum(lengths, self._limit)
        return lists_cut_to(lists, kept, at_start=self._truncate == "left")

    def __str__(self) -> str:
        size = self._length or f"max_length={self._limit}"
        return (
            f"pad({list(self._columns)}, {size}, value={self._value!r}, "
            f"side={self._side!r}, truncate={self._truncate!r}, "
            f"multiple_of={self._frame.multiple_of})"
        )


def row_width(what: str, value: object) -> int:
    if (width := whole_number(what, value)) > MAX_WIDTH:
        raise RecipeError(f"{what} can be at most {MAX_WIDTH:,}, not {width:,}.")
    return width


def pad_value(call: str, value: object) -> object:
    number = python_value(value)
    if not isinstance(number, numbers.Real):
        raise RecipeError(f"{call}'s value must be a number, not {value!r}.")
    return number


def sequence_field(schema: Schema, name: str, call: str) -> Field:
    """The field of a column whose rows are sequences of numbers, or of arrays of one shape."""
    field = field_named(schema, name, call)
    if field.is_text:
        raise RecipeError(f"{call}: column {name!r} holds {field}. Call tokenize first.")
    if not field.shape:
        raise RecipeError(
            f"{call}: column {name!r} holds one {field} a row, not a sequence. To make sequences "
            "of consecutive rows, use rolling."
        )
    if None in field.shape[1:]:
        raise RecipeError(
            f"{call}: column {name!r} is {field}, and only its first axis may vary. Store the "
            "inner lists with a fixed size, or make each row an array in a map."
        )
    return field


def as_ragged(column: Column, name: str, call: str) -> Ragged:
    """A column of sequences as lists, even if its type says that all are equally long."""
    if column.shaped_by_batch:
        raise RecipeError(f"{call}: column {name!r} is already padded. Leave that pad out.")
    if None in column.field.shape[1:]:  # a function's earlier rows may not have shown it
        raise DataError(
            f"{call}: column {name!r} has rows of {column.field}, and only its first axis may "
            "vary. Give the other axes one size in a map."
        )
    plain = column if isinstance(column, Ragged) else column.expand()
    if isinstance(plain, Ragged):
        return plain
    length, *cell = (size or 0 for size in plain.field.shape)
    items = reshaped(plain, (len(plain) * length, *cell))
    return Ragged.of_lengths(items, np.full(len(plain), length))
