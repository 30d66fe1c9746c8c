"""Ragged rows as rows of one width."""

import math
import numbers
from collections.abc import Iterable, Sequence

import numpy as np

from feeds.columns.arrays import Arrays, as_arrays, innermost
from feeds.columns.base import Column, Dense
from feeds.columns.exact import exact_value, python_value
from feeds.columns.framed import Framed, FramedMask, Frames
from feeds.columns.nullable import reshaped
from feeds.columns.padded import Frame, Mask, Padded, lists_cut_to
from feeds.columns.ragged import Ragged
from feeds.columns.rows import Rows
from feeds.core.errors import DataError, RecipeError, one_of, whole_number
from feeds.core.schema import Field, Schema, column_names, field_named, require_unused, with_members
from feeds.order.arrays import Array
from feeds.stages.base import RowStage, Spec
from feeds.stages.naming import NamingStage

MAX_WIDTH = 1 << 26

Lengths = int | Sequence[int | None] | None


class Pad(NamingStage, RowStage):
    """Pads the first axis to `length`, or to the batch's longest, and adds `<column>_mask`.

    A row above `length` or `max_length` is an error, unless `truncate` says which end to cut. The
    width is rounded up to `multiple_of`. With `axes`, it pads those, the mask has those alone, and
    a length may be given for each.
    """

    def __init__(
        self,
        columns: str | Iterable[str],
        length: Lengths = None,
        *,
        value: float = 0,
        side: str = "right",
        truncate: str | None = None,
        multiple_of: int = 1,
        max_length: Lengths = None,
        axes: int | Sequence[int] | None = None,
    ) -> None:
        self._columns = column_names(columns, "pad")
        self._axes = None if axes is None else _axes(axes)
        count = len(self._axes or [0])
        self._lengths = _for_each_axis("pad's length", length, count)
        self._value = pad_value("pad", value)
        one_of("pad's side", side, ("right", "left"))
        one_of("pad's truncate", truncate, ("right", "left", None))
        most = _for_each_axis("pad's max_length", max_length, count)
        if any(map(all, zip(self._lengths, most, strict=True))):
            raise RecipeError("pad takes a length for every batch or a max_length, not both.")
        self._limits = tuple(a or b for a, b in zip(self._lengths, most, strict=True))
        if truncate and not any(self._limits):
            raise RecipeError("pad: truncate needs a length or a max_length to cut rows to.")
        self._side, self._truncate = side, truncate
        multiple_of = row_width("pad's multiple_of", multiple_of)
        self._frames = tuple(
            Frame(size and size + -size % multiple_of, multiple_of, pads_left=side == "left")
            for size in self._lengths
        )
        if math.prod(frame.width or 1 for frame in self._frames) > MAX_WIDTH:
            raise RecipeError(f"pad's lengths can come to at most {MAX_WIDTH:,} cells.")

    @property
    def pads_to_batch(self) -> bool:
        return None in self._lengths

    @property
    def named(self) -> tuple[str, ...]:
        return self._columns

    def spec(self, schema: Schema) -> Spec:
        names = with_members(schema, self._columns)
        require_unused(schema, [f"{name}_mask" for name in names], "pad")
        result = {}
        for name in names:
            field = sequence_field(schema, name, "pad", any_axis=bool(self._axes))
            exact_value(self._value, field.dtype, f"pad: column {name!r}")
            frames = self._frames_for(name, field)
            result[name] = field.reshaped(frames.shape)
            result[f"{name}_mask"] = Field("bool", tuple(frame.width for frame in frames.frames))
        made_from = {name + end: [name] for name in names for end in ("", "_mask")}
        return Spec(reads=names, writes=result, made_from=made_from)

    def apply(self, rows: Rows) -> Rows:
        columns = dict(rows.columns)
        pad = self._on_axes if self._axes else self._on_first_axis
        for name in filter(rows.columns.__contains__, with_members(rows.columns, self._columns)):
            fill = exact_value(self._value, rows[name].field.dtype, f"pad: column {name!r}")
            columns[name], columns[f"{name}_mask"] = pad(rows, name, fill)
        return rows.with_columns(columns)

    def _on_first_axis(self, rows: Rows, name: str, fill: np.generic) -> tuple[Column, Column]:
        lists, (frame,), (limit,) = as_ragged(rows[name], name, "pad"), self._frames, self._limits
        if limit and self._is_cut(lengths := lists.lengths(), limit, f"{name!r}{rows.where}"):
            lists = lists_cut_to(lists, lengths.clip(max=limit), at_start=self._truncate == "left")
        return Padded(lists, fill, frame), Mask(lists.lengths(), frame)

    def _on_axes(self, rows: Rows, name: str, fill: np.generic) -> tuple[Column, Column]:
        cells, shapes = _cells_and_shapes(rows[name], name, rows.where)
        frames = self._frames_for(name, rows[name].field)
        for axis, limit in zip(frames.axes, frames.limits, strict=True):
            self._is_cut(shapes[:, axis], limit, f"{name!r}{rows.where}, on axis {axis},")
        padded = Framed(shapes, frames, cells, fill)
        return padded, FramedMask.of(padded)

    def _frames_for(self, name: str, field: Field) -> Frames:
        given, shape = self._axes or (0,), list(field.shape)
        axes = [axis % len(shape) for axis in given if -len(shape) <= axis < len(shape)]
        if len(axes) < len(given) or axes != sorted(set(axes)):
            raise RecipeError(
                f"pad: axes={given} must be axes of a row, in rising order, but column {name!r} "
                f"holds {field}."
            )
        for axis, frame in zip(axes, self._frames, strict=True):
            shape[axis] = frame.width
        cuts_start = self._truncate == "left"
        return Frames(tuple(shape), tuple(axes), self._frames, self._limits, cuts_start, name)

    def _is_cut(self, lengths: Array, limit: int | None, subject: str) -> bool:
        """Whether a row is too long. That is an error without `truncate`."""
        if limit is None or (longest := int(lengths.max(initial=0))) <= limit:
            return False
        if not self._truncate:
            raise DataError(
                f"column {subject} has a row of length {longest}, above pad's limit of "
                f'{limit}. Raise it, or pass truncate="right" or "left".'
            )
        return True

    def __str__(self) -> str:
        size = self._lengths[0] or f"max_length={self._limits[0]}"
        if self._axes:
            size = f"{self._lengths}, max_length={self._limits}, axes={self._axes}"
        return (
            f"pad({list(self._columns)}, {size}, value={self._value!r}, "
            f"side={self._side!r}, truncate={self._truncate!r}, "
            f"multiple_of={self._frames[0].multiple_of})"
        )


