"""A sequence as the inputs and the targets of next-token prediction."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from feeds.columns.base import Column
from feeds.columns.rows import Rows
from feeds.columns.segments import Segments
from feeds.columns.shifted import (
    is_unpadded,
    shifted,
    shifted_field,
    target_mask,
    without_first,
    without_last,
)
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import Schema, column_names, field_named, require_unused
from feeds.stages.base import RowStage, Spec

COMPANIONS = ("_mask", "_segment", "_position")


class Shift(RowStage):
    """Replaces x by `x[:-1]` and `x[1:]`, and its `_mask`, `_segment` and `_position` likewise.

    The targets' mask is false where the input is padding, or belongs to another sequence.
    """

    def __init__(self, column: str, *, into: Sequence[str] = ("input", "target")) -> None:
        if not isinstance(column, str):
            raise RecipeError(f"shift takes one column's name, not {column!r}.")
        self._column, self._into = column, column_names(into, "shift's into")
        if len(self._into) != 2:
            raise RecipeError(f"shift's into names the inputs and the targets, not {into!r}.")

    def spec(self, schema: Schema) -> Spec:
        name = self._column
        field = field_named(schema, name, "shift")
        if not field.shape or field.shape[0] in (0, 1) or None in field.shape[1:]:
            raise RecipeError(
                f"shift needs sequences of at least 2 items, but column {name!r} is {field}. Make "
                "them with tokenize, pack or rolling."
            )
        fields = {"": field}
        for suffix in (suffix for suffix in COMPANIONS if name + suffix in schema):
            fields[suffix] = other = field_named(schema, name + suffix, "shift")
            if other.shape != field.shape[:1] or other.is_text:
                raise RecipeError(
                    f"shift: {name + suffix!r} is {other}, and so does not describe {name!r}, "
                    f"which is {field}. Rename it."
                )
        reads = [name + suffix for suffix in fields]
        made = [(side + s, shifted_field(f)) for s, f in fields.items() for side in self._into]
        require_unused(schema.keys() - set(reads), [new for new, _ in made], "shift")
        made_from = {side + suffix: [name + suffix] for suffix in fields for side in self._into}
        made_from[self._into[1] + "_mask"] = reads[1:]
        return Spec(reads=reads, writes=dict(made), drops=reads, made_from=made_from)

    def apply(self, rows: Rows) -> Rows:
        columns, (inputs, targets) = dict(rows.columns), self._into
        names = {suffix: self._column + suffix for suffix in ("", *COMPANIONS)}
        found = {suffix: columns.pop(name) for suffix, name in names.items() if name in columns}
        self._require_same_lengths(list(found.values()), rows.where)
        for suffix, column in found.items():
            columns[inputs + suffix] = shifted(column, without_last)
            columns[targets + suffix] = shifted(column, without_first)
        if (mask := found.get("_mask")) is not None:
            segments = found.get("_segment")
            if segments is None and isinstance(mask, Segments):  # select has left them out
                segments = replace(mask, shows="segment")
            columns[targets + "_mask"] = target_mask(mask, segments, found.get("_position"))
        return rows.with_columns(columns)

    def _require_same_lengths(self, columns: list[Column], where: str) -> None:
        if len(columns) < 2 or not columns[0].field.is_ragged:
            return
        first, *others = ((is_unpadded(column), column.lengths()) for column in columns)
        if any(other[0] != first[0] or not np.array_equal(other[1], first[1]) for other in others):
            raise DataError(
                f"column {self._column!r}{where} and its _mask, _segment or _position differ in "
                "length. Pad them together, or rename the one that does not describe it."
            )

    def __str__(self) -> str:
        return f"shift({self._column!r}, into={self._into})"
