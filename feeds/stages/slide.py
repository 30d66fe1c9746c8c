"""A sliding window over the axes of each row."""

from collections.abc import Iterable, Iterator

import numpy as np

from feeds.columns.base import Column, Dense
from feeds.columns.rows import Rows, concat_rows
from feeds.core.errors import DataError, RecipeError
from feeds.core.schema import (
    Field,
    Schema,
    column_names,
    field_named,
    fixed_bytes,
    require_unused,
    with_members,
)
from feeds.core.tally import Tally
from feeds.core.warning import warn
from feeds.order.arrays import Array, offsets_of
from feeds.order.windows import FILLED_EDGES, piece_counts, piece_ends, piece_origins
from feeds.stages.base import Context, RowStage, Spec
from feeds.stages.naming import NamingStage
from feeds.windows import sliding
from feeds.windows.cutting import Wholes, piece_field
from feeds.windows.sliding import ORIGIN, SlidingWindow

OUTPUT_BYTES = 8 << 20  # of places and repeated values, made at a time
SHARED_ROW_BYTES = 128  # a repeated row above this size is held once


class Slide(NamingStage, RowStage):
    """Cuts each row into the window's pieces, repeats other columns, and adds `window_origin`.

    One column has the window's axes. The others may lack whole ones, or have further ones.
    """

    rows = "any"

    def __init__(self, columns: str | Iterable[str], window: SlidingWindow) -> None:
        self._columns = column_names(columns, "slide")
        self._window = sliding.require_window(window, "slide")
        self._rules = sliding.rules_of(window)
        self._cut_axes = sliding.cut_axes(window)

    @property
    def overlap(self) -> int | None:
        return None if any(rule.may_overlap for rule in self._rules) else 0

    @property
    def named(self) -> tuple[str, ...]:
        return self._columns

    def spec(self, schema: Schema) -> Spec:
        require_unused(schema, [ORIGIN], "slide")
        names, result = with_members(schema, self._columns), {}
        for name in names:
            field, subject = field_named(schema, name, "slide"), f"slide: column {name!r}"
            if field.is_text:
                raise RecipeError(f"{subject} holds {field}, not numbers. Tokenize it first.")
            own = self._window_for(field)
            sliding.check_fit(own, field.shape, f"slide: a row of {name!r}")
            result[name] = piece_field(own, field, subject)
        if all(len(schema[name].shape) != len(self._rules) for name in names):
            sliding.check_fit(self._window, schema[names[0]].shape, f"slide: a row of {names[0]!r}")
        for lengths in self._cut_lengths(schema):
            if len(lengths) > 1:
                raise RecipeError(_unequal({name: schema[name].shape for name in names}))
        return Spec(
            reads=names,
            writes=result | {ORIGIN: Field("int64", (len(self._rules),))},
            made_from={name: [name] for name in names} | {ORIGIN: []},
        )

    def chosen_by(self, schema: Schema) -> list[str]:
        return [with_members(schema, self._columns)[0]]  # the others are as long

    @property
    def description(self) -> str:
        return f"{self} of {list(self._columns)}"

    def rows_per_row(self, schema: Schema | None) -> int | None:
        count = 1
        for axis, lengths in zip(self._cut_axes, self._cut_lengths(schema or {}), strict=True):
            if not lengths:
                return None
            count *= int(self._rules[axis].counts(np.array(lengths.pop())))
        return count

    def apply(self, rows: Rows) -> Rows:
        return concat_rows(list(self._cut(rows, Tally())))

    def run(self, pieces: Iterator[Rows], context: Context) -> Iterator[Rows]:
        for rows in pieces:
            yield from self._cut(rows, context.tally)

    def __str__(self) -> str:
        return f"slide({sliding.placement(self._window)})"

    def _window_for(self, field: Field) -> SlidingWindow:
        return sliding.for_rank(self._window, len(field.shape))

    def _cut_lengths(self, schema: Schema) -> list[set[int]]:
        """For each axis that is cut, the lengths that the columns are known to have."""
        found: list[set[int]] = [set() for _ in self._cut_axes]
        for name in with_members(schema, self._columns) if schema else ():
            field = schema[name]
            for lengths, axis in zip(found, sliding.cut_axes(self._window_for(field)), strict=True):
                lengths.update([] if (length := field.shape[axis]) is None else [length])
        return found

    def _cut(self, rows: Rows, tally: Tally) -> Iterator[Rows]:
        """At least one part, if only an empty one."""
        names = with_members(rows.columns, self._columns)
        wholes = {name: _wholes(rows, name) for name in names if name in rows.columns}
        shapes = {name: whole.shapes for name, whole in wholes.items()}
        windows = {name: self._window_for(rows[name].field) for name in wholes}
        first = self._common_shapes(shapes, windows, rows.where)
        counts = piece_counts(self._rules, first).prod(axis=1)
        tally.note("slide", counts)
        if small := int(np.count_nonzero(counts == 0)):
            tally.drop("slide", small)
            warn(
                f"{self}: some rows of {names[0]!r} are too small for one piece, and are left out. "
                'Give the window edge="constant" to fill them up, or filter them out first.'
            )
        if self._window.edge in FILLED_EDGES:
            wholes = {name: _filled(whole, counts, windows[name]) for name, whole in wholes.items()}
        fields = {name: piece_field(windows[name], rows[name].field, name) for name in wholes}
        others = {name: _repeatable(c) for name, c in rows.columns.items() if name not in wholes}
        copied = sum(c.nbytes for name, c in others.items() if c is rows[name]) // max(len(rows), 1)
        step = max(OUTPUT_BYTES // (copied + 32 * len(self._rules)), 1)
        bounds = offsets_of(counts)
        for start in range(0, max(bounds[-1], 1), step):
            numbers = np.arange(start, min(start + step, bounds[-1]))
            owners = np.searchsorted(bounds, numbers, side="right") - 1
            origins = piece_origins(self._rules, first[owners], numbers - bounds[owners])
            made = {name: column.take(owners) for name, column in others.items()}
            for name, whole in wholes.items():
                own = windows[name]
                starts = sliding.own_origins(origins, self._window, own)
                ends = piece_ends(sliding.rules_of(own), shapes[name][owners], starts)
                kept = sliding.kept_axes(own)
                made[name] = whole.pieces(owners, starts, ends, kept, fields[name].shape)
            columns = {name: made[name] for name in rows.columns} | {ORIGIN: Dense(origins)}
            yield Rows(columns, len(numbers), rows.origins, rows.nesting)

    def _common_shapes(
        self, shapes: dict[str, Array], windows: dict[str, SlidingWindow], where: str
    ) -> Array:
        """On the window's axes: the lengths of all columns where it cuts, and elsewhere 1."""
        cuts = {name: one[:, sliding.cut_axes(windows[name])] for name, one in shapes.items()}
        name, first = next(iter(cuts.items()))
        for other in cuts.values():
            if (odd := np.flatnonzero((other != first).any(axis=1))).size:
                found = {name: tuple(each[odd[0]].tolist()) for name, each in shapes.items()}
                raise DataError(_unequal(found, where))
        common = np.ones((len(first), len(self._rules)), np.int64)
        common[:, self._cut_axes] = first
        if self._window.edge == "nopad" and (small := (common < self._window.size).any(1)).any():
            subject = f"slide: a row of {name!r}{where}"
            raise DataError(
                sliding.too_small(windows[name], shapes[name][small][0].tolist(), subject)
            )
        return common


def _filled(wholes: Wholes, counts: Array, window: SlidingWindow) -> Wholes:
    rules, shapes, ends = sliding.rules_of(window), wholes.shapes[counts > 0], wholes.shapes.copy()
    lasts = piece_origins(rules, shapes, counts[counts > 0] - 1)
    ends[counts > 0] = piece_ends(rules, shapes, lasts)
    return wholes.filled_to(ends, window)


def _wholes(rows: Rows, name: str) -> Wholes:
    if rows[name].shaped_by_batch:
        raise RecipeError(
            f"slide: column {name!r} is padded to its batch, so its length is not known yet. Slide "
            "first, or give pad a length."
        )
    return Wholes.of(rows[name], f"slide: column {name!r}{rows.where}")


def _repeatable(column: Column) -> Column:
    """The same rows, in a form that repeats large ones without copying them."""
    field = column.field
    if not isinstance(column, Dense) or fixed_bytes(field) <= SHARED_ROW_BYTES:
        return column
    wholes = Wholes.of(column, "")
    every, axes = np.arange(len(column)), list(range(len(field.shape)))
    return wholes.pieces(every, np.zeros_like(wholes.shapes), wholes.shapes, axes, field.shape)


def _unequal(shapes: dict[str, tuple[int | None, ...]], where: str = "") -> str:
    return (
        f"slide: columns that are cut together must be equally long on the axes that are cut, but "
        f"a row{where} has the shapes {shapes}. Resize them in a map first."
    )