def _axes(given: object) -> tuple[int, ...]:
    axes = tuple(given) if isinstance(given, list | tuple) else (given,)
    if not axes or not all(type(python_value(axis)) is int for axis in axes):
        raise RecipeError(f"pad's axes must be a whole number or several, not {given!r}.")
    return tuple(map(python_value, axes))


def _for_each_axis(what: str, given: object, count: int) -> tuple[int | None, ...]:
    lengths = given if isinstance(given, list | tuple) else [given] * count
    if len(lengths) != count:
        raise RecipeError(
            f"{what} must be a whole number, or one for each of axes=, not {given!r}."
        )
    return tuple(None if length is None else row_width(what, length) for length in lengths)


def _cells_and_shapes(column: Column, name: str, where: str) -> tuple[Ragged, Array]:
    """Each row's cells along one axis, and its shape."""
    if column.shaped_by_batch:
        raise RecipeError(f"pad: column {name!r} is already padded. Pad all its axes in one call.")
    column.check(name)
    plain = column if isinstance(column, Ragged) else column.expand()
    plain = plain if isinstance(plain, Arrays) else as_arrays(plain)
    if isinstance(plain, Arrays):
        shapes = plain.shapes
    elif None in plain.field.shape[1:]:
        raise DataError(
            f"pad: column {name!r}{where} has a row whose inner lists differ in length. Make each "
            "row one array in a map."
        )
    else:
        shapes = np.tile([size or 0 for size in plain.field.shape], (len(plain), 1))
        shapes[:, 0] = plain.lengths()
    cells = innermost(plain)
    if cells.field.shape:
        cells = Dense(cells.array().reshape(-1), cells.field.time)
    return Ragged.of_lengths(cells, shapes.prod(axis=1)), shapes


def row_width(what: str, value: object) -> int:
    if (width := whole_number(what, value)) > MAX_WIDTH:
        raise RecipeError(f"{what} can be at most {MAX_WIDTH:,}, not {width:,}.")
    return width


def pad_value(call: str, value: object) -> object:
    number = python_value(value)
    if not isinstance(number, numbers.Real):
        raise RecipeError(f"{call}'s value must be a number, not {value!r}.")
    return number


def sequence_field(schema: Schema, name: str, call: str, *, any_axis: bool = False) -> Field:
    """The field of a column whose rows are sequences of numbers, or of arrays of one shape."""
    field = field_named(schema, name, call)
    if field.is_text:
        raise RecipeError(f"{call}: column {name!r} holds {field}. Call tokenize first.")
    if not field.shape:
        raise RecipeError(
            f"{call}: column {name!r} holds one {field} a row, not a sequence. To make sequences "
            "of consecutive rows, use rolling."
        )
    if None in field.shape[1:] and not any_axis:
        raise RecipeError(
            f"{call}: column {name!r} is {field}, and only its first axis may vary. Store the "
            f"inner lists with a fixed size, or make each row an array in a map.{_hint(call)}"
        )
    return field


def as_ragged(column: Column, name: str, call: str) -> Ragged:
    """A column of sequences as lists, even if its type says that all are equally long."""
    if column.shaped_by_batch:
        raise RecipeError(f"{call}: column {name!r} is already padded. Leave that pad out.")
    if None in column.field.shape[1:]:  # a function's earlier rows may not have shown it
        raise DataError(
            f"{call}: column {name!r} has rows of {column.field}, and only its first axis may "
            f"vary. Give the other axes one size in a map.{_hint(call)}"
        )
    plain = column if isinstance(column, Ragged) else column.expand()
    if isinstance(plain, Ragged):
        return plain
    length, *cell = (size or 0 for size in plain.field.shape)
    items = reshaped(plain, (len(plain) * length, *cell))
    return Ragged.of_lengths(items, np.full(len(plain), length))


def _hint(call: str) -> str:
    return " Or name the axes to pad, with axes=." if call == "pad" else ""
