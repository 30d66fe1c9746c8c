"""Named columns of one length: what sources yield and stages pass on."""

from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain

from feeds.columns.base import Column, Index, Permutation
from feeds.columns.fields import common_field, field_for_all, has_values, in_field
from feeds.columns.joining import concat as concat
from feeds.columns.joining import permute as permute
from feeds.core.errors import DataError
from feeds.core.schema import Field, Schema, with_members

POSITIONS = "\0positions"  # a column that rows carry from their source to `with_row_ids`


@dataclass(frozen=True, eq=False)
class Rows:
    columns: dict[str, Column]
    count: int  # apart from the columns, because a pass that only counts reads none
    origins: tuple[str, ...] = ()  # the files or arrays that the rows came from, for errors
    nesting: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # see Field

    def __len__(self) -> int:
        return self.count

    def __getitem__(self, name: str) -> Column:
        return self.columns[name]

    @property
    def schema(self) -> Schema:
        fields = {name: column.field for name, column in self.columns.items()}
        for name in filter(fields.__contains__, self.nesting):
            fields[name] = replace(fields[name], nesting=self.nesting[name])
        return fields

    @property
    def nbytes(self) -> int:
        return sum(column.nbytes for column in self.columns.values())

    @property
    def expanded_bytes(self) -> int:
        return sum(column.expanded_bytes for column in self.columns.values())

    @property
    def where(self) -> str:
        """The origins as a phrase to follow a column's name, or nothing."""
        more = f" or {len(self.origins) - 4} more" if len(self.origins) > 4 else ""
        return f" in {' or '.join(self.origins[:4])}{more}" if self.origins else ""

    def with_columns(self, columns: dict[str, Column]) -> "Rows":
        """As many rows from the same origins, with these columns and no others."""
        return Rows(columns, self.count, self.origins, self.nesting)

    def only(self, names: Collection[str]) -> "Rows":
        """Those of the named columns and structs that are there, and any `POSITIONS`."""
        names = {*names, POSITIONS} if POSITIONS in self.columns else names
        kept = {name: column for name, column in self.columns.items() if name in names}
        if len(kept) < len(names):
            members = set(with_members(self.columns, names))
            kept = {name: column for name, column in self.columns.items() if name in members}
        return self.with_columns(kept)

    def without(self, names: Collection[str]) -> "Rows":
        if self.columns.keys().isdisjoint(names):
            return self
        return self.with_columns({n: c for n, c in self.columns.items() if n not in names})

    def each(self, change: Callable[[Column], Column]) -> "Rows":
        return self.with_columns({name: change(c) for name, c in self.columns.items()})

    def take(self, index: Index) -> "Rows":
        count = len(range(self.count)[index] if isinstance(index, slice) else index)
        if isinstance(index, slice) and count == self.count:
            return self
        columns = {name: column.take(index) for name, column in self.columns.items()}
        return Rows(columns, count, self.origins, self.nesting)

    def slices(self, size: int) -> Iterator["Rows"]:
        return (self.take(slice(start, start + size)) for start in range(0, self.count, size))

    def slices_within(self, nbytes: int) -> Iterator["Rows"]:
        """Slices that expand to about that size."""
        return self.slices(max(nbytes * self.count // max(self.expanded_bytes, 1), 1))

    def compact(self) -> "Rows":
        return self.each(lambda column: column.compact())

    def expand(self) -> "Rows":
        """Plain columns, but for those whose shape only a batch can tell."""
        return self.each(lambda column: column if column.shaped_by_batch else column.expand())

    def check(self) -> None:
        for name, column in self.columns.items():
            column.check(name)


def concat_rows(parts: Sequence[Rows]) -> Rows:
    return parts[0] if len(parts) == 1 else joined_rows(parts, concat)


def permute_rows(parts: Sequence[Rows], order: Permutation) -> Rows:
    return joined_rows(parts, lambda columns: permute(columns, order))


class RowQueue:
    """Hands out the rows of a stream of pieces in any amounts."""

    def __init__(self, pieces: Iterable[Rows]) -> None:
        self._pieces = iter(pieces)
        self._piece: Rows | None = None
        self._used = 0

    def parts(self, count: int) -> Iterator[Rows]:
        """The next `count` rows, or as many as are left, as they were cut."""
        while count > 0:
            if self._piece is None:
                self._piece, self._used = next(self._pieces, None), 0
                if self._piece is None:
                    return
            part = self._piece.take(slice(self._used, self._used + count))
            count -= len(part)
            self._used += len(part)
            if self._used == len(self._piece):
                self._piece = None
            if len(part):
                yield part

    def pop(self, count: int) -> Rows | None:
        """The same in one piece; None if no row is left."""
        parts = list(self.parts(count))
        return concat_rows(parts) if parts else None


def peeked(pieces: Iterator[Rows], count: int) -> tuple[list[Rows], Iterator[Rows]]:
    """The pieces that hold the first `count` rows, and all the pieces."""
    first: list[Rows] = []
    while sum(map(len, first)) < count and (rows := next(pieces, None)) is not None:
        first.append(rows)
    return first, chain(iter(first), pieces)


def recut(pieces: Iterable[Rows], size: int) -> Iterator[Rows]:
    """The same rows in pieces of exactly `size`, the last one aside."""
    queue = RowQueue(pieces)
    while (rows := queue.pop(size)) is not None:
        yield rows


def regrouped(pieces: Iterable[Rows], most: int, size_of: Callable[[Rows], int]) -> Iterator[Rows]:
    """The same rows in as few pieces as keep each within about `most` bytes."""
    held: list[Rows] = []
    nbytes = 0
    for piece in filter(len, pieces):
        row_bytes = max(size_of(piece) // len(piece), 1)
        for rows in piece.slices(max(most // row_bytes, 1)):
            if held and nbytes + row_bytes * len(rows) > most:
                yield concat_rows(held)
                held, nbytes = [], 0
            held.append(rows)
            nbytes += row_bytes * len(rows)
    if held:
        yield concat_rows(held)


class SchemaCheck:
    """`require_same_schema` over a stream of rows. A column without values has no say."""

    def __init__(self) -> None:
        self._seen: Schema | None = None
        self._guessed: set[str] = set()

    def __call__(self, rows: Rows) -> None:
        fields = rows.schema
        if self._seen is None:
            self._seen = fields
            self._guessed = {name for name in fields if not has_values(rows[name])}
            return
        for name in fields.keys() & self._seen.keys():
            if name in self._guessed:
                self._seen[name] = fields[name]
                self._guessed -= {name} if has_values(rows[name]) else set()
            elif fields[name] != self._seen[name] and not has_values(rows[name]):
                fields[name] = self._seen[name]
        require_same_schema(self._seen, fields, rows.where)


def require_same_schema(first: Schema, other: Schema, where: str = "") -> None:
    """Rows of varying length may differ on further axes, as `concat_rows` can join those."""
    for name in first.keys() | other.keys():
        ours, its = first.get(name), other.get(name)
        if ours is None or its is None or not _agree(ours, its):
            raise _differing(name, ours, its, where)


def _agree(a: Field, b: Field) -> bool:
    if a.logical is not None and None not in (a.time, b.time) and a.time != b.time:
        return False
    return a == b or common_field(a, b) is not None


def _differing(name: str, a: Field | None, b: Field | None, where: str) -> DataError:
    ours, its = ("absent" if field is None else field.described for field in (a, b))
    return DataError(
        f"column {name!r}{where} is {ours} in some rows and {its} in others. Make your function "
        "return the same columns, dtypes and shapes on every call, or declare them with schema=; "
        "give rows of varying length as a list."
    )


def joined_rows(parts: Sequence[Rows], join: Callable[[list[Column]], Column]) -> Rows:
    parts = [part for part in parts if len(part)] or parts[:1]
    schema = parts[0].schema
    columns = {name: [parts[0][name]] for name in schema}
    differing = set()
    for part in parts[1:]:
        if part.columns.keys() != schema.keys():
            require_same_schema(schema, part.schema, part.where)
        for name, column in part.columns.items():
            columns[name].append(column)
            own, first = column.field, schema[name]
            if own is not first and (own != first or own.logical != first.logical):
                differing.add(name)
    for name in differing:
        columns[name] = _in_one_field(name, parts)
    return Rows(
        {name: join(same) for name, same in columns.items()},
        sum(map(len, parts)),
        tuple(dict.fromkeys(origin for part in parts for origin in part.origins)),
        parts[0].nesting,
    )


def _in_one_field(name: str, parts: Sequence[Rows]) -> list[Column]:
    first = parts[0][name].field
    field = field_for_all([part[name] for part in parts])
    fitted = [in_field(p[name], field, f"column {name!r}{p.where}") for p in parts if field]
    if not fitted or any(column is None for column in fitted):
        odd = next(part for part in parts if part[name].field.described != first.described)
        raise _differing(name, first, odd[name].field, odd.where)
    return [column for column in fitted if column is not None]
