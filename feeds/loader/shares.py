"""This rank's part of each slab."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from feeds.columns.base import Permutation
from feeds.columns.rows import Rows, permute_rows, require_same_schema
from feeds.core.errors import DataError, StateError
from feeds.core.schema import Schema
from feeds.order.arrays import Array, offsets_of, ranges
from feeds.order.cursor import Cursor
from feeds.order.dealing import Seating, units_of_rank_before
from feeds.runtime.server import Slab
from feeds.tasks.slabs import Block, Header, Key


@dataclass(frozen=True, kw_only=True, eq=False)
class Share:
    """A slab, placed in its epoch, with the units of one rank at hand."""

    header: Header
    slab: Slab
    seating: Seating
    rank: int
    first_unit: int
    first_row: int

    @property
    def end_unit(self) -> int:
        return self.first_unit + self.header.units

    @property
    def block(self) -> Block:
        return self.slab(self._seat // self.seating.width)

    def rows_before(self, units: Array) -> Array:
        """The slab's rows, over all ranks, before each of these units of the epoch."""
        inside: Array = np.clip(units - self.first_unit, 0, self.header.units)
        return inside if self.header.sizes is None else offsets_of(self.header.sizes)[inside]

    def own_rows_before(self, units: Array) -> Array:
        """The same, of this rank's rows."""
        inside = np.clip(units - self.first_unit, 0, self.header.units)
        own: Array = units_of_rank_before(inside, self._seat, self.seating.ranks)
        if self.header.sizes is None:
            return own
        return offsets_of(self.header.sizes[self._seat :: self.seating.ranks])[own]

    @cached_property
    def own_rows(self) -> Rows:
        units = self.seating.units_of_class(self._seat)
        if self.header.sizes is None or self.seating.ranks == 1:
            return self.block.rows.take(units)
        in_block = self.seating.units_of_block(self.header.units, self._seat // self.seating.width)
        sizes = self.header.sizes[in_block]
        return self.block.rows.take(ranges(offsets_of(sizes)[:-1][units], sizes[units]))

    @cached_property
    def expanded_bytes(self) -> int:
        """Of this rank's rows."""
        return self.own_rows.expanded_bytes

    def all_rows(self, start: int) -> Rows:
        """Every rank's rows, from row `start` of the slab on. It fetches all the blocks."""
        parts, places = [], []
        for number in range(self.seating.blocks):
            rows = self.header.rows_of_units(self.seating.units_of_block(self.header.units, number))
            skipped = int(np.searchsorted(rows, start))
            if skipped < len(rows):
                parts.append(self.slab(number).rows.take(slice(skipped, None)))
                places.append(rows[skipped:] - start)
        return permute_rows(parts, Permutation(np.concatenate(places)))

    @property
    def _seat(self) -> int:
        return self.seating.class_of(self.rank, self.first_unit)


def shares(
    next_slab: Callable[[Key], Slab], cursor: Cursor, seating: Seating, rank: int
) -> Iterator[Share]:
    """Every slab from the cursor's on, through all later epochs, with its block fetched."""
    key, used = Key(cursor.epoch, cursor.pool, 0), cursor.used
    unit = row = cursor.row - cursor.used
    offset, is_first = 0, True
    schema: Schema = {}
    while True:
        slab = next_slab(key)
        header = slab(seating.class_of(rank, unit) // seating.width).header
        _check(header, key, offset, used)
        share = Share(
            header=header, slab=slab, seating=seating, rank=rank, first_unit=unit, first_row=row
        )
        if used <= header.offset or used < header.offset + header.rows:
            if is_first and header.sizes is not None:
                share = _rest_of_batches(share, used - header.offset)
            is_first = False
            rows = share.block.rows
            if header.rows:
                schema = schema or rows.schema
                require_same_schema(schema, rows.schema, rows.where)
            yield share
        unit, row = share.end_unit, row + header.rows
        key, offset = header.next_key, 0 if header.ends_pool else offset + header.rows
        if header.ends_pool:
            used = 0
        if header.ends_epoch:
            unit = row = 0


def _check(header: Header, key: Key, offset: int, used: int) -> None:
    if header.error:
        raise header.error
    if (header.key, header.offset) != (key, offset):
        raise DataError(
            f"Pool {key.pool} was read twice, with different results. A feed's functions must give "
            "the same rows for the same input; for random choices, use random_map."
        )
    if header.ends_pool and used and used >= header.offset + header.rows:
        raise StateError(
            f"The state points at row {used} of a pool that has {header.offset + header.rows}. "
            "If a filter's code has changed, call reset() to start the epoch again."
        )


def _rest_of_batches(share: Share, used: int) -> Share:
    """Bucketed batches are dealt from the cursor on, which may lie inside one of them."""
    header = share.header
    assert header.sizes is not None
    if not used:
        return replace(share, first_unit=0)
    sizes = np.diff(np.maximum(offsets_of(header.sizes), used))
    header = replace(
        header, offset=header.offset + used, rows=header.rows - used, sizes=sizes[sizes > 0]
    )
    block = Block(header, share.all_rows(used))
    return Share(
        header=header,
        slab=lambda _: block,
        seating=Seating(share.seating.ranks, share.seating.ranks),
        rank=share.rank,
        first_unit=0,
        first_row=share.first_row + used,
    )
